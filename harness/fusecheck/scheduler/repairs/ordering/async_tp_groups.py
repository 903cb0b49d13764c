"""Async TP does nothing unless the deprecated `enable_symm_mem_for_group` was called.

Defect: with `_micro_pipeline_tp`, nothing is fused and nothing is said unless the program has
called that function. Its deprecation says that there is no need to, and torchtitan 0.2 does not.

Cause: symmetric memory has stopped needing the call, but the pass still asks whether it was made.

Fix: let async tensor parallelism work without the deprecated `enable_symm_mem_for_group`.

Safe because: the fused ops are stock's and set up their own memory. Only a group within one node is
accepted. A program that enables any group has chosen for itself, and is left alone.
"""

import os

import torch
import torch.distributed as dist
from torch.distributed import _symmetric_memory

from ...failures import fired


def is_usable(is_enabled: bool, name: str) -> bool:
    if is_enabled:
        return True
    if _symmetric_memory._group_name_to_store or not torch.cuda.is_available():
        return False
    group = dist.distributed_c10d._resolve_process_group(name)
    node_size = int(os.environ.get("LOCAL_WORLD_SIZE") or torch.cuda.device_count())
    nodes = {rank // node_size for rank in dist.get_process_group_ranks(group)}
    if len(nodes) > 1 or dist.get_backend(group) == "gloo":
        return False
    fired(__name__)
    return True
