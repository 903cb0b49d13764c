"""What gloo and the CPU lack: moving fp8, row-wise scaled matmuls and the fused async-TP ops."""

import functools
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed._symmetric_memory  # Declares the fused ops.
from torch import Tensor
from torch.distributed import distributed_c10d

from .overrides import overridden

_MOVERS = ("all_gather_into_tensor", "all_to_all_single", "broadcast")
_installed = ExitStack()


@functools.cache
def install() -> None:
    kernels: dict[str, Callable[..., Any]] = {
        "symm_mem::fused_all_gather_matmul": _all_gather_matmul,
        "symm_mem::fused_all_gather_scaled_matmul": _all_gather_scaled_matmul,
        "symm_mem::fused_matmul_reduce_scatter": _matmul_reduce_scatter,
        "symm_mem::fused_scaled_matmul_reduce_scatter": _scaled_matmul_reduce_scatter,
        "aten::_scaled_mm": scaled_mm,
        "aten::_scaled_mm.out": scaled_mm,
        **{f"_c10d_functional::{name}": _moving_fp8_as_bytes(name) for name in _MOVERS},
    }
    _installed.enter_context(overridden("CPU", kernels))


def _is_fp8(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() == 1


def _moving_fp8_as_bytes(name: str) -> Callable[..., Tensor]:
    op = getattr(torch.ops._c10d_functional, name).default

    def kernel(tensor: Tensor, *args: Any) -> Tensor:
        payload = tensor.view(torch.uint8) if _is_fp8(tensor) else tensor
        moved = op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, payload, *args)
        return _wait(moved).view(tensor.dtype) if _is_fp8(tensor) else moved

    return kernel


def _wait(tensor: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(tensor)


def _group_size(group: Any) -> int:
    group = distributed_c10d._resolve_process_group(group) if isinstance(group, str) else group
    return int(group.size())


def _gather(shard: Tensor, dim: int, group: Any) -> Tensor:
    gather = torch.ops._c10d_functional.all_gather_into_tensor
    return _wait(gather(shard.movedim(dim, 0).contiguous(), _group_size(group), group)).movedim(
        0, dim
    )


def _scatter(whole: Tensor, reduce_op: str, dim: int, group: Any) -> Tensor:
    scatter = torch.ops._c10d_functional.reduce_scatter_tensor
    shard = scatter(whole.movedim(dim, 0).contiguous(), reduce_op, _group_size(group), group)
    return _wait(shard).movedim(0, dim).contiguous()


def scaled_mm(
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
    *,
    out: Tensor | None = None,
) -> Tensor:
    product = (a.float() * scale_a) @ (b.float() * scale_b)
    if bias is not None:
        product += bias
    if out is not None:
        return out.resize_(product.shape).copy_(product)
    return product.to(out_dtype or a.dtype)


def _all_gather_matmul(
    shard: Tensor, weights: Sequence[Tensor], dim: int, group: Any, *, return_A: bool = True
) -> tuple[Tensor | None, list[Tensor]]:
    whole = _gather(shard, dim, group)
    rows = whole.movedim(dim, 0)  # The GPU's kernels lay the gathered dimension out first.
    return whole if return_A else None, [(rows @ weight).movedim(0, dim) for weight in weights]


def _named(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> SimpleNamespace:
    """Arguments by name, since 2.16 has put new ones in between."""
    declared = op.default._schema.arguments
    values = {argument.name: argument.default_value for argument in declared}
    return SimpleNamespace(**values | dict(zip(values, args, strict=False)) | kwargs)


def _all_gather_scaled_matmul(*args: Any, **kwargs: Any) -> tuple[Tensor, list[Tensor]]:
    x = _named(torch.ops.symm_mem.fused_all_gather_scaled_matmul, args, kwargs)
    dim, scale = x.gather_dim, x.A_scale
    whole = _gather(x.A, dim, x.group_name)
    if scale.shape[:-1] == x.A.shape[:-1]:
        scale = _gather(scale, dim, x.group_name)
    rows, scale = whole.movedim(dim, 0), scale.movedim(dim, 0) if scale.numel() > 1 else scale
    dtypes = torch.distributed._symmetric_memory._maybe_convert_scalar_types_to_dtypes(x.out_dtypes)
    return whole, [
        scaled_mm(rows, weight, scale, weight_scale, bias, None, dtype).movedim(0, dim)
        for weight, weight_scale, bias, dtype in zip(
            x.Bs, x.B_scales, x.biases, dtypes, strict=True
        )
    ]


def _matmul_reduce_scatter(a: Tensor, b: Tensor, reduce_op: str, dim: int, group: Any) -> Tensor:
    return _scatter(a @ b, reduce_op, dim, group)


def _scaled_matmul_reduce_scatter(*args: Any, **kwargs: Any) -> Tensor:
    x = _named(torch.ops.symm_mem.fused_scaled_matmul_reduce_scatter, args, kwargs)
    product = scaled_mm(x.A, x.B, x.A_scale, x.B_scale, x.bias, None, x.out_dtype)
    whole = product.view(*x.output_shape[:-1], x.B.shape[1])
    return _scatter(whole, x.reduce_op, x.orig_scatter_dim, x.group_name)
