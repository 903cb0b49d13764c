"""What changed in a step beside its graphs' launches and the amount of its eager work."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from ..common.text import count, megabytes, short_source
from .change import Change, by_price, by_rule, verdict_of
from .launch import Launch
from .memory import NOISE, held_at_peak, peak_text
from .model import Graph
from .outline import beyond
from .regroupings import detail_changes
from .step import Memory, Step

_LETTER = re.compile(r"\b(?!x\b)([a-z])\1*\b")


def step_changes(old: Step, new: Step) -> Iterator[Change]:
    if old.memory and new.memory:
        yield from _memory_changes(old.memory, new.memory)
    yield from _launch_changes(*([*step.eager_launches(), *step.further] for step in (old, new)))
    yield from _overlap_changes(old, new)


def _memory_changes(old: Memory, new: Memory) -> Iterator[Change]:
    """Tensors decide, since a golden file holds no more, and rounding is no program's fault."""
    is_measured = old.peak_bytes and new.peak_bytes
    peaks = (x.peak_bytes if is_measured else x.tensor_bytes for x in (old, new))
    amounts = "peak memory: {} -> {}".format(*map(megabytes, peaks))
    if old.fits and not new.fits:
        details = [*[f"it needs {peak_text(new)}"] * bool(new.capacity), *held_at_peak(new)]
        yield by_rule("fit", f"the step does not fit; {amounts}", details)
    elif new.fits and not old.fits:
        yield Change("improvement", f"the step now fits; {amounts}", rule="fit")
    else:
        yield from peak_change(old.tensor_bytes, new.tensor_bytes, amounts, held_at_peak(new))


def peak_change(was: int, now: int, summary: str, alive: list[str]) -> Iterator[Change]:
    if abs(now - was) > NOISE * was:
        yield Change(verdict_of(now - was), summary, alive * (now > was), rule="peak")


def _launch_changes(old: Sequence[Launch], new: Sequence[Launch]) -> Iterator[Change]:
    """Each launch that went is set beside one of the same op and size that came."""
    come: dict[tuple[str, ...], list[Launch]] = {}
    for launch in reversed(beyond(old, [new])):
        come.setdefault((launch.kind, launch.size, *launch.ops), []).append(launch)
    for launch in beyond(new, [old]):
        if successors := come.get((launch.kind, launch.size, *launch.ops)):
            for change in detail_changes(launch, successor := successors.pop()):
                change.details += [short_source(successor.source)] if successor.source else []
                yield change


def _overlap_changes(old: Step, new: Step) -> Iterator[Change]:
    was, now = (
        Counter((x.launch.ops[0] if x.launch else "a graph", x.overlapped) for x in step.in_order())
        for step in (old, new)
    )
    for op in dict.fromkeys(op for op, _ in now):
        lost = min(was[op, True] - now[op, True], now[op, False] - was[op, False])
        gained = min(now[op, True] - was[op, True], was[op, False] - now[op, False])
        if (times := max(lost, gained)) > 0:
            what = f"{count(times, 'call')} of {op} {'lost' if lost > 0 else 'gained'} overlap"
            exposed = (x.launch for x in new.events if x.launch and not x.overlapped and lost > 0)
            lines = dict.fromkeys(x.source for x in exposed if x.ops[0] == op)
            sources = [*map(short_source, filter(None, lines))][:3]
            yield by_price(what, sources, leaning=1 if lost > 0 else -1)


def condition_changes(olds: Sequence[Graph], news: Sequence[Graph]) -> Iterator[Change]:
    """Whether CUDA graphs take these graphs, and which sizes they serve."""
    was, now = (_cuda_graphs(graphs) for graphs in (olds, news))
    reasons = [
        *dict.fromkeys(f"because: {x.not_in_cuda_graphs}" for x in news if x.not_in_cuda_graphs)
    ]
    if was[0] != now[0]:
        summary = f"CUDA graphs {'now' if now[0] else 'no longer'} take the {news[0].phase} graph"
        yield by_price(summary, leaning=-1) if now[0] else by_rule("eager", summary, reasons)
    elif was[0] and was != now and len(olds) == len(news):
        pieces = f"{count(now[1], 'piece')}, not {was[1]}"
        summary = f"CUDA graphs take {'part of ' * now[2]}a {news[0].phase} graph, in {pieces}"
        yield by_price(summary, reasons, leaning=1 if now > was else -1)
    before, after = ({x for graph in graphs for x in graph.guards} for graphs in (olds, news))
    if added := sorted(after - before):
        # Bounds that keep an index within 32 bits move with every size.
        is_narrower = {*map(_without_bound, after)} - {*map(_without_bound, before)}
        summary = f"a {news[0].phase} graph now serves only sizes with {' and '.join(added)}"
        yield by_rule("static size", summary) if is_narrower else by_price(summary)
    elif dropped := sorted(before - after):
        yield by_price(f"a {news[0].phase} graph no longer needs {' and '.join(dropped)}")
    (letters, ops), (kept, new_ops) = map(_letters_and_ops, (olds, news))
    # A size may also go with the op whose data it followed, or be split among several graphs.
    if len(kept) < len(letters) and ops <= new_ops and len(olds) <= len(news):
        summary = (
            f"a {news[0].phase} graph has {count(len(kept), 'dynamic size')}, not {len(letters)}"
        )
        yield by_rule("static size", summary, ["each new size now compiles it again"])


def _letters_and_ops(graphs: Sequence[Graph]) -> tuple[set[str], set[str]]:
    launches = [launch for graph in graphs for launch in graph.launches]
    operands = (x.size for launch in launches for x in launch.operands)
    sizes = " ".join({*operands, *(launch.size for launch in launches)})
    calls = {op for launch in launches if not launch.is_kernel for op in launch.ops}
    return set(_LETTER.findall(sizes)), calls


def _cuda_graphs(graphs: Sequence[Graph]) -> tuple[bool, int, bool]:
    """Whether they take all of the graphs, in how many pieces, and whether they leave any out."""
    pieces = [graph.cuda_graphs for graph in graphs]
    return all(pieces), sum(pieces), any(graph.not_in_cuda_graphs for graph in graphs)


def _without_bound(guard: str) -> str:
    size, is_bounded, bound = guard.partition(" <= ")
    return size if is_bounded and bound.isdigit() and int(bound) >= 1 << 13 else guard
