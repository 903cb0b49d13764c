"""Compiling generated Triton kernels as Inductor would, which needs no GPU."""

import functools
import re
import subprocess
import tempfile
from collections.abc import Callable
from typing import Any

import triton
from torch._inductor.runtime import triton_helpers, triton_heuristics
from triton.runtime.errors import OutOfResources, PTXASError

from ...common.errors import FusecheckError
from ...common.patches import Patches, returns
from ...plan import Graph, RankPlan
from . import output_code

_ERROR_LINES = 14
_nothing = returns(None)


def compile_kernels(plan: RankPlan) -> None:
    """Compile every Triton kernel of `plan`, and give its launches their registers and spills."""
    for graph in plan.graphs:
        compile_one = functools.partial(_compile_for, graph)
        output_code.load(graph.code, compile_one, multi_kernel=_nothing, cpp_pybinding=_nothing)


def _compile_for(graph: Graph, name: str, kernel: Any) -> None:
    try:
        binary = _compile(kernel)
    except Exception as error:
        raise FusecheckError(
            f"Triton cannot compile {name}, in the {graph.phase} graph:\n{_explain(error)}"
        ) from None
    usage = _resource_usage(binary)
    for launch in graph.launches:
        if launch.name == name:
            launch.registers, launch.spills = usage


def without_driver() -> Patches:
    """Until the returned patches close, Inductor compiles a kernel without loading it."""
    patches = Patches()
    patches.replace(triton_helpers, "set_driver_to_gpu", _nothing)
    # This logger would print the whole kernel.
    patches.replace(triton_heuristics.log, "exception", _nothing)
    patches.replace(triton_heuristics.StaticTritonCompileResult, "can_statically_launch", _nothing)
    return patches


def _compile(kernel: Any) -> Any:
    """The binary of the first config that fits the GPU."""
    binaries = []

    def keep(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        binaries.append(stock(*args, **kwargs))
        return binaries[-1]

    driver = triton.runtime.driver.active
    limit = driver.utils.get_device_properties(driver.get_current_device())["max_shared_mem"]
    with without_driver() as patches:
        patches.wrap(triton, "compile", keep)
        for config in kernel.configs:
            try:
                kernel._precompile_config(config)
            except (OutOfResources, PTXASError) as error:
                problem = error
                continue
            if binaries[-1].metadata.shared <= limit:
                return binaries[-1]
            problem = OutOfResources(binaries[-1].metadata.shared, limit, "shared memory")
    raise problem


def _resource_usage(binary: Any) -> tuple[int, int]:
    """Registers, and spills as Triton counts them: 4-byte words of a thread's local memory."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        report = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    usage = report.partition(f"Function {binary.metadata.name}:")[2].strip().partition("\n")[0]
    sizes = {name: int(size) for name, size in re.findall(r"(\w+):(\d+)", usage)}
    return sizes["REG"], (sizes["STACK"] + sizes["LOCAL"]) // 4


def _explain(error: BaseException) -> str:
    """Triton wraps an error once for each function that it was in, and the innermost says why."""
    lines = f"{type(error).__name__}: {error}".strip().splitlines()
    if len(lines) > _ERROR_LINES:
        lines[1 : 1 - _ERROR_LINES] = []
    cause = error
    while cause.__cause__ is not None:
        cause = cause.__cause__
    last = str(cause).strip().rpartition("\n")[2]
    return "\n".join(lines if last in "\n".join(lines) else [*lines, last])
