"""What one pytest process shares among its tests: the runner, and what the tests have to report."""

import os
from collections.abc import Generator
from typing import Any

import pytest

from ..errors import FusecheckError, UsageError
from ..golden import inline
from ..outline import count
from ..report.terminal import side_by_side
from ..runner import Runner

_RECORDS = pytest.StashKey[list[tuple[str, Any]]]()


class Session:
    def __init__(self, config: pytest.Config, runner: Runner, *, writes: bool = True) -> None:
        self.config, self.runner = config, runner
        self.writes = writes
        """False on all of torchrun's ranks but the first."""
        accept = os.environ.get("EXPECTTEST_ACCEPT", "").lower() not in (
            "",
            "0",
            "false",
            "no",
            "off",
        )
        self.updates: bool = config.getoption("update_golden") or accept
        self._records: dict[str, list[Any]] = {}
        self._problems: list[str] = []
        self._inline_updates = 0

    def timeout(self, item: pytest.Item) -> float:
        marker = item.get_closest_marker("fusion_timeout")
        if marker is None:
            return float(self.config.getoption("fusion_timeout"))
        match [*marker.args, *marker.kwargs.values()]:
            case [int() | float() as seconds] if seconds > 0:
                return seconds
        raise UsageError("the fusion_timeout marker takes one positive number of seconds")

    def record(self, item: pytest.Item, kind: str, value: Any) -> None:
        item.stash.setdefault(_RECORDS, []).append((kind, value))

    def pytest_report_header(self) -> str:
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
        # On the report, so that xdist carries them to the one process that writes and prints.
        if records := item.stash.get(_RECORDS, None):
            report.fusecheck = records
            del item.stash[_RECORDS]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        for kind, value in getattr(report, "fusecheck", ()):
            self._records.setdefault(kind, []).append(value)

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self.runner.close()
        if self.writes and not hasattr(self.config, "workerinput"):
            sightings = (inline.Sighting(**fields) for fields in self._records.get("inline", ()))
            self._inline_updates, self._problems = inline.apply(sightings)
            if self._problems and session.exitstatus == pytest.ExitCode.OK:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_unconfigure(self) -> None:
        self.runner.close()

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        lines = side_by_side(self._records.get("run", ()))
        lines += dict.fromkeys(self._records.get("note", ()))
        if golden := self._records.get("golden"):
            lines.append(f"updated {count(len(golden), 'golden file')}")
        if self._inline_updates:
            lines.append(f"updated {count(self._inline_updates, 'inline expectation')}")
        if lines or self._problems:
            terminalreporter.section("fusecheck")
        for line in lines:
            terminalreporter.line(line)
        for problem in self._problems:
            terminalreporter.line(problem, red=True)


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
