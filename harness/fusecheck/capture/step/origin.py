"""Where in the program an eager launch comes from, and why it was not compiled."""

import functools
import sys
from dataclasses import dataclass
from types import FrameType

import torch

from ...plan.launch import FOR_A_GRADIENT, OF_EAGER_CODE, OUTSIDE
from ..breaks import BreakLog
from ..frames import is_users, line_at

_DYNAMO = "/torch/_dynamo/eval_frame.py"
_PARALLEL = "/torch/distributed/fsdp/", "/torch/nn/parallel/distributed.py"
FOR_A_GRAPH = BY_AOT_AUTOGRAD, FOR_ALIGNMENT = (
    "AOTAutograd prepares a graph's arguments or results",
    "the graph needs this input aligned",
)
_is_users = functools.cache(is_users)


@dataclass
class Origin:
    source: str | None = None
    reason: str = ""
    place: str = "outside"
    """`inside` or `outside` a compiled function."""
    is_in_module: bool = False
    is_data_parallel: bool = False
    """Whether DDP or FSDP asks for it, and not a module that they wrap."""
    is_gradient_hook: bool = False
    """Whether autograd stores a gradient, or DDP's reducer deals with one."""


def locate(breaks: BreakLog | None) -> Origin:
    origin, reason, node = Origin(), None, torch._C._current_autograd_node()
    frame: FrameType | None = sys._getframe()
    while frame is not None and (origin.place == "outside" or origin.source is None):
        file, name = frame.f_code.co_filename, frame.f_code.co_name
        if origin.source is None and _is_users(file):
            origin.source = line_at(file, frame.f_lineno)
        elif origin.source is None and "/_aot_autograd/" in file:
            reason = BY_AOT_AUTOGRAD
        elif origin.source is None and not origin.is_in_module:
            origin.is_data_parallel |= any(part in file for part in _PARALLEL)
        if breaks and origin.place == "outside":
            reason = reason or breaks.reason_for(frame)
        origin.is_in_module |= name == "_call_impl"
        if name == "__torch_dispatch__" and frame.f_back and node is None:
            origin.is_gradient_hook |= frame.f_back.f_code.co_name == "_engine_run_backward"
        if name == "compile_wrapper" and file.endswith(_DYNAMO):
            origin.place = "inside"
        frame = frame.f_back
    if node is not None and node.name().endswith("AccumulateGrad"):
        origin.is_gradient_hook = True
    if origin.is_gradient_hook:
        origin.reason = FOR_A_GRADIENT
    elif node is not None and not node.name().startswith("CompiledFunction"):
        origin.reason = f"{OF_EAGER_CODE} ({node.name()})"
    elif origin.place == "inside":
        origin.reason = reason or "Dynamo left this line to eager"
    else:
        origin.reason = reason if node is not None and reason else OUTSIDE
    return origin
