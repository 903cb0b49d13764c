"""The end of a run, in the one process that writes: changes to review, and unused golden files."""

import os
from pathlib import Path
from typing import Any

import pytest

from ..common.errors import FusecheckError
from ..common.files import remove_unfinished, write_atomically
from ..common.text import count, printable
from ..golden import inline, unused
from ..golden.format import torch_of
from ..golden.markdown import summary
from ..golden.pending import Pending
from ..golden.verdict import Proposal, tally
from ..report.terminal import side_by_side
from . import shared_flags
from .collection import CollectionTracker
from .session import Session

_LISTED = 20


class SessionFinish:
    def __init__(self, session: Session, collection: CollectionTracker) -> None:
        self._session, self._config = session, session.config
        self._records, self._collection = session.records, collection
        self.lines: list[str] = []
        self.problems: list[str] = []
        """Each fails the run."""

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._session.writes and not hasattr(self._config, "workerinput"):
            self._finish(session.exitstatus)
            if self.problems and session.exitstatus == pytest.ExitCode.OK:
                session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: Any) -> None:
        lines = side_by_side(self._records["run"])
        lines += [*dict.fromkeys(self._records["note"]), *self.lines]
        if not self._session.has_header and terminalreporter.showheader:
            # The session started too late for pytest's header.
            lines.insert(0, f"fusecheck: {self._session.runner.describe()}")
        if lines or self.problems:
            terminalreporter.section("fusecheck")
        for line in lines:
            terminalreporter.line(printable(line))
        for problem in self.problems:
            terminalreporter.line(printable(problem), red=True)

    def _finish(self, status: int) -> None:
        self._update_inline()
        self._clear_up_after_killed_runs()
        try:
            self._judge_files(status)
        except (FusecheckError, OSError) as error:
            self.problems.append(f"cannot tell or prune unused golden files: {error}")
        self._keep_proposals()
        if path := self._config.option.fusion_golden_summary:
            changes = [*self._proposals("failed"), *self._proposals("accepted")]
            try:
                write_atomically(self._config.invocation_params.dir / path, summary(changes))
            except OSError as error:
                self.problems.append(f"cannot write the summary {path}: {error.strerror}")

    def _clear_up_after_killed_runs(self) -> None:
        written = [*self._collection.modules, *self._records["used"]]
        written += [result["file"] for result in self._records["inline"]]
        for folder in {Path(file).resolve().parent for file in written}:
            remove_unfinished(folder)

    def _proposals(self, kind: str) -> list[Proposal]:
        return [*map(Proposal.from_json, self._records[kind])]

    def _update_inline(self) -> None:
        changed, self.problems = inline.apply(
            inline.InlineResult(**x) for x in self._records["inline"]
        )
        if golden := [x for x in self._proposals("accepted") if x.literal is None]:
            self.lines.append(f"updated {count(len(golden), 'golden file')}")
            if any(x.verdict.label != "neutral" for x in golden):
                self.lines.append(f"  {tally(golden)}")
        if changed:
            self.lines.append(f"updated {count(changed, 'inline expectation')}")

    def _keep_proposals(self) -> None:
        failed, session = self._proposals("failed"), self._session
        if not session.may_write:
            self.lines += [f"changed plans: {tally(failed)}"] * bool(failed)
            return
        ran, used = set(self._records["test"]), set(self._records["used"])

        def outdated(old: Proposal) -> bool:
            path = os.path.normpath(self._config.rootpath / old.file)
            gone = not (self._config.rootpath / old.test.partition("::")[0]).exists()
            rerun = old.test in ran and old.target == session.runner.target
            return gone or (torch_of(old.release) == session.release and (rerun or path in used))

        try:
            Pending(self._config.rootpath).replace(outdated, failed)
        except OSError as error:
            self.lines.append(f"cannot keep changes for `fusecheck review`: {error}")
        else:
            self.lines += [f"`fusecheck review` has {tally(failed)}"] * bool(failed)

    def _judge_files(self, status: int) -> None:
        session, prunes = self._session, self._config.option.fusion_prune_golden
        if session.settings.unused == "ignore" and not prunes:
            return
        ended = status in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
        partial = self._collection.why_partial() or (None if ended else "it did not reach its end")
        found, left_out = ([], None) if partial else self._unused()
        if partial or left_out:
            why = partial or f"it left out {self._shown(left_out)}"
            self.lines += [f"nothing was pruned, since the run is not complete: {why}"] * prunes
            return
        ours = [each for each in found if session.release in each.releases]
        if prunes and status == pytest.ExitCode.OK and not self.problems:
            for each in ours:
                unused.prune(session.layout, each.path, session.release)
            files = count(len(ours), "unused golden file")
            self.lines += self._listed(f"pruned torch {session.release} from {files}", ours)
        else:
            self.lines += ["nothing was pruned, since the run failed"] * prunes
            flag = shared_flags.flag(self._config, "prune-golden")
            title = f"{count(len(ours), 'unused golden file')} ({flag} removes them)"
            report = self.problems if session.settings.unused == "fail" else self.lines
            report += self._listed(title, ours) if ours else []
        if others := [each for each in found if session.release not in each.releases]:
            title = f"{count(len(others), 'unused golden file')} that only other releases can prune"
            self.lines += self._listed(title, others)

    def _unused(self) -> tuple[list[unused.Unused], Path | None]:
        """The unused files of this run's device, or else a test file that it should have run."""
        layout, collection = self._session.layout, self._collection
        devices = set(self._records["device"]) or {self._session.runner.target}
        used = {path.lower() for path in self._records["used"]}
        collected: dict[str, set[Path]] = {}
        for module in map(Path, collection.modules | collection.incomplete_paths):
            if module.is_file():
                collected.setdefault(str(layout.folder_of(module)).lower(), set()).add(module)
        known = {*map(Path, collection.modules - collection.incomplete_paths)}
        found: list[unused.Unused] = []
        for folder, files in unused.files_by_folder(layout, devices).items():
            modules = collected.get(str(folder).lower(), set()) | layout.modules_of(folder)
            if left_out := next(filter(collection.was_left_out, modules), None):
                return [], left_out
            # A folder in `outside` does not tell which file it belongs to.
            if modules <= known and (modules or folder.parent != layout.folder / "outside"):
                tests = [
                    (Path(f), test) for f, test in collection.incomplete_tests if Path(f) in modules
                ]
                spared = [stem for test in tests for stem in layout.stems(*test)]
                found += unused.among(files, used, spared)
        return found, None

    def _listed(self, title: str, files: list[unused.Unused]) -> list[str]:
        shown = files if self._config.getoption("verbose", 0) > 0 else files[:_LISTED]
        lines = [f"  {self._shown(x.path)} (torch {', '.join(x.releases)})" for x in shown]
        rest = [f"  and {len(files) - len(shown)} more (-v lists them)"] * (shown != files)
        return [title, *lines, *rest]

    def _shown(self, path: Path | None) -> str:
        return os.path.relpath(str(path), self._config.invocation_params.dir)
