"""Checking and updating a golden file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ..common.errors import FusecheckError
from ..common.files import locked, remove_unfinished, write_atomically
from ..plan import Plan
from ..plan.details import lacking
from ..plan.outline import format_for, outline
from .format import Golden, format_of, has_calls, torch_of
from .matching import holds
from .verdict import Proposal, judge_against


def read(path: Path) -> Golden:
    """A missing file has no plans."""
    try:
        return Golden.parse(path.read_bytes(), str(path))
    except FileNotFoundError:
        return Golden()
    except OSError as error:
        raise FusecheckError(f"cannot read the golden file: {error}") from None


def check(path: Path, plan: Plan) -> tuple[str | None, str | None]:
    """How `plan` differs from the file, and the release that stood in if its own is unlisted."""
    golden = read(path)
    if not golden.plans:
        return f"there is no golden file {path}", None
    release = golden.nearest(plan.releases)
    stand_in = None if release == plan.releases else release
    recorded = golden.plans[release]
    if holds(recorded, outline(plan, has_calls(recorded), format_of(recorded))):
        return None, stand_in
    verdict = judge_against(golden, plan.releases, plan)
    title = f"{verdict.label}: the plan (+) differs from the golden file (-) {path}"
    return f"{title}\n{verdict}", stand_in


def not_compared(path: Path, plan: Plan) -> str | None:
    """What the plan has and the file lacks, because it is of an older format."""
    golden = read(path)
    recorded = format_of(golden.plans[golden.nearest(plan.releases)])
    return lacking(recorded, format_for(plan.ranks[0]))


def propose(path: Path, plan: Plan) -> Proposal | None:
    """What an update would change."""
    golden, after = read(path), outline(plan)
    if holds(before := golden.plans.get(plan.releases), after):
        return None
    verdict = judge_against(golden, plan.releases, plan)
    return Proposal(str(path), plan.releases, before, after, verdict)


def update(path: Path, plan: Plan) -> bool:
    """Record `plan` for its release alone. Returns whether the file changed."""
    with _editing(path) as plans:
        if has_changed := not holds(plans.get(plan.releases), outline(plan)):
            plans.pop(plan.release, None)  # An older file does not name the engine's release.
            plans[plan.releases] = outline(plan)
    return has_changed


def accept(path: Path, proposal: Proposal) -> None:
    with _editing(path) as plans:
        if plans.get(proposal.release) not in (proposal.before, proposal.after):
            raise FusecheckError(f"{path} has changed since the test ran: run it again")
        plans.pop(torch_of(proposal.release), None)
        plans[proposal.release] = proposal.after


def forget(path: Path, release: str) -> None:
    """Drop one release's plan, and the file with the last of them."""
    with _editing(path) as plans:
        for recorded in [x for x in plans if torch_of(x) == release]:
            del plans[recorded]


@contextmanager
def _editing(path: Path) -> Iterator[dict[str, str]]:
    try:
        with locked(path.parent):  # Another release may be updating the same file.
            before = read(path)
            after = Golden(dict(before.plans))
            yield after.plans
            if after == before:
                return
            remove_unfinished(path.parent)
            if after.plans:
                write_atomically(path, _text(after, path))
            else:
                path.unlink()
    except OSError as error:
        raise FusecheckError(f"cannot update {path}, which is as it was: {error}") from None


def _text(golden: Golden, path: Path) -> bytes:
    """The file's bytes, checked by parsing: a damaged file would lose every release's plan."""
    try:
        if Golden.parse(text := str(golden).encode(), str(path)) == golden:
            return text
    except (FusecheckError, ValueError):
        pass
    raise FusecheckError(f"cannot update {path}: the format cannot hold this plan")
