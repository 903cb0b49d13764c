"""The two sides of `diff --base`: a revision, and the working tree."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

from ..common.errors import FusecheckError, UsageError
from ..common.text import listed
from ..plan import Plan
from ..program.endings import unwinding_on_signals
from ..report.diff import Diff
from . import redirection
from .checkout import Checkout, commit_of, git, top_of
from .sides import Compiler, Side

WORKING_TREE = "the working tree"


@dataclass
class Revision:
    name: str
    before: Side
    after: Side
    carried: list[str] = field(default_factory=list)
    """The files that it has been lent, apart from those that git ignores."""
    is_unseen: bool = False
    """True if the source is not among the revision's files, and none of them led to a launch."""

    def plans(self, compiler: Compiler) -> tuple[Plan, Plan]:
        before = self._own_plan(compiler)
        try:
            after = compiler.plan(self.after, f"compiling {WORKING_TREE}")
        except FusecheckError as error:
            raise UsageError(f"{WORKING_TREE} failed to run: {error}") from None
        after = redirection.at_home(self.after.checkout, after) if self.after.checkout else after
        before.prices = after.prices  # A new formula is no change in the step.
        return before, after

    def add_to(self, found: Diff) -> None:
        if self.is_unseen and not found.changes:
            raise UsageError(
                f"cannot rule out a regression: {self.name} lacks {self.before.source}, "
                "and none of its own files has led to a launch"
            )
        found.origins = self.name, WORKING_TREE
        if self.carried:
            found.remarks.append(
                f"the base has borrowed {listed(self.carried)} from {WORKING_TREE}"
            )

    def _own_plan(self, compiler: Compiler) -> Plan:
        checkout, file = self.before.checkout, self.before.file
        assert checkout
        path = Path(redirection.moved(checkout, os.path.abspath(file))) if file else checkout.root
        is_outside = not path.is_relative_to(checkout.root)
        if not is_outside and not self.before.is_saved:
            self.carried = checkout.carry([str(path.relative_to(checkout.root))] * bool(file))
        try:
            plan = self._with_what_it_needs(checkout, compiler)
            if not self.before.is_saved:
                redirection.check_that_its_own_code_ran(checkout, plan)
        except FusecheckError as error:
            cause = str(error).replace(f"{checkout.root}/", "")
            raise UsageError(f"the base, {self.name}, failed to run: {cause}") from None
        own = set(git(checkout.root, "ls-files", "-z").split("\0"))
        files = (os.path.relpath(x, checkout.root) for x in redirection.files_of(plan))
        if file:
            is_foreign = not any((checkout.root / x).is_relative_to(path) for x in own if x)
        else:  # A module's file is not known, but it may be among those that were lent.
            is_foreign = any(x.endswith(".py") for x in self.carried)
        self.is_unseen = is_foreign and own.isdisjoint(files)
        return redirection.at_home(checkout, plan)

    def _with_what_it_needs(self, checkout: Checkout, compiler: Compiler) -> Plan:
        """An untracked file may be a part of the change, so it is lent only if it is missed."""
        while True:
            try:
                return compiler.plan(self.before, f"compiling {self.name}")
            except FusecheckError as error:
                missed = [x for x in checkout.untracked() if _is_named(x, str(error))]
                if not (carried := checkout.carry(missed)):
                    raise
                self.carried += carried
                print(f"trying {self.name} again with {listed(carried)}", file=sys.stderr)
                compiler.close()


def _is_named(file: str, message: str) -> bool:
    """Whether `message` names `file`, as a file, a folder or a module."""
    names = {Path(file).name, *(part.removesuffix(".py") for part in Path(file).parts)}
    return any(f"{a}{name}{b}" in message for name in names for a in "'/." for b in "'/.")


@contextmanager
def revision_beside_working_tree(
    name: str, before: Side, after: Side, is_described: bool
) -> Iterator[Revision]:
    """Only a described GPU holds a program's writes back. Elsewhere it runs in copies alone."""
    top = top_of(Path.cwd())
    commit, may_link = commit_of(top, name), is_described or not after.command
    holds_writes = is_described and bool(after.command)
    with (
        unwinding_on_signals(),
        mock.patch.dict(os.environ, PYTHONDONTWRITEBYTECODE="1"),
        tempfile.TemporaryDirectory(prefix="fusecheck-base-") as folder,
    ):
        old, new = (
            Checkout(top, Path(folder).resolve() / side / top.name, may_link, holds_writes)
            for side in "ab"
        )
        try:
            old.write_commit(commit)
        except UsageError as error:
            raise UsageError(f"cannot read the files of {name!r}: {error}") from None
        old.link_neighbours()
        if not may_link:
            new.write_working_tree()
            after = replace(after, checkout=new)
        label = commit[:10] if commit.startswith(name) else f"{name} ({commit[:10]})"
        yield Revision(label, replace(before, checkout=old), after)
