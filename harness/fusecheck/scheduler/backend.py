"""`torch.compile(fn, backend="fusecheck")`: Inductor with the fixed scheduler."""

from collections.abc import Sequence
from typing import Any

import torch

from . import releases
from .activation import switch
from .registry import choose


def compile_graph(
    graph: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    **more: Any,
) -> Any:
    """`options` are Inductor's, plus `fusecheck.fixes`, which chooses fixes by name or purpose."""
    releases.warn_if_unsupported(torch.__version__)
    options = dict(options or {})
    fixes = choose(options.pop("fusecheck.fixes", None))
    inductor = torch._TorchCompileInductorWrapper(mode, options, None, **more)
    with switch.to(fixes):
        return inductor(graph, example_inputs)
