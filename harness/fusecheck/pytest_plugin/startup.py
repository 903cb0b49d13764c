"""All that a pytest run holds of fusecheck until an option or a test asks for it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

from ..common import settings
from ..common.errors import UsageError
from . import xdist_watchdog
from .collection import CollectionTracker

if TYPE_CHECKING:
    from .session import Session


class Startup:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._session: Session | None = None
        self.settings = settings.load(config.rootpath)
        # Read now: the first test to use fusecheck may have changed the environment.
        self.in_ci, self.accepts = settings.is_on("CI"), settings.is_on("EXPECTTEST_ACCEPT")
        self.collection = CollectionTracker(config)
        config.pluginmanager.register(self.collection, "fusecheck-collection")
        config.pluginmanager.register(xdist_watchdog.Controller(), "fusecheck-xdist-controller")

    def session(self) -> Session:
        if self._session is None:
            self._session = self._start()
        return self._session

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """This is how xdist's main process learns that a worker uses fusecheck."""
        if self._session is None and hasattr(report, "fusecheck"):
            self.session().pytest_runtest_logreport(report)

    def _start(self) -> Session:
        from ..runner import Runner
        from ..torchrun import store
        from .html_report import HtmlReport
        from .session import Session
        from .session_finish import SessionFinish

        config, option = self._config, self._config.option
        for name in ("update_golden", "prune_golden"):
            if getattr(option, f"fusion_{name}"):
                settings.refuse_in_ci(f"--{name.replace('_', '-')}", option.fusion_write_in_ci)
        flagged = option.fusion_target or option.fusion_require_gpu
        target = option.fusion_target if flagged else self.settings.target
        rank_info, under_torchrun = store.claim(), None
        try:
            if rank_info:
                from .torchrun import join

                under_torchrun = join(config, rank_info, target, option.fusion_require_gpu)
            runner = (
                under_torchrun.runner
                if under_torchrun
                else Runner(target, require_gpu=option.fusion_require_gpu)
            )
            if target or option.fusion_require_gpu:
                runner.target  # noqa: B018  (A missing GPU should stop the run at once.)
        except UsageError as error:
            if flagged or not target:
                raise
            raise UsageError(f"{error}\nThe target is set in {self.settings.file}.") from None
        is_rank_0 = not (rank_info and rank_info.rank)
        session = Session(config, runner, self.settings, self.in_ci, self.accepts, is_rank_0)
        if under_torchrun:
            under_torchrun.session = session
        config.pluginmanager.register(SessionFinish(session, self.collection))
        config.pluginmanager.register(session, "fusecheck-session")
        if option.fusion_html:
            writes = is_rank_0 and not hasattr(config, "workerinput")
            page = HtmlReport(config.invocation_params.dir / option.fusion_html, writes)
            config.pluginmanager.register(page)
        xdist_watchdog.watch_controller(config, runner.kill)
        return session
