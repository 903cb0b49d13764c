"""A tiled program as text, for the debug log and for the verifier's errors."""

from typing import Any

import torch

from .ir import Indexed, Store, Value
from .tiling import Tiling


def text_of(tiling: Tiling) -> str:
    program, sizes = tiling.program, tiling.program.axes.sizes
    names = {value: f"%{number}" for number, value in enumerate(program.values)}

    def spell(part: Any) -> str:
        if isinstance(part, tuple):
            return f"({', '.join(map(spell, part))})"
        if isinstance(part, torch.dtype):
            return str(part).removeprefix("torch.")
        return names.get(part, "%?") if isinstance(part, Value) else str(part)

    lines = [
        f"dim {' x '.join(f'{axis}<{sizes[axis]}' for axis in dim.axes)}: "
        f"{dim.role.name.lower()}, block {dim.block}"
        for dim in tiling.dims
    ]
    for value in program.values:
        given = {
            k: v for k, v in value.parts.items() if v is not None and v is not False and v != ()
        }
        words = (f"{name}={spell(part)}" for name, part in given.items())
        line = " ".join([type(value).__name__.lower(), *words])
        if not isinstance(value, Store):
            shape = ", ".join(str(axis) for axis in sizes if axis in value.axes)
            line = f"{names[value]}: {spell(value.dtype)}[{shape}] = {line}"
        if isinstance(value, Indexed):
            line += f"  # |index| <= {value.range(sizes).value}"
        lines.append(line)
    return "\n".join(lines)
