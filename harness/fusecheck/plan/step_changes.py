"""What changed in a step's memory, and in the conditions under which its graphs run."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from ..common.text import count, megabytes
from .change import HOST, Cause, Change, by_price, by_rule, verdict_of
from .lines import text_of
from .memory import NOISE, held_at_peak, peak_text
from .model import Graph
from .step import Memory, Step

_LETTER = re.compile(r"\b(?!x\b)([a-z])\1*\b")
_HOLDERS_NAMED = 2


def memory_changes(old: Step, new: Step) -> Iterator[Change]:
    if old.memory and new.memory:
        for change in _memory_changes(old.memory, new.memory):
            change.causes = _holders(old.memory, new.memory)
            yield change


def _memory_changes(old: Memory, new: Memory) -> Iterator[Change]:
    """Judge the memory by the tensors' bytes.

    A golden file holds no more, and the allocator's rounding is not the program's fault.
    """
    is_measured = old.peak_bytes and new.peak_bytes
    peaks = (x.peak_bytes if is_measured else x.tensor_bytes for x in (old, new))
    amounts = "peak memory: {} -> {}".format(*map(megabytes, peaks))
    if old.fits and not new.fits:
        details = [*[f"it needs {peak_text(new)}"] * bool(new.capacity), *held_at_peak(new)]
        yield by_rule("fit", f"the step does not fit; {amounts}", details)
    elif new.fits and not old.fits:
        yield Change("improvement", f"the step now fits; {amounts}", rule="fit")
    else:
        yield from peak_change(old.tensor_bytes, new.tensor_bytes, amounts, held_at_peak(new, 3))


def _holders(old: Memory, new: Memory) -> list[Cause]:
    """The lines whose share of the peak has moved the most, in the way that the peak has."""
    if not (old.by_line and new.by_line):
        return []
    sign = 1 if new.tensor_bytes > old.tensor_bytes else -1
    moved, names = Counter[str](), dict[str, str | None]()
    for memory, factor in ((old, -sign), (new, sign)):
        for held in memory.by_line:
            moved[key := text_of(held.source) or held.kind] += factor * held.bytes
            names[key] = held.source
    causes, least = [], abs(new.tensor_bytes - old.tensor_bytes) / 5
    for key, size in (x for x in moved.most_common(_HOLDERS_NAMED) if x[1] > least):
        amount = f"{megabytes(size)} {'more' if sign > 0 else 'less'} at the peak"
        if source := names[key]:
            causes.append(Cause(f"because: this line holds {amount}", (source,)))
        else:
            causes.append(Cause(f"because: {key} take {amount}"))
    return causes


def peak_change(was: int, now: int, summary: str, alive: list[str]) -> Iterator[Change]:
    if abs(now - was) > NOISE * was:
        yield Change(verdict_of(now - was), summary, alive * (now > was), rule="peak")


def condition_changes(olds: Sequence[Graph], news: Sequence[Graph]) -> Iterator[Change]:
    """Whether CUDA graphs take these graphs, and which sizes they serve."""
    for change in _cuda_graph_changes(olds, news):
        known = {x.not_in_cuda_graphs for x in olds}
        reasons = dict.fromkeys(x.not_in_cuda_graphs for x in news)
        change.causes = [Cause(f"because: {x}") for x in reasons if x and x not in known]
        change.delays = HOST
        yield change
    yield from _size_changes(olds, news)


def _cuda_graph_changes(olds: Sequence[Graph], news: Sequence[Graph]) -> Iterator[Change]:
    was, now = (_cuda_graphs(graphs) for graphs in (olds, news))
    if was[0] != now[0]:
        summary = f"CUDA graphs {'now' if now[0] else 'no longer'} take the {news[0].phase} graph"
        yield by_price(summary, leaning=-1) if now[0] else by_rule("eager", summary)
    elif was[0] and was != now and len(olds) == len(news):
        pieces = f"{count(now[1], 'piece')}, not {was[1]}"
        summary = f"CUDA graphs take {'part of ' * now[2]}the {news[0].phase} graph, in {pieces}"
        yield by_price(summary, leaning=1 if now > was else -1)


def _size_changes(olds: Sequence[Graph], news: Sequence[Graph]) -> Iterator[Change]:
    before, after = ({x for graph in graphs for x in graph.guards} for graphs in (olds, news))
    if added := sorted(after - before):
        # Bounds that keep an index within 32 bits move with every size.
        is_narrower = {*map(_without_bound, after)} - {*map(_without_bound, before)}
        summary = f"the {news[0].phase} graph now serves only sizes with {' and '.join(added)}"
        yield by_rule("static size", summary) if is_narrower else by_price(summary)
    elif dropped := sorted(before - after):
        yield by_price(f"the {news[0].phase} graph no longer needs {' and '.join(dropped)}")
    (letters, ops), (kept, new_ops) = map(_letters_and_ops, (olds, news))
    # A size may also go with the op whose data it followed, or be split among several graphs.
    if len(kept) < len(letters) and ops <= new_ops and len(olds) <= len(news):
        summary = (
            f"the {news[0].phase} graph has {count(len(kept), 'dynamic size')}, not {len(letters)}"
        )
        yield by_rule("static size", summary, ["each new size now compiles it again"])


def _letters_and_ops(graphs: Sequence[Graph]) -> tuple[set[str], set[str]]:
    launches = [launch for graph in graphs for launch in graph.launches]
    operands = (x.size for launch in launches for x in launch.operands)
    sizes = " ".join({*operands, *(launch.size for launch in launches)})
    calls = {op for launch in launches if not launch.is_kernel for op in launch.ops}
    return set(_LETTER.findall(sizes)), calls


def _cuda_graphs(graphs: Sequence[Graph]) -> tuple[bool, int, bool]:
    """Whether CUDA graphs take all graphs, in how many pieces, and whether they leave any out."""
    pieces = [graph.cuda_graphs for graph in graphs]
    return all(pieces), sum(pieces), any(graph.not_in_cuda_graphs for graph in graphs)


def _without_bound(guard: str) -> str:
    size, is_bounded, bound = guard.partition(" <= ")
    return size if is_bounded and bound.isdigit() and int(bound) >= 1 << 13 else guard
