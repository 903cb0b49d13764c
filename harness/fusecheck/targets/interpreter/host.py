"""Computing a GPU's library calls on the CPU."""

import re
from contextlib import AbstractContextManager
from typing import Any, NoReturn

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from ..cpu_ops import scaled_mm
from ..overrides import overridden
from . import CannotInterpret, attention
from .top_k import top_k

_COLLECTIVES = ("c10d", "_c10d_functional", "_c10d_functional_autograd", "symm_mem")
_NO_KERNEL = re.compile(r"not implemented for '|with arguments from the 'CPU' backend")
aten = torch.ops.aten


class OnHost(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return run_on_cpu(func, args, kwargs or {})


def run_on_cpu(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func.namespace in _COLLECTIVES:
        _refuse_collective()
    args, kwargs = tree_map_only(torch.device, lambda _: torch.device("cpu"), (args, kwargs))
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = False
    if func.overloadpacket is aten._scaled_mm:
        if args[2].dtype != torch.float32 or args[2].numel() not in (1, args[0].shape[0]):
            raise CannotInterpret("a matmul with block scales has no CPU kernel")
        return scaled_mm(*args, **kwargs)
    if func.overloadpacket.__name__ in attention.NAMES:
        return attention.attention(func, args, kwargs)
    if func is aten.topk.default and args[0].dim() and 0 < args[1] <= args[0].size((*args, -1)[2]):
        return top_k(*args, **kwargs)
    if func in (aten._softmax.default, aten._log_softmax.default) and args[2]:
        # Only the GPU's kernel can widen its result to float32.
        return func(args[0].float(), args[1], False)
    try:
        return func(*args, **kwargs)
    except RuntimeError as error:
        if not _NO_KERNEL.search(str(error)):
            raise
    if func not in decomposition_table:
        raise CannotInterpret(f"{func} has no CPU kernel for these arguments")
    with OnHost():
        return decomposition_table[func](*args, **kwargs)


def no_collectives() -> AbstractContextManager[None]:
    """Also catch those inside custom ops. The fake process group leaves their results unset."""
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::"))
    return overridden("CPU", dict.fromkeys(names, _refuse_collective))


def _refuse_collective(*args: Any, **kwargs: Any) -> NoReturn:
    raise CannotInterpret("a collective needs real ranks")
