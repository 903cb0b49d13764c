"""The code that a GPU would get, generated from fake tensors. It is run only to interpret it."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any, NoReturn
from unittest import mock

import sympy
import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives  # Lets DTensor scatter fake parameters.
from torch._dynamo.output_graph import OutputGraph
from torch._inductor import config, output_code
from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder
from torch._inductor.graph import GraphLowering
from torch._inductor.select_algorithm import AlgorithmSelectorCache
from torch._subclasses import fake_tensor
from torch._subclasses.meta_utils import MetaTensorDescriber
from torch.distributed import _symmetric_memory
from torch.distributed.device_mesh import DeviceMesh
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.runtime.jit import JITFunction

from ..errors import UsageError
from ..job import Job
from ..scheduler.patches import Patches
from ..workload import Env
from .base import Target
from .description import Description
from .dry_run import Meter, MeteredMode, without_kernels
from .interpreter import CannotInterpret
from .interpreter.host import no_collectives
from .interpreter.tensors import BackedMode, data_of
from .peers import Alone
from .pretend_driver import pretend, returns

_DATA_DEPENDENT_SIZE = 8


class DescribedGpu(Target):
    def __init__(self) -> None:
        description = Description.of_this_rank()
        pretend(description)
        self.device_model = description.model

    def peers(self, job: Job) -> Alone | None:
        return Alone() if job.interpret else None

    @contextmanager
    def world(self, job: Job) -> Iterator[Env]:
        kind = MeteredMode if job.measure_memory else fake_tensor.FakeTensorMode
        kind = BackedMode if job.interpret else kind
        self._mode = kind(allow_non_fake_inputs=True, shape_env=ShapeEnv())
        dist.init_process_group("fake", store=FakeStore(), rank=job.rank, world_size=job.world_size)
        try:
            with ExitStack() as stack:
                stack.enter_context(Patches()).wrap(DeviceMesh, "__init__", _with_cuda_in_use)
                mesh = DeviceMesh("cuda", list(range(job.world_size)))
                # Part of its equality: DTensor's caches keep ranks apart.
                mesh._thread_id = job.rank
                if isinstance(self._mode, BackedMode):
                    stack.enter_context(no_collectives())
                    stack.enter_context(self._mode.allocating())
                yield Env(torch.device("cuda", 0), job.rank, job.world_size, dist.group.WORLD, mesh)
        finally:
            if dist.is_initialized():
                dist.destroy_process_group()

    @contextmanager
    def building(self) -> Iterator[None]:
        # Module.to refuses to swap parameters that are weakly referenced, as all fake tensors are.
        no_references = SimpleNamespace(getweakrefs=returns([]))
        with self._mode, mock.patch("torch.utils.weakref", no_references):
            yield

    @contextmanager
    def compiling(self) -> Iterator[None]:
        with (
            config.patch(compile_threads=1),
            torch._dynamo.config.patch(enable_cpp_symbolic_shape_guards=False),
            Patches() as patches,
        ):
            patches.wrap(OutputGraph, "example_inputs", _inputs_in_dynamos_mode)
            if hasattr(ShapeEnv, "transfer_symbols_from_foreign_shape_env"):
                patches.wrap(MetaTensorDescriber, "describe_tensor", self._describe_as_real)
            patches.wrap(GraphLowering, "compile_to_module", self._generate_only)
            patches.wrap(AlgorithmSelectorCache, "make_precompile_fn", _cannot_time)
            # Tracing and folding compute real one-element constants, which decide what remains.
            patches.replace(proxy_tensor, "unset_fake_temporarily", _really_on_cpu)
            patches.wrap(UniformValueConstantFolder, "run", _run_on_cpu)
            # Larger constants stay on the host; the kernels that read them are the same.
            patches.replace(GraphLowering, "constant_name", lambda graph, name, device: name)
            patches.replace(_symmetric_memory, "_is_test_mode", True)
            # Fake tensors have no address to check, and there is nothing to put in a CUDA graph.
            patches.replace(output_code, "maybe_realign_inputs", returns(None))
            patches.replace(output_code, "cudagraph_post_compile", returns(None))
            patches.replace(output_code, "cudagraph_partition_post_compile", returns(None))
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

    def _describe_as_real(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """From 2.13, `mark_unbacked` on a tensor of another fake mode is silently ignored."""
        description = stock(*args, **kwargs)
        if description.fake_mode is self._mode:
            return dataclasses.replace(description, fake_mode=None)
        return description

    def _generate_only(self, stock: Callable[..., Any], graph: Any) -> Any:
        outputs = tree_leaves(graph.graph.output_node().args[0])
        outputs = [n.meta.get("val") if isinstance(n, torch.fx.Node) else n for n in outputs]
        declared = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
        code = graph.codegen()[0].value
        graph.cache_key, graph.cache_path, graph.cache_linemap = "", "", []
        constants = {**graph.constants, **graph.torchbind_constants}
        dry_call = functools.cache(lambda: without_kernels(code, constants))
        interpreted = None
        if isinstance(self._mode, BackedMode):
            from .interpreter.module import InterpretedModule  # Spares other runs its imports.

            interpreted = InterpretedModule(code, constants, outputs, self._mode)

        def call(inputs: list[Any]) -> list[Any]:
            if getattr(self._mode, "meter", None):
                run = dry_call()
                with self._mode:
                    return list(run(inputs))
            if interpreted:
                return interpreted.call(inputs)
            sizes = {
                symbol.node.expr: sympy.Integer(value)
                for symbol, value in zip(declared, inputs, strict=False)
                if isinstance(symbol, torch.SymInt) and isinstance(value, int)
            }
            return [self._example(value, sizes) for value in outputs]

        # An engine's wrappers for the partitions have nothing to wrap.
        runner = SimpleNamespace(partitions=[], recursively_apply_fns=returns(None))
        return SimpleNamespace(call=call, runner=runner)

    def _example(self, value: Any, sizes: dict[sympy.Expr, sympy.Integer]) -> Any:
        if isinstance(value, torch.Tensor):
            shape, stride = (
                [self._example(n, sizes) for n in dims] for dims in (value.shape, value.stride())
            )
            with self._mode:
                return torch.empty_strided(shape, stride, dtype=value.dtype, device=value.device)
        if isinstance(value, torch.SymInt):
            size = value.node.expr.xreplace(sizes)
            if size.free_symbols and value.node.hint is not None:
                return value.node.hint
            return int(size.subs(dict.fromkeys(size.free_symbols, _DATA_DEPENDENT_SIZE)))
        if isinstance(value, torch.SymFloat | torch.SymBool):
            return _DATA_DEPENDENT_SIZE if value.node.hint is None else value.node.hint
        return value


def _with_cuda_in_use(stock: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Otherwise a mesh guesses its device from the rank, and warns."""
    with mock.patch("torch.cuda.is_initialized", returns(True)):
        stock(*args, **kwargs)


def _inputs_in_dynamos_mode(stock: Callable[..., list[Any]], output: Any) -> list[Any]:
    """Before 2.11 the backend rejects another fake mode's tensors: convert them like real ones."""

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        dims = output.tracing_context.tensor_to_context.get(tensor)
        source = dims and dims.tensor_source
        return output.fake_mode.from_tensor(tensor, symbolic_context=dims, source=source)

    return [convert(x) if fake_tensor.is_fake(x) else x for x in stock(output)]


def _cannot_time(*args: Any, **kwargs: Any) -> NoReturn:
    raise UsageError("autotuning times kernels, which needs a real GPU: use the cuda target")


class _OnCpu(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.device, returns(torch.device("cpu")), (args, kwargs))
        return func(*args, **(kwargs or {}))


@contextmanager
def _really_on_cpu() -> Iterator[None]:
    with fake_tensor.unset_fake_temporarily(), _OnCpu():
        yield


def _run_on_cpu(stock: Callable[..., Any], *args: Any) -> Any:
    with _really_on_cpu():
        return stock(*args)
