"""Ranks that run what they compile: NCCL ranks on GPUs, or gloo ranks on the CPU."""

import gc
import itertools
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._inductor.codecache import PyCodeCache
from torch.distributed import _symmetric_memory, distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

from ..common.errors import UsageError
from ..common.patches import Patches
from ..workload import Env
from ..workload.job import Job
from . import cpu_ops
from .base import Target
from .gpus import device_model, for_sharing_a_gpu
from .peers import Peers
from .symmetric_memory import finish_allocations

# We enforce time limits ourselves, because torch's timeout blames the rank that waits.
FOREVER = timedelta(days=7)
_NAMES_PER_JOIN = 100_000


class RealRank(Target):
    def __init__(self, kind: str, rank: int, local_rank: int, local_size: int) -> None:
        self._group: Any = None
        self._joins = 0
        if kind == "cpu":
            self.device, self.device_model = torch.device("cpu"), "cpu"
            cpu_ops.install()
            return
        if not torch.cuda.is_available():
            raise UsageError(f"torch {torch.__version__} cannot use this machine's GPUs")
        if local_size > torch.cuda.device_count():
            os.environ.update(for_sharing_a_gpu(rank))
        self.device = torch.device("cuda", local_rank % torch.cuda.device_count())
        self.device_model = device_model(torch.cuda.get_device_name(self.device))
        torch.cuda.set_device(self.device)

    def join(self, store: Any, rank: int, world_size: int) -> None:
        """Create the default process group."""
        backend = "gloo" if self.device.type == "cpu" else "nccl"
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=world_size, timeout=FOREVER
        )
        self._use(dist.group.WORLD, store)

    def join_first(self, store: Any, name: str, rank: int, size: int) -> None:
        """Form a group of the first `size` among ranks that all call this."""
        store = dist.PrefixStore(name, store)
        if dist.is_initialized():  # The tests' own default group.
            group = dist.new_group(list(range(size)), timeout=FOREVER)
            if rank < size:
                self._use(group, store)
        elif rank < size:
            # The subgroup is the default group, so that a workload sees what it would elsewhere.
            # Symmetric memory remembers groups by name, which is their count, so skip ahead.
            distributed_c10d._world.group_count = self._joins * _NAMES_PER_JOIN
            self.join(store, rank, size)
        self._joins += 1

    def leave(self) -> None:
        if self._group in distributed_c10d._world.pg_map:
            dist.destroy_process_group(None if self._group is dist.group.WORLD else self._group)
        self._group = None

    def abort(self) -> None:
        """End NCCL's pending work, which frees whoever waits for it."""
        if self._group is not None:
            self._group.abort()

    def is_healthy(self) -> bool:
        try:
            torch.zeros(1, device=self.device).item()
        except RuntimeError:  # A CUDA error that sticks to the process.
            return False
        return True

    def _use(self, group: Any, store: Any) -> None:
        self._group, self._store = group, store
        mesh = DeviceMesh.from_group(group, self.device.type)
        self._env = Env(self.device, group.rank(), group.size(), group, mesh)
        # NCCL connects at first use, which should not count against a test's time.
        dist.all_reduce(torch.zeros(1, device=self.device), group=group)
        if self.device.type == "cuda":
            with warnings.catch_warnings():
                # The call is needless from 2.11, except for the async-TP pass.
                warnings.simplefilter("ignore")
                enable = getattr(_symmetric_memory, "enable_symm_mem_for_group", lambda name: None)
                enable(group.group_name)
            torch.cuda.synchronize()

    def peers(self, job: Job) -> Peers:
        return Peers(dist.PrefixStore(job.id, self._store), self._env)

    @contextmanager
    def world(self, job: Job) -> Iterator[Env]:
        groups = set(distributed_c10d._world.pg_map)
        with Patches() as patches:
            if self.device.type == "cpu":
                patches.replace(_symmetric_memory, "_is_test_mode", True)
            else:
                finish_allocations(patches)
            yield self._env
        for group in [group for group in distributed_c10d._world.pg_map if group not in groups]:
            dist.destroy_process_group(group)

    @contextmanager
    def compiling(self) -> Iterator[None]:
        # Unwritten memory could otherwise hold the right answer, left by an earlier run.
        with Patches() as patches:
            allocator = f"_empty_strided_{self.device.type}"
            patches.wrap(torch._C._dynamo.guards, allocator, _filled_with_nan)
            yield

    def peak_of(self, run: Callable[[], None]) -> int:
        gc.collect()  # Garbage that is freed during the run would hide as much of its peak.
        if self.device.type == "cpu":
            with torch.autograd.profiler.profile(profile_memory=True) as profile:
                run()
            events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
            changes = (event.nbytes() for event in events if event.name() == "[memory]")
            return max(itertools.accumulate(changes, initial=0))
        # As requested, because the size of the block that serves a request depends on the past.
        torch.cuda.reset_peak_memory_stats(self.device)
        before = torch.cuda.memory_stats(self.device)["requested_bytes.all.current"]
        run()
        return int(torch.cuda.memory_stats(self.device)["requested_bytes.all.peak"] - before)

    def clean_up(self) -> None:
        PyCodeCache.cache_clear()
        super().clean_up()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()  # Other ranks may be sharing the GPU.


def _filled_with_nan(stock: Callable[..., torch.Tensor], *args: Any) -> torch.Tensor:
    tensor = stock(*args)
    if tensor.is_floating_point():
        tensor.untyped_storage().fill_(0xFF)
    return tensor
