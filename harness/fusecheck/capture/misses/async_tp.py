"""Why async tensor parallelism has left an all-gather and a matmul apart."""

from typing import Any

from torch._inductor import config
from torch.distributed import _symmetric_memory


def obstacle(first: Any, second: Any) -> str | None:
    """The arguments are the FX nodes of a producer and its consumer."""
    if not config._micro_pipeline_tp or first is None:
        return None
    from ...scheduler import gathers  # Spares other runs the import of the pass.

    gathered = next(filter(gathers.is_gathered, (first, *first.users)), None)
    if gathered is None or second not in gathers.matmuls_of(gathered):
        return None
    if not _symmetric_memory.is_symm_mem_enabled_for_group(gathered.args[0].args[2]):
        return "async TP skips a group for which enable_symm_mem_for_group was not called"
    if second in gathers.hidden_matmuls(gathered):
        return (
            "async TP does not see the matmul behind a view of the all-gather's result, "
            "such as the one that gathers a batch of 1"
        )
    return None
