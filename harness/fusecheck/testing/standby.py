"""All that a pytest run holds of fusecheck until an option or a test asks for it."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

from .. import settings
from ..errors import UsageError
from . import lifeline
from .census import Census

if TYPE_CHECKING:
    from .session import Session


class Standby:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._session: Session | None = None
        self.settings = settings.load(config.rootpath)
        # Read now: the first test to use fusecheck may have changed the environment.
        self.in_ci, self.accepts = settings.is_on("CI"), settings.is_on("EXPECTTEST_ACCEPT")
        self.census = Census(config)
        config.pluginmanager.register(self.census, "fusecheck-census")
        config.pluginmanager.register(lifeline.Lifeline(), "fusecheck-lifeline")

    def session(self) -> Session:
        if self._session is None:
            self._session = self._start()
        return self._session

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        """This is how xdist's main process learns that a worker uses fusecheck."""
        if self._session is None and hasattr(report, "fusecheck"):
            self.session().pytest_runtest_logreport(report)

    def _start(self) -> Session:
        from ..ranks import torchrun
        from ..runner import Runner
        from .page import Page
        from .session import Session

        config, option = self._config, self._config.option
        for name in ("update_golden", "prune_golden"):
            if getattr(option, name):
                settings.refuse_in_ci(f"--{name.replace('_', '-')}", option.write_in_ci)
        flagged = option.fusion_target or option.require_gpu
        target = option.fusion_target if flagged else self.settings.target
        place, joint = torchrun.claim(), None
        try:
            if place:
                from .joint import join

                joint = join(config, place, target, option.require_gpu)
            runner = joint.runner if joint else Runner(target, require_gpu=option.require_gpu)
            if target or option.require_gpu:
                runner.target  # noqa: B018  (A missing GPU should stop the run at once.)
        except UsageError as error:
            if flagged or not target:
                raise
            raise UsageError(f"{error}\nThe target is set in {self.settings.file}.") from None
        leads = not (place and place.rank)
        session = Session(config, runner, self, writes=leads)
        if joint:
            joint.session = session
        config.pluginmanager.register(session, "fusecheck-session")
        if option.fusion_html:
            writes = leads and not hasattr(config, "workerinput")
            page = Page(config.invocation_params.dir / option.fusion_html, writes)
            config.pluginmanager.register(page)
        lifeline.hold(config, runner.kill)
        return session
