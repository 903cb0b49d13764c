"""Fixed answers in place of the timings that Inductor would take on a GPU.

None of them reaches Inductor's caches, where a real run would take it for a measurement.
"""

import importlib
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch._inductor import config, utils
from torch._inductor.fx_passes import pad_mm
from torch._inductor.scheduler import Scheduler
from torch._inductor.select_algorithm import AlgorithmSelectorCache, ExternKernelCaller
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.flop_counter import flop_registry

from ...common.patches import Patches, returns

Note = Callable[[str], None]
_OVERLAP = "torch._inductor.fx_passes.overlap_scheduling"
_UNKNOWN_SIZE = 8


def stand_in(patches: Patches, note: Note) -> None:
    def declare(what: str) -> None:
        note(f"nothing was timed, so a GPU may choose otherwise: {what}")

    patches.wrap(AlgorithmSelectorCache, "__call__", partial(_library_or_first, declare))
    patches.wrap(Scheduler, "speedup_by_fusion", partial(_fuse, "benchmark_fusion", declare))
    patches.wrap(
        Scheduler, "speedup_by_combo_kernel", partial(_fuse, "benchmark_combo_kernel", declare)
    )
    decision = "_should_pad" if hasattr(pad_mm, "_should_pad") else "_should_pad_bench"
    patches.wrap(pad_mm, decision, partial(_no_padding, declare))
    if find_spec(_OVERLAP):
        overlap = importlib.import_module(_OVERLAP)
        patches.replace(overlap, "benchmark_node_with_cache_key", partial(_roofline, declare))
        align = "_align_compute_nodes_runtime_estimations_across_all_distributed_ranks"
        patches.replace(overlap.OverlapScheduler, align, returns(None))


def _library_or_first(
    declare: Note, stock: Callable[..., Any], cache: Any, name: str, choices: Any, *a: Any, **k: Any
) -> Any:
    for narrow in getattr(cache, "preprocessing_fns", ()):
        choices = narrow(choices)
    if len(choices := [choice for choice in choices if choice is not None]) > 1:
        declare("autotuning took the library's kernel, or else the first template")
        choices = [next((x for x in choices if isinstance(x, ExternKernelCaller)), choices[0])]
    return stock(cache, name, choices, *a, **k)


def _fuse(option: str, declare: Note, stock: Callable[..., Any], *args: Any) -> Any:
    if not getattr(config, option):
        return stock(*args)
    declare(f"{option} kept every fusion")
    with config.patch({option: False}):
        return stock(*args)


def _no_padding(declare: Note, stock: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
    if config.force_shape_pad:
        return stock(*args, **kwargs)
    declare("shape_padding padded no matmul")
    return False


def _roofline(declare: Note, node: Any, custom: Any = None) -> tuple[float, None]:
    """Milliseconds at the GPU's peak rates, and no key under which to cache them."""
    if custom and (given := custom(node, None)) is not None:
        return given, None
    declare("overlap scheduling took each op's time at the GPU's peak rates")
    args, kwargs, result = tree_map(_sized, (node.args, dict(node.kwargs), node))
    tensors = [x for x in tree_leaves((args, kwargs, result)) if isinstance(x, torch.Tensor)]
    flops = flop_registry[node.target.overloadpacket](*args, **kwargs, out_val=result)
    dtype = torch.float32 if tensors[0].element_size() > 2 else torch.bfloat16
    computing = flops / (utils.get_device_tflops(dtype) * 1e9)
    moving = sum(x.numel() * x.element_size() for x in tensors) / (utils.get_gpu_dram_gbps() * 1e6)
    return max(computing, moving), None


def _sized(value: Any) -> Any:
    """An argument with plain numbers as its sizes, so that counting adds no guard."""
    if isinstance(value, torch.fx.Node):
        return tree_map(_sized, value.meta.get("val"))
    if isinstance(value, torch.SymInt):
        return value.node.hint or _UNKNOWN_SIZE
    if isinstance(value, torch.Tensor):
        return torch.empty([*map(_sized, value.shape)], dtype=value.dtype, device="meta")
    return value
