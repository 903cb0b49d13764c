"""A GPU as data: all that torch and Triton ask about it while they generate code."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from ..common.errors import UsageError, suggest
from .gpus import PROPERTIES, device_model

FORMAT = 1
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

    @property
    def model(self) -> str:
        return device_model(self.name)

    def __str__(self) -> str:
        return json.dumps({"format": FORMAT, **dataclasses.asdict(self)}, indent=2) + "\n"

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
            case {"format": 1, "name": str(name), "properties": dict(properties), **rest}:
                if not device_model(name):
                    raise ValueError(f"the name {name!r} does not tell the model")
                _check(properties)
                return cls(name, str(rest.get("source", "")), properties)
        raise ValueError("it needs format, name and properties, as `fusecheck describe` writes")


def ranks_per_node(world_size: int) -> int:
    """Described nodes are alike, and have up to eight GPUs."""
    return max(size for size in range(1, 9) if world_size % size == 0)


def _check(properties: Mapping[str, object]) -> None:
    for name, value in properties.items():
        if name not in PROPERTIES:
            raise ValueError(f"there is no property {name!r}{suggest(name, PROPERTIES)}")
        least = 0 if name in _MAY_BE_ZERO else 1
        if type(value) is not int or value < least:
            raise ValueError(f"{name} must be a whole number from {least}, not {value!r:.60}")
    if missing := [name for name in PROPERTIES if name not in properties]:
        raise ValueError(f"it lacks {', '.join(missing)}")
