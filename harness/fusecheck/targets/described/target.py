"""Workloads on a described GPU. Their code is run only to interpret it."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # Lets DTensor scatter fake parameters.
from torch._subclasses import fake_tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.testing._internal.distributed.fake_pg import FakeStore
from triton.runtime.jit import JITFunction

from ...common.errors import UsageError
from ...common.patches import Patches, returns
from ...costs.machine import ranks_per_node
from ...workload import Env
from ...workload.job import Job
from ..base import Target
from ..checks.dry_run import Meter, MeteredMode
from ..description import Description
from ..interpreter import CannotInterpret
from ..interpreter.host import no_collectives
from ..interpreter.tensors import BackedMode, data_of
from ..peers import NoPeers
from .codegen import generating_code
from .driver import install_fake_driver
from .identities import allow_swapping
from .runtime import fake_cuda_runtime
from .tensors import allocate_in


class DescribedGpu(Target):
    _compiles_kernels = False

    def __init__(self) -> None:
        description = Description.of_this_rank()
        install_fake_driver(description)
        self.device_model = description.model

    def peers(self, job: Job) -> NoPeers | None:
        return NoPeers() if job.interpret else None

    @contextmanager
    def world(self, job: Job) -> Iterator[Env]:
        self._compiles_kernels, self._notes = job.compile_kernels, list[str]()
        kind = MeteredMode if job.measure_memory else fake_tensor.FakeTensorMode
        kind = BackedMode if job.interpret else kind
        self._mode = kind(allow_non_fake_inputs=True, shape_env=ShapeEnv())
        dist.init_process_group("fake", store=FakeStore(), rank=job.rank, world_size=job.world_size)
        node_size = str(ranks_per_node(job.world_size))
        try:
            with ExitStack() as stack:
                stack.enter_context(Patches()).wrap(DeviceMesh, "__init__", _with_cuda_in_use)
                stack.enter_context(mock.patch.dict(os.environ, LOCAL_WORLD_SIZE=node_size))
                mesh = DeviceMesh("cuda", list(range(job.world_size)))
                # DeviceMesh.__eq__ compares this, so DTensor's sharding cache keeps ranks apart.
                mesh._thread_id = job.rank
                if isinstance(self._mode, BackedMode):
                    stack.enter_context(no_collectives())
                    stack.enter_context(self._mode.allocating())
                else:
                    fake_cuda_runtime(stack.enter_context(Patches()))
                yield Env(torch.device("cuda", 0), job.rank, job.world_size, dist.group.WORLD, mesh)
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()

    @contextmanager
    def building(self) -> Iterator[None]:
        with self._mode, Patches() as patches:
            allow_swapping(patches)
            yield

    @contextmanager
    def compiling(self) -> Iterator[None]:
        with Patches() as patches:
            patches.enter_context(
                generating_code(self._mode, self._notes.append, self._compiles_kernels)
            )
            if not isinstance(self._mode, BackedMode):
                # This serves the code that Dynamo leaves to eager.
                allocate_in(patches, self._mode)
            yield

    @contextmanager
    def eagerly(self, mode: AbstractContextManager[object] | None = None) -> Iterator[None]:
        with self._mode, Patches() as patches:
            if isinstance(self._mode, BackedMode):
                patches.replace(self._mode, "inner", mode)
            patches.replace(JITFunction, "run", self._launch_in_eager)
            yield

    def _launch_in_eager(self, *args: Any, **kwargs: Any) -> None:
        if self._mode.meter is None:
            raise CannotInterpret("eager launches a Triton kernel of the workload's own")

    def data_of(self, value: Any) -> Any:
        return data_of(value)

    def notes(self) -> list[str]:
        return list(dict.fromkeys(self._notes))

    def races(self) -> list[str]:
        return list(dict.fromkeys(getattr(self._mode, "races", ())))

    def peak_of(self, run: Callable[[], None]) -> int:
        self._mode.meter = meter = Meter()
        try:
            run()
        except (GuardOnDataDependentSymNode, fake_tensor.DataDependentOutputException):
            raise UsageError(
                "this workload's memory depends on its data: measure it on the cuda target"
            ) from None
        finally:
            self._mode.meter = None
        return meter.peak


def _with_cuda_in_use(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Pretend that CUDA is initialised, or a mesh guesses its device from the rank and warns."""
    with mock.patch("torch.cuda.is_initialized", returns(True)):
        stock(*args, **kwargs)
