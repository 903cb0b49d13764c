"""Running a workload's own graph passes where vLLM runs its own: late among Inductor's."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass

from ...common.errors import UsageError
from ...workload import Case
from .set_up import held

_OPTION = "post_grad_custom_post_pass"


class _InTurn(CustomGraphPass):
    def __init__(self, passes: Sequence[Callable[[Any], object]]) -> None:
        self.passes = passes

    def __call__(self, graph: Any) -> None:
        for rewrite in self.passes:
            rewrite(graph)

    def uuid(self) -> None:
        """Return None, so that nothing compiled with these passes is cached."""


@contextmanager
def running_passes(case: Case) -> Iterator[None]:
    """A pass that the test's `config` sets runs first."""
    if not isinstance(case.passes, list | tuple) or not all(map(callable, case.passes)):
        raise UsageError(f"a Case's passes are a list of functions, not {case.passes!r}")
    if not case.passes:
        yield
        return
    if _OPTION in (case.compile.get("options") or {}):
        raise UsageError(f"the option {_OPTION} would replace the Case's passes: list it with them")
    configured = getattr(config, _OPTION) or []
    earlier = configured if isinstance(configured, list | tuple) else [configured]
    with held(config, {_OPTION: _InTurn([*earlier, *case.passes])}):
        yield
