"""Whether a compiled result is eager's, up to rounding.

A result passes if it is as close as one rounding to its dtype explains. If not, it gets a second
chance against an unrounded run: it may be as far from that as eager itself is, with some slack.
That chance does not cover what the fixes add to stock's error.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch

_SLACK = 2.0
_FLOAT32_ERROR = 2e-5
_LUCK = 2**-11
"""Eager's error in a scalar, such as a loss, is one draw, and may be very small by luck."""
_JUMP = 0.5
"""If rounding alone changes a result by this much, it has moved an index or turned a comparison."""
_MUCH_FURTHER = 4.0
_LEAST_MASK = 1e4
"""A mask's value stands for an infinity, and says nothing about the size of the others."""
FURTHER_THAN_STOCK = "is much further from eager than under stock"


@dataclass(frozen=True)
class Distance:
    """Three views of an error, each relative to the right values."""

    norm: float
    scale: float
    """The part that is a common factor. Rounding has next to none; a wrong constant does."""
    worst: float
    """The worst element, against its own size plus the typical size."""
    where: list[int]
    odd: int = 0
    """How many elements differ and are not finite on one side. The other fields ignore them."""


def difference(actual: Any, expected: Any, tolerance: float | None, unrounded: Any) -> str | None:
    """What is wrong with `actual`, if anything. `unrounded` is None on the first try."""
    if not (torch.is_tensor(actual) and torch.is_tensor(expected)):
        if isinstance(actual, float) and isinstance(expected, float):
            is_huge = max(abs(actual), abs(expected)) > torch.finfo(torch.float32).max
            held = functools.partial(
                torch.tensor, dtype=torch.float64 if is_huge else torch.float32
            )
            second = None if unrounded is None else held(unrounded)
            return difference(held(actual), held(expected), tolerance, second)
        same = type(actual) is type(expected) and actual == expected
        return None if same else f"is {_brief(actual)}, and in eager {_brief(expected)}"
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return f"is {_brief(actual)}, and in eager {_brief(expected)}"
    if not torch.is_tensor(unrounded) or unrounded.shape != expected.shape:
        unrounded = None
    if actual.numel() == 0:
        return None
    if tolerance is not None:
        distance = _distance(actual, expected)
        error = math.inf if distance.odd else distance.norm
        return None if error <= tolerance else f"has relative error {error:.2g}, over {tolerance:g}"
    if actual.is_floating_point() or actual.is_complex():
        return _float_difference(actual, expected, unrounded)
    return _integer_difference(actual, expected, unrounded)


def _float_difference(actual: Any, expected: Any, unrounded: Any) -> str | None:
    step = torch.finfo(actual.dtype).eps
    floor = _FLOAT32_ERROR if actual.dtype.itemsize <= 4 else 1e-10
    # In fp8 one rounding step is 12%, but only the few elements near a tie may differ by it.
    usual = max(floor, min(step / 2, 0.005), step / math.sqrt(actual.numel()))
    limits = {"norm": usual, "scale": usual, "worst": max(2 * step, 20 * floor)}
    error = _distance(actual, expected)
    if unrounded is not None:
        noise, error = _distance(expected, unrounded), _distance(actual, unrounded)
        luck = _LUCK / actual.numel() if noise.norm > torch.finfo(torch.float32).eps else 0
        chance = 4 * noise.norm / math.sqrt(actual.numel()) + luck
        limits["norm"] += _SLACK * noise.norm + chance
        limits["scale"] += _SLACK * noise.scale + chance + noise.norm * limits["norm"]
        limits["worst"] += 2 * _SLACK * noise.worst + luck
        nearer = min(error.norm, _distance(actual, expected).norm)
        if _has_jumped(expected, unrounded, noise) and nearer > _JUMP / 2:
            return f"has relative error {nearer:.2g}, both with eager's roundings and without them"
    if error.odd:
        return f"has a NaN or an infinity where eager has none, or the reverse, at {error.where}"
    if error.norm > limits["norm"]:
        return f"has relative error {error.norm:.2g}, over {limits['norm']:.2g}"
    if error.scale > limits["scale"]:
        return f"is off by a common factor of {error.scale:.2g}, over {limits['scale']:.2g}"
    if error.worst > limits["worst"]:
        got, wanted = (x[tuple(error.where)].item() for x in (actual, expected))
        return f"is {got:.6g} at {error.where}, and in eager {wanted:.6g}"
    return None


def _has_jumped(expected: Any, unrounded: Any, noise: Distance) -> bool:
    """A result that should be 0, such as the gradient of a bias before a norm, is all noise."""
    return noise.norm > _JUMP and (
        _widened(expected).nan_to_num(0, 0, 0).norm()
        < 1.2 * _widened(unrounded).nan_to_num(0, 0, 0).norm()
    )


def _integer_difference(actual: Any, expected: Any, unrounded: Any) -> str | None:
    """Integers must be equal, unless rounding is seen to move them, as in int8 quantisation."""
    wrong = int((actual != expected).sum())
    if wrong and unrounded is not None:
        moved = int((expected != unrounded).sum())
        gap, eager_gap = ((x.long() - unrounded.long()).abs().max() for x in (actual, expected))
        if int((actual != unrounded).sum()) <= _SLACK * moved and gap <= _SLACK * eager_gap:
            return None
    return f"differs in {wrong} of {actual.numel()} elements" if wrong else None


def further_than_stock(actual: Any, expected: Any, stock: Any) -> str | None:
    """What is wrong with `actual`, if stock's result is much nearer to eager's."""
    results = [torch.tensor(x) if isinstance(x, float) else x for x in (actual, expected, stock)]
    if not all(map(torch.is_tensor, results)) or len({x.shape for x in results}) > 1:
        return None
    actual, expected, stock = results
    if not (actual.is_floating_point() or actual.is_complex()):
        ours, theirs = (int((x != expected).sum()) for x in (actual, stock))
        # Another order of a sum moves the few quantised values that are next to a tie.
        if ours > _MUCH_FURTHER * theirs + actual.numel() // 1000:
            return f"{FURTHER_THAN_STOCK}: {ours} elements differ, against {theirs}"
        return None
    error, usual = _distance(actual, expected), _distance(stock, expected)
    if error.odd > usual.odd:
        return f"{FURTHER_THAN_STOCK}: it differs in NaN or infinities, at {error.where}"
    if error.norm > _MUCH_FURTHER * usual.norm + torch.finfo(torch.bfloat16).eps:
        return f"{FURTHER_THAN_STOCK}: relative error {error.norm:.2g}, against {usual.norm:.2g}"
    if error.worst > _MUCH_FURTHER * usual.worst + _JUMP:
        return f"{FURTHER_THAN_STOCK} at {error.where}"
    return None


def _widened(values: Any) -> Any:
    return values.to(torch.complex128 if values.is_complex() else torch.float64)


def _distance(actual: Any, expected: Any) -> Distance:
    actual, expected = _widened(actual), _widened(expected)
    finite = actual.isfinite() & expected.isfinite()
    odd = ~finite & (actual != expected) & ~(actual.isnan() & expected.isnan())
    actual, expected = actual.where(finite, 0), expected.where(finite, 0)
    largest = float(expected.abs().max())
    is_mask = (actual == expected) & (expected.abs() >= max(_LEAST_MASK, 0.99 * largest))
    unit = max(1.0, largest / 1e100)  # Scaling keeps the squares from overflowing.
    error, expected = actual / unit - expected / unit, expected.where(~is_mask, 0) / unit
    size = max(float(expected.norm()), torch.finfo(torch.float32).tiny)
    relative = error.abs() / (expected.abs() + size / math.sqrt(expected.numel()))
    along = float((error * expected.conj()).sum().abs()) / size**2
    where = _position(odd if odd.any() else relative)
    return Distance(float(error.norm()) / size, along, float(relative.max()), where, int(odd.sum()))


def _position(values: Any) -> list[int]:
    at = values.to(torch.float64).argmax()
    return [int(i) for i in torch.unravel_index(at, values.shape)] if values.dim() else []


def _brief(value: Any) -> str:
    if torch.is_tensor(value):
        return f"a {str(value.dtype).removeprefix('torch.')} tensor of shape {list(value.shape)}"
    return "missing" if value is None else repr(value)
