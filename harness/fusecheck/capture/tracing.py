"""A fingerprint of what a rank traces and launches, which can be had without compiling it."""

import hashlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo.output_graph import OutputGraph
from torch.utils._pytree import tree_leaves

from ..common.patches import Patches
from ..plan import Launch
from ..plan.details import group_text
from .collectives import group_among
from .step import ops
from .step.watch import EagerWatch, current_stream


def follow_traces(patches: Patches, watch: EagerWatch, compiles: bool) -> None:
    """Unless it `compiles`, each of Dynamo's graphs runs in eager, and counts as one launch."""
    fingerprint = watch.tape.fingerprint

    def traced(stock: Callable[..., Any], output: Any, module: Any, *args: Any) -> Any:
        text = "\n".join(_lines(module))
        fingerprint.add(hashlib.sha256(text.encode()).hexdigest())
        fingerprint.traced += 1
        if compiles:
            return stock(output, module, *args)
        launch = Launch("graph", [str(fingerprint.traced)], 0)

        def run(*inputs: Any) -> Any:
            with watch.paused():
                stream, tensors = current_stream(), filter(ops.is_dense, inputs)
                operands = watch.tape.follow(tensors, stream, None, is_new=False)
                watch.tape.add(launch, stream, operands, runs_model=True)
                return module(*inputs)

        return run

    patches.wrap(OutputGraph, "call_user_compiler", traced)


def _lines(module: Any) -> Iterator[str]:
    """Yield a line for each node. Numbers are left out, as a rank's own reaches its offsets."""
    for part in (x for x in module.modules() if isinstance(x, torch.fx.GraphModule)):
        for node in part.graph.nodes:
            name = getattr(node.target, "__name__", node.target) if "call" in node.op else node.op
            values = tree_leaves((node.args, node.kwargs, node.meta.get("example_value")))
            yield " ".join([re.sub(r"\d+", "", str(name)), *map(_text, values)])


def _text(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        inner = getattr(value, "_local_tensor", value)
        strides = inner.stride() if inner.layout == torch.strided and not inner.is_nested else ()
        placements = getattr(value, "placements", "")
        return f"{inner.dtype}{inner.shape}{strides}{value.requires_grad}{placements}"
    if isinstance(value, str) and (group := group_among([value])):
        return group_text(group)
    return str(value) if isinstance(value, bool | str | torch.dtype) else ""
