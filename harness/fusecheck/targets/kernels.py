"""Loading a generated Triton kernel from its source, and compiling it as Inductor would."""

import re
import subprocess
import tempfile
from collections.abc import Callable
from typing import Any

import triton
from torch._inductor.codecache import PyCodeCache
from torch._inductor.runtime import triton_helpers, triton_heuristics
from triton.runtime.errors import OutOfResources, PTXASError

from ..errors import FusecheckError
from ..outputcode.module import OutputModule
from ..plan import RankPlan
from ..scheduler.patches import Patches

_ERROR_LINES = 14


def load_kernel(source: str) -> Any:
    """A fresh autotuner, with its signature and configs. Inductor's own are cached and used up."""
    _, path = PyCodeCache.write(source)  # Triton reads a kernel's text from its file.
    scope: dict[str, Any] = {"__name__": "generated_kernel", "__file__": path}
    with Patches() as patches:
        patches.replace(triton_helpers, "set_driver_to_gpu", _nothing)  # It may be a pretended one.
        exec(compile(source, path, "exec", dont_inherit=True), scope)
    return next(x for x in scope.values() if isinstance(x, triton_heuristics.CachingAutotuner))


def compile_kernels(plan: RankPlan) -> None:
    """Compile every Triton kernel of `plan`, and give its launches their registers and spills."""
    for graph in plan.graphs:
        for name, source in OutputModule(graph.code).kernels.items():
            if source.count("@triton_heuristics.") != 1:  # C++, or a choice among other kernels.
                continue
            try:
                usage = _resource_usage(_compile(load_kernel(source)))
            except Exception as error:
                raise FusecheckError(
                    f"Triton cannot compile {name}, in the {graph.phase} graph:\n{_explain(error)}"
                ) from None
            for launch in graph.launches:
                if launch.name == name:
                    launch.registers, launch.spills = usage


def _compile(kernel: Any) -> Any:
    """The binary of the first config that fits the GPU."""
    binaries = []

    def keep(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        binaries.append(stock(*args, **kwargs))
        return binaries[-1]

    driver = triton.runtime.driver.active
    limit = driver.utils.get_device_properties(driver.get_current_device())["max_shared_mem"]
    with Patches() as patches:
        patches.wrap(triton, "compile", keep)
        patches.replace(triton_helpers, "set_driver_to_gpu", _nothing)
        patches.replace(triton_heuristics.log, "exception", _nothing)  # It prints the whole kernel.
        patches.replace(
            triton_heuristics.StaticTritonCompileResult, "can_statically_launch", _nothing
        )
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


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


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
