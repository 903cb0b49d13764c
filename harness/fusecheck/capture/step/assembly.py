"""From a stretch of the tape to a Step."""

import bisect
import itertools
from collections.abc import Hashable, Sequence

from ...common.text import count
from ...plan.launch import SYNCS, Launch
from ...plan.step import Event, Inputs, Memory, Step
from ..memory.ledger import Movement
from ..memory.peak import memory_of
from .tape import DEFAULT_STREAM, Entry, Ran, Tape


def step_of(tape: Tape, start: int, end: int, found_by: str) -> Step:
    """`start` and `end` are positions on the tape."""
    entries = tape.entries[max(0, start - tape.first) : max(0, end - tape.first)]
    launched = [x for x in entries if isinstance(x.what, Ran)]
    # Some programs train in evaluation mode, and then the mode tells nothing.
    has_modes = found_by == "optimiser" and not any(
        x.is_evaluation and isinstance(x.what, Ran) and x.what.is_in_backward for x in launched
    )
    has_modes = has_modes and not all(x.is_evaluation for x in launched)
    runs = [
        x.what for x in entries if isinstance(x.what, Ran) and not (has_modes and x.is_evaluation)
    ]
    evaluated = len(launched) - len(runs)
    runs = [run for run in runs if not _makes_state(run)]
    step = _with_streams(runs)
    step.found_by, step.memory = found_by, _memory(tape, entries, runs, end, has_modes)
    step.inputs, step.host_ops = _inputs(runs), sum(run.host_ops for run in runs)
    step.left_out = [f"{count(evaluated, 'launch', 'launches')} of evaluation"] * bool(evaluated)
    step.unseen = list(tape.unseen)
    if tape.is_cut and start <= tape.first:
        step.unseen.append("the start of a step that is too long to keep")
    step.is_partial = bool(step.unseen)
    custom = {x.ops[0] for x in step.eager_launches() if x.name and not x.group}
    step.unseen += (f"the kernels inside the custom op {op}" for op in sorted(custom))
    return step


def _inputs(runs: Sequence[Ran]) -> Inputs:
    """Count a step's inputs. A tensor that it only fills, such as a mask, counts too."""
    elements = [x.size // x.width for x in {buffer for run in runs for buffer in run.inputs}]
    return Inputs(sum(size > 1 for size in elements), sum(size for size in elements if size > 1))


def _makes_state(run: Ran) -> bool:
    """Whether it fills a tensor that the optimiser makes in its first step."""
    is_factory = isinstance(run.what, Launch) and run.what.ops[0].startswith(("zeros", "full"))
    return is_factory and any(buffer.is_lasting for buffer in run.made)


def _memory(
    tape: Tape, entries: Sequence[Entry], runs: Sequence[Ran], end: int, has_modes: bool
) -> Memory | None:
    if tape.ledger.allocator is None:
        return None
    at_end = set(tape.ledger.live)
    for later in reversed(tape.entries[max(0, end - tape.first) :]):
        if isinstance(later.what, Movement):
            (at_end.add if later.what.is_free else at_end.discard)(later.what.allocation)
    movements = [
        (x.what, not (has_modes and x.is_evaluation))
        for x in entries
        if isinstance(x.what, Movement)
    ]
    kept = set(runs)
    made = itertools.accumulate(isinstance(x.what, Ran) and x.what in kept for x in entries)
    positions = [int(n) for n, x in zip(made, entries, strict=True) if isinstance(x.what, Movement)]
    return memory_of(movements, positions, at_end, tape.ledger.allocator.capacity)


def _with_streams(runs: Sequence[Ran]) -> Step:
    numbers: dict[Hashable, int] = {DEFAULT_STREAM: 0}
    streams = [numbers.setdefault(run.stream, len(numbers)) for run in runs]
    positions = {run.number: at for at, run in enumerate(runs)}
    waits = [
        [positions[x] for x in run.waits_for if x in positions and streams[positions[x]] != stream]
        for run, stream in zip(runs, streams, strict=True)
    ]
    overlapped = _overlapped(runs, streams, waits) if len(numbers) > 1 else set()
    step = Step.of(
        Event(None, run.what, stream, at in overlapped, dict(run.sizes), run.is_replayed)
        if isinstance(run.what, int)
        else Event(run.what, None, stream, at in overlapped)
        for at, (run, stream) in enumerate(zip(runs, streams, strict=True))
    )
    step.waits = [[at, earlier] for at, awaited in enumerate(waits) for earlier in awaited]
    return step


def _overlapped(runs: Sequence[Ran], streams: Sequence[int], waits: list[list[int]]) -> set[int]:
    """The collectives, copies and side streams' heavy launches that have heavy ones beside them."""
    ended = _ended_before(runs, streams, waits)
    heavy: dict[int, list[int]] = {}
    for at, run in enumerate(runs):
        if isinstance(run.what, int) or run.what.is_heavy:
            heavy.setdefault(streams[at], []).append(at)

    on_side_streams = {at for stream, found in heavy.items() if stream for at in found}

    def runs_beside(at: int, stream: int) -> bool:
        split = bisect.bisect(heavy[stream], at)
        before, after = heavy[stream][split - 1 : split], heavy[stream][split : split + 1]
        return any(ended[at].get(stream, -1) < x for x in before) or any(
            ended[x].get(streams[at], -1) < at for x in after
        )

    return {
        at
        for at, run in enumerate(runs)
        if getattr(run.what, "kind", "") in ("collective", "copy") or at in on_side_streams
        if any(runs_beside(at, stream) for stream in heavy if stream != streams[at])
    }


def _ended_before(
    runs: Sequence[Ran], streams: Sequence[int], waits: list[list[int]]
) -> list[dict[int, int]]:
    """For each launch, the last one on each stream that is sure to have ended by its own end."""
    ended: list[dict[int, int]] = []
    latest: dict[int, int] = {}
    synced: list[int] = []
    for at, (run, stream) in enumerate(zip(runs, streams, strict=True)):
        is_everywhere = isinstance(run.what, Launch) and run.what.ops == ["synchronize"]
        own = [x for other, x in latest.items() if other == stream or is_everywhere]
        known = {stream: at}
        for earlier in (*own, *synced, *waits[at]):
            known |= {other: max(x, known.get(other, x)) for other, x in ended[earlier].items()}
        ended.append(known)
        latest[stream] = at
        if isinstance(run.what, Launch) and SYNCS in run.what.traits:
            synced = [at]
    return ended
