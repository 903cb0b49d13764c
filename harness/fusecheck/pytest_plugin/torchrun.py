"""pytest under torchrun: every rank runs each test, and all reach one verdict."""

import os
import sys
import time
from collections.abc import Generator
from contextlib import suppress
from typing import Any

import pytest

from ..common.errors import FusecheckError, RankError, UsageError
from ..common.text import name_ranks
from ..torchrun import store
from ..torchrun.barriers import Barriers, BarrierTimeout, PeerLeft, PeerStopped, TooFewRanks
from ..torchrun.runner import TorchrunRunner
from .session import Session

_COLLECTION_SECONDS = 600.0
_FILE_OPTIONS = ("xmlpath", "log_file", "report_log", "htmlpath")


def join(
    config: pytest.Config, rank_info: store.RankInfo, target: str | None, require_gpu: bool
) -> "TorchrunPlugin":
    if getattr(config.option, "numprocesses", None):
        raise UsageError("use either torchrun or pytest -n: each starts ranks in its own way")
    barriers = Barriers(store.connect(rank_info), rank_info.rank, rank_info.world_size)
    plugin = TorchrunPlugin(config, barriers)
    plugin.runner = TorchrunRunner(target, require_gpu, rank_info, barriers, plugin.abort_run)
    config.pluginmanager.register(plugin, "fusecheck-torchrun")
    if rank_info.rank:
        for option in _FILE_OPTIONS:
            if hasattr(config.option, option):
                setattr(config.option, option, None)
        if config.option.basetemp:
            config.option.basetemp = f"{config.option.basetemp}-rank{rank_info.rank}"
    return plugin


class TorchrunPlugin:
    runner: TorchrunRunner
    session: Session

    def __init__(self, config: pytest.Config, barriers: Barriers) -> None:
        self._config, self._barriers = config, barriers
        self._test = "collection"

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self) -> None:
        if self._barriers.rank == 0:
            return
        if terminal := self._config.pluginmanager.get_plugin("terminalreporter"):
            terminal._tw._file = open(os.devnull, "w")  # noqa: SIM115
            self._config.add_cleanup(terminal._tw._file.close)
        if cache := getattr(self._config, "cache", None):
            cache.set = lambda key, value: None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, Any, Any]:
        mine = [item.nodeid for item in session.items], session.testsfailed
        collected = self._end_phase(mine, _COLLECTION_SECONDS)
        tests, errors = collected[0]
        for rank, (theirs, their_errors) in collected.items():
            if their_errors and not errors:
                raise session.Interrupted(f"rank {rank} had errors during collection")
            if odd := sorted(set(tests) ^ set(theirs)):
                owner = 0 if odd[0] in tests else rank
                raise session.Interrupted(
                    f"rank 0 and rank {rank} collected different tests: "
                    f"only rank {owner} has {odd[0]}"
                )
        # Parameters from a set, or a shuffling plugin, give each rank its own order.
        position = {test: at for at, test in enumerate(tests)}
        if mine[0] != tests:
            session.items.sort(key=lambda item: position[item.nodeid])
        return (yield)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, Any, Any]:
        report = yield
        self._test, error = item.nodeid, call.excinfo and call.excinfo.value
        if isinstance(error, BarrierTimeout):
            self.abort_run(error)
        if isinstance(error, PeerStopped):
            pytest.exit(str(error))
        if isinstance(error, TooFewRanks):
            file, line, _ = item.reportinfo()
            report.outcome, report.longrepr = (
                "skipped",
                (str(file), (line or 0) + 1, f"Skipped: {error}"),
            )
        data = self._config.hook.pytest_report_to_serializable(config=self._config, report=report)
        if isinstance(error, RankError):  # The report of the rank at fault has that rank's output.
            data["at_fault"] = error.rank == self._barriers.rank
        stop = item.session.shouldfail or item.session.shouldstop or self.runner.broken
        verdicts = self._end_phase(
            (data, isinstance(error, PeerLeft), stop), self._time_limit(item)
        )
        if stop := next((stop for _, _, stop in verdicts.values() if stop), None):
            item.session.shouldfail = stop
        return self._merged_report(report, verdicts)

    def _time_limit(self, item: pytest.Item) -> float:
        with suppress(UsageError):
            return self.session.timeout(item)
        return _COLLECTION_SECONDS

    def _merged_report(self, mine: Any, verdicts: dict[int, Any]) -> Any:
        """A failure on any rank, else a skip. A rank that was only left waiting has no say."""
        outcomes = {
            outcome: [
                r
                for r, (data, left, _) in verdicts.items()
                if data["outcome"] == outcome and not left
            ]
            for outcome in ("failed", "skipped")
        }
        waiting = [rank for rank, (_, left, _) in verdicts.items() if left]
        ranks = outcomes["failed"] or outcomes["skipped"] or waiting
        if not ranks:
            return mine
        data = dict(verdicts[max(ranks, key=lambda r: verdicts[r][0].get("at_fault", False))][0])
        report = self._config.hook.pytest_report_from_serializable(config=self._config, data=data)
        if report.failed and len(ranks) < len(verdicts):
            others = [rank for rank in verdicts if rank not in waiting]
            odd = outcomes["failed"] or others
            section = f"{name_ranks(odd)} of {len(verdicts)}", f"rank at fault: {odd[0]}"
            if hasattr(report.longrepr, "addsection"):
                report.longrepr.addsection(*section)
            else:
                report.longrepr = f"{report.longrepr}\n{section[1]}"
        return report

    def _end_phase(self, value: Any, seconds: float) -> dict[int, Any]:
        try:
            return self._barriers.end_phase(value, seconds)
        except PeerStopped as error:
            pytest.exit(str(error))
        except BarrierTimeout as error:
            self.abort_run(error)
            raise

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, Any, Any]:
        yield
        with suppress(BarrierTimeout, RuntimeError):  # After Ctrl-C, the store may be gone.
            interrupted = session.exitstatus == pytest.ExitCode.INTERRUPTED
            seconds = 3.0 if interrupted and self._test != "collection" else _COLLECTION_SECONDS
            statuses = self._barriers.end_session(int(session.exitstatus), seconds).values()
            session.exitstatus = max(
                statuses, key=lambda status: (status != 0, status != 5, status)
            )

    def abort_run(self, error: FusecheckError) -> None:
        """A rank is stuck for good. Say so once and exit, which makes torchrun end the rest."""
        if self._barriers.store.add("gave up", 1) > 1:
            time.sleep(2)  # Let the first finish its report.
        else:
            if capture := self._config.pluginmanager.get_plugin("capturemanager"):
                capture.suspend()
            lines = f"\nFAILED {self._test}", str(error), "fusecheck: the ranks cannot go on"
            print(*lines, sep="\n", file=sys.__stderr__, flush=True)
        os._exit(pytest.ExitCode.TESTS_FAILED)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        self._test = nodeid
