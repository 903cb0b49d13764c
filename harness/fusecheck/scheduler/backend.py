"""`torch.compile(fn, backend="fusecheck")`: Inductor with the fixed scheduler."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..common.releases import warn_if_unsupported
from . import caches, precompile
from .activation import switch
from .compat import releases
from .registry import FIXES, Fixes, choose


class Backend:
    """A `torch.compile` backend that runs Inductor with the fixes.

    `fixes` chooses them by name or purpose. The default is the choice of an enclosing
    `fixed_scheduler`, or else all. The backend takes Inductor's `mode` or `options`, and among
    the options also `fusecheck.fixes`.
    """

    __name__ = compiler_name = "fusecheck"

    def __init__(self, fixes: str | Iterable[str] | None = None) -> None:
        self._fixes = None if fixes is None else choose(fixes)
        self._to_reset: list[Any] = []

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Backend) and self._fixes == other._fixes

    def __hash__(self) -> int:
        return hash(self._fixes)

    def __call__(
        self, graph: torch.fx.GraphModule, example_inputs: Sequence[Any], **settings: Any
    ) -> Any:
        warn_if_unsupported(torch.__version__)
        fixes, inductor = self._configured(**settings)
        if inductor not in self._to_reset:
            self._to_reset.append(inductor)
        with switch.to(fixes):
            return releases.for_ahead_of_time(inductor(graph, example_inputs))

    def get_compiler_config(self, **settings: Any) -> dict[str, Any]:
        # Dynamo asks for this config before it reads its precompile cache.
        precompile.separate_cache_entries(switch.key)
        fixes, inductor = self._configured(**settings)
        ours = {
            "fusecheck.fixes": [x.name for x in fixes],
            precompile.BACKEND_KEY: caches.key_of(fixes),
        }
        return {**inductor.get_compiler_config(), **ours}

    def reset(self) -> None:
        while self._to_reset:
            self._to_reset.pop().reset()

    def _configured(
        self, mode: str | None = None, options: dict[str, Any] | None = None, **more: Any
    ) -> tuple[Fixes, Any]:
        options = dict(options or {})
        named = options.pop("fusecheck.fixes", None)
        choices = (None if named is None else choose(named), self._fixes, switch.requested, FIXES)
        fixes = next(choice for choice in choices if choice is not None)
        return fixes, torch._TorchCompileInductorWrapper(mode, options, None, **more)


def _forward_compiler_config() -> None:
    """Make torch.compile's wrapper pass on `get_compiler_config`, as it does `reset`."""

    def get_compiler_config(wrapper: Any) -> dict[str, Any] | None:
        backend = wrapper.compiler_fn
        return (
            backend.get_compiler_config(**wrapper.kwargs) if isinstance(backend, Backend) else None
        )

    if not hasattr(torch._TorchCompileWrapper, "get_compiler_config"):
        torch._TorchCompileWrapper.get_compiler_config = get_compiler_config


_forward_compiler_config()
compile_graph = Backend()
