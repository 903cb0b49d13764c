"""What decides the speed of a graph's launch, beside its ops and its bytes."""

import ast
import re
from collections.abc import Sequence
from typing import Any

from torch._inductor import config, ir
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ..costs.model import class_of
from ..outputcode.walk import Call
from ..plan.launch import ATOMICS, NO_KERNEL, SYNCS, UNALIGNED, Launch, Operand
from .arguments import MOST_OPERANDS, describe_call, is_unaligned, layout_of, waits_for_data
from .dtypes import dtype_names
from .schedule import ScheduledLaunch
from .sizes import Sizes

_INSTRUCTIONS = {"free": 0, "cast": 0, "index_div": 0, "across_warps": 0, "division": 4}
_INSTRUCTIONS |= {"special": 12, "trigonometry": 20, "integer_division": 12, "random": 30}
"""The instructions for each class of op, if not 1. They are not fitted: golden files hold them."""
_SIGNATURE = re.compile(r"'signature': (\{.*?\})")
_DIVISIBLE = re.compile(r"\((\d+),\): \[\['tt.divisibility', 16\]")
_TILE = re.compile(r"^ *(BLOCK_\w+|num_stages|num_warps) ?(?:: tl.constexpr )?= ?(\d+),?$", re.M)
_VIEWS_THAT_MAY_COPY = "reshape", "contiguous", "to"


def add_traits(launch: Launch, step: ScheduledLaunch, sizes: Sizes) -> None:
    """Add the traits to a launch that already has its code and its work."""
    if launch.is_kernel or "@triton.jit" in launch.code:
        _add_kernels_traits(launch)
    if launch.kind == "extern" and step.nodes:
        _add_calls_traits(launch, step, sizes)
    elif launch.kind == "template" or (launch.kind == "collective" and launch.is_matmul):
        _add_operands(launch, step, sizes)


def _add_kernels_traits(launch: Launch) -> None:
    launch.add_trait(ATOMICS, "tl.atomic_" in launch.code)
    if signature := _SIGNATURE.search(launch.code):
        kinds = ast.literal_eval(signature[1]).values()
        pointers = {str(at) for at, kind in enumerate(kinds) if str(kind).startswith("*")}
        launch.add_trait(UNALIGNED, pointers - set(_DIVISIBLE.findall(launch.code)))
    # Under autotuning the tiles follow a timing, on which no Plan may depend.
    if launch.kind == "template" and not (config.max_autotune or config.max_autotune_gemm):
        launch.arguments = dict(sorted(_TILE.findall(launch.code)))
    if launch.work and launch.work["elements"]:
        done = launch.work["ops"].items()
        total = sum(_INSTRUCTIONS.get(class_of(op), 1) * elements for op, elements in done)
        launch.arithmetic = max(1, round(total / launch.work["elements"]))


def _add_calls_traits(launch: Launch, step: ScheduledLaunch, sizes: Sizes) -> None:
    operation, node = step.nodes[0].node, step.creators.get(step.nodes[0])
    _add_operands(launch, step, sizes)
    if isinstance(operation, ir.UserDefinedTritonKernel) and len(operation.grid) == 1:
        given = operation.kwargs.items()  # Constants have capitals, by Triton's custom.
        launch.arguments = {x: str(n) for x, n in sorted(given) if x.isupper() and type(n) is int}
        launch.arguments["grid"] = ",".join(map(sizes.formula, operation.grid[0])).replace(" ", "")
    if isinstance(operation, ir.DeviceCopy):
        # The copy's constant argument is `non_blocking`.
        launch.add_trait(SYNCS, not any(operation.constant_args))
    launch.add_trait(SYNCS, isinstance(operation, ir.DynamicScalar) and _reads_gpu(operation))
    if node is None or "cuda" not in step.graph.device_types:
        return
    describe_call(launch, node.target, node.args, node.kwargs)
    if getattr(node.target, "is_view", False) and operation.op_overload is node.target:
        launch.add_trait(NO_KERNEL, node.target._opname not in _VIEWS_THAT_MAY_COPY)
    if getattr(operation, "unbacked_bindings", None):
        values = (x.meta.get("val") for x in tree_leaves(node.args) if isinstance(x, Node))
        launch.add_trait(SYNCS, waits_for_data(node.target, [*values]))


def _reads_gpu(operation: Any) -> bool:
    return any(x.get_device().type == "cuda" for x in operation.inputs)


def _add_operands(launch: Launch, step: ScheduledLaunch, sizes: Sizes) -> None:
    """Add the operands of a call, or of the template among its prologues and epilogues."""
    inputs = next(filter(None, (getattr(x.node, "inputs", None) for x in step.nodes)), ())
    for tensor in (x for x in tree_leaves(inputs) if sizes.bytes_of(x) and x.get_size()):
        _add_operand(launch, tensor, sizes)
    del launch.operands[MOST_OPERANDS:]


def _add_operand(launch: Launch, tensor: Any, sizes: Sizes) -> None:
    shape, dtype = [*map(sizes.number, tensor.get_size())], tensor.get_dtype()
    operand = Operand(sizes.text(tensor.get_size()), "", shape, dtype_names([dtype])[0])
    launch.operands.append(operand)
    if isinstance(layout := tensor.maybe_get_layout(), ir.Layout):
        strides, offset = [*map(sizes.number, layout.stride)], sizes.number(layout.offset)
        operand.layout = layout_of(shape, strides)
        # A dynamic stride is aligned in some calls and not in others.
        by_rows = launch.is_matmul and all(getattr(x, "is_number", True) for x in layout.stride)
        launch.add_trait(UNALIGNED, is_unaligned(shape, strides, offset, dtype.itemsize, by_rows))


def add_syncs(
    launches: Sequence[Launch], places: Sequence[int | None], calls: Sequence[Call]
) -> None:
    """A sync that the code makes between its launches counts as a trait of the one before."""
    by_call = {at: launch for launch, at in zip(launches, places, strict=True)}
    latest = launches[0] if launches else None
    for at, call in enumerate(calls):
        latest = by_call.get(at, latest)
        if latest and call.callee.endswith(".synchronize"):
            latest.add_trait(SYNCS)
