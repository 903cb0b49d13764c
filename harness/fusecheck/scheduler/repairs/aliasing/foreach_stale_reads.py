"""A value computed from a tensor sees a later in-place foreach op's write.

Defect: after `y = f(x); torch._foreach_add_([x], ...)`, a later use of `y` is silently computed
from the new `x`.

Cause: `y` is put off until it is needed. An in-place op first makes such readers compute, but a
foreach op does so only after it has scheduled its own write.

Fix: compute what needs a tensor's old value before an in-place foreach op overwrites it.

Safe because: stock computes the same values anyway, one step too late. Only the order changes, and
only for values that are used after the op.
"""

from torch._inductor import ir, lowering
from torch.fx import Node
from torch.utils._pytree import tree_leaves

from ...compat.protocols import Lowering
from ...failures import fired


def read_first(graph: Lowering, node: Node) -> None:
    if node.op == "call_function" and node.target in lowering.inplace_foreach_ops:
        targets = (graph.env[target] for target in tree_leaves(node.args[0]))
        overwritten = {name for target in targets for name in target.get_read_names()}
        for earlier, values in graph.env.items():
            if any(user > node for user in earlier.users):
                for value in tree_leaves(values):
                    if isinstance(value, ir.TensorBox) and overwritten & {*value.get_read_names()}:
                        fired(__name__)
                        value.realize()
