"""Pairing a Plan's launches with the kernels that a profiler has seen."""

import re
import statistics
from collections import Counter, deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from ..common.sequences import align
from ..plan import Launch
from ..plan.price import collectives
from ..plan.price.launches import COMMUNICATION, COPIES, CUSTOM, EAGER
from ..plan.price.timeline import Span
from ..plan.step import Step, Timing
from .importer import UNMARKED
from .kernels import FOLLOWS, HELPS, is_op

_WITH_RANDOM_STATE = re.compile(r"graphsafe_run_with_rng_state\(torch.ops.aten.(\w+)")
_ALIASES = {"indexputimpl": "indexput", "inductorseeds": "random", "randint": "random"}
"""Ops that a Plan and a profiler know by different names."""


@dataclass
class Measured:
    """The kernels of one op, or one kernel whose op the trace does not tell."""

    name: str
    launch: Launch
    part: str
    microseconds: float
    has_op: bool


@dataclass
class Match:
    pairs: list[tuple[Span, Measured]] = field(default_factory=list)
    only_planned: list[Span] = field(default_factory=list)
    only_measured: list[Measured] = field(default_factory=list)
    steps: int = 1
    """How many the trace holds, if it does not mark them."""


def match(spans: Sequence[Span], step: Step) -> Match:
    """Pair launches with kernels: by name in order, then by kind, and last by name in any order."""
    ours = [span for span in spans if span.price.microseconds]
    names = {id(span.launch): _name(span.launch) for span in ours}

    def name(x: Span | Measured) -> str:
        return x.name if isinstance(x, Measured) else names[id(x.launch)]

    theirs = _by_op(step, set(names.values()))
    found = Match(steps=_steps_in(ours, theirs) if step.found_by == UNMARKED else 1)
    ours = ours * found.steps
    for same, planned, seen in align([*map(name, ours)], [*map(name, theirs)]):
        if same:
            found.pairs += zip(ours[planned], theirs[seen], strict=True)
        else:
            found.only_planned += ours[planned]
            found.only_measured += theirs[seen]
    _pair_in_any_order(found, name)
    _pair_by_kind(found)
    return found


def _name(launch: Launch) -> str:
    if launch.kind == "collective" and not launch.is_matmul:
        kind = collectives.kind_of(launch.ops[0])
        return "message" if kind == "all_to_all" else kind
    called = _WITH_RANDOM_STATE.search(launch.code)
    is_named = launch.is_kernel and launch.name
    return _plain(launch.name if is_named else called[1] if called else launch.ops[0])


def _plain(name: str) -> str:
    plain = name.rpartition("::")[2].replace("_", "")
    return _ALIASES.get(plain, plain)


def _by_op(step: Step, known: Container[str]) -> list[Measured]:
    assert step.profile
    found: dict[int, Measured] = {}
    for at, (event, timing) in enumerate(zip(step.in_order(), step.profile.kernels, strict=True)):
        assert event.launch
        name, number = _owner(event.launch, timing, known)
        blank = Measured(name, event.launch, timing.part, 0, number is not None or name in known)
        measured = found.setdefault(-1 - at if number is None else number, blank)
        if timing.end - timing.start > measured.microseconds:  # Its main kernel stands for it.
            measured.launch, measured.part = event.launch, timing.part
        measured.microseconds += timing.end - timing.start
    return [*_with_helpers(found.values())]


def _with_helpers(found: Iterable[Measured]) -> Iterator[Measured]:
    """Where no op holds them together, a main kernel takes in those that serve it."""
    last, early = None, 0.0
    for x in found:
        is_chunk = last and "multi_tensor_apply" in x.launch.name and last.launch is x.launch
        # An op over elements may consist of a memset. A library's op has lost its kernel then.
        is_whole = x.has_op and (x.part == EAGER or not x.launch.name.startswith("Memset"))
        if is_whole or not (is_chunk or HELPS.search(x.launch.name)):
            x.microseconds, early = x.microseconds + early, 0
            yield (last := x)
        elif last and (is_chunk or FOLLOWS.search(x.launch.name)):
            last.microseconds += x.microseconds
        else:
            early += x.microseconds
    if last:
        last.microseconds += early


def _owner(launch: Launch, timing: Timing, known: Container[str]) -> tuple[str, int | None]:
    """A kernel belongs to the outermost op around its launch that the Plan has."""
    if launch.is_kernel or (launch.kind == "eager" and _plain(launch.name) in known):
        return _plain(launch.name), None
    for op, number in timing.callers:
        name = _plain(op)
        if timing.part == COPIES and name in ("tocopy", "copy"):
            return _plain(launch.ops[0]), number
        if name in known:
            return name, number
    own = [number for op, number in timing.callers if is_op(op)]
    if timing.part == COMMUNICATION:
        return launch.ops[0], None
    return _plain(launch.ops[0]), own[-1] if own else None


def _part(x: Span | Measured) -> str:
    part = x.part if isinstance(x, Measured) else x.price.part
    is_read = x.launch.kind == "sync"
    return COPIES if is_read else EAGER if part == CUSTOM else part


def _steps_in(ours: Sequence[Span], theirs: Sequence[Measured]) -> int:
    """Estimate a trace's steps from the kinds of launch that have one main kernel each."""
    planned = Counter(map(_part, ours))
    seen = Counter(map(_part, theirs))
    ratios = [seen[part] / times for part, times in planned.items() if part != EAGER]
    return max(1, round(statistics.median_low(ratios or [len(theirs) / max(1, len(ours))])))


def _pair_in_any_order(found: Match, key: Callable[[Span | Measured], str]) -> None:
    """A trace may begin at another point of the step, and threads may launch in another order."""
    waiting: dict[str, deque[Measured]] = {}
    for measured in found.only_measured:
        waiting.setdefault(key(measured), deque()).append(measured)
    found.pairs += [
        (x, waiting[key(x)].popleft()) for x in found.only_planned if waiting.get(key(x))
    ]
    _drop_paired(found)


def _pair_by_kind(found: Match) -> None:
    """Pair by kind the kernels whose op is unknown, as in a CUDA graph, and `bmm` run as `mm`."""
    main = [x for x in found.only_measured if not x.launch.is_kernel]
    main = [x for x in main if not (x.has_op and x.part == EAGER)]
    calls = [span for span in found.only_planned if not span.launch.is_kernel]
    for part in dict.fromkeys(map(_part, calls)):
        ours, theirs = ([x for x in side if _part(x) == part] for side in (calls, main))
        found.pairs += zip(ours, theirs, strict=False)  # type: ignore[arg-type]
    _drop_paired(found)


def _drop_paired(found: Match) -> None:
    planned, measured = (Counter(id(pair[side]) for pair in found.pairs) for side in (0, 1))
    found.only_measured = [x for x in found.only_measured if id(x) not in measured]
    left = Counter({id(x): found.steps - planned[id(x)] for x in found.only_planned})
    found.only_planned = [
        x for x in found.only_planned if left.subtract([id(x)]) or left[id(x)] >= 0
    ]
