"""Listing each graph in a file before it is compiled, so that it outlives a compiler's crash."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from torch._dynamo.output_graph import OutputGraph
from torch._inductor.graph import GraphLowering, SubgraphLowering

from ..common.patches import Patches
from ..plan.listing import Listing
from .listing import list_lowered, list_traced


@contextmanager
def logging_listings(path: str | None) -> Iterator[None]:
    """Append a line to `path` for each graph: `traced` or `lowered`, and a packed listing."""

    def write(stage: str, make: Callable[[], Listing]) -> None:
        # A graph that cannot be listed must still compile, or fail, as it would have.
        with suppress(Exception), open(str(path), "a") as file:
            file.write(f"{stage} {make().packed()}\n")

    def traced(stock: Callable[..., Any], output: Any, module: Any, *args: Any) -> Any:
        options = _options_of(output.compiler_fn)
        write("traced", lambda: list_traced(module.graph, output.shape_env, options))
        return stock(output, module, *args)

    def lowered(stock: Callable[..., Any], graph: Any, *args: Any) -> Any:
        if not isinstance(graph, SubgraphLowering):
            write("lowered", lambda: list_lowered([graph.graph], graph.sizevars.shape_env, {}))
        return stock(graph, *args)

    with Patches() as patches:
        if path is not None:
            patches.wrap(OutputGraph, "call_user_compiler", traced)
            patches.wrap(GraphLowering, "run", lowered)
        yield


def _options_of(backend: Any) -> dict[str, Any]:
    """The options of `torch.compile`, from the backend object inside Dynamo's wrappers."""
    while backend is not None and not isinstance(getattr(backend, "config", None), dict):
        backend = getattr(backend, "__wrapped__", None)
    return {} if backend is None else backend.config
