"""A collective's group and reduce op, from the arguments of any of its forms."""

import sys
import traceback
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

_REDUCE_OPS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")
"""The names, in the order of `ReduceOp`."""


def group_among(arguments: Iterable[Any]) -> list[int] | None:
    for value in arguments if dist.is_available() and dist.is_initialized() else ():
        with suppress(RuntimeError, ValueError, KeyError):
            if isinstance(value, str) and value not in _REDUCE_OPS:
                value = _vllms_group(value) or dist.distributed_c10d._resolve_process_group(value)
            elif _is_boxed(value, "ProcessGroup"):
                value = dist.ProcessGroup.unbox(value)
            if isinstance(value := getattr(value, "real_obj", value), dist.ProcessGroup):
                return list(dist.get_process_group_ranks(value))
    return None


def _vllms_group(name: str) -> Any:
    """vLLM's collectives name their groups in a table of its own, such as `tp:0`."""
    known = getattr(sys.modules.get("vllm.distributed.parallel_state"), "_groups", {})
    return getattr(known[name](), "device_group", None) if name in known else None


def reduce_op_among(arguments: Iterable[Any]) -> str | None:
    for value in arguments:
        if isinstance(value, str) and value.lower() in _REDUCE_OPS:
            return value.lower()
        if _is_boxed(value, "ReduceOp"):
            return _REDUCE_OPS[value.op()] if value._has_method("op") else _callers_reduce_op()
    return None


def _callers_reduce_op() -> str | None:
    """Read the op from the running `dist` call, since torch 2.8 cannot open a boxed ReduceOp."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals is vars(dist.distributed_c10d) and "op" in frame.f_locals:
            return next((x for x in _REDUCE_OPS if frame.f_locals["op"] == _named(x)), None)
    return None


def _named(reduce_op: str) -> Any:
    return getattr(dist.ReduceOp, reduce_op.upper())


def _is_boxed(value: Any, kind: str) -> bool:
    return isinstance(value, torch.ScriptObject) and value._type().name() == kind
