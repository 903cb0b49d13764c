"""The bytes that a launch moves. Inductor's estimate varies by release and skips unbacked sizes."""

import ast
import math
from collections import Counter
from collections.abc import Iterator
from typing import Any

import sympy
from torch._inductor import ir
from torch._inductor.dependencies import MemoryDep, WeakDep
from torch._inductor.virtualized import V
from torch.utils._pytree import tree_leaves

from ..outputcode.arithmetic import evaluate
from .schedule import ScheduledLaunch
from .sizes import Sizes


def bytes_moved(step: ScheduledLaunch, sizes: Sizes) -> int:
    if step.finishes is not None:
        return _partial_bytes(step.finishes.partials[0], sizes)
    if step.kind in ("extern", "collective"):
        operation = step.nodes[0].node
        tensors = [*tree_leaves(operation.inputs), *results(step)]
        return sum(sizes.bytes_of(tensor) for tensor in tensors)
    produced = {name for node in step.nodes for name in node.get_buffer_names()}
    reads = {dep: node for node in step.nodes for dep in node.read_writes.reads}
    writes = {dep: node for node in step.nodes for dep in node.read_writes.writes}
    # A mutation is recorded as a whole-buffer read of its target too, which is only an ordering.
    mutated = {
        name for node in step.nodes for out in node.get_outputs() for name in out.get_mutations()
    }
    reads = {
        dep: node
        for dep, node in reads.items()
        if dep.name not in produced and (isinstance(dep, MemoryDep) or dep.name not in mutated)
    }
    writes = {
        dep: node for dep, node in writes.items() if dep.name not in step.graph.removed_buffers
    }
    partials = sum(_partial_bytes(shape, sizes) for shape in step.partials)
    return _distinct_bytes(reads, sizes) + _distinct_bytes(writes, sizes) + partials


def _partial_bytes(shape: str, sizes: Sizes) -> int:
    dimensions = getattr(ast.parse(shape, mode="eval").body, "elts", ())
    return 4 * math.prod(evaluate(size, sizes.symbols) or 0 for size in dimensions)  # float32


def results(step: ScheduledLaunch) -> Iterator[Any]:
    """The tensors that a call returns or overwrites."""
    for output in step.nodes[0].get_outputs():
        if isinstance(output.node.get_output_spec(), ir.Layout):
            yield output.node
        elif isinstance(output.node.get_output_spec(), ir.MultiOutputLayout):
            users = dict.fromkeys(user.node for user in output.users)
            parts = (getattr(user, "node", None) for user in users)
            yield from (part for part in parts if isinstance(part, ir.MultiOutput))
        else:
            yield from map(step.graph.get_buffer, output.get_mutations())


def access_bytes(dep: Any, node: Any, sizes: Sizes) -> int:
    """The bytes that one read or write of a kernel touches."""
    whole = _buffer_bytes(dep.name, node, sizes)
    if not isinstance(dep, MemoryDep):
        return whole
    loops = (size for sizes in node.get_ranges() for size in sizes)
    elements = sympy.prod(loops) if dep.is_indirect() else dep.get_numel()
    return min(whole, sizes.number(elements) * V.graph.get_dtype(dep.name).itemsize)


def _distinct_bytes(accesses: dict[Any, Any], sizes: Sizes) -> int:
    touched: Counter[str] = Counter()
    seen = set()
    for dep, node in accesses.items():
        # The same slice reads as `8192*i + j` in a reduction and as `i` in a flat loop.
        key = (dep.name, dep.get_offset(), dep.get_numel()) if isinstance(dep, MemoryDep) else dep
        if not isinstance(dep, WeakDep) and key not in seen:
            seen.add(key)
            total = touched[dep.name] + access_bytes(dep, node, sizes)
            touched[dep.name] = min(total, _buffer_bytes(dep.name, node, sizes))
    return sum(touched.values())


def _buffer_bytes(name: str, node: Any, sizes: Sizes) -> int:
    name = node.scheduler.mutation_real_name.get(name, name)
    return sizes.bytes_of(V.graph.try_get_buffer(name))
