"""Letting a workload make device meshes of its own, such as a 2-D one, on every target."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.distributed.device_mesh import DeviceMesh

from ..scheduler.patches import Patches

_jobs = itertools.count(-1, -1)


@contextmanager
def own_meshes() -> Iterator[None]:
    job = next(_jobs)

    def create(stock: Callable[..., None], mesh: Any, *args: Any, **kwargs: Any) -> None:
        with unset_fake_temporarily():
            stock(mesh, *args, **kwargs)
        # Part of its equality. DTensor's caches would hand out an earlier job's equal mesh, whose
        # process groups are gone.
        mesh._thread_id = job

    with Patches() as patches:
        patches.wrap(DeviceMesh, "__init__", create)
        yield
