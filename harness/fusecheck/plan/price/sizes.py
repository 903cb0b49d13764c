"""A launch's sizes as numbers, in one run of its graph."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from ...common.formulas import evaluate
from ..launch import Launch

_GUESS = 1024
"""The value of a size that neither the plan nor its formula tells."""
_LIST = re.compile(r"(\d+) tensors of (\d+)")
_BETWEEN_RESULTS = re.compile(r", (?![^()]*\))")
_BITS = re.compile(r"[a-z]+(\d+)")
Shape = list[int]


@dataclass(frozen=True)
class Sized:
    launch: Launch
    operands: list[Shape]
    result: Shape
    """The first result of a call, or a kernel's loops."""
    tensors: int
    """For an op on lists, the number of tensors in each list."""
    scale: float
    """The bytes of this run, over those at the sizes that the graph was compiled for."""

    @classmethod
    def of(cls, launch: Launch, examples: Mapping[str, int], sizes: Mapping[str, int]) -> "Sized":
        listed = _LIST.fullmatch(launch.size)
        text = listed[2] if listed else _BETWEEN_RESULTS.split(launch.size)[0]
        operands = [x.shape or shape_of(x.size, examples) for x in launch.operands]
        result, scale = shape_of(text, examples), 1.0
        if sizes:
            before, values = [result, *operands], {**examples, **sizes}
            operands = [shape_of(x.size, values) for x in launch.operands]
            result = shape_of(text, values)
            scale = _scale(launch, before, [result, *operands])
        return cls(launch, operands, result, int(listed[1]) if listed else 1, scale)

    @property
    def bytes(self) -> float:
        return self.launch.bytes * self.scale

    @property
    def elements(self) -> int:
        return math.prod(self.result)

    @property
    def widths(self) -> list[float]:
        """The bytes of an element: of its floats if it has any, else of all its dtypes."""
        dtypes = self.launch.dtypes or ["fp32"]
        return [width_of(x) for x in [x for x in dtypes if "f" in x] or dtypes]

    @property
    def precision(self) -> str:
        """Which of a machine's rates its multiplications run at."""
        dtypes = self.launch.dtypes or ["bf16"]
        if (width := 1 if "i8" in dtypes else min(self.widths)) != 4:
            return "fp8" if width <= 1 else "bf16" if width == 2 else "fp64"
        return "tf32" if "tf32" in dtypes else "fp32"

    def numbers(self, argument: str, default: int = 1) -> list[int]:
        words = self.launch.arguments.get(argument, "").split(",")
        return [int(word) for word in words if re.fullmatch(r"-?\d{1,18}", word)] or [default]


def _scale(launch: Launch, before: list[Shape], after: list[Shape]) -> float:
    """The ratio of this run's bytes to the compiled ones. A static operand keeps its bytes."""
    changed = [(math.prod(x), math.prod(y)) for x, y in zip(before, after, strict=True) if x != y]
    narrowest = min(map(width_of, launch.dtypes or ["fp32"]))
    static = sum(
        math.prod(shape) * (width_of(x.dtype) if x.dtype else narrowest)
        for x, shape, now in zip(launch.operands, before[1:], after[1:], strict=True)
        if shape == now
    )
    share = min(1, static / (launch.bytes or 1))
    ratio = sum(now for _, now in changed) / sum(was for was, _ in changed) if changed else 1
    return share + (1 - share) * ratio


def shape_of(text: str, values: Mapping[str, int]) -> Shape:
    """Evaluate a size's text. 0 counts as 1, since an empty launch costs as much as one element."""
    return [max(1, _number(part, values)) for part in text.split(" x ") if part.strip("?")] or [1]


def _number(formula: str, values: Mapping[str, int]) -> int:
    try:
        known = defaultdict(lambda: _GUESS, values)
        return min(1 << 48, int(formula if formula.isdecimal() else evaluate(formula, known)))
    except (ValueError, OverflowError):
        return _GUESS


def width_of(dtype: str) -> float:
    return max(1, int(bits[1]) / 8) if (bits := _BITS.match(dtype)) else 1
