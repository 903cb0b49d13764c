"""The HTML page of a pytest run."""

from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

from ..common.files import write_atomically
from ..plan import Plan


class HtmlReport:
    def __init__(self, path: Path, writes: bool) -> None:
        self._path, self._writes = path, writes
        self._reports: list[Any] = []

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, Any, Any]:
        report = yield
        fusion: Any = getattr(item, "funcargs", {}).get("fusion")
        if report.when == "call" and hasattr(fusion, "_plans"):
            # The plans travel as plain data on the report, which xdist carries to the writer.
            report.fusecheck_plans = [plan.to_json() for plan in fusion._plans]
        return report

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if self._writes and hasattr(report, "fusecheck_plans"):
            self._reports.append(report)

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        if self._writes:
            terminalreporter.write_sep("-", f"fusecheck page: {self._path}")

    def pytest_sessionfinish(self) -> None:
        from ..report.html import TestResult, tests_page

        if self._writes:
            results = [
                TestResult(
                    r.nodeid,
                    r.outcome,
                    r.longreprtext * r.failed,
                    [*map(Plan.from_json, r.fusecheck_plans)],
                )
                for r in self._reports
            ]
            write_atomically(self._path, tests_page(results))
