"""Finding, checking and updating a test's golden file."""

import hashlib
import re
from pathlib import Path

from ..errors import FusecheckError
from ..files import locked, write_atomically
from ..outline import outline
from ..plan import Plan
from .format import Golden
from .verdict import judge

_NAME_LENGTH = 120


def golden_path(root: Path, test_file: Path, test_name: str, name: str | None, device: str) -> Path:
    """`suites/a/test_b.py::test_c[4]` -> `golden/a/test_b/test_c[4].h100.txt`."""
    inside = test_file.is_relative_to(root)
    relative = test_file.relative_to(root) if inside else Path("outside", safe_name(str(test_file)))
    if relative.parts[0] == "suites" and not root.joinpath(*relative.parts[1:]).exists():
        relative = Path(*relative.parts[1:])
    stem = safe_name(test_name) + ("" if name is None else f"@{safe_name(name)}")
    folder = relative.with_suffix("") if inside else relative
    return root / "golden" / folder / f"{stem}.{device}.txt"


def safe_name(text: str) -> str:
    """A file name that no other text gets, even where case is ignored."""
    plain = re.sub(r"[^A-Za-z0-9_.,=+\[\]-]+", "_", text).lstrip(".")[:_NAME_LENGTH]
    if plain == text == text.lower() and plain:
        return plain
    return f"{plain}~{hashlib.sha256(text.encode(errors='surrogatepass')).hexdigest()[:8]}"


def check(path: Path, plan: Plan) -> tuple[str | None, str | None]:
    """How `plan` differs from the file, and the release that stood in if its own is unlisted."""
    golden = _read(path)
    if golden is None:
        return f"there is no golden file {path}", None
    release = golden.nearest(plan.release)
    stand_in = None if release == plan.release else release
    expected, actual = golden.plans[release], outline(plan)
    if expected == actual:
        return None, stand_in
    verdict = judge(expected, plan)
    lines = [f"{verdict.label}: the plan (+) differs from the golden file (-) {path}"]
    if stand_in:
        lines.append(
            f"torch {plan.release} is not listed there: compared with {release}, the nearest"
        )
    return "\n".join([*lines, str(verdict)]), stand_in


def update(path: Path, plan: Plan) -> bool:
    """Record `plan` for its release alone. Returns whether the file changed."""
    with locked(path.parent):  # Another release may be updating the same file.
        golden = _read(path) or Golden()
        if golden.plans.get(plan.release) == outline(plan):
            return False
        golden.plans[plan.release] = outline(plan)
        write_atomically(path, str(golden))
    return True


def _read(path: Path) -> Golden | None:
    try:
        return Golden.parse(path.read_bytes(), str(path))
    except FileNotFoundError:
        return None
    except OSError as error:
        raise FusecheckError(f"cannot read the golden file: {error}") from None
