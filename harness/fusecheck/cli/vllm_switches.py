"""vLLM's own switches that may fuse more, as parameters of the workload. It needs no vLLM."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..plan import Plan

_CUSTOM_OPS = {
    "quant_fp8": re.compile(r"fp8_quant|quant_fp8"),
    "rms_norm": re.compile(r"rms_norm"),
    "silu_and_mul": re.compile(r"silu_and_mul"),
    "rotary_embedding": re.compile(r"rotary_embedding"),
}
"""By vLLM's name for each, the launches that Inductor could fuse if they were plain torch."""


def switches(plan: Plan, params: Mapping[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each switch to try, with the words that name it."""
    engine = dict(params.get("engine") or {})
    compilation = engine.get("compilation_config") or {}
    if not isinstance(compilation, Mapping) or not plan.graphs:
        return
    calls = [op for launch in plan.launches if not launch.is_kernel for op in launch.ops]
    changes: list[dict[str, Any]] = []
    for name, pattern in _CUSTOM_OPS.items():
        if any(map(pattern.search, calls)):
            others = [x for x in compilation.get("custom_ops", ()) if x.lstrip("+-") != name]
            changes.append({"custom_ops": [*others, f"-{name}"]})
    if not compilation.get("use_inductor_graph_partition"):
        changes.append({"use_inductor_graph_partition": True})
    for change in changes:
        words = " ".join(f"compilation_config.{name}={value!r}" for name, value in change.items())
        yield (
            words,
            {**params, "engine": engine | {"compilation_config": {**compilation, **change}}},
        )
