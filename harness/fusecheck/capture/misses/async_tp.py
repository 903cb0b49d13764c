"""Why async tensor parallelism has left an all-gather and its matmuls apart."""

import functools
from typing import Any

from torch._inductor import config
from torch.distributed import _symmetric_memory


def obstacle(first: Any, second: Any) -> str | None:
    """The arguments are the FX nodes of a producer and its consumer."""
    if not config._micro_pipeline_tp or first is None:
        return None
    from ...scheduler.repairs.ordering import gathers  # Spares other runs the import of the pass.

    gathered = next(filter(gathers.is_gathered, (first, *first.users)), None)
    if gathered is None:
        return None
    gather = gathered.args[0]
    is_hidden = second in gathers.hidden_matmuls(gathered)
    if not _symmetric_memory.is_symm_mem_enabled_for_group(gather.args[2]):
        if is_hidden or gather in _fusible_gathers(gather.graph):
            return "async TP skips a group for which enable_symm_mem_for_group was not called"
    elif is_hidden:
        return (
            "async TP does not see the matmul behind a view of the all-gather's result, "
            "such as the one that gathers a batch of 1"
        )
    return None


@functools.lru_cache(maxsize=1)
def _fusible_gathers(graph: Any) -> set[Any]:
    from torch._inductor.fx_passes import micro_pipeline_tp

    found = micro_pipeline_tp.find_all_gather_patterns(graph)
    return {x.ag_node for x in found if micro_pipeline_tp._find_consumer_matmuls(x.res_node)}
