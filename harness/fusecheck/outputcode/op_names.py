"""The ops in a kernel's name, which joins them with the underscores that they also contain."""

import functools
import re
from importlib.util import find_spec
from pathlib import Path

_OUTSIDE_ATEN = (
    *("convert_element_type", "prepare_softmax_online", "inductor_seeds", "inductor_lookup_seed"),
    *("inductor_random", "inductor_force_stride_order", "_low_memory_max_pool_with_offsets"),
    *("wait_tensor", "all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor"),
    "all_to_all_single",
)


def ops_in(kernel: str) -> list[str]:
    """`cpp_fused__to_copy_native_layer_norm_0` -> `_to_copy`, `native_layer_norm`."""
    words, ops = kernel.partition("_fused_")[2].split("_"), []
    while words:
        ends = range(min(len(words), 12), 0, -1)
        end = next((end for end in ends if "_".join(words[:end]) in _known()), 1)
        ops.append("_".join(words[:end]))
        del words[:end]
    return [op for op in ops if op and not op.isdigit()]


@functools.cache
def _known() -> frozenset[str]:
    """The names of torch's ops, from the list that ships with it, so that torch is not imported."""
    folders = getattr(find_spec("torchgen"), "submodule_search_locations", ())
    lists = (
        x for folder in folders for x in Path(folder).glob("packaged/*/*/native_functions.yaml")
    )
    text = "".join(file.read_text("utf-8") for file in lists)
    return frozenset([*_OUTSIDE_ATEN, *re.findall(r"^- func: (\w*[^\W_])\b", text, re.MULTILINE)])
