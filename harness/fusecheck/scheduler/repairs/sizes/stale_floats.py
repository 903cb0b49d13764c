"""A Python float that changes between calls gets the code of an earlier value.

Defect: after `f(x, 1.0)` and `f(y, 0.5)`, a call of `f(y, 1.0)` can silently clamp at 0.5.

Cause: the second call makes the float an input. An op that cannot take it as a tensor has its value
built in afterwards. By then AOTAutograd's cache has made its key, and it guards on no float.

Fix: keep a graph that takes a changing float out of AOTAutograd's cache.

Safe because: the graph is only traced again. Inductor's own cache still serves it, and that key has
the value.

Upstream: pytorch#195040, pytorch#197889.
"""

import torch
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache
from torch.fx import GraphModule

from ...failures import fired, intended


def bypass_cache(module: GraphModule) -> None:
    values = (node.meta.get("example_value") for node in module.graph.nodes)
    if any(isinstance(value, torch.SymFloat) and _is_input(value) for value in values):
        fired(__name__)
        raise intended(BypassAOTAutogradCache("fusecheck: a float may be built into the graph"))


def _is_input(value: torch.SymFloat) -> bool:
    """Whether a symbolic float comes from a float input.

    One that is computed from sizes is guarded with them, and one from data has no hint.
    """
    symbols = value.node._expr.free_symbols
    return value.node.hint is not None and any(not symbol.is_integer for symbol in symbols)
