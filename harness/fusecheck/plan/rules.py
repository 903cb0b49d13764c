"""What the rules about whole models need to know: where a layer is, and what hides a collective."""

import re
from collections.abc import Iterator
from itertools import pairwise

from .dataflow import plain_name
from .launch import Launch
from .model import Graph

_GATHER = re.compile(r"all_?gather")
_REDUCE = re.compile(r"reduce_?scatter|all_?reduce")
_COPIES = ("cat", "clone", "copy", "constant_pad_nd", "inductor_force_stride_order")
"""These ops surround a collective over a later dimension. It still counts as next to its matmul."""


def has_word(launch: Launch, word: str) -> bool:
    """Whether an op of the launch has `word` as a whole word.

    `attention` is in `_scaled_dot_product_flash_attention`, but `mm` is not in `bmm`.
    """
    return any(f"_{plain_name(word)}_" in f"_{plain_name(op)}_" for op in launch.ops)


def layers(graph: Graph, marker: str) -> list[list[Launch]]:
    """Cut a graph into layers at each launch with `marker`.

    With one such launch, it is one layer.
    """
    marks = [at for at, launch in enumerate(graph.launches) if has_word(launch, marker)]
    if len(marks) == 1:
        return [graph.launches]
    return [graph.launches[start:end] for start, end in pairwise(marks)]


def collectives_at_matmuls(graph: Graph) -> Iterator[tuple[Launch, Launch]]:
    """Each gather with a matmul that it feeds, and each reduction with one that feeds it.

    A fused op, which overlaps the two, is paired with itself.
    """
    homes = {op: launch for launch in graph.launches for op in launch.computes}

    def producers(launch: Launch) -> Iterator[Launch]:
        ops = [source for op in launch.computes for source in graph.dataflow[op].inputs]
        seen = set(ops)
        for op in ops:
            if graph.dataflow[op].names[0] in _COPIES:
                ops += (earlier for earlier in graph.dataflow[op].inputs if earlier not in seen)
                seen.update(graph.dataflow[op].inputs)
            elif homes[op] is not launch:
                yield homes[op]

    def is_bare(launch: Launch, name: re.Pattern[str]) -> bool:
        named = launch.kind == "collective" and name.search(launch.ops[0])
        return bool(named) and not launch.is_matmul

    for launch in graph.launches:
        if launch.is_matmul:
            if launch.kind == "collective":
                yield launch, launch
            yield from ((other, launch) for other in producers(launch) if is_bare(other, _GATHER))
        elif is_bare(launch, _REDUCE):
            yield from ((launch, other) for other in producers(launch) if other.is_matmul)
