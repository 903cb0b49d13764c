"""A copy is dropped, so that an in-place op reads the memory that it overwrites.

Defect: in `exchange(send=state.clone(), recv=state)` the op gets the same memory twice, and its
result is silently wrong. So is that of `x[1:] = x[:-1].clone()`, and of swapping two inputs through
a copy.

Cause: tracing makes every op pure, and in a pure graph a copy does nothing, so it is removed. The
pass that later makes ops in place again looks for readers after the op, but not at the op's own
arguments.

Fix: put back a copy that kept an in-place op from reading the memory that it overwrites.

Safe because: it only adds a copy, which the program had, of a value that is read. It does so once
the op is known to run in place and its arguments to share memory. Arguments that share memory in
eager too are left to share it.

Upstream: pytorch#198031.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._higher_order_ops.auto_functionalize import get_mutable_args
from torch._inductor.fx_passes import reinplace
from torch._inductor.fx_utils import get_node_storage
from torch._inductor.virtualized import V
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from ...failures import fired
from ...fx import are_apart, fakes, insert_before, is_view, same_elements, viewed

aten, higher_order = torch.ops.aten, torch.ops.higher_order
_SHARED = "fusecheck_shared_in_eager"
_OUTPUTS = "fusecheck_kernel_outputs"
_OPAQUE = (
    higher_order.auto_functionalized,
    higher_order.auto_functionalized_v2,
    higher_order.triton_kernel_wrapper_functional,
)

Slot = tuple[str, int]
"""An argument's name, and the position within it if it is a list."""


def note_sharing(graph: Graph) -> None:
    """Note which arguments of each opaque op share memory in eager.

    Stock's pass is the first to remove copies, so at its first call the sharing is still eager's.
    """
    for node in graph.nodes:
        if node.target in _OPAQUE and _SHARED not in node.meta:
            storages = {slot: get_node_storage(value) for slot, value in _tensors(node)}
            node.meta[_SHARED] = [
                (a, b) for a in storages for b in storages if a != b and storages[a] == storages[b]
            ]
            node.meta[_OUTPUTS] = list(node.kwargs["tensors_to_clone"]) if _is_triton(node) else []


def restore_copies(stock: Callable[..., None], graph: Graph, *args: Any, **kwargs: Any) -> None:
    _save_overwritten_inputs(graph)
    stock(graph, *args, **kwargs)
    for node in list(graph.nodes):
        if _SHARED in node.meta and node.target in _OPAQUE:
            _separate_arguments(node)
        elif node.target in (aten.index_put_.default, reinplace._inplace_generalized_scatter):
            _separate_values(node)


def _save_overwritten_inputs(graph: Graph) -> None:
    """Copy an input that one closing update overwrites before another has read its old value."""
    order = {node: step for step, node in enumerate(graph.nodes)}
    updates: dict[Node, Node] = {}
    for update in graph.find_nodes(op="call_function", target=aten.copy_.default):
        target, values = update.args[:2]
        if target.op == "placeholder":
            updates.setdefault(target, update)
        overwrite = updates.get(viewed(values)) if isinstance(values, Node) else None
        if overwrite is None or order[values] > order[overwrite]:
            continue
        if overwrite is update:
            with V.fake_mode:
                if same_elements(_replay_views(values), target.meta["val"]):
                    continue
        fired(__name__)
        update.update_arg(1, insert_before(overwrite, aten.clone.default, values))


def _separate_arguments(node: Node) -> None:
    tensors = dict(_tensors(node))
    mutable, in_place = _written(node, list(tensors))
    copies = {
        slot: _copy(value, node)
        for slot, value in tensors.items()
        if slot not in mutable
        and any(
            viewed(value) is viewed(tensors[written]) and (slot, written) not in node.meta[_SHARED]
            for written in in_place
        )
    }
    if not copies:
        return
    fired(__name__)
    arguments = dict(_arguments(node))
    for (name, position), copy in copies.items():
        old = arguments[name]
        is_list = not isinstance(old, Node)
        arguments[name] = [*old[:position], copy, *old[position + 1 :]] if is_list else copy
    node.kwargs = {**node.kwargs, "kwargs": arguments} if _is_triton(node) else arguments


def _separate_values(node: Node) -> None:
    """Copy a scatter's values if they are other elements of its target, or it would race."""
    is_indexed = node.target is aten.index_put_.default
    position = 2 if is_indexed else 1
    target, values = node.args[0], node.args[position]
    if not isinstance(values, Node) or viewed(values) is not viewed(target):
        return
    if not is_indexed:
        with V.fake_mode:
            region, source = _replay_views(target), _replay_views(values)
            for view in node.args[2]:
                region = view.target(region, *fakes(view.args), **fakes(view.kwargs))
        if same_elements(region, source) or are_apart(region, source):
            return
    fired(__name__)
    node.update_arg(position, insert_before(node, aten.clone.default, values))


def _replay_views(node: Node) -> Any:
    """Recompute a view's fake value from its owner's, since passes leave stale ones behind."""
    if not is_view(node):
        return node.meta["val"]
    return node.target(_replay_views(node.args[0]), *fakes(node.args[1:]), **fakes(node.kwargs))


def _copy(value: Node, user: Node) -> Node:
    """Copy `value` with the same strides, since the op may have been told those strides."""
    fake = value.meta["val"]
    if is_view(value) and not (isinstance(fake, Tensor) and _is_dense(fake)):
        source = _copy(value.args[0], user)
        view = insert_before(user, value.target, source, *value.args[1:], value=fake)
        view.kwargs = value.kwargs
        return view
    return insert_before(user, aten.clone.default, value)


def _is_dense(fake: Tensor) -> bool:
    with V.fake_mode:
        return statically_known_true(sym_eq(torch.empty_like(fake).stride(), fake.stride()))


def _is_triton(node: Node) -> bool:
    return node.target is higher_order.triton_kernel_wrapper_functional


def _arguments(node: Node) -> dict[str, Any]:
    return node.kwargs["kwargs"] if _is_triton(node) else node.kwargs


def _tensors(node: Node) -> Iterator[tuple[Slot, Node]]:
    for name, argument in _arguments(node).items():
        values = argument if isinstance(argument, list | tuple) else [argument]
        for position, value in enumerate(values):
            if isinstance(value, Node) and isinstance(value.meta.get("val"), Tensor):
                yield (name, position), value


def _written(node: Node, slots: list[Slot]) -> tuple[list[Slot], list[Slot]]:
    """The arguments that the op mutates, and those of them that it will not get a copy of."""
    if node.target is higher_order.auto_functionalized_v2:
        mutable = [slot for slot in slots if slot[0] == "_all_bases"]
        return mutable, [x for x in mutable if x[1] not in node.meta["only_clone_these_tensors"]]
    if _is_triton(node):
        names, copied = node.meta[_OUTPUTS], node.kwargs["tensors_to_clone"]
    else:
        names, copied = get_mutable_args(node.args[0])[0], node.meta["only_clone_these_tensors"]
    mutable = [slot for slot in slots if slot[0] in names]
    return mutable, [slot for slot in mutable if slot[0] not in copied]
