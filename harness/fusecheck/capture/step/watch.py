"""Seeing the ops that run outside the compiled graphs, without changing what Dynamo compiles."""

import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch._guards import TracingContext
from torch.utils import _python_dispatch
from torch.utils._python_dispatch import TorchDispatchMode

from ...common.patches import Patches
from ...plan.collectives import involves_all_members, signature
from ...plan.launch import SYNCS, Launch
from ...plan.model import Collective, Eager
from ..breaks import BreakLog
from ..memory.ledger import COMMUNICATION, Buffer
from . import ops
from .origin import Origin, locate
from .tape import DEFAULT_STREAM, Tape
from .totals import Totals

_FAKE = torch._C._TorchDispatchModeKey.FAKE
_frames = torch._C._dynamo.eval_frame
SKIPPED_BY_DYNAMO = _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP)


def current_stream() -> int:
    if not torch.cuda.is_initialized():
        return DEFAULT_STREAM
    return int(torch._C._cuda_getCurrentStream(torch._C._cuda_getDevice())[0])


class EagerWatch(TorchDispatchMode):
    """Records eager ops. It poses as an infra mode: Dynamo compiles nothing under a user's mode."""

    supports_higher_order_operators = True

    def __init__(self, tape: Tape, totals: Totals) -> None:
        super().__init__()
        self.tape, self.totals = tape, totals
        self._uses_gpu = self.is_setting_up = self._is_in_composite = False
        self._works: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._latest_work: Any = None
        """We keep a collective's handle until the caller has it, so that both have one object."""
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
        # True would import Dynamo at a program's first op. We use `SKIPPED_BY_DYNAMO` instead.
        return False

    @property
    def is_on_this_thread(self) -> bool:
        return any(mode is self for mode in _python_dispatch._get_current_dispatch_mode_stack())

    @property
    def is_recording(self) -> bool:
        return self.is_on_this_thread and not self._is_idle

    @property
    def _is_idle(self) -> bool:
        """Whether we are paused, or the compiler or DTensor is tracing under a fake mode."""
        is_tracing = torch._C._get_dispatch_mode(_FAKE) is not None or TracingContext.try_get()
        return bool(is_tracing or getattr(self._paused, "on", False))

    @property
    def is_within_op(self) -> bool:
        """Whether we are inside a custom op or a graph, whose own record covers its calls."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        is_paused = getattr(self._paused, "on", False)
        return is_paused or any(frame.f_code.co_name == "__torch_dispatch__" for frame in frames)

    @contextmanager
    def pushed(self) -> Iterator[None]:
        """Push the mode by hand, since `with self` would tell torch that a mode is active."""
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)
            self.tape.begin_launch()

    @contextmanager
    def setting_up(self) -> Iterator[None]:
        """Within the block, memory is followed, but launches are left out."""
        before, self.is_setting_up = self.is_setting_up, True
        try:
            yield
        finally:
            self.is_setting_up = before

    @contextmanager
    def paused(self) -> Iterator[None]:
        is_on_top = _python_dispatch._get_current_dispatch_mode() is self
        if is_on_top:  # Popping the mode spares a graph's own calls its overhead.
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

    def origin(self) -> Origin:
        return locate(self.breaks)

    def note_gpu(self) -> None:
        """Note that a GPU is in use, and drop the host's ops so far as the data loader's."""
        if not self._uses_gpu:
            self._uses_gpu = True
            self.tape.drop_until(self.tape.position)

    def wait_for(self, work: Any) -> None:
        self.tape.wait(current_stream(), [self._works[work]] if work in self._works else [])

    def add_launch(self, launch: Launch, tensors: Sequence[Any]) -> None:
        """Record a launch that is no op and makes no tensor."""
        if any(tensor.is_cuda for tensor in tensors):
            self.note_gpu()
        origin, stream = self.origin(), current_stream()
        launch.source, launch.reason = origin.source, launch.reason or origin.reason
        self.tape.begin_launch()
        operands = self.tape.follow(tensors, stream, None, is_new=False)
        self.tape.add(launch, stream, operands, runs_model=origin.is_in_module)

    def add_read(self, tensor: torch.Tensor, is_scalar: bool) -> None:
        """Record a read from the GPU that a described GPU answers without the usual op."""
        if self.is_recording:
            kind, op = ("sync", "_local_scalar_dense") if is_scalar else ("copy", "to_host")
            with self.paused():
                launch = ops.plain_launch(kind, op, [tensor] * (2 - is_scalar))
                launch.size, launch.traits = ops.size_of_results([tensor]), [SYNCS]
                self.add_launch(launch, [tensor])

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._is_idle:
            return func(*args, **kwargs)
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            # A subclass such as DTensor then dispatches its local ops and collectives to us.
            return NotImplemented
        if ops.is_composite(func, args):
            return self._in_parts(func, args, kwargs)
        result = func(*args, **kwargs)
        launches = ops.launches(func, args, result)
        self.tape.host_ops += not launches and func.namespace != "prim"
        is_view = not launches and (func.is_view or func.namespace in ("prim", "profiler"))
        if not is_view or ops.name_of(func) == "lift_fresh":
            self._report(func, args, kwargs, [*ops.leaves(result)], launches)
        return result

    def _in_parts(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Run a composite op.

        The step gets its parts, and the totals of older formats get it whole.
        """
        was_within, self._is_in_composite = self._is_in_composite, True
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            result = func._op_dk(ops.COMPOSITE, *args, **kwargs)
        finally:
            torch._C._pop_torch_dispatch_stack(None)
            self._is_in_composite = was_within
        if not (was_within or self.is_setting_up) and ops.launches(func, args, result):
            arguments, results = [*ops.leaves((args, kwargs))], [*ops.leaves(result)]
            tensors = [x for x in (*arguments, *results) if isinstance(x, torch.Tensor)]
            whole = ops.plain_launch("eager", ops.name_of(func), tensors)
            self._add_to_totals(whole, func, arguments, results, self.origin(), on_gpu=True)
        return result

    def _report(
        self, func: Any, args: Any, kwargs: Any, results: list[Any], launches: bool
    ) -> None:
        arguments = [*ops.leaves((args, kwargs))]
        tensors = [x for x in (*arguments, *results) if isinstance(x, torch.Tensor)]
        if on_gpu := any(x.device.type not in ("cpu", "meta") for x in tensors):
            self.note_gpu()
        launch = ops.plain_launch("eager", ops.name_of(func), tensors)
        ops.describe_collective(launch, func, arguments)
        origin, launches = self.origin(), launches and not self.is_setting_up
        launch.source, launch.reason = origin.source, origin.reason
        if launches and not (origin.is_gradient_hook or self._is_in_composite):
            self._add_to_totals(launch, func, arguments, results, origin, on_gpu)
        if not (on_gpu or launch.group or not self._uses_gpu):
            self.tape.host_ops += launches
            return
        stream = current_stream()
        if len(real := ops.results_on_a_gpu(launch.ops[0], args, results)) < len(results):
            results, tensors = real, [x for x in (*arguments, *real) if isinstance(x, torch.Tensor)]
            launch = ops.plain_launch("eager", launch.ops[0], tensors)
            launch.source, launch.reason = origin.source, origin.reason
        given, made = self._follow(func, arguments, results, origin, stream)
        if launches and (launch.bytes or launch.group):
            ops.describe(launch, func, args, kwargs, results)
            self.tape.use_workspace(launch, stream)
            if launch.group:
                self._add_collective(launch, func, arguments, results, [*given, *made], stream)
            else:
                learns = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
                is_model = learns or origin.is_in_module or origin.place == "inside"
                self.tape.add(launch, stream, given, made, runs_model=is_model)
        elif launch.ops == ["wait_tensor"]:
            self.tape.use(given, stream)
        elif launch.ops == ["lift_fresh"] and on_gpu:  # `torch.tensor` has copied it unseen.
            launch.kind, launch.ops, launch.traits = "copy", ["to_gpu"], [SYNCS]
            launch.size = ops.size_of_results(results)
            self.tape.add(launch, stream)

    def _follow(
        self, func: Any, arguments: list[Any], results: list[Any], origin: Origin, stream: int
    ) -> tuple[list[Buffer], list[Buffer]]:
        """The buffers that the op took, and those that it made."""
        tape, name, self._latest_work = self.tape, ops.name_of(func), None
        tape.begin_launch()
        taken, returned = (
            [x for x in values if ops.is_dense(x) and (x.is_cuda or not self._uses_gpu)]
            for values in (arguments, results)
        )
        given = tape.follow(taken, stream, origin.source, is_new=name == "lift_fresh")
        if name == "wait_tensor":
            # Its result shares the input's storage on a real GPU, but not on a described one.
            for tensor, buffer in zip(returned, given, strict=False):
                if not tape.ledger.buffer_of(tensor.untyped_storage()):
                    tape.ledger.bind(tensor.untyped_storage(), buffer)
        made = [x for x in tape.follow(returned, stream, origin.source, True) if x not in given]
        for buffer in made if origin.is_data_parallel else ():
            buffer.kind = buffer.kind or COMMUNICATION
        return given, made

    def _add_collective(
        self,
        launch: Launch,
        func: Any,
        arguments: list[Any],
        results: list[Any],
        buffers: list[Buffer],
        stream: int,
    ) -> None:
        for buffer in buffers:
            buffer.kind = buffer.kind or COMMUNICATION
        if _blocks(func, arguments) or "c10d" not in func.namespace:
            self.tape.add(launch, stream, buffers)
            return
        own_stream = "group", *(launch.group or ())
        self.tape.wait(own_stream, self.tape.mark(stream))
        number = self.tape.add(launch, own_stream, buffers)
        for buffer in buffers:
            buffer.collective = number
        for result in results:
            if isinstance(result, torch.ScriptObject):
                self._latest_work = torch.distributed.Work.unbox(result)
                self._works[self._latest_work] = number

    def _add_to_totals(
        self,
        launch: Launch,
        func: Any,
        arguments: list[Any],
        results: list[Any],
        origin: Origin,
        on_gpu: bool,
    ) -> None:
        work = Eager(launch.ops[0], launch.kind, 1, launch.bytes, launch.dtypes or [])
        work.group, work.reduce_op = launch.group, launch.reduce_op
        work.source, work.reason, work.place = origin.source, origin.reason, origin.place
        self.totals.add_op(work, _start_of(work, func, arguments, results), on_gpu)


_frames.set_code_exec_strategy(EagerWatch.__torch_dispatch__.__code__, SKIPPED_BY_DYNAMO)


def _blocks(func: Any, arguments: list[Any]) -> bool:
    """Whether a c10d op is synchronous. `async_op` follows the tensors, and is omitted if true."""
    return func.namespace == "c10d" and any(x is False for x in arguments[-2:])


def _start_of(
    work: Eager, func: Any, arguments: list[Any], results: list[Any]
) -> Collective | None:
    if not work.group or not involves_all_members(work.op):
        return None
    tensors = [x for x in results if isinstance(x, torch.Tensor)]
    elements = tensors[0].numel() if len(tensors) == 1 else None
    name = signature(work.op, work.reduce_op, elements if type(elements) is int else None)
    return Collective(name, work.group, 0 if _blocks(func, arguments) else None)
