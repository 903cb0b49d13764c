"""From a profiler's trace, or a folder with one for each rank, to a Plan with measured times."""

import bisect
import re
import statistics
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO

from ..common.errors import UsageError
from ..common.files import open_text
from ..common.text import count
from ..plan import Launch, Plan, RankPlan
from ..plan.step import Event, Profile, Step, Timing
from .kernels import kind_of, op_of, part_of
from .trace import SIZE_LIMIT, Kernel, Trace, read_trace

MARKED, UNMARKED = "the profiler's marks", "whole trace"
_START = re.compile(r'\s*\{.*?"(traceEvents|schemaVersion|deviceProperties)"\s*:', re.DOTALL)
_LOOKED_AT, _PIECE = 1 << 12, 1 << 24


def begins_a_trace(text: str) -> bool:
    """A log may begin with JSON too, but then each of its records has a line."""
    first, _, rest = text[:_LOOKED_AT].strip().partition("\n")
    return bool(_START.match(text[:_LOOKED_AT])) and not (rest and first.rstrip().endswith("}"))


def pieces_of(text: IO[str]) -> Iterator[str]:
    return iter(lambda: text.read(_PIECE), "")


def traces_in(folder: Path) -> list[Path]:
    """The traces in a folder. Of torchtitan's folders for each step, only the last counts."""
    found: dict[Path, list[Path]] = {}
    for file in sorted((*folder.rglob("*.json"), *folder.rglob("*.json.gz"))):
        if file.is_file() and not file.name.startswith(".") and _is_trace(file):
            found.setdefault(file.parent, []).append(file)
    numbered = [x for x in found if re.fullmatch(r"iteration_\d+", x.name)]
    if len(numbered) == len(found) > 1:
        return found[max(numbered, key=lambda x: int(x.name.partition("_")[2]))]
    return [file for files in found.values() for file in files]


def _is_trace(file: Path) -> bool:
    try:
        with open_text(file) as text:
            start = text.read(_LOOKED_AT)
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"cannot read {file}: {error}") from None
    # A rank that was killed before it could write must not go unnoticed.
    return begins_a_trace(start) or (not start.strip() and "trace" in file.name)


def import_folder(folder: Path, files: Sequence[Path]) -> Plan:
    ranks: dict[int, tuple[Path, RankPlan, list[str]]] = {}
    for file in files:
        with open_text(file) as text:
            trace = read_trace(file, _whole(file, pieces_of(text)))
        named = re.search(r"rank\D?(\d+)", file.name)
        number = trace.rank if trace.rank is not None else int(named[1]) if named else 0
        if number in ranks:
            both = f"{ranks[number][0].name} and {file.name}"
            raise UsageError(f"{folder} has two traces of rank {number}, {both}: name one of them")
        ranks[number] = file, *_rank(trace, number)
    found = [ranks[number][1:] for number in sorted(ranks)]
    return _plan(
        folder, trace, [rank for rank, _ in found], [x for _, notes in found for x in notes]
    )


def import_trace(path: Path, pieces: Iterable[str]) -> Plan:
    trace = read_trace(path, _whole(path, pieces))
    rank, notes = _rank(trace, trace.rank or 0)
    return _plan(path, trace, [rank], notes)


def _whole(path: Path, pieces: Iterable[str]) -> str:
    kept, size = [], 0
    try:
        for piece in pieces:
            if max(path.stat().st_size, size := size + len(piece)) > SIZE_LIMIT:
                limit = f"over the limit of {SIZE_LIMIT >> 30} GiB"
                raise UsageError(
                    f"the trace {path} is {limit}: profile fewer steps, without stacks"
                )
            kept.append(piece)
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"the trace {path} is cut short or damaged: {error}") from None
    return "".join(kept)


def _plan(path: Path, trace: Trace, ranks: list[RankPlan], notes: list[str]) -> Plan:
    size = max(trace.world_size, ranks[-1].rank + 1)
    return Plan(
        str(path),
        "unknown",
        "profile",
        trace.gpu,
        "unknown",
        size,
        ranks,
        notes=[*dict.fromkeys(notes)],
    )


def _rank(trace: Trace, number: int) -> tuple[RankPlan, list[str]]:
    kernels, microseconds, steps = _typical_step(trace)
    streams = Counter(kernel.stream for kernel in kernels).most_common()
    numbers, began = {stream: at for at, (stream, _) in enumerate(streams)}, kernels[0].issued
    launches: dict[tuple[str, str, str], Launch] = {}
    events, timings = [], []
    for kernel in kernels:
        ops = [op for op, _ in kernel.callers]
        part = part_of(kernel.name, ops)
        key = kind_of(kernel.name, part), op_of(kernel.name, part, ops), kernel.name
        if key not in launches:
            launches[key] = Launch(key[0], [key[1]], 0, "?", kernel.name)
        events.append(Event(launches[key], stream=numbers[kernel.stream]))
        issued, start, end = (
            round(x - began, 3) for x in (kernel.issued, kernel.start, kernel.end)
        )
        timings.append(Timing(issued, start, end, part, kernel.callers))
    step = Step.of(events)
    step.profile, step.found_by = Profile(microseconds, timings), MARKED if steps else UNMARKED
    note = f"this is a typical one of the {count(steps, 'step')} in the trace" * (steps > 1)
    note += "the trace marks no steps, so all of it counts as one" * (not steps)
    return RankPlan(number, [], step=step), [note] * bool(note)


def _typical_step(trace: Trace) -> tuple[list[Kernel], float, int]:
    """Of the steps with the most common number of kernels, that with the median time."""
    by_mark: dict[int, list[Kernel]] = {}
    for kernel in trace.kernels:
        by_mark.setdefault(bisect.bisect(trace.steps, kernel.issued), []).append(kernel)
    steps = [kernels for mark, kernels in by_mark.items() if mark] or [trace.kernels]
    starts = [min(kernel.start for kernel in kernels) for kernels in steps]
    ends = [*starts[1:], max(kernel.end for kernel in steps[-1])]
    usual = max(statistics.multimode(map(len, steps)))
    timed = sorted(
        (round(end - start, 3), at)
        for at, (start, end) in enumerate(zip(starts, ends, strict=True))
        if len(steps[at]) == usual
    )
    microseconds, at = timed[len(timed) // 2]
    return steps[at], microseconds, len(steps) * (max(by_mark) > 0)
