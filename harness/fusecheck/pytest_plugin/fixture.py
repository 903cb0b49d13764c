"""The `fusion` fixture."""

import dataclasses
import inspect
import os
import re
import shlex
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import pytest

from ..common.errors import RankError, UsageError
from ..golden import inline, store
from ..golden.verdict import Proposal, judge_inline
from ..plan import Plan
from ..plan.outline import sketch
from ..program.request import ProgramRequest
from ..program.run import ROUTINE_NOTES, checked_paths, run_program
from ..report.phrases import case_name
from ..workload import Workload
from . import shared_flags
from .collection import name_in_file
from .session import Session


class Fusion:
    def __init__(self, session: Session, item: pytest.Item, new_folder: Callable[[], Path]) -> None:
        self._session, self._item, self._new_folder = session, item, new_folder
        self._plans: list[Plan] = []
        self._golden_files: set[Path] = set()
        self._record("test", item.nodeid)

    @property
    def target(self) -> str:
        return self._session.runner.target

    @property
    def release(self) -> str:
        """The installed torch release, such as `2.11`."""
        return self._session.release

    def run(
        self,
        workload: Workload | str,
        *,
        params: Mapping[str, Any] | None = None,
        world_size: int = 1,
        scheduler: str = "stock",
        config: Mapping[str, Any] | None = None,
        all_ranks: bool = False,
        ranks_may_differ: bool = False,
        compile_kernels: bool = False,
        interpret: bool = False,
        measure_memory: bool = False,
        allow_eager: bool = False,
    ) -> Plan:
        """Compile `workload` on `world_size` ranks, and check its results if the target runs it."""
        __tracebackhide__ = True
        # Plans that differ are recorded rank by rank, so every target must capture the same ranks.
        all_ranks = all_ranks or ranks_may_differ or self._session.all_ranks
        plan = self._session.runner.run(
            workload,
            params=params,
            world_size=world_size,
            scheduler=scheduler,
            config=config,
            all_ranks=all_ranks,
            compile_kernels=compile_kernels,
            interpret=interpret,
            measure_memory=measure_memory,
            allow_eager=allow_eager,
            timeout=self._session.timeout(self._item),
        )
        is_compared = self.target in ("cuda", "cpu") or interpret
        for note in plan.notes:
            if is_compared or not note.startswith(ROUTINE_NOTES):
                self._record("note", f"{case_name(plan)}: {note}" if "eager" in note else note)
        return self._keep(plan, ranks_may_differ)

    def run_program(
        self,
        command: Sequence[str | os.PathLike[str]],
        *,
        world_size: int = 1,
        scheduler: str = "stock",
        config: Mapping[str, Any] | None = None,
        steps: int | None = None,
        allow_writes: Sequence[str | os.PathLike[str]] = (),
        allow_eager: bool = False,
        all_ranks: bool = False,
        ranks_may_differ: bool = False,
    ) -> Plan:
        """Record `python COMMAND` on `world_size` ranks, for `steps` steps at most."""
        __tracebackhide__ = True
        plan = run_program(
            self._session.runner,
            ProgramRequest.of(command, scheduler, steps, config, allow_eager),
            world_size=world_size,
            all_ranks=all_ranks or ranks_may_differ or self._session.all_ranks,
            timeout=self._session.timeout(self._item),
            allow_writes=[*self._session.settings.allow_writes, *checked_paths(allow_writes)],
        )
        for note in plan.notes:
            if not note.startswith(ROUTINE_NOTES):
                self._record("note", f"{plan.workload}: {note}")
        return self._keep(plan, ranks_may_differ)

    def _keep(self, plan: Plan, ranks_may_differ: bool) -> Plan:
        __tracebackhide__ = True
        plan.code_folder = self._new_folder()
        self._plans.append(plan)
        self._record("device", plan.device)
        case = [case_name(plan), plan.world_size, plan.scheduler]
        step = plan.step
        self._record("run", [*case, step.kernels, step.bytes, step.microseconds])
        # vLLM compiles each rank's share of the vocabulary as constants, so its ranks differ.
        if not (ranks_may_differ or plan.server):
            plan.assert_ranks_agree()
        return plan

    def assert_golden(self, plan: Plan, *, name: str | None = None) -> None:
        """`name` tells apart several golden files of one test."""
        __tracebackhide__ = True
        if not isinstance(plan, Plan) or not isinstance(name, str | None):
            raise UsageError("assert_golden takes a Plan, and a string as its name")
        path = self._session.layout.path(
            self._item.path, name_in_file(self._item), name, plan.device
        )
        if path in self._golden_files:
            raise UsageError("this test already has that golden file: tell them apart with name=")
        self._golden_files.add(path)
        if not self._session.writes:
            return
        self._record("used", str(path))
        if self._session.updates:
            proposal = store.propose(path, plan)
            if store.update(path, plan):
                self._propose("accepted", proposal)
            return
        problem, stand_in = store.check(path, plan)
        if problem:
            self._propose("failed", store.propose(path, plan))
            self._fail(problem, plan.code_note())
        if added := store.not_compared(path, plan):
            self._record("note", f"some golden files are older: an update would add {added}")
        if stand_in:
            note = (
                f"golden files that do not list torch {plan.releases} were compared with {stand_in}"
            )
            self._record("note", note)

    def assert_inline(self, actual: object, expected: str = "") -> None:
        """Compare a Plan's kinds and ops, or any other value's text, with a literal in the test."""
        __tracebackhide__ = True
        text = inline.normal(sketch(actual) if isinstance(actual, Plan) else str(actual))
        before = inline.normal(expected)
        if text == before and not self._session.updates:
            return
        caller = inspect.stack(0)[1]
        verdict = judge_inline(before, text, isinstance(actual, Plan))

        def locate(kind: str) -> inline.InlineResult:
            seen = inline.locate(caller.filename, caller.lineno, expected, text)
            where: dict[str, Any] = {"literal": seen.literal, "digest": seen.digest}
            if text != before:
                self._propose(
                    kind, Proposal(seen.file, self.release, before, text, verdict, **where)
                )
            return seen

        if self._session.updates:
            self._record("inline", dataclasses.asdict(locate("accepted")))
            return
        with suppress(UsageError, OSError, SyntaxError):  # Only a literal can be reviewed.
            locate("failed")
        plans = [actual] if isinstance(actual, Plan) else self._plans[-1:]
        self._fail(
            "the result (+) differs from the inline expectation (-)",
            verdict.diff,
            *(plan.code_note() for plan in plans),
        )

    @contextmanager
    def known_defect(
        self, what: str, *, releases: Collection[str], when: bool = True, raises: str | None = None
    ) -> Iterator[None]:
        """On `releases`, an assertion in the block must fail. Elsewhere the block must pass.

        With `raises`, a run must fail instead, with a message that matches that expression.
        """
        __tracebackhide__ = True
        release = self.release
        if not when or release not in ([releases] if isinstance(releases, str) else releases):
            yield
            return
        expected = RankError if raises else AssertionError
        try:
            yield
        except expected as error:
            if raises and not re.search(raises, str(error)):
                raise
            self._record("note", f"known defect of torch {release}: {what}")
        else:
            raise AssertionError(
                f"the known defect is gone on torch {release}: {what}\n"
                "If that is right, take this release off the test's list."
            )

    def _record(self, kind: str, value: Any) -> None:
        self._session.record(self._item, kind, value)

    def _propose(self, kind: str, proposal: Proposal | None) -> None:
        if proposal:
            proposal.file = os.path.relpath(proposal.file, self._item.config.rootpath)
            proposal.test, proposal.target = self._item.nodeid, self.target
            self._record(kind, dataclasses.asdict(proposal))

    def _fail(self, *lines: str) -> NoReturn:
        __tracebackhide__ = True
        config = self._item.config
        file = os.path.relpath(self._item.path, config.invocation_params.dir)
        test = "::".join([file, *self._item.nodeid.split("::", 1)[1:]])
        update = shared_flags.flag(config, "update-golden")
        command = ["pytest", test, f"--fusion-target={self.target}", update]
        raise AssertionError("\n".join([*lines, f"to accept: {shlex.join(command)}"]))
