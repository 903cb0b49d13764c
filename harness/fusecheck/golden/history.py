"""How the golden files differ from those of a git revision."""

import os
import subprocess
from collections.abc import Iterator
from pathlib import Path

from ..common.errors import UsageError
from ..common.releases import release_of
from . import store
from .format import Golden
from .verdict import Proposal, Verdict, judge_against


def changes_since(revision: str, folder: Path) -> Iterator[Proposal]:
    """Yield the working tree's golden changes since it left `revision`, as a pull request would."""
    here = next(parent for parent in folder.parents if parent.is_dir())
    inside = os.path.relpath(folder, here)

    def git(*words: str) -> bytes:
        try:
            done = subprocess.run(
                ["git", "--literal-pathspecs", *words], cwd=here, capture_output=True
            )
        except OSError as error:
            raise UsageError(f"cannot run git: {error.strerror}") from None
        if done.returncode:
            why = done.stderr.decode(errors="replace").strip()
            why = why or "it shares no history with HEAD, as in a shallow clone"
            raise UsageError(f"cannot compare with {revision!r}: {why}")
        return done.stdout

    def files(*words: str) -> set[str]:
        names = os.fsdecode(git(words[0], "-z", *words[1:], "--", inside)).split("\0")
        return {name for name in names if name.endswith(".txt")}

    base = git("merge-base", "--end-of-options", revision, "HEAD").decode().strip()
    existed = files("ls-tree", "-r", "--name-only", base)
    changed = files("diff", "--name-only", "--relative", "--no-renames", base)
    for name in sorted(changed | files("ls-files", "--others", "--exclude-standard")):
        path = here / name
        was = git("cat-file", "blob", f"{base}:./{name}") if name in existed else b""
        if b"fusecheck golden" in was + (path.read_bytes() if path.exists() else b""):
            old = Golden.parse(was, f"{revision}:{name}") if was else Golden()
            yield from _changes(os.path.relpath(path, folder), old, store.read(path))


def _changes(file: str, old: Golden, new: Golden) -> list[Proposal]:
    """Releases that changed alike are told together."""
    found: dict[tuple[str, str], Proposal] = {}
    for release in sorted(old.plans | new.plans, key=release_of):
        before, after = old.plans.get(release), new.plans.get(release, "")
        if before == after:
            continue
        removed = Verdict("neutral", "the plan was removed", [], "")
        verdict = judge_against(old, release, after) if after else removed
        if alike := found.get(key := (after, str(verdict))):
            alike.release += f", {release}"
        else:
            found[key] = Proposal(file, release, before, after, verdict)
    return list(found.values())
