"""A mix-order reduction's column results are misread, misshapen or never stored.

Defects: the backward of a norm fails at run time if its row count is a sum of terms, and returns a
gradient of the wrong shape or dtype. A gradient that is part of a concatenation is silently never
written.

Cause: the kernel leaves partial sums in a workspace, and one line of Python finishes them. It
pastes sizes into a slice without parentheses, and binds the buffer's name to a new flat tensor,
whatever shape, dtype, strides or place in another buffer was planned for it.

Fix: deliver a mix-order reduction's column results to the buffer that the graph planned for them.

Safe because: the kernel and the sum are stock's. We rewrite the line only where it disagrees with
the plan in a way that some reader can see, and then give that reader just what was planned.

Upstream: pytorch#174379, pytorch#178080, pytorch#193061.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import sympy
import torch
from torch._inductor import config, ir
from torch._inductor.codegen.simd import SIMDScheduling
from torch._inductor.scheduler import OutputNode
from torch._inductor.virtualized import V

from ....common.patches import Patches
from ...compat.protocols import Snode
from ...compat.releases import size_estimate
from ...failures import fired

_FINAL_LINE = re.compile(
    r"(?P<name>\w+)(?P<binding> = |\.copy_\()(?P<workspace>\w+)\[(?P<slice>(?P<table>\d+) \* .*?)\]"
    r"\.view\((?P<shape>.*?)\)\.(?P<op>\w+)\(dim=0(?P<rest>.*)"
)

_misshapen: WeakKeyDictionary[Any, set[str]] = WeakKeyDictionary()
"""For each wrapper, the buffers that are left in the wrong shape since only kernels read them."""


@dataclass(frozen=True)
class _Columns:
    """How a column reduction's loops map to its result."""

    loops: list[sympy.Expr]
    loop_strides: list[sympy.Expr]
    dim_strides: list[sympy.Expr] | None
    """The result's strides by the same measure as the loops', unless they are row-major."""

    def strides_of(self, size: Sequence[sympy.Expr]) -> list[sympy.Expr]:
        return self.dim_strides or list(ir.FlexibleLayout.contiguous_strides(size))

    def run_through(self, size: Sequence[sympy.Expr], order: Iterable[int]) -> bool:
        """Whether the loops visit the elements with the dimensions nested in this order."""
        strides = self.strides_of(size)
        visits = _merged((size[dim], strides[dim]) for dim in order)
        return visits == _merged(zip(self.loops, self.loop_strides, strict=True))


def generate(stock: Callable[..., None], scheduling: SIMDScheduling, *pair: Snode) -> None:
    wrapper = V.graph.wrapper_code
    if "writeline" in vars(wrapper):  # In 2.10 stock calls itself, to put the row reduction first.
        stock(scheduling, *pair)
        return
    write = wrapper.writeline
    nodes = [node for fused in pair for node in fused.get_nodes()]

    seen = set()

    def tables() -> list[_Columns]:
        return [x.fusecheck_columns for x in nodes if hasattr(x, "fusecheck_columns")]

    def write_corrected(line: Any) -> None:
        if isinstance(line, str) and (found := _FINAL_LINE.fullmatch(line)):
            seen.add(int(found["table"]))
            line = _corrected(found, tables()[int(found["table"])]) or line
        write(line)

    with Patches() as patches:
        patches.replace(wrapper, "writeline", write_corrected)
        stock(scheduling, *pair)
    if len(seen) != len(tables()):
        raise ValueError(
            "it cannot find the line that finishes a column sum, which may be wrong: "
            "set triton.mix_order_reduction=False"
        )


def note_columns(node: Snode) -> None:
    body, sizevars = node._body, V.graph.sizevars
    [index] = body.get_write_exprs()
    strides = sizevars.stride_vars(index, body.iter_vars, body.iter_vars)
    # A split reduction's body is rebuilt here, over a row-major result.
    dim_strides = None if node.node._split_size else list(node.node.get_stride())
    vars(node)["fusecheck_columns"] = _Columns(list(body.sizes[0]), list(strides), dim_strides)


def _outermost_first(strides: Sequence[sympy.Expr]) -> list[int]:
    sizevars = V.graph.sizevars
    return sorted(range(len(strides)), key=lambda dim: -size_estimate(sizevars, strides[dim]))


def _merged(loops: Iterable[tuple[sympy.Expr, sympy.Expr]]) -> list[tuple[sympy.Expr, sympy.Expr]]:
    """The loops' sizes and strides, after merging neighbours that act as one loop."""
    simplify, merged = V.graph.sizevars.simplify, list[tuple[sympy.Expr, sympy.Expr]]()
    for size, stride in loops:
        if merged and merged[-1][1] == simplify(size * stride):
            size *= merged.pop()[0]
        if size != 1:
            merged.append((simplify(size), simplify(stride)))
    return merged


def _is_packed(layout: Any, order: Iterable[int]) -> bool:
    loops = _merged((layout.size[dim], layout.stride[dim]) for dim in order)
    return len(loops) < 2 and all(stride == 1 for _, stride in loops)


def _corrected(line: re.Match[str], columns: _Columns) -> str | None:
    """The line that finishes one table of partial results, or None if stock's is right."""
    name, wrapper = line["name"], V.graph.wrapper_code
    if name in V.graph.removed_buffers:
        return None
    buffer = V.graph.get_buffer(name)
    layout = buffer.get_layout()
    dims, in_memory = range(len(layout.size)), _outermost_first(layout.stride)
    is_part = isinstance(buffer.get_output_spec(), ir.NonOwningLayout)
    if line["binding"] == " = ":
        has_shape = _has_shape(line["rest"], layout.size) and _is_packed(layout, dims)
        is_wrong = (
            is_part
            or not (_is_packed(layout, in_memory) and columns.run_through(layout.size, in_memory))
            or (layout.dtype != torch.float and ".to(" not in line["rest"])
            or (not has_shape and _shape_is_seen(buffer))
        )
    else:
        has_shape, is_wrong = True, not columns.run_through(layout.size, dims)
    if not is_wrong and not _slice_is_wrong(line):
        if not has_shape:
            _misshapen.setdefault(wrapper, set()).add(name)
        return None

    fired(__name__)
    table, size = int(line["table"]), "({}) * ({})".format(*_split_shape(line["shape"]))
    result = f"{line['workspace']}[{table} * {size} : {table + 1} * {size}]"
    result += f".view({line['shape']}).{line['op']}(dim=0){_arranged(columns, layout.size)}"
    if is_part or not _is_packed(layout, dims):
        wrapper.codegen_allocation(buffer)
        return f"{name}.copy_({result})"
    if not columns.run_through(layout.size, dims):
        result += ".contiguous()"
    return f"{name} = {result}" + ("" if layout.dtype == torch.float else f".to({layout.dtype})")


def _arranged(columns: _Columns, size: Sequence[sympy.Expr]) -> str:
    """The calls that take the flat result, in the order of the kernel's loops, to its shape."""
    if columns.run_through(size, range(len(size))):
        return f".view({_text(size)})"
    order, loop_order = map(_outermost_first, (columns.strides_of(size), columns.loop_strides))
    in_memory_order = f".view({_text(columns.loops)}).permute({loop_order})"
    undo = [order.index(dim) for dim in range(len(size))]
    return f"{in_memory_order}.reshape({_text([size[dim] for dim in order])}).permute({undo})"


def _has_shape(calls: str, size: Sequence[sympy.Expr]) -> bool:
    """Whether the end of stock's line gives the sum this size."""
    if "keepdim=True" in calls:
        return len(size) == 2 and size[0] == 1
    return ".view(" in calls or len(size) == 1


def _text(sizes: Sequence[sympy.Expr]) -> str:
    return f"[{', '.join(map(V.graph.wrapper_code.codegen_python_sizevar, sizes))}]"


def _outside_parentheses(text: str) -> str:
    """`text` with all that is in parentheses blanked."""
    while (blanked := re.sub(r"\([^()]*\)", lambda x: "_" * len(x[0]), text)) != text:
        text = blanked
    return text


def _split_shape(shape: str) -> tuple[str, str]:
    comma = _outside_parentheses(shape).index(",")
    return shape[:comma], shape[comma + 1 :].strip()


def _slice_is_wrong(line: re.Match[str]) -> bool:
    """Whether an operator in a size binds more loosely than the product that it is pasted into."""
    operators = set(_outside_parentheses(line["slice"]))
    # The first table's factors are 0 and 1, which commute with a division of the row count.
    divides_columns = "/" in _outside_parentheses(_split_shape(line["shape"])[1])
    harmless = "/" if line["table"] == "0" and not divides_columns else ""
    return bool(operators & set("+-/%") - set(harmless))


def _shape_is_seen(buffer: ir.Buffer) -> bool:
    """Whether anything takes the buffer as a tensor. A kernel takes only its address."""
    name = buffer.get_name()
    users = V.graph.scheduler.name_to_buf[name].users
    outputs = (x for x in V.graph.graph_outputs if ir.try_get_name(x) == name)
    return (
        config.triton.cudagraphs  # Graph partitions check the shapes of what they pass on.
        or isinstance(buffer, ir.ExternKernel)
        or any(list(output.get_size()) == list(buffer.get_size()) for output in outputs)
        or any(not isinstance(x.node, OutputNode) and x.node.is_extern() for x in users)
    )


def reuse_in_shape(line: str, wrapper: Any, old: Any, new: Any) -> str:
    """Reshape a misshapen buffer when it is reused, or the new buffer would inherit its shape."""
    misshapen, name = _misshapen.get(wrapper, set()), old.get_name()
    if name in misshapen and line.startswith(f"{new.get_name()} = {name};"):
        if _shape_is_seen(new):
            shaped = f"{name}.as_strided({_text(new.get_size())}, {_text(new.get_stride())})"
            return line.replace(f"= {name};", f"= {shaped};", 1)
        misshapen.add(new.get_name())
    return line
