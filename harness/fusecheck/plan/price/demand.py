"""What one kernel of a library asks of the GPU, and the time that follows. See docs/costs.md."""

import functools
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...costs.machine import Machine

CONSTANTS_FILE = Path(__file__).with_name("constants.json")
SHARPNESS = 3
"""The power of the soft maximum."""


@dataclass(frozen=True)
class Demand:
    """What one kernel asks of the GPU. Each term is microseconds at the machine's peak rates."""

    features: Mapping[str, float]
    """Each feature has a fitted factor for every term, which is raised to the power given here.

    The first feature is the family. One without a colon names a kind of kernel.
    """
    memory: float
    compute: float
    serial: float = 0
    """What one thread block must do alone, however many SMs there are."""

    @property
    def terms(self) -> tuple[float, ...]:
        """The launch and any earlier passes add to the time. The last three terms overlap."""
        return 1, self.memory, self.memory, self.compute, self.serial

    @property
    def family(self) -> str:
        return next(iter(self.features))

    @property
    def unmeasured(self) -> str:
        """The first of the demand's kinds for which the fit has seen no kernel, if any."""
        kinds = (name for name in self.features if ":" not in name)
        return next((name for name in kinds if name not in _measured()), "")

    def microseconds(self) -> float:
        factors, exponents = fitted()["features"], [0.0] * 5
        for name, power in self.features.items():
            if name in factors:
                exponents = [x + power * y for x, y in zip(exponents, factors[name], strict=True)]
        launch, passes, *rest = (
            x * math.exp(y) for x, y in zip(self.terms, exponents, strict=True)
        )
        return float(launch + passes + sum(x**SHARPNESS for x in rest) ** (1 / SHARPNESS))


@functools.cache
def fitted() -> dict[str, Any]:
    constants: dict[str, Any] = json.loads(CONSTANTS_FILE.read_bytes())
    return constants


@functools.cache
def _measured() -> frozenset[str]:
    return frozenset(fitted()["kernels in the fit"])


def named(*names: str) -> dict[str, float]:
    return dict.fromkeys(names, 1)


def shortfall(size: float, enough: float) -> float:
    """About 0 for a size far beyond `enough`, and 1 more for each factor of e below it."""
    return math.log(1 + enough / max(size, 1))


def cached(moved: float, machine: Machine) -> float:
    """About 1 for bytes that L2 holds, and 0 for far more."""
    return 1 / (1 + (moved / machine.device.cache_bytes) ** 2)


def idle_in_last_wave(blocks: float, machine: Machine) -> float:
    """The logarithm of the SMs that its waves could use, over those that they do."""
    waves = blocks / machine.device.sm_count
    return math.log(math.ceil(waves) / waves) * (waves > 1)
