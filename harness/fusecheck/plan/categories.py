"""The categories of missed fusions. Where several apply, the first in this order is given."""

import re

CATEGORIES = {
    "async_tp": "async TP is on, but has left a collective and its matmul apart",
    "collective": "one side is a collective",
    "extern": "one side is a library call or a custom op",
    "device": "the two run on different devices",
    "in_between": "another launch has to run between the two",
    "split_reduction": "Inductor split one reduction into stages",
    "rand_seed": "each random op reads its own seed from one buffer",
    "gather": "one side reads at indices that come from data",
    "scatter": "one side writes at indices that come from data",
    "mutation": "one side overwrites memory that the other uses",
    "template": "one side is a template, which takes only simple prologues and epilogues",
    "flip": "the two walk the buffer in opposite directions",
    "roll": "one side's index wraps around",
    "repeat": "one side tiles the buffer",
    "different_numel": "the two touch different numbers of elements",
    "broadcast": "the same elements, but one side uses each many times",
    "offset": "the same pattern from different starting points",
    "loop_order": "the same elements in different orders",
    "strides": "as many elements, at different strides",
    "reduction_shape": "two reductions whose rows differ",
    "symbolic_size": "the sizes fit, but Inductor cannot prove it",
    "reshape": "the same elements in the same order, under formulas that Inductor does not equate",
    "mix_order": "one side is a mix-order kernel, which takes few partners",
    "foreach": "one side is a foreach kernel, which takes few partners",
    "tiling": "the two want different tilings",
    "limit": "a size limit or a heuristic",
    "unknown": "none of these",
}

COLLECTIVE_NAME = re.compile(
    r"c10d|symm_mem|_dtensor|all_?(gather|reduce|to_?all)|reduce_?scatter", re.IGNORECASE
)
"""Tells a collective from another call. It also matches custom ops that are named after one."""
