"""What a run collected and finished. Only a run that left nothing out can call a file unused."""

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

_KEY = "fusecheck_collection"


def name_in_file(item: pytest.Item) -> str:
    nodes = (node for node in item.listchain() if isinstance(node, pytest.Class | pytest.Item))
    return ".".join(node.name for node in nodes)


class CollectionTracker:
    """Under xdist the workers collect, so each hands its findings to the main process."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._collected: set[str] = set()
        self._finished: set[str] = set()
        self._cut_short: set[str] = set()
        self._expected = 0
        self._lost_a_worker = False
        self.modules: set[str] = set()
        """The files that were collected."""
        self.incomplete_paths: set[str] = set()
        """Files and folders whose tests are not all known, as after `importorskip`."""
        self.incomplete_tests: set[tuple[str, str]] = set()
        """The file and name of each test that failed or was skipped."""

    def why_partial(self) -> str | None:
        if any("::" in argument for argument in self._config.args):
            return "tests were chosen by id"
        if getattr(self._config.option, "lf", False):
            return "--last-failed chose the tests"
        if self._lost_a_worker:
            return "a worker crashed"
        if len(self._finished) < self._expected:
            return f"{len(self._finished)} of {self._expected} tests ran"
        return None

    def was_left_out(self, module: Path) -> bool:
        """Whether this run's arguments left `module` out, and not a skip or a `collect_ignore`."""
        if str(module) in self.modules or any(map(module.is_relative_to, self.incomplete_paths)):
            return False
        option, here = self._config.option, self._config.invocation_params.dir
        asked_for = any(
            module.resolve().is_relative_to((here / argument).resolve())
            for argument in self._config.args
        )
        return not asked_for or bool(option.ignore or option.ignore_glob)

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self, collector: pytest.Collector) -> Generator[None, Any, Any]:
        report = yield
        if not report.passed:
            self.incomplete_paths.add(str(collector.path))
        elif isinstance(collector, pytest.File):
            self.modules.add(str(collector.path))
        return report

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self._collected.add(item.nodeid)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if not report.passed:
            self._cut_short.add(report.nodeid)
        if report.when == "call" or not report.passed:
            self._finished.add(report.nodeid)

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._expected = max(self._expected, len(self._collected))
        for item in session.items:
            if item.nodeid in self._cut_short:
                self.incomplete_tests.add((str(item.path), name_in_file(item)))
                reasons = (mark.kwargs.get("reason") for mark in item.iter_markers())
                if any(str(reason).startswith("got empty parameter set") for reason in reasons):
                    self.incomplete_paths.add(
                        str(item.path)
                    )  # It stands for cases of unknown names.
        if hasattr(self._config, "workeroutput"):
            findings = self._expected, self.modules, self.incomplete_paths, self.incomplete_tests
            self._config.workeroutput[_KEY] = findings

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if findings := getattr(node, "workeroutput", {}).get(_KEY):
            expected, modules, incomplete_paths, incomplete_tests = findings
            self._expected = max(self._expected, expected)
            self.modules |= modules
            self.incomplete_paths |= incomplete_paths
            self.incomplete_tests |= incomplete_tests
        else:
            self._lost_a_worker = True
