"""Noticing that one part of a launch reads what another writes.

The interpreter runs programs one after another, and gives them large blocks, so a race may happen
to give the right result. We therefore compare addresses. A lane is what a GPU may schedule alone:
an element of a pointwise kernel, a row of a reduction, or a whole program of any other kernel.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

Span = tuple[int, int]
_LANE_BITS = 24


def span_of(tensor: torch.Tensor) -> Span:
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


class Accesses:
    def __init__(self, kernel: Any, blocks: Mapping[str, int], given: Mapping[str, Any]) -> None:
        self.program = 0
        tensors = {name: span_of(x) for name, x in given.items() if isinstance(x, torch.Tensor)}
        spans = list(tensors.values())
        # Inductor's `in_ptr` is only read and its `out_ptr` only written, unless they alias.
        mutated = kernel.inductor_meta.get("mutated_arg_names", ())
        self._watched = {
            span: name
            for name, span in tensors.items()
            if name in mutated
            or spans.count(span) > 1
            or not name.startswith(("in_ptr", "out_ptr"))
        }
        self._lanes = _lanes_of(kernel, blocks)
        self._seen: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {"reads": [], "writes": []}

    def note(self, what: str, span: Span, pointers: np.ndarray, used: np.ndarray) -> None:
        if span in self._watched:
            lanes = np.broadcast_to(self._lane_of_each(pointers.shape), pointers.shape)
            self._seen[what].append((pointers[used], lanes[used] + (self.program << _LANE_BITS)))

    def _lane_of_each(self, shape: Sequence[int]) -> np.ndarray:
        lanes = np.zeros((1,) * len(shape), np.int64)
        for axis, length in enumerate(shape[: len(self._lanes)]):
            spread = [length if other == axis else 1 for other in range(len(shape))]
            lanes = lanes + np.arange(length).reshape(spread) * math.prod(self._lanes[axis + 1 :])
        return lanes

    def race(self) -> str | None:
        """The argument in which one lane reads an element that another writes."""
        if not all(self._seen.values()):
            return None
        (read, readers), (written, writers) = (
            map(np.concatenate, zip(*self._seen[what], strict=True)) for what in ("reads", "writes")
        )
        order = np.lexsort((writers, written))
        written, writers = written[order], writers[order]
        first, end = (np.searchsorted(written, read, side) for side in ("left", "right"))
        hit = first < end
        others = (writers[first[hit]] != readers[hit]) | (writers[end[hit] - 1] != readers[hit])
        if not others.any():
            return None
        address = int(read[hit][others][0])
        return next(name for (start, end), name in self._watched.items() if start <= address < end)


def _lanes_of(kernel: Any, blocks: Mapping[str, int]) -> list[int]:
    """The sizes of a block's leading dimensions, along which nothing is synchronised."""
    meta = kernel.inductor_meta
    is_plain = meta["grid_type"] in ("Grid1D", "Grid2D", "Grid2DWithYZOverflow", "Grid3D")
    if not is_plain or meta.get("no_x_dim") or "fusecheck_kind" in meta:
        return []
    return [blocks[name] for name in ("ZBLOCK", "YBLOCK", "XBLOCK") if name in blocks]
