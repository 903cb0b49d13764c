"""Comparing a rank's compiled results with eager's. All ranks go through it in step."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

import torch

from ...workload import Case
from ..base import Target
from ..peers import Peers
from .calls import SHARES_MEMORY, Results, run_all
from .compare import FURTHER_THAN_STOCK, difference, further_than_stock
from .state import State
from .unrounded import Unrounded

_MUTATED = " after the call"


class Reruns(Protocol):
    """Further compilations of the case. Each gives None if it has nothing to add."""

    def under_stock(self) -> Results | None: ...
    def with_caches(self) -> Results | None: ...


def verify(
    case: Case,
    compiled: Results,
    reruns: Reruns,
    state: State,
    peers: Peers,
    target: Target,
    device: torch.device,
) -> tuple[list[str], str | None]:
    """The differences, or why there can be no comparison."""
    calls, reference = case.all_calls, case.reference or case.fn
    before = _random_state(device)
    with _uncompiled(), target.eagerly():
        eager = run_all(reference, calls, state)
    drew = not all(map(torch.equal, before, _random_state(device)))
    if any(peers.gather(drew)):
        return [], "the workload draws random numbers"
    unrounded = functools.cache(lambda: _unrounded_run(reference, calls, state, target))

    def judge(results: Results, under_stock: Callable[[], Results | None]) -> list[str]:
        problems = _differences(case, results, eager, {}, {}, state, target)
        if not any(peers.gather(bool(problems))) or case.tolerance is not None:
            return problems
        # Stock is asked only if the result would fail beside a stock that equals eager.
        at_worst = _differences(case, results, eager, {}, eager, state, target)
        is_far = any(peers.gather(any(FURTHER_THAN_STOCK in x for x in at_worst)))
        others = unrounded(), (under_stock() if is_far else None) or {}
        return _differences(case, results, eager, *others, state, target) if problems else []

    problems = judge(compiled, reruns.under_stock)
    if not any(peers.gather(bool(problems))) and (cached := reruns.with_caches()) is not None:
        problems = [f"with torch's caches on, {x}" for x in judge(cached, lambda: None)]
    return problems, None


@contextmanager
def _uncompiled() -> Iterator[None]:
    with torch.compiler.set_stance("force_eager"):
        yield


def _unrounded_run(
    reference: Any, calls: Sequence[Sequence[Any]], state: State, target: Target
) -> Results:
    try:
        with _uncompiled(), target.eagerly(Unrounded()):
            return run_all(reference, calls, state)
    except NotImplementedError:  # Higher-order ops do not run under a dispatch mode.
        return {}


def _differences(
    case: Case,
    compiled: Results,
    eager: Results,
    unrounded: Results,
    stock: Results,
    state: State,
    target: Target,
) -> list[str]:
    problems = []
    for name in {**eager, **compiled}:
        if name.endswith(SHARES_MEMORY):
            if name not in eager:
                problems.append(f"{name} {compiled[name]}, and in eager does not")
            continue
        # A run lists only the tensors that it changed.
        unchanged = state.original(name.removesuffix(_MUTATED)) if name.endswith(_MUTATED) else None
        actual, expected = compiled.get(name, unchanged), eager.get(name, unchanged)
        second = unrounded.get(name, unchanged) if unrounded else None
        actual, expected, second = map(target.data_of, (actual, expected, second))
        problem = difference(actual, expected, case.tolerance, None)
        if problem and stock:
            stocks = target.data_of(stock.get(name, unchanged))
            if further := further_than_stock(actual, expected, stocks):
                problem, second = further, None
        if problem and second is not None:
            problem = difference(actual, expected, case.tolerance, second)
        if problem:
            problems.append(f"{name} {problem}")
    return problems


def _random_state(device: torch.device) -> list[torch.Tensor]:
    on_gpu = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return [torch.get_rng_state(), *on_gpu]
