"""Seeing the ops that run outside the compiled graphs, without changing what Dynamo compiles."""

import functools
import linecache
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch._guards import TracingContext
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from ..common.patches import Patches
from ..plan.categories import COLLECTIVE_NAME
from ..plan.collectives import involves_all_members, signature
from ..plan.model import Collective, Eager
from .breaks import BreakLog
from .collectives import group_among, reduce_op_among
from .dtypes import dtype_names
from .frames import is_users
from .timeline import Timeline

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
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_DYNAMO = "/torch/_dynamo/eval_frame.py"


class EagerWatch(TorchDispatchMode):
    """Ranks itself with torch's own modes, since Dynamo compiles nothing under a user's."""

    supports_higher_order_operators = True

    def __init__(self, timeline: Timeline) -> None:
        super().__init__()
        self.timeline = timeline
        self.breaks: BreakLog | None = None
        self._paused = threading.local()

    @classmethod
    def is_infra_mode(cls) -> bool:
        return True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # That would import Dynamo at a program's first op. See below for our way.

    @property
    def is_on_this_thread(self) -> bool:
        return any(mode is self for mode in _python_dispatch._get_current_dispatch_mode_stack())

    @property
    def is_within_op(self) -> bool:
        """A custom op or a graph may call compiled code, and is itself on record."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        is_paused = getattr(self._paused, "on", False)
        return is_paused or any(frame.f_code.co_name == "__torch_dispatch__" for frame in frames)

    @contextmanager
    def pushed(self) -> Iterator[None]:
        """Not `with self`, whose flags would tell the rest of torch that a mode is active."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)

    @contextmanager
    def paused(self) -> Iterator[None]:
        is_on_top = _python_dispatch._get_current_dispatch_mode() is self
        if is_on_top:  # So that a graph's own calls pay nothing.
            torch._C._pop_torch_dispatch_stack(None)
        before, self._paused.on = getattr(self._paused, "on", False), True
        try:
            yield
        finally:
            self._paused.on = before
            if is_on_top:
                torch._C._push_on_torch_dispatch_stack(self)

    def follow_dynamo(self, patches: Patches) -> BreakLog:
        if self.breaks is None:
            self.breaks = BreakLog(patches)
            self._keep_guards_valid(patches)
        return self.breaks

    def _keep_guards_valid(self, patches: Patches) -> None:
        """Older releases build a tensor's guard with all modes off, and check it with ours on."""
        if hasattr(_python_dispatch, "set_is_in_mode_without_ignore_compile_internals"):
            return
        from torch._dynamo import convert_frame, guards

        was_on = threading.local()

        def enter_compiler(stock: Callable[[], Any]) -> Any:
            was_on.value = self.is_on_this_thread
            return stock()

        def build(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            if not getattr(was_on, "value", False):
                return stock(*args, **kwargs)
            with self.paused(), self.pushed():
                return stock(*args, **kwargs)

        patches.wrap(convert_frame, "_disable_current_modes", enter_compiler)
        patches.wrap(guards.CheckFunctionManager, "__init__", build)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # Ops under a fake mode are the compiler's, or DTensor's as it works out a sharding.
        is_tracing = torch._C._get_dispatch_mode(_FAKE) is not None or TracingContext.try_get()
        if is_tracing or getattr(self._paused, "on", False):
            return func(*args, **kwargs)
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # Such as DTensor, whose local ops and collectives come next.
        result = func(*args, **kwargs)
        if _launches(func, args, result):
            self._report(func, tree_leaves((args, kwargs)), tree_leaves(result))
        return result

    def _report(self, func: Any, arguments: list[Any], results: list[Any]) -> None:
        node = torch._C._current_autograd_node()
        # DDP's reducer hangs on these, and a described GPU has none.
        if node is not None and node.name().endswith("AccumulateGrad"):
            return
        tensors = [x for x in (*arguments, *results) if isinstance(x, torch.Tensor)]
        work, started = Eager(_name(func), bytes=sum(map(_bytes, tensors))), None
        work.dtypes = dtype_names(x.dtype for x in tensors if x.dim() or len(tensors) == 1)
        if COLLECTIVE_NAME.search(str(func)):
            work.kind, work.group = "collective", group_among(arguments)
            work.reduce_op = reduce_op_among(arguments)
            started = _start_of(work, func, arguments, results)
        self._locate(work, node)
        self.timeline.add_op(
            work, started, any(x.device.type not in ("cpu", "meta") for x in tensors)
        )

    def _locate(self, work: Eager, node: Any) -> None:
        work.place, reason = "outside", None
        frame: FrameType | None = sys._getframe()
        while frame is not None and work.place == "outside":
            file = frame.f_code.co_filename
            if work.source is None and _is_users(file):
                text = linecache.getline(file, frame.f_lineno).strip()
                work.source = f"{file}:{frame.f_lineno}: {text}"
            elif work.source is None and "/_aot_autograd/" in file:
                reason = "AOTAutograd prepares a graph's arguments or results"
            reason = reason or (self.breaks.reason_for(frame) if self.breaks else None)
            if frame.f_code.co_name == "compile_wrapper" and file.endswith(_DYNAMO):
                work.place = "inside"
            frame = frame.f_back
        if node is not None and not node.name().startswith("CompiledFunction"):
            work.reason = f"it is the backward of eager code ({node.name()})"
        elif work.place == "inside":
            work.reason = reason or "Dynamo left this line to eager"
        else:
            work.reason = reason if node is not None and reason else "it is outside torch.compile"


_frames = torch._C._dynamo.eval_frame
_SKIP = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP)
_frames.set_code_exec_strategy(EagerWatch.__torch_dispatch__.__code__, _SKIP)
_is_users = functools.cache(is_users)


def _launches(func: Any, args: Any, result: Any) -> bool:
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


def _name(func: Any) -> str:
    name = str(getattr(func, "overloadpacket", func).__name__)
    if getattr(func, "namespace", "") == "c10d":
        name = name.strip("_")
        for own, usual in _FUNCTIONAL_NAMES.items():
            name = name.replace(own, usual)
    return name


def _bytes(tensor: torch.Tensor) -> int:
    if tensor.layout != torch.strided or tensor.is_nested:
        return 0
    elements = tensor.element_size()
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        elements *= size if type(size) is int and type(stride) is int and stride else 1
    return int(elements)


def _start_of(
    work: Eager, func: Any, arguments: list[Any], results: list[Any]
) -> Collective | None:
    if not work.group or not involves_all_members(work.op):
        return None
    tensors = [x for x in results if isinstance(x, torch.Tensor)]
    elements = tensors[0].numel() if len(tensors) == 1 else None
    # c10d's ops take `async_op` after their tensors, and Python leaves it out where it is true.
    blocks = func.namespace == "c10d" and any(x is False for x in arguments[-2:])
    name = signature(work.op, work.reduce_op, elements if type(elements) is int else None)
    return Collective(name, work.group, 0 if blocks else None)
