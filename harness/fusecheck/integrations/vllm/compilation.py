"""What vLLM's compiler tells of its graphs: their ranges of tokens, and its passes' matches."""

from collections import Counter
from collections.abc import Callable
from importlib import import_module
from typing import Any

from ...common.patches import Patches, arguments_of
from ...plan import Graph


def follow_compiler(patches: Patches, graphs: list[Graph], most: int) -> Counter[str]:
    """Label each graph as it joins `graphs`. The result counts each pass's matches as they come."""
    backends, matches = import_module("vllm.compilation.backends"), Counter[str]()

    def compile(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given, first = arguments_of(stock, args, kwargs), len(graphs)
        compiled = stock(*args, **kwargs)
        if span := given.get("compile_range"):
            least, highest = span.start, span.end
        else:
            least, highest = given["runtime_shape"] or 1, given["runtime_shape"] or most
        for graph in graphs[first:]:
            graph.tokens = [least, highest]
        return compiled

    def run_passes(stock: Callable[..., None], manager: Any, graph: Any) -> None:
        counting = [x for x in manager.passes if hasattr(x, "matched_count")]
        for each in counting:
            each.matched_count = 0  # A pass that does not apply to this range keeps its last count.
        stock(manager, graph)
        for each in counting:
            matches[type(each).__name__] += each.matched_count

    patches.wrap(backends.CompilerManager, "compile", compile)
    patches.wrap(backends.PostGradPassManager, "__call__", run_passes)
    return matches
