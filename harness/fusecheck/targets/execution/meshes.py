"""Letting a workload make device meshes of its own, such as a 2-D one, on every target."""

import itertools
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.distributed.device_mesh import DeviceMesh

from ...common.errors import UsageError
from ...common.patches import Patches

_jobs = itertools.count(-1, -1)


@contextmanager
def own_meshes() -> Iterator[None]:
    job = next(_jobs)

    def create(stock: Callable[..., None], mesh: Any, /, *args: Any, **kwargs: Any) -> None:
        with unset_fake_temporarily():
            stock(mesh, *map(_with_values, args), **{k: _with_values(v) for k, v in kwargs.items()})
        # DeviceMesh.__eq__ compares this. DTensor's sharding cache would otherwise return an
        # earlier job's mesh, whose process groups are destroyed.
        mesh._thread_id = job

    with Patches() as patches:
        patches.wrap(DeviceMesh, "__init__", create)
        yield


def _with_values(ranks: Any) -> Any:
    """A fake tensor of ranks has lost them, but `init_device_mesh` is known to count from 0."""
    if not isinstance(ranks, FakeTensor):
        return ranks
    callers = (frame.f_code.co_name for frame, _ in traceback.walk_stack(None))
    if "init_device_mesh" not in callers:
        raise UsageError(
            "without a GPU, tensors hold no values: give DeviceMesh its ranks as lists, "
            "or call init_device_mesh"
        )
    return torch.arange(ranks.numel(), dtype=ranks.dtype, device="cpu").view(ranks.shape)
