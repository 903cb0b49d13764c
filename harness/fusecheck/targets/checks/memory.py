"""The most memory that a workload's calls hold at once, compiled and in eager."""

from collections.abc import Callable
from typing import Any

import torch

from ...workload import Case
from ..base import Target
from .calls import call_and_forget
from .state import State


def peaks(
    case: Case, compiled: Callable[..., Any], state: State | None, target: Target
) -> tuple[int, int]:
    """The compiled peak and eager's, beyond what was allocated before the calls."""

    def peak(fn: Callable[..., Any]) -> int:
        def run() -> None:
            for args in case.all_calls:
                call_and_forget(fn, args)

        # The first round pays for what happens once: tuning, a library's workspace, old gradients.
        for _ in range(2):
            found = target.peak_of(run)
            if state:
                state.restore()
        return found

    with target.compiling():
        compiled_peak = peak(compiled)
    with torch.compiler.set_stance("force_eager"), target.eagerly():
        return compiled_peak, peak(case.reference or case.fn)
