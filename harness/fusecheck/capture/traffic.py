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


def bytes_moved(step: ScheduledLaunch, sizes: Sizes) -> tuple[int, int]:
    """A launch's traffic, and the untouched rest of the buffers whose slices it writes."""
    if step.finishes is not None:
        return partial_bytes(step.finishes.partials[0], sizes), 0
    if step.kind in ("extern", "collective"):
        return _bytes_of_call(step, sizes)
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
    partials = sum(partial_bytes(shape, sizes) for shape in step.partials)
    # After an earlier write to another slice, that ordering has the earlier write's name.
    real = step.nodes[0].scheduler.mutation_real_name if step.nodes else {}
    targets = {real.get(name, name) for name in mutated}
    loads = {
        dep: node
        for dep, node in reads.items()
        if isinstance(dep, MemoryDep) or real.get(dep.name, dep.name) not in targets
    }
    read = _distinct_bytes(loads, sizes)
    untouched = _distinct_bytes(reads, sizes) - read if len(loads) < len(reads) else 0
    return read + _distinct_bytes(writes, sizes) + partials, untouched


def _bytes_of_call(step: ScheduledLaunch, sizes: Sizes) -> tuple[int, int]:
    arguments = tree_leaves(step.nodes[0].node.inputs)
    mutated = {name for output in step.nodes[0].get_outputs() for name in output.get_mutations()}
    moved, untouched = sum(map(sizes.bytes_of, arguments)), 0
    for result in results(step):
        written = whole = sizes.bytes_of(result)
        if whole and (name := result.get_name()) in mutated:
            views = (x for x in arguments if sizes.bytes_of(x) and x.get_name() == name)
            written = min(whole, sum(map(sizes.bytes_of, views)) or whole)
        moved, untouched = moved + written, untouched + whole - written
    return moved, untouched


def partial_bytes(shape: str, sizes: Sizes) -> int:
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
