"""A custom op that fills new buffers of dynamic size fails to compile.

Defect: a custom op that fills new buffers of dynamic size fails to compile, with a KeyError in the
scheduler.

Cause: the op is given a view with the strides that it was traced with. Inductor takes that view for
a copy and copies it back, which makes a node that reads its own result.

Fix: do not copy a custom op's result back into the buffer that it is already in.

Safe because: the copy is left out only if both sides are one buffer, where it would change nothing.

Upstream: pytorch#189271.
"""

from collections.abc import Callable
from typing import Any

from torch._inductor import ir
from torch.fx import Node

from ...compat.protocols import Lowering
from ...failures import fired


def only_from_copies(stock: Callable[..., None], graph: Lowering, node: Node, *calls: Any) -> None:
    old_args, old_kwargs, new_args, new_kwargs = calls
    new_args = _unless_same(old_args, new_args)
    stock(graph, node, old_args, old_kwargs, new_args, _unless_same(old_kwargs, new_kwargs))


def _unless_same(old: Any, new: Any) -> Any:
    """`old` if both name one buffer, else `new`. Stock copies nothing back into the same object."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {name: _unless_same(old.get(name), value) for name, value in new.items()}
    if isinstance(old, list | tuple) and isinstance(new, list | tuple) and len(old) == len(new):
        parts = list(map(_unless_same, old, new))
        return old if all(a is b for a, b in zip(old, parts, strict=True)) else type(new)(parts)
    if isinstance(old, ir.IRNode) and isinstance(new, ir.IRNode):
        name = old.maybe_get_name()
        if old is not new and name is not None and name == new.maybe_get_name():
            fired(__name__)
            return old
    return new
