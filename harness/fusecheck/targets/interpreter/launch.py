"""Launching one generated kernel in the interpreter."""

import copy
import inspect
import math
import traceback
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch._inductor.runtime.hints import TRITON_MAX_BLOCK
from torch._inductor.runtime.triton_heuristics import GridExpr
from torch.utils._python_dispatch import _disable_current_modes
from triton.runtime.interpreter import TensorHandle

from ...common.errors import FusecheckError
from ...common.patches import Patches
from . import CannotInterpret, numerics
from .language import builder, interpreted
from .races import Accesses, span_of

_BLOCK_ELEMENTS = 2**17
"""This is enough for NumPy's work to outweigh Python's, and little enough to stay in the cache."""
_PLAIN_GRIDS = ("Grid1D", "Grid2D", "Grid2DWithYZOverflow", "Grid3D", "MixOrderReductionGrid")


class InterpretedKernel:
    """Stands in for Inductor's autotuner in the output code."""

    def __init__(self, races: list[str], name: str, kernel: Any) -> None:
        self._races, self._name, self._kernel = races, name, kernel

    def run(self, *args: Any, stream: Any = None, **named: Any) -> None:
        kernel = self._kernel
        if kernel.inductor_meta["grid_type"] == "CooperativeReductionGrid":
            raise CannotInterpret("the programs of a cooperative reduction wait for each other")
        given = {**dict(zip(self._passed(len(args)), args, strict=True)), **named}
        config = self._config(given)
        grid = GridExpr.from_meta(kernel.inductor_meta, config).eval_slow(given)
        fixed = {"num_warps": config.num_warps, "num_stages": config.num_stages}
        fixed = {name: value for name, value in fixed.items() if name not in given}
        fixed |= {**kernel.triton_meta["constants"], **config.kwargs}
        with _disable_current_modes(), interpreted(), Patches() as patches:
            accesses = Accesses(kernel, config.kwargs, given)
            _watch_memory(patches, args, accesses)
            arguments = {
                name: fixed[name] if name in fixed else self._argument(name, given[name])
                for name in kernel.fn.arg_names
            }
            builder.set_grid_dim(*grid)
            try:
                for z, y, x in product(*map(range, reversed(grid))):
                    builder.set_grid_idx(x, y, z)
                    kernel.fn(**arguments)
                    accesses.program += 1
            except CannotInterpret:
                raise
            except Exception as error:
                raise FusecheckError(self._explain(error)) from None
        if argument := accesses.race():
            self._races.append(
                f"{self._name} has a race: it reads elements of {argument} that other threads of "
                "the same launch write"
            )

    def _passed(self, count: int) -> list[str]:
        """The names of a call's arguments. Only older releases pass a user's constants."""
        kernel = self._kernel
        extra = list(kernel.inductor_meta.get("extra_launcher_args", ()))
        names = [p.name for p in kernel.fn.params if p.name not in kernel.configs[0].kwargs]
        if len(names) + len(extra) != count:
            names = [p.name for p in kernel.fn.params if not p.is_constexpr]
        return names + extra

    def _config(self, given: dict[str, Any]) -> Any:
        """Inductor's first config with a larger XBLOCK. Reduction loops keep their steps."""
        kernel = self._kernel
        config, meta = copy.deepcopy(kernel.configs[0]), kernel.inductor_meta
        blocks, numel = config.kwargs, given.get("xnumel")
        if meta["grid_type"] not in _PLAIN_GRIDS or "XBLOCK" not in blocks or numel is None:
            return config
        others = math.prod(
            blocks.get(f"{axis.upper()}BLOCK", hint)
            for axis, hint in kernel.size_hints.items()
            if axis != "x"
        )
        limit = min(_BLOCK_ELEMENTS // others, triton.next_power_of_2(numel))
        limit = min(limit, meta.get("max_xblock") or limit)
        # There may be no mask if every block size that Inductor would try divides the size.
        exact = [numel] if numel % TRITON_MAX_BLOCK["X"] == 0 else []
        if "RSPLIT_SIZE" in blocks:
            exact.append(blocks["RSPLIT_SIZE"])
        while (size := 2 * blocks["XBLOCK"]) <= limit and all(n % size == 0 for n in exact):
            blocks["XBLOCK"] = size
        return config

    def _argument(self, name: str, value: Any) -> Any:
        """Type an argument by the kernel's signature, whatever was passed, as a GPU does."""
        declared = self._kernel.triton_meta["signature"].get(name, "constexpr")
        if declared == "constexpr":
            return value
        if declared.startswith(("tensordesc", "nvTmaDesc")):
            raise CannotInterpret("a kernel takes a TMA descriptor")
        older = len(inspect.signature(tl.str_to_ty).parameters) == 1
        kind = tl.str_to_ty(declared) if older else tl.str_to_ty(declared, None)
        if kind.is_ptr():
            return tl.tensor(TensorHandle(np.array([value.data_ptr()], np.uint64), kind), kind)
        return tl.tensor(numerics.rounded(np.array([value]), kind), kind)

    def _explain(self, error: Exception) -> str:
        fn = self._kernel.fn
        frames = traceback.extract_tb(error.__traceback__)
        numbers = [x.lineno for x in frames if x.filename == f"<triton {fn.__name__}>" and x.lineno]
        line = "".join(f"\n  {fn.src.splitlines()[n - 1].strip()}" for n in numbers[:1])
        return f"{self._name} failed in the interpreter: {type(error).__name__}: {error}{line}"


def _watch_memory(patches: Patches, args: Sequence[Any], accesses: Accesses) -> None:
    """The interpreter follows raw pointers, so a stray one would damage this process."""
    spans = [span_of(arg) for arg in args if isinstance(arg, torch.Tensor)]

    def guarded(
        what: str, pointers_at: int, mask_at: int, races: bool = True
    ) -> Callable[..., Any]:
        def access(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            pointers = args[pointers_at].data
            is_used = np.broadcast_to(args[mask_at].data, pointers.shape) != 0
            used = pointers if is_used.all() else pointers[is_used]
            if used.size:
                low, high = int(used.min()), int(used.max())
                span = next((x for x in spans if x[0] <= low and high < x[1]), None)
                if span is None:
                    raise IndexError(f"it {what} outside its buffers")
                if races:
                    accesses.note(what, span, pointers, is_used)
            return stock(*args, **kwargs)

        return access

    patches.wrap(type(builder), "create_masked_load", guarded("reads", 1, 2))
    patches.wrap(type(builder), "create_masked_store", guarded("writes", 1, 3))
    patches.wrap(type(builder), "create_atomic_rmw", guarded("writes", 2, 4, races=False))
