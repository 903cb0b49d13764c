"""What an outline says of a launch or of eager work after its bytes, and reading that back."""

import re
from collections.abc import Iterator, Sequence

from ..common.text import count
from .change import SETBACK
from .launch import ATOMICS, PAGEABLE, SYNCS, TRAITS, UNALIGNED, Launch, Operand
from .model import Eager, Graph
from .price.launches import is_custom

DETAILED, WHOLE_STEP = 4, 5
_ADDED_IN = {
    DETAILED: "eager work, dtypes, access patterns, and each collective's group, op and overlap",
    WHOLE_STEP: "the whole step, its memory, and the arguments of each launch",
}
"""What each golden format has added."""
_PRICED = (
    *("is_causal", "dropout_p", "use_fast_accum", "allow_tf32", "dim", "stride", "padding"),
    *("groups", "transposed", "output_mask", "training", "compute_log_sumexp"),
)
"""The arguments of torch's own ops that their price follows."""
_FASTER = ("is_causal", "causal", "use_fast_accum", "custom_mask_type", "benchmark")
_SLOWER = ("deterministic", "dropout_p", "reduced_precision", "cudnn")
"""The arguments that are known to make a launch faster (`_FASTER`) or slower."""
_SLOWING = ATOMICS, PAGEABLE, SYNCS, UNALIGNED
_ARITHMETIC = re.compile(r"about (\d{1,9}) ops an element")
_ARGUMENTS = re.compile(r"\w+=\S+( \w+=\S+)*")
_OPERAND = re.compile(r"(.*?)(?: (transposed|channels_last|strided))?")
_FLOAT_BITS = re.compile(r"(?:bf|fp|tf)(\d+)")
_GROUP = re.compile(r"(\d{1,6}) ranks?(?: at stride (\d{1,9}))?")
_OVERLAP = re.compile(r"overlaps (\d{1,9}) launch(?:es)?, \d+ matmuls?")
_PASSES = re.compile(r"(\d{1,9}) passes")


def lacking(older: int, newer: int) -> str | None:
    """What the `older` golden format lacks of the `newer` one, in words."""
    return "; and ".join(text for x, text in _ADDED_IN.items() if older < x <= newer) or None


def group_text(ranks: Sequence[int]) -> str:
    """A group in words. All groups along one mesh dimension read alike, so their ranks agree."""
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
        parts += [f"of {' | '.join(map(str, work.operands))}"] * bool(work.operands)
        parts += [" ".join(f"{name}={value}" for name, value in work.arguments.items())]
        parts += [
            *work.traits,
            *[f"about {work.arithmetic} ops an element"] * bool(work.arithmetic),
        ]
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
        elif isinstance(work, Launch):
            _read_detail(part, work)
        else:
            raise ValueError(part)
    return overlapped


def _read_detail(part: str, launch: Launch) -> None:
    if passes := _PASSES.fullmatch(part):
        launch.passes = int(passes[1])
    elif part in ("strided", "transposed"):
        launch.access.append(part)
    elif part in TRAITS:
        launch.traits.append(part)
    elif arithmetic := _ARITHMETIC.fullmatch(part):
        launch.arithmetic = int(arithmetic[1])
    elif part.startswith("of "):
        operands = filter(None, map(_OPERAND.fullmatch, part[3:].split(" | ")))
        launch.operands = [Operand(x[1], x[2] or "") for x in operands]
    elif _ARGUMENTS.fullmatch(part):
        launch.arguments = dict(word.split("=", 1) for word in part.split())
    else:
        raise ValueError(part)


def is_like_arithmetic(one: int, other: int) -> bool:
    """Whether two instruction counts are alike. A respelling may add or save a few."""
    return max(one, other) <= 1.5 * min(one, other) + 8


def differences(old: Launch, new: Launch) -> Iterator[tuple[str, str]]:
    """Yield each difference between two launches as a rule and a text.

    The rule makes it a regression, and is empty if the price is to judge it.
    """
    if old.group and new.group and group_text(old.group) != group_text(new.group):
        rule = "other collective" * (len(new.group) == len(old.group))
        yield rule, f"runs among {group_text(new.group)}, not {group_text(old.group)}"
    if old.dtypes is None or new.dtypes is None:
        return
    if old.reduce_op != new.reduce_op:
        yield "other collective", f"reduces with {new.reduce_op}, not {old.reduce_op}"
    if old.dtypes != new.dtypes:
        rule = "wider float" * (_precision(new) > _precision(old))
        yield rule, f"works in {' '.join(new.dtypes)}, not {' '.join(old.dtypes)}"
    if old.passes != new.passes:
        passes = f"makes {count(new.passes, 'pass', 'passes')} over its rows, not {old.passes}"
        yield SETBACK * (new.passes > old.passes), passes
    yield from ((SETBACK, f"now has {x} accesses") for x in new.access if x not in old.access)
    yield from (("", f"no longer has {x} accesses") for x in old.access if x not in new.access)
    unpriced = [UNALIGNED] * (not new.is_matmul) + [ATOMICS] * is_custom(new)
    for trait in (x for x in TRAITS if (x in old.traits) != (x in new.traits)):
        is_gained = trait in new.traits
        rule = "unpriced setting" if trait in unpriced else SETBACK * (trait in _SLOWING)
        rule *= is_gained
        yield rule, f"has {'gained' if is_gained else 'lost'} '{trait}'"
    if old.arithmetic and new.arithmetic and not is_like_arithmetic(old.arithmetic, new.arithmetic):
        amounts = f"does about {new.arithmetic} ops an element, not {old.arithmetic}"
        yield SETBACK * (new.arithmetic > old.arithmetic), amounts
    yield from _argument_differences(old, new)


def switches_of(launch: Launch) -> list[str]:
    """What makes a call faster or slower, and does not follow from its sizes."""
    arguments = (
        f"{x}={launch.arguments[x]}" for x in (*_FASTER, *_SLOWER) if x in launch.arguments
    )
    return [*arguments, *(x for x in (SYNCS, PAGEABLE) if x in launch.traits)]


def _argument_differences(old: Launch, new: Launch) -> Iterator[tuple[str, str]]:
    """Yield the differences in operands and arguments.

    At equal sizes, a change that the price cannot see counts as a regression.
    """
    was, now = (" | ".join(map(str, launch.operands)) for launch in (old, new))
    is_resized = old.size != new.size or old.bytes != new.bytes
    if was != now and not is_resized:
        rule = "unpriced setting" * (now.count("strided") > was.count("strided"))
        yield rule, f"takes {now}, not {was}"
    for name in dict.fromkeys([*old.arguments, *new.arguments]):
        before, after = old.arguments.get(name), new.arguments.get(name)
        if before != after:
            is_priced = name in _PRICED and not is_custom(new)
            is_better = (name in _FASTER and before is None) or (name in _SLOWER and after is None)
            counts = name in (*_FASTER, *_SLOWER) or not is_resized
            is_known = name in (*_FASTER, *_SLOWER)
            rule = SETBACK * is_known if is_priced else "unpriced setting" * counts
            rule *= not is_better
            yield rule, f"has {name}={after or 'its default'}, not {before or 'its default'}"


def _precision(launch: Launch) -> int:
    """A measure of how wide a launch's floats are, as far as that affects its speed.

    A kernel computes narrower floats in float32 anyway, but a library's speed follows the dtype.
    """
    found = ((name, _FLOAT_BITS.match(name)) for name in launch.dtypes or ())
    widths = [19 if name == "tf32" else int(bits[1]) for name, bits in found if bits]
    if launch.is_kernel and not launch.is_matmul:
        return max([32, *widths])
    return min(widths, default=0) + max(widths, default=0)
