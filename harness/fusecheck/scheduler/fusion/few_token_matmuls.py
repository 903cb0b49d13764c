"""The matmuls of a decode step take up to twice as long as their weights do to load.

Defect: with few tokens, q, k and v are three calls to cuBLAS, each too small to fill the GPU. The
norm before them, and the activation and the residual after them, each take another launch.

Cause: Inductor leaves a matmul to cuBLAS, which fuses with nothing. Its own templates are only
tried under `max-autotune`, one matmul at a time.

Fix: for up to 64 tokens, a block kernel streams each weight once. Matmuls that read one input share
a launch, and take in the kernels before and after them where the cost model expects a gain. If a
weight has too few columns for the GPU, programs share its inner size. With a dynamic token count
the graph has both forms, and chooses between them in each call.

Safe because: the products are added in float32, in a fixed order and without atomics. A value is
rounded wherever stock would have stored it, and no weight is copied.

Limit: it acts on Hopper GPUs, for weights of bf16, fp16 or fp8 with static sides of 256 or more.
If the tokens are fp8 too, it takes up to 16 of them. A dynamic graph then branches at 16.
It weighs the GPU's time alone. Without CUDA graphs, a shared inner size costs the host a launch.
"""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

import sympy
from torch._inductor import config
from torch._inductor.virtualized import V

from ..blocks.branches import position_of
from ..blocks.dtypes import Unsupported
from ..blocks.kernels import FewTokens, Kernels
from ..blocks.matmul.calls import operands_of
from ..blocks.matmul.plan import candidates
from ..blocks.program import estimate, supposing
from ..compat.nodes import STOCK_COMPOSITES, option, unfused
from ..compat.protocols import Snode
from ..cost.merges import best_of
from .draft import Draft, is_candidate, late_rule

log = logging.getLogger("fusecheck.scheduler")

_MOST_TOKENS = 64
_MOST_TOKENS_IN_FLOAT8 = 16
"""If both factors are fp8, our kernels beat cuBLAS at 16 tokens, and lose to it at 64."""
_TOKENS_OF_A_SERVER = 32
"""The bound for a graph that is compiled on a large batch. A block of 64 would slow small ones."""
_MOST_SIBLINGS, _FARTHEST, _MOST_NODES = 4, 16, 16
_DOUBT = 0.25
"""Most of either side's time goes to the same weights, so the model's errors largely cancel."""


@late_rule
def generate_matmuls(graph: Draft) -> None:
    calls = {node: found for node in graph.nodes if (found := _tokens_and_limit(node))}
    bounds = {node: few for node, found in calls.items() if (few := _when_few(*found))}
    # A graph branches on one condition, which must suit all matmuls with the first one's tokens.
    first = next((calls[node][0] for node in bounds), None)
    alike = (few for node, few in bounds.items() if calls[node][0] == first)
    branch = min(alike, key=lambda few: few.most, default=None)
    for node, (tokens, limit) in calls.items():
        if graph.holder[node.get_nodes()[0].get_name()] is not node:
            continue
        if tokens.is_Integer and tokens <= limit:
            _merge_around(graph, node, None)
        elif branch and (own := bounds.get(node)) and own.covers(branch):
            with supposing({branch.size: branch.most}):
                _merge_around(graph, node, branch)


def _tokens_and_limit(node: Snode) -> tuple[sympy.Expr, int] | None:
    """A matmul's token count, and the most that a block kernel takes."""
    if not (operands := node.is_extern() and operands_of(node)):
        return None
    tokens = V.graph.sizevars.simplify(sympy.sympify(node.node.get_size()[0]))
    is_float8 = operands["x"].get_dtype().itemsize == 1
    return tokens, _MOST_TOKENS_IN_FLOAT8 if is_float8 else _MOST_TOKENS


def _when_few(tokens: sympy.Expr, limit: int) -> FewTokens | None:
    """The bound on which the graph should branch, or None if it should not.

    The token count must be a multiple of an input. A graph that trains on many tokens is left
    alone.
    """
    factor, size = tokens.as_coeff_Mul()
    if position_of(V.graph, size) is None or not _can_branch():
        return None
    usual = estimate(tokens)
    if usual > _MOST_TOKENS and not V.graph.is_inference:
        return None
    block = _TOKENS_OF_A_SERVER if usual > _MOST_TOKENS else max(16, 1 << (usual - 1).bit_length())
    most = min(block, limit) // int(factor)
    return (
        FewTokens(size, most)
        if most >= V.graph.sizevars.shape_env.var_to_range[size].lower
        else None
    )


def _can_branch() -> bool:
    is_subgraph = hasattr(V.graph, "parent")
    return not (is_subgraph or config.memory_planning or option("fx_wrapper", False))


def _merge_around(graph: Draft, first: Snode, few: FewTokens | None) -> None:
    """Merge a matmul with one neighbour after another, as long as each adds to the gain."""
    source = _input_of(first)
    siblings = [x for x in graph.after(first, _FARTHEST) if _input_of(x) == source]
    del siblings[_MOST_SIBLINGS - 1 :]
    parts, (most, best) = [first], _best(graph, [first], few)
    tried = {first}

    def offer(*nodes: Snode) -> bool:
        nonlocal parts, most, best
        tried.update(nodes)
        gain, kernels = _best(graph, more := graph.in_order([*parts, *nodes]), few)
        if is_better := gain > most:
            parts, most, best = more, gain, kernels
        return is_better

    if len(siblings) < 2 or not offer(*siblings):
        for sibling in siblings:
            offer(sibling)
    while neighbour := next((x for x in _neighbours(graph, parts) if x not in tried), None):
        offer(neighbour)
    if best and most > 0:
        graph.merge(parts, best)


def _input_of(node: Snode) -> tuple[object, ...] | None:
    """The buffer and the view of it that a matmul of few tokens multiplies."""
    if not (operands := node.is_extern() and operands_of(node)):
        return None
    layout = operands["x"].get_layout()
    # Two views of a lone token may give it different strides, which no index uses.
    steps = (step for size, step in zip(layout.size, layout.stride, strict=True) if size != 1)
    return operands["x"].get_name(), layout.offset, *layout.size, *steps


def _neighbours(graph: Draft, parts: Sequence[Snode]) -> Iterator[Snode]:
    """The kernels that follow the matmuls, and then those whose results only `parts` read."""
    calls = {part.get_name() for part in parts if part.is_extern()}
    results = (
        x
        for part in parts
        if part.is_extern() or calls & part.ancestors
        for x in part.get_buffer_names()
    )
    yield from (x for x in graph.readers(results) if not x.is_reduction())
    for call in (part for part in parts if part.is_extern()):
        for name in (dep.name for dep in call.read_writes.reads):
            buffer = graph.scheduler.name_to_buf.get(name)
            producer = graph.holder.get(buffer.defining_op.get_name()) if buffer else None
            if producer and is_candidate(producer) and graph.distance(producer, call) <= _FARTHEST:
                yield producer


def _best(
    graph: Draft, parts: Sequence[Snode], few: FewTokens | None
) -> tuple[float, Kernels | None]:
    try:
        if len(nodes := unfused(parts)) > _MOST_NODES or graph.ends_stocks_sum(parts):
            raise Unsupported("too many nodes, or the end of stock's sum")
        if graph.between(parts) is None:
            raise Unsupported("something else must run in between")
        if few and any(type(part).__name__ in STOCK_COMPOSITES for part in parts):
            raise Unsupported("stock generates this kernel in a way of its own")
        return best_of([replace(x, only_for=few) for x in candidates(nodes)], parts, _DOUBT)
    except Unsupported as obstacle:
        log.debug("%s stay apart: %s", [part.get_name() for part in parts], obstacle)
        return float("-inf"), None
