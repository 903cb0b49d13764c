"""Collectives with no other rank. Nothing moves, and the others are taken to hold what we hold."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_leaves

from ...capture.collectives import reduce_op_among
from ...common.patches import Patches
from ..overrides import overridden
from . import values

FUNCTIONAL = "_c10d_functional", "_c10d_functional_autograd"
_CHANGE_NOTHING = "send", "barrier", "monitored_barrier_"


def guess_on_host(patches: Patches, note_invention: Callable[[], None]) -> None:
    """Reads of a host tensor cannot be followed, so the collective's own line is listed."""
    names = (x for x in torch._C._dispatch_get_all_op_names() if x.startswith("c10d::"))
    ops = [getattr(torch.ops.c10d, name.partition("::")[2]).default for name in names]
    kernels = {op.name(): torch._disable_dynamo(_kernel(op, note_invention)) for op in ops}
    patches.enter_context(overridden("CPU", kernels))


def _kernel(op: Any, note_invention: Callable[[], None]) -> Callable[..., Any]:
    return lambda *args, **kwargs: run(op, args, note_invention)


def run(op: Any, args: Any, note_invention: Callable[[], None]) -> Any:
    """Any op of `c10d`. Each takes its outputs first, then its inputs unless it works in place."""
    given = dict(zip((x.name for x in op._schema.arguments), args, strict=False))
    name, outputs = op.overloadpacket.__name__, _tensors(args[:1])
    if name not in _CHANGE_NOTHING and outputs and "process_group" in given:
        size = dist.ProcessGroup.unbox(given["process_group"]).size()
        is_sum = "reduce_op" in given and reduce_op_among([given["reduce_op"]]) == "sum"
        sources = [] if "recv" in name else _tensors(args[1:2]) or outputs
        _guess(outputs, sources, size if is_sum else 1)
        if not all(isinstance(x, FakeTensor) for x in outputs):
            note_invention()
    results = [args[0] if "Tensor" in str(x.type) else _done(outputs) for x in op._schema.returns]
    return tuple(results) if len(results) > 1 else next(iter(results), None)


def follow_functional(op: Any, args: Any, result: Any) -> None:
    sources, outputs = _tensors(args[:1]), _tensors(result)
    if "wait" not in op.name():
        group = args[-1]
        if isinstance(group, str):
            group = dist.distributed_c10d._resolve_process_group(group)
        is_sum = any(isinstance(x, str) and x.lower() == "sum" for x in args[:-1])
        _guess(outputs, sources, dist.get_world_size(group) if is_sum else 1)
        return
    for source, output in zip(sources, outputs, strict=False):
        if (known := values.known(source)) is not None:
            values.keep(output, known.clone(), values.is_invented(source))


def _guess(outputs: list[torch.Tensor], sources: list[torch.Tensor], factor: int) -> None:
    read = partial(_known_part, factor=factor)
    ours = [*map(read, sources)] or [None]
    for at, output in enumerate(outputs):
        part = ours[at % len(ours)]
        if isinstance(output, FakeTensor):
            values.guess(output, part)
        elif part is None:
            output.detach().fill_(1)
        else:
            output.detach().copy_(values.tiled(part, output.shape))


def _known_part(tensor: torch.Tensor, factor: int) -> torch.Tensor | None:
    known = values.known(tensor) if isinstance(tensor, FakeTensor) else tensor.detach()
    if known is None or not known.numel():
        return None
    return known * factor if factor > 1 and known.dtype != torch.bool else known.clone()


def _tensors(value: Any) -> list[torch.Tensor]:
    return [x for x in tree_leaves(value) if isinstance(x, torch.Tensor)]


def _done(outputs: list[torch.Tensor]) -> Any:
    """A finished handle with `outputs` in its future, where DDP and its hooks find a bucket."""
    (future := torch.futures.Future()).set_result(outputs)
    return _create_work_from_future(future).boxed()
