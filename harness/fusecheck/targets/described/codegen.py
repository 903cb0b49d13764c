"""Running Inductor on fake tensors, up to the code that it generates."""

import dataclasses
import functools
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import sympy
import torch
from torch._dynamo.output_graph import OutputGraph
from torch._guards import TracingContext
from torch._inductor import compile_fx, config, output_code
from torch._inductor.codecache import PyCodeCache
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.fx_passes import joint_graph
from torch._inductor.fx_passes.joint_graph import UniformValueConstantFolder
from torch._inductor.graph import GraphLowering
from torch._subclasses import fake_tensor
from torch._subclasses.meta_utils import MetaTensorDescriber
from torch.distributed import _symmetric_memory
from torch.fx.experimental import proxy_tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ...common.patches import Patches, returns
from ...scheduler.blocks import trial
from ..checks.dry_run import without_kernels
from ..checks.kernels import without_driver
from ..interpreter.tensors import BackedMode
from . import timing, values

_DATA_DEPENDENT_SIZE = 8


@contextmanager
def generating_code(
    mode: Any, note: Callable[[str], None], compiles_kernels: bool = False
) -> Iterator[None]:
    """Compiled graphs take and return the fake tensors of `mode`."""
    with (
        config.patch(compile_threads=1),
        torch._dynamo.config.patch(enable_cpp_symbolic_shape_guards=False),
        Patches() as patches,
    ):
        patches.wrap(OutputGraph, "example_inputs", _inputs_in_dynamos_mode)
        patches.wrap(compile_fx, "compile_fx", partial(_with_inputs_converted, mode))
        if hasattr(ShapeEnv, "transfer_symbols_from_foreign_shape_env"):
            patches.wrap(MetaTensorDescriber, "describe_tensor", partial(_describe_as_real, mode))
        modules: dict[str, Any] = {}
        patches.wrap(GraphLowering, "compile_to_module", partial(_generate_only, mode, modules))
        patches.wrap(PyCodeCache, "load_by_key_path", partial(_load_generated, modules))
        patches.wrap(output_code.CompiledFxGraph, "write_to_disk", partial(_write_real, modules))
        # The trial takes a second a kernel, and the register budget should make it needless.
        patches.wrap(
            trial, "compile_with_triton", _without_driver if compiles_kernels else returns(None)
        )
        timing.stand_in(patches, note)
        # standalone_compile launches each kernel to choose its block size, which no Plan holds.
        patches.replace(PythonWrapperCodegen, "generate_and_run_autotune_block", returns(None))
        # Tracing and folding compute real one-element constants, which decide what remains.
        patches.replace(proxy_tensor, "unset_fake_temporarily", _really_on_cpu)
        patches.wrap(UniformValueConstantFolder, "__init__", _run_on_cpu)
        patches.wrap(UniformValueConstantFolder, "run", _run_on_cpu)
        patches.wrap(joint_graph, "lazy_init", _outside_inference_mode)
        # Larger constants stay on the host; the kernels that read them are the same.
        patches.replace(GraphLowering, "constant_name", lambda graph, name, device: name)
        patches.replace(_symmetric_memory, "_is_test_mode", True)
        # Fake tensors have no address to check, and there is nothing to put in a CUDA graph.
        patches.replace(output_code, "maybe_realign_inputs", returns(None))
        patches.replace(output_code, "cudagraph_post_compile", returns(None))
        patches.replace(output_code, "cudagraph_partition_post_compile", returns(None))
        yield


def _describe_as_real(mode: Any, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """From 2.13, `mark_unbacked` on a tensor of another fake mode is silently ignored."""
    description = stock(*args, **kwargs)
    if description.fake_mode is mode:
        return dataclasses.replace(description, fake_mode=None)
    return description


def _generate_only(
    mode: Any, modules: dict[str, Any], stock: Callable[..., Any], graph: Any
) -> Any:
    outputs = tree_leaves(graph.graph.output_node().args[0])
    outputs = [n.meta.get("val") if isinstance(n, torch.fx.Node) else n for n in outputs]
    declared = [node.meta.get("val") for node in graph.graph.find_nodes(op="placeholder")]
    tracked: values.Values | None = getattr(mode, "values", None)
    if tracked and not _uses_gpu(graph):  # Host tensors are real, and so is their code.
        return stock(graph)
    code = graph.codegen()[0].value
    graph.cache_key, graph.cache_path, graph.cache_linemap = uuid.uuid4().hex, os.devnull, []
    constants = {**graph.constants, **graph.torchbind_constants}
    mutated = list(graph.mutated_input_idxs)
    dry_call = functools.cache(lambda: without_kernels(code, constants))
    interpreted = None
    if isinstance(mode, BackedMode):
        from ..interpreter.module import InterpretedModule  # Spares other runs its imports.

        interpreted = InterpretedModule(code, constants, outputs, mode)

    def call(inputs: list[Any]) -> list[Any]:
        if getattr(mode, "meter", None):
            run = dry_call()
            with mode:
                return list(run(inputs))
        if interpreted:
            return interpreted.call(inputs)
        values.forget([inputs[position] for position in mutated])
        sizes = {
            symbol.node.expr: sympy.Integer(value)
            for symbol, value in zip(declared, inputs, strict=False)
            if isinstance(symbol, torch.SymInt) and isinstance(value, int)
        }
        inputs.clear()  # The real code does this too, which frees what a backward has used.
        return [_example(value, sizes, mode) for value in outputs]

    modules[graph.cache_key] = call
    return _module_of(call)


def _module_of(call: Callable[[list[Any]], list[Any]]) -> SimpleNamespace:
    # vLLM calls `runner.recursively_apply_fns` to wrap each partition in a CUDA graph.
    runner = SimpleNamespace(partitions=[], recursively_apply_fns=returns(None))
    return SimpleNamespace(call=call, runner=runner)


def _load_generated(
    modules: dict[str, Any], stock: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    """A hit in one of torch's caches asks for the module by its key."""
    known = (modules.get(key) for key in (*args, kwargs.get("key")) if isinstance(key, str))
    call = next(filter(None, known), None)
    return _module_of(call) if call else stock(*args, **kwargs)


def _write_real(modules: dict[str, Any], stock: Callable[..., str], compiled: Any) -> str:
    return os.devnull if compiled.cache_key in modules else stock(compiled)


def _uses_gpu(graph: Any) -> bool:
    results = tree_leaves([node.meta.get("val") for node in graph.graph.nodes])
    return any(isinstance(x, torch.Tensor) and x.device.type == "cuda" for x in results)


def _example(value: Any, sizes: dict[sympy.Expr, sympy.Integer], mode: Any) -> Any:
    if isinstance(value, torch.Tensor):
        shape, stride = (
            [_example(n, sizes, mode) for n in dims] for dims in (value.shape, value.stride())
        )
        with mode:
            return torch.empty_strided(shape, stride, dtype=value.dtype, device=value.device)
    if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value
    if (
        isinstance(value, torch.SymInt)
        and not (size := value.node.expr.xreplace(sizes)).free_symbols
    ):
        return int(size)
    if value.node.hint is not None:
        return value.node.hint
    if tracked := getattr(mode, "values", None):
        tracked.note_invention()
    if isinstance(value, torch.SymInt):
        return int(size.subs(dict.fromkeys(size.free_symbols, _DATA_DEPENDENT_SIZE)))
    return _DATA_DEPENDENT_SIZE


def _inputs_in_dynamos_mode(stock: Callable[..., list[Any]], output: Any) -> list[Any]:
    """Before 2.11 the backend rejects another fake mode's tensors: convert them like real ones."""

    def convert(tensor: torch.Tensor) -> torch.Tensor:
        dims = output.tracing_context.tensor_to_context.get(tensor)
        source = dims and dims.tensor_source
        return output.fake_mode.from_tensor(tensor, symbolic_context=dims, source=source)

    return [convert(x) if fake_tensor.is_fake(x) else x for x in stock(output)]


def _with_inputs_converted(
    mode: Any,
    stock: Callable[..., Any],
    model_: Any,
    example_inputs_: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """An engine may hand Inductor a call's own tensors, as vLLM does for `compile_sizes`."""

    def is_ours(value: Any) -> bool:
        return getattr(value, "fake_mode", None) is mode

    inputs = example_inputs_
    if any(map(is_ours, tree_leaves(inputs))):
        context = TracingContext.try_get()
        theirs = context.fake_mode if context else None
        if theirs is None or theirs is mode:
            theirs = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
            if context:
                context.fake_mode = theirs
        inputs = tree_map_only(is_ours, partial(theirs.from_tensor, static_shapes=True), inputs)
    return stock(model_, inputs, *args, **kwargs)


def _outside_inference_mode(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Leave inference mode, in which fake tensors would really move the patterns' constants."""
    with torch.inference_mode(False):
        return stock(*args, **kwargs)


def _without_driver(stock: Callable[..., None], *args: Any) -> None:
    with without_driver():
        stock(*args)


class _OnCpu(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.device, returns(torch.device("cpu")), (args, kwargs))
        return func(*args, **(kwargs or {}))


@contextmanager
def _really_on_cpu() -> Iterator[None]:
    with fake_tensor.unset_fake_temporarily(), _OnCpu():
        yield


def _run_on_cpu(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    with _really_on_cpu():
        return stock(*args, **kwargs)
