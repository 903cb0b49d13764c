"""The Triton text of reductions, and of the totals that a loop keeps for them."""

import math

import torch

from . import ir

# This takes one instruction, where the helper of older releases takes three.
EXTREMUM = "tl.{}imum({}, {}, tl.PropagateNan.ALL)"


def identity(value: ir.Reduce) -> str:
    if value.kind == "sum":
        return "0.0"
    if value.dtype.is_floating_point:
        return f'float("{math.inf if value.kind == "min" else -math.inf}")'
    limits = torch.iinfo(value.dtype)
    return str(limits.max if value.kind == "min" else limits.min)


def combined(kind: str, first: str, second: str) -> str:
    return f"{first} + {second}" if kind == "sum" else EXTREMUM.format(kind, first, second)


def combine_function(kind: str) -> str:
    """The source of a combine function for `helper_functions.add`, which fills in the name."""
    return f"@triton.jit\ndef {{name}}(a, b):\n    return {combined(kind, 'a', 'b')}\n"


def exponential(number: object, largest: str, scale: object) -> str:
    """The text of `exp((number - largest) * scale)`, with the hardware's approximate `exp`.

    Its error grows only where the term is too small to count in a sum.
    """
    finite = f'tl.where(tl.abs({largest}) == float("inf"), 0.0, {largest})'
    return f"tl.exp(({number} - {finite}) * {scale})"


def rescaled(total: str, before: str, largest: str, scale: object) -> str:
    """The text that rescales an online sum from the maximum `before` to the maximum `largest`."""
    factor = exponential(before, largest, scale)
    return f'{total} * tl.where({before} == float("-inf"), 1.0, {factor})'
