"""One eager op as a launch."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from ...plan.categories import COLLECTIVE_NAME
from ...plan.launch import ATOMICS, PAGEABLE, SYNCS, UNALIGNED, Launch, Operand
from ..arguments import MOST_OPERANDS, describe_call, is_unaligned, layout_of, waits_for_data
from ..collectives import group_among, reduce_op_among
from ..dtypes import dtype_names
from ..unbacked import number_for

PINNED = "fusecheck_pinned"
"""Marks a storage that a program has pinned for a described GPU."""
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_NO_LAUNCH = {
    *("_unsafe_view", "lift_fresh", "resize_", "resize_storage_bytes_", "set_", "record_stream"),
    *("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "empty_permuted"),
    *("wait_tensor", "_wrap_tensor_autograd", "is_same_size", "is_pinned", "is_contiguous"),
    *("sym_size", "sym_stride", "sym_numel", "sym_storage_offset", "_fused_sdp_choice"),
    *("_has_compatible_shallow_copy_type", "unsafe_split", "unsafe_split_with_sizes", "barrier"),
}
_FUNCTIONAL_NAMES = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
}
_COPIES = "_to_copy", "copy_", "to", "_foreach_copy_"
_ADDS_ATOMICALLY = "index_add", "scatter_add", "scatter_reduce", "index_reduce"
_TORCHS_OWN = "aten", "prims", "c10d", "_c10d_functional", "fsdp", "inductor", "_dtensor"


def launches(func: Any, args: Any, result: Any) -> bool:
    if not isinstance(func, torch._ops.OpOverload):
        return True  # A higher-order op.
    if func.namespace in ("prim", "profiler") or func.overloadpacket.__name__ in _NO_LAUNCH:
        return False
    if func.is_view:  # In inference mode `to` and `reshape` arrive whole, and may copy.
        is_dense = (
            isinstance(result, torch.Tensor) and result.layout == args[0].layout == torch.strided
        )
        return bool(is_dense and not torch._C._is_alias_of(result, args[0]))
    return torch.Tag.inplace_view not in func.tags


def is_composite(func: Any, args: Any) -> bool:
    """Whether an op such as `linear` has arrived whole, as in inference mode, and not in parts."""
    first = next(leaves(args), None) if _has_only_parts(func) else None
    return isinstance(first, torch.Tensor) and first.is_cuda and is_dense(first)


@functools.cache
def _has_only_parts(func: Any) -> bool:
    if not isinstance(func, torch._ops.OpOverload) or func.namespace != "aten" or func.is_view:
        return False
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    is_known = torch._C._dispatch_has_kernel(func.name())
    gives_tensors = any("Tensor" in str(x.type) for x in func._schema.returns)
    return is_known and gives_tensors and has(COMPOSITE) and not has("CUDA")


@functools.cache
def name_of(func: Any) -> str:
    name = str(getattr(func, "overloadpacket", func).__name__)
    if getattr(func, "namespace", "") == "c10d":
        name = name.strip("_")
        for own, usual in _FUNCTIONAL_NAMES.items():
            name = name.replace(own, usual)
    return name


def leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from leaves(part)
    else:
        yield value


def is_dense(value: Any) -> bool:
    """Whether it is a tensor with a storage of its own."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_meta or hasattr(value, "__tensor_flatten__"))
        and torch._C._has_storage(value)
    )


def bytes_of(tensor: torch.Tensor) -> int:
    if tensor.layout != torch.strided or tensor.is_nested:
        return 0
    elements = tensor.element_size()
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        elements *= size if type(size) is int and type(stride) is int and stride else 1
    return int(elements)


def plain_launch(kind: str, name: str, tensors: Sequence[torch.Tensor]) -> Launch:
    launch = Launch(kind, [name], sum(map(bytes_of, tensors)))
    launch.dtypes = dtype_names(x.dtype for x in tensors if x.dim() or len(tensors) == 1)
    return launch


def add_operands(launch: Launch, tensors: Sequence[torch.Tensor], are_listed: bool) -> None:
    """Add a launch's operands. An elementwise op gets only the layouts that slow it down."""
    layouts: dict[tuple[int, ...], set[str]] = {}
    for tensor in (x for x in tensors if is_dense(x) and x.dim()):
        shape, strides = _numbers(tensor.shape), _numbers(tensor.stride())
        layout, offset = layout_of(shape, strides), _numbers([tensor.storage_offset()])[0]
        if not are_listed:
            layouts.setdefault(tuple(shape), set()).add(layout)
        elif len(launch.operands) < MOST_OPERANDS:
            launch.operands.append(
                Operand(_size(shape), layout, shape, *dtype_names([tensor.dtype]))
            )
        is_off = is_unaligned(shape, strides, offset, tensor.element_size(), launch.is_matmul)
        launch.add_trait(UNALIGNED, is_off and tensor.is_cuda)
    if not are_listed:
        large = [x for x in tensors if is_dense(x) and x.is_cuda]
        forms = {(*_numbers(x.shape), *_numbers(x.stride())) for x in large}
        # `cat` moves vectors if each piece is dense, whatever their shapes.
        differ = len(forms) > 1 and launch.ops != ["cat"]
        launch.computes_addresses = differ or not all(map(_has_no_gaps, large))
    launch.access += ["strided"] * any("strided" in found for found in layouts.values())
    launch.access += ["transposed"] * any(len(x - {"strided"}) > 1 for x in layouts.values())


def _has_no_gaps(tensor: torch.Tensor) -> bool:
    shape, strides = _numbers(tensor.shape), _numbers(tensor.stride())
    span = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return span == math.prod(shape)


def describe(
    launch: Launch, func: Any, args: Any, kwargs: Mapping[str, Any], results: Sequence[Any]
) -> Launch:
    """Add the details to a `plain_launch` of this call."""
    name, tags = launch.ops[0], getattr(func, "tags", ())
    given = [x for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    made = [x for x in results if isinstance(x, torch.Tensor)]
    changed = made or [x for x in leaves(args[:1]) if isinstance(x, torch.Tensor)]
    if name == "all_gather_copy_in":  # It also returns the whole bucket, but fills only a shard.
        changed = changed[:1]
    # The order within a list often follows that in which the layers were built.
    takes_list = bool(args) and isinstance(args[0], list | tuple)
    launch.size = size_of_results(changed, takes_list)
    launch.dtypes = launch.dtypes or dtype_names(x.dtype for x in (*given, *made))
    is_gpu = any(x.is_cuda for x in (*given, *made))
    if launch.is_matmul and is_gpu and "fp32" in (launch.dtypes or ()):
        launch.dtypes = dtype_names((x.dtype for x in (*given, *made)), is_gpu_matmul=True)
    if launch.kind == "collective":
        if launch.group:
            add_operands(launch, given * launch.is_matmul, are_listed=True)
            launch.peer = _peer(launch.group, func, args)
            # vLLM's collectives have kernels of their own.
            launch.name = func.name() * (func.namespace == "vllm")
            return launch
        launch.kind = "eager"  # It has no group, like FSDP's copy into the buffer of an all-gather.
    is_elementwise = torch.Tag.pointwise in tags or name in _COPIES or "_like" in name
    are_listed = not (is_elementwise or takes_list)
    add_operands(launch, given if are_listed else [*given, *made], are_listed)
    if is_gpu:
        describe_call(launch, func, args, kwargs)
    if getattr(func, "namespace", "aten") not in _TORCHS_OWN:
        launch.name = func.name()
    launch.add_trait(ATOMICS, is_gpu and name.rstrip("_") in _ADDS_ATOMICALLY)
    if name in _COPIES and is_gpu and any(x.is_cpu for x in (*given, *made)):
        _describe_transfer(launch, func, args, kwargs, (made or given)[0])
    elif is_gpu and waits_for_data(func, given):
        launch.kind = "sync" if name == "_local_scalar_dense" else launch.kind
        launch.add_trait(SYNCS)
    return launch


def describe_collective(launch: Launch, func: Any, arguments: Sequence[Any]) -> None:
    if _is_collective(func):
        launch.kind, launch.group = "collective", group_among(arguments)
        launch.reduce_op = reduce_op_among(arguments)


def _peer(group: Sequence[int], func: Any, args: Any) -> int | None:
    given = dict(zip((x.name for x in func._schema.arguments), args, strict=False))
    number = given.get("dst", given.get("src"))
    return group[number] if type(number) is int and number < len(group) else None


@functools.cache
def _is_collective(func: Any) -> bool:
    return bool(COLLECTIVE_NAME.search(str(func)))


def _describe_transfer(launch: Launch, func: Any, args: Any, kwargs: Any, target: Any) -> None:
    given = dict(zip((x.name for x in func._schema.arguments), args, strict=False)) | kwargs
    launch.kind, launch.ops = "copy", ["to_gpu" if target.is_cuda else "to_host"]
    launch.add_trait(SYNCS, not given.get("non_blocking"))
    on_host = (x for x in leaves(args) if is_dense(x) and x.is_cpu and x.dim())
    launch.add_trait(PAGEABLE, not all(map(_is_pinned, on_host)))


def _is_pinned(tensor: torch.Tensor) -> bool:
    is_marked = hasattr(tensor.untyped_storage(), PINNED)
    return is_marked or (not isinstance(tensor, FakeTensor) and tensor.is_pinned())


def results_on_a_gpu(name: str, args: Any, results: list[Any]) -> list[Any]:
    """Drop the row sums that cuDNN's attention returns on fake tensors even if not asked to."""
    has_spare = name == "_scaled_dot_product_cudnn_attention" and not args[4]
    return [results[0], *results[2:]] if has_spare else results


def size_of_results(tensors: Sequence[torch.Tensor], is_list: bool = False) -> str:
    shapes = [_numbers(x.shape) for x in tensors if x.layout == torch.strided and not x.is_nested]
    if is_list and len(shapes) > 1:
        return f"{len(shapes)} tensors of {sum(map(math.prod, shapes))}"
    return _size(shapes[0]) if shapes else ""


def _size(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape)) or "1"


def _numbers(sizes: Sequence[Any]) -> list[int]:
    return [*map(number_for, sizes)]
