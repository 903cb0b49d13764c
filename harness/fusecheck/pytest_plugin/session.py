"""What one pytest process shares among its tests: the runner, and what the tests have to report."""

import functools
from collections import defaultdict
from collections.abc import Generator
from importlib import metadata
from typing import Any

import pytest

from ..common.errors import FusecheckError, UsageError
from ..common.releases import release_name
from ..common.settings import Settings
from ..golden.names import Layout
from ..runner import Runner

_RECORDS = pytest.StashKey[list[tuple[str, Any]]]()


class Session:
    def __init__(
        self,
        config: pytest.Config,
        runner: Runner,
        settings: Settings,
        in_ci: bool,
        accepts: bool,
        writes: bool,
    ) -> None:
        self.config, self.runner = config, runner
        self.settings = settings
        self.layout = Layout.of(config.rootpath, self.settings)
        self.writes = writes
        """False on all of torchrun's ranks but the first."""
        self.may_write: bool = config.option.fusion_write_in_ci or not in_ci
        self.updates: bool = self.may_write and (config.option.fusion_update_golden or accepts)
        self.records: defaultdict[str, list[Any]] = defaultdict(list)
        if accepts and not self.may_write:
            self.records["note"].append("EXPECTTEST_ACCEPT is ignored, since CI is set")
        self.has_header = False

    @functools.cached_property
    def release(self) -> str:
        return release_name(metadata.version("torch"))

    @property
    def all_ranks(self) -> bool:
        flag = self.config.option.fusion_all_ranks
        return self.settings.all_ranks if flag is None else flag

    def timeout(self, item: pytest.Item) -> float:
        marker = item.get_closest_marker("fusion_timeout")
        if marker is None:
            return float(self.config.option.fusion_timeout or self.settings.timeout)
        match [*marker.args, *marker.kwargs.values()]:
            case [int() | float() as seconds] if seconds > 0:
                return seconds
        raise UsageError("the fusion_timeout marker takes one positive number of seconds")

    def record(self, item: pytest.Item, kind: str, value: Any) -> None:
        item.stash.setdefault(_RECORDS, []).append((kind, value))

    def pytest_report_header(self) -> str:
        self.has_header = True
        return f"fusecheck: {self.runner.describe()}"

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        if (
            call.excinfo is not None
            and report.failed
            and isinstance(call.excinfo.value, FusecheckError)
        ):
            report.longrepr = item._repr_failure_py(_without_chain(call.excinfo), style="short")
        # The records go on the report, which xdist carries to the process that writes and prints.
        if records := item.stash.get(_RECORDS, None):
            report.fusecheck = records
            del item.stash[_RECORDS]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for kind, value in getattr(report, "fusecheck", ()):
            # A test may expect its golden check to fail, and then there is nothing to review.
            if kind != "failed" or report.failed:
                self.records[kind].append(value)

    def pytest_sessionfinish(self) -> None:
        self.runner.close()

    def pytest_unconfigure(self) -> None:
        self.runner.close()


def _without_chain(
    excinfo: pytest.ExceptionInfo[BaseException],
) -> pytest.ExceptionInfo[BaseException]:
    """The message says it all, so show it under the test's own line and nothing else."""
    error = excinfo.value
    error.__cause__, error.__suppress_context__ = None, True
    for entry in excinfo.traceback:
        if (entry.frame.f_globals.get("__package__") or "").partition(".")[0] == "fusecheck":
            entry.frame.f_globals["__tracebackhide__"] = _is_ours
    return excinfo


def _is_ours(excinfo: pytest.ExceptionInfo[BaseException] | None) -> bool:
    return excinfo is not None and isinstance(excinfo.value, FusecheckError)
