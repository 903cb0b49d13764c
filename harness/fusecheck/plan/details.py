"""What an outline says of a launch or of eager work after its bytes, and reading that back."""

import re
from collections.abc import Iterator, Sequence

from ..common.text import count
from .model import Eager, Graph, Launch

DETAILS = "eager work, dtypes, access patterns, and each collective's group, op and overlap"
_FLOAT_BITS = re.compile(r"(?:bf|fp|tf)(\d+)")
_GROUP = re.compile(r"(\d{1,6}) ranks?(?: at stride (\d{1,9}))?")
_OVERLAP = re.compile(r"overlaps (\d{1,9}) launch(?:es)?, \d+ matmuls?")
_PASSES = re.compile(r"(\d{1,9}) passes")


def group_text(ranks: Sequence[int]) -> str:
    """The same for all groups along one dimension of a mesh, so that their ranks agree."""
    first, size = min(ranks), len(ranks)
    stride = sorted(ranks)[1] - first if size > 1 else 1
    is_regular = sorted(ranks) == [*range(first, first + size * stride, stride or 1)]
    if is_regular and first % (size * stride) < stride:
        return count(size, "rank") + f" at stride {stride}" * (stride > 1)
    return f"ranks {' '.join(map(str, sorted(ranks)))}"


def overlap_text(graph: Graph, position: int) -> str:
    beside = graph.overlapped(position)
    matmuls = count(sum(launch.is_matmul for launch in beside), "matmul")
    return f"overlaps {count(len(beside), 'launch', 'launches')}, {matmuls}" * bool(beside)


def details_of(work: Launch | Eager, overlap: str = "") -> str:
    if work.dtypes is None:
        return ""
    parts = [" ".join(work.dtypes) or "no tensors"]
    if isinstance(work, Launch):
        parts += [f"{work.passes} passes"] * (work.passes > 1) + work.access
    parts += [
        (work.reduce_op and f"op {work.reduce_op}") or "",
        group_text(work.group) if work.group else "",
    ]
    return "; ".join(filter(None, [*parts, overlap]))


def read_details(text: str, work: Launch | Eager) -> int:
    """Fill in `work`, and return how many launches it overlaps. Raises ValueError."""
    dtypes, *parts = text.split("; ")
    work.dtypes, overlapped = [] if dtypes == "no tensors" else dtypes.split(), 0
    for part in parts:
        if group := _GROUP.fullmatch(part):
            stride = int(group[2] or 1)
            work.group = [*range(0, int(group[1]) * stride, stride)]
        elif part.startswith("ranks "):
            work.group = [*map(int, part.split()[1:])]
        elif part.startswith("op "):
            work.reduce_op = part[3:]
        elif overlap := _OVERLAP.fullmatch(part):
            overlapped = int(overlap[1])
        elif isinstance(work, Launch) and (passes := _PASSES.fullmatch(part)):
            work.passes = int(passes[1])
        elif isinstance(work, Launch) and part in ("strided", "transposed"):
            work.access.append(part)
        else:
            raise ValueError(part)
    return overlapped


def differences(old: Launch | Eager, new: Launch | Eager) -> Iterator[tuple[int, str]]:
    """Each with its sign: above 0 if it is for the worse."""
    if old.group and new.group and group_text(old.group) != group_text(new.group):
        # Whether other ranks are further away is not in the plan, so only fewer count as harmless.
        worse = int(len(new.group) >= len(old.group))
        yield worse, f"runs among {group_text(new.group)}, not {group_text(old.group)}"
    if old.dtypes is None or new.dtypes is None:
        return
    if old.reduce_op != new.reduce_op:
        yield 1, f"reduces with {new.reduce_op}, not {old.reduce_op}"
    if old.dtypes != new.dtypes:
        worse = _precision(new) - _precision(old)
        yield worse, f"works in {' '.join(new.dtypes)}, not {' '.join(old.dtypes)}"
    if not (isinstance(old, Launch) and isinstance(new, Launch)):
        return
    if old.passes != new.passes:
        passes = count(new.passes, "pass", "passes")
        yield new.passes - old.passes, f"makes {passes} over its rows, not {old.passes}"
    yield from ((1, f"now has {x} accesses") for x in new.access if x not in old.access)
    yield from ((-1, f"no longer has {x} accesses") for x in old.access if x not in new.access)


def _precision(work: Launch | Eager) -> int:
    """A kernel computes narrower floats in float32 anyway. A library's speed follows the dtype."""
    found = ((name, _FLOAT_BITS.match(name)) for name in work.dtypes or ())
    widths = [19 if name == "tf32" else int(bits[1]) for name, bits in found if bits]
    if isinstance(work, Launch) and work.is_kernel and not work.is_matmul:
        return max([32, *widths])
    return min(widths, default=0) + max(widths, default=0)
