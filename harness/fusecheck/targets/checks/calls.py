"""Calling a function forward and backward, and collecting all that it produced."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import keystr, tree_flatten_with_path

from .state import State, local

Results = dict[str, Any]
Around = Callable[[], AbstractContextManager[object]]
"""Entered for the forward and for the backward, but not for our own work between the two."""
SHARES_MEMORY = " shares memory with"


def call(
    fn: Callable[..., Any],
    args: Sequence[Any],
    real: bool,
    state: State | None = None,
    around: Around = nullcontext,
) -> tuple[Results, list[Any]]:
    """The outputs by name, and the leaves that the backward has given gradients."""
    with around():
        returned = fn(*args)
    outputs = dict(_leaves("output", returned))
    tracked = [x for x in outputs.values() if isinstance(x, torch.Tensor) and x.requires_grad]
    leaves = list(autograd_leaves(tracked))
    # Outputs may be views of a buffer that the backward reuses.
    results = {name: _kept(value) for name, value in outputs.items()} if real else {}
    for name, value in outputs.items():
        if state and (owner := state.sharing_memory_with(value)):
            results[name + SHARES_MEMORY] = owner
    if tracked:
        weights = [
            _weights(out, i) if real else torch.empty_like(out) for i, out in enumerate(tracked)
        ]
        # We stay on this thread, since Inductor's options are thread-local in newer releases.
        with torch.autograd.set_multithreading_enabled(False), around():
            torch.autograd.backward(tracked, weights, retain_graph=_has_history(args) or None)
    return results, leaves


def call_and_forget(
    fn: Callable[..., Any], args: Sequence[Any], around: Around = nullcontext
) -> None:
    """Call `fn` and drop its gradients, so that the next call stores them and does not add."""
    for leaf in call(fn, args, real=False, around=around)[1]:
        leaf.grad = None


def run_all(
    fn: Callable[..., Any],
    calls: Iterable[Sequence[Any]],
    state: State,
    around: Around = nullcontext,
) -> Results:
    """Outputs, gradients and mutated tensors of all calls. `state` is put back afterwards."""
    results: Results = {}
    names = {id(tensor): name for name, tensor in state.tensors.items()}
    for number, args in enumerate(calls, 1):
        outputs, leaves = call(fn, args, real=True, state=state, around=around)
        for leaf in leaves:
            if leaf.grad is not None:
                unnamed = f"a leaf of shape {list(leaf.shape)} ({id(leaf):#x})"
                outputs[f"the gradient of {names.get(id(leaf), unnamed)}"] = _kept(leaf.grad)
                leaf.grad = None
        if number == 2:
            results = {f"call 1, {name}": value for name, value in results.items()}
        where = f"call {number}, " if number > 1 else ""
        results.update({where + name: value for name, value in outputs.items()})
    results.update({f"{name} after the call": value for name, value in state.mutated().items()})
    state.restore()
    return results


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    for path, leaf in tree_flatten_with_path(value)[0]:
        if is_dataclass(leaf) and not isinstance(leaf, type):
            for item in fields(leaf):
                yield from _leaves(f"{name}{keystr(path)}.{item.name}", getattr(leaf, item.name))
        elif isinstance(leaf, torch.Tensor | bool | int | float | str):
            yield name + keystr(path), leaf


def _kept(value: Any) -> Any:
    return local(value).clone() if isinstance(value, torch.Tensor) else value


def _weights(output: torch.Tensor, seed: int) -> torch.Tensor:
    """A fixed random gradient. With ones, the backward of a norm or a softmax cancels to noise."""
    with torch.no_grad():
        weights = torch.empty_like(output)
        mine = local(weights)
        device = "cpu" if isinstance(mine, FakeTensor) else mine.device
        generator = torch.Generator(device).manual_seed(seed)
        mine.copy_(torch.randn(mine.shape, device=device, generator=generator))
    return weights


def _has_history(args: Sequence[Any]) -> bool:
    """Whether the backward enters a graph that the workload built, which eager needs too."""
    return any(getattr(leaf, "grad_fn", None) for _, leaf in _leaves("", tuple(args)))


def autograd_leaves(outputs: Sequence[torch.Tensor]) -> Iterator[torch.Tensor]:
    stack = [torch.autograd.graph.get_gradient_edge(output).node for output in outputs]
    seen = set(stack)
    while stack:
        node = stack.pop()
        if hasattr(node, "variable"):
            yield node.variable
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                stack.append(earlier)
