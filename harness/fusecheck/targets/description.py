"""A GPU as data: all that torch and Triton ask about it while they generate code."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ..common.errors import UsageError, suggest
from ..costs.machine import LINKS, TERAFLOPS, Machine
from .gpus import PROPERTIES, Found, device_model

FORMAT = 2
"""2 adds the rates and the links. In format 1 they follow from the GPU's generation."""
BUILT_IN = {path.stem: path for path in sorted(Path(__file__).with_name("models").glob("*.json"))}

_VARIABLE = "FUSECHECK_DESCRIBED_GPU"
_MAY_BE_ZERO = ("minor", "is_integrated", "is_multi_gpu_board")
_MAX_BYTES = 1 << 16


@dataclass(frozen=True)
class Description:
    name: str
    source: str
    """Where the figures come from."""
    properties: Mapping[str, int]
    """Named as in `torch.cuda.get_device_properties`."""
    teraflops: Mapping[str, float] = field(default_factory=dict)
    links: Mapping[str, float] = field(default_factory=dict)
    """As in `Machine`. Each that is left out follows from the GPU's generation."""

    @property
    def machine(self) -> Machine:
        return Machine.of(self.properties, self.teraflops, self.links)

    @property
    def model(self) -> str:
        return device_model(self.name)

    def __str__(self) -> str:
        rates = {"teraflops": self.machine.teraflops, "links": self.machine.links}
        return json.dumps({"format": FORMAT, **dataclasses.asdict(self), **rates}, indent=2) + "\n"

    def variables(self) -> dict[str, str]:
        """Passed by value, so that editing the file does not change the GPU during a run."""
        return {_VARIABLE: str(self)}

    @classmethod
    def of_this_rank(cls) -> Description:
        given = os.environ.get(_VARIABLE)
        return cls._parse(given) if given else cls.load(BUILT_IN["h100"])

    @classmethod
    def load(cls, path: str | Path) -> Description:
        try:
            with open(path, "rb") as file:
                return cls._parse(file.read(_MAX_BYTES))
        except OSError as error:
            raise UsageError(f"cannot read the GPU description {path}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise UsageError(f"cannot use {path} as a GPU description: {error}") from None

    @classmethod
    def _parse(cls, content: str | bytes) -> Description:
        match json.loads(content):
            case {"format": int(newer)} if newer > FORMAT:
                raise ValueError(f"its format {newer} is newer than {FORMAT}: upgrade fusecheck")
            case {"format": 1 | 2, "name": str(name), "properties": dict(properties), **rest}:
                if not device_model(name):
                    raise ValueError(f"the name {name!r} does not tell the model")
                _check(properties)
                teraflops, links = (
                    _rates(rest, "teraflops", TERAFLOPS),
                    _rates(rest, "links", LINKS),
                )
                return cls(name, str(rest.get("source", "")), properties, teraflops, links)
        raise ValueError("it needs format, name and properties, as `fusecheck describe` writes")


def machine_of(found: Found) -> Machine | None:
    return next((Machine.of(gpu.properties) for gpu in found.gpus if not gpu.problem), None)


def _rates(given: dict[object, object], table: str, known: Sequence[str]) -> dict[str, float]:
    if not isinstance(rates := given.get(table, {}), dict):
        raise ValueError(f"{table} must be an object with any of {', '.join(known)}")
    for name, value in rates.items():
        if name not in known:
            raise ValueError(f"{table} has no {name!r}{suggest(name, known)}")
        if type(value) not in (int, float) or not 1e-3 <= value <= 1e9:
            raise ValueError(f"{table}: {name} must be a positive number, not {value!r:.60}")
    return rates


def _check(properties: Mapping[str, object]) -> None:
    for name, value in properties.items():
        if name not in PROPERTIES:
            raise ValueError(f"there is no property {name!r}{suggest(name, PROPERTIES)}")
        least = 0 if name in _MAY_BE_ZERO else 1
        if type(value) is not int or value < least:
            raise ValueError(f"{name} must be a whole number from {least}, not {value!r:.60}")
    if missing := [name for name in PROPERTIES if name not in properties]:
        raise ValueError(f"it lacks {', '.join(missing)}")
