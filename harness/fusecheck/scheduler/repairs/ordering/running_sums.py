"""A running sum is put off to one kernel, which keeps all its terms alive.

Defect: in `total = total + gate * (x @ weight)` over many experts, all additions become one kernel
after the last matmul, so every matmul's result is alive at once. For 8 outputs of 64 MiB the peak
is 512 MiB, against eager's 192 MiB and 128 MiB with the fix.

Cause: a fusible op is computed only where its result is needed, and nothing weighs the buffers that
it keeps alive meanwhile.

Fix: compute a running result as it goes when putting it off would hold more memory than eager.

Safe because: storing a value and not fusing its kernel changes no arithmetic, beyond rounding it to
its own dtype as eager does. We estimate the peak for eager and for stock, and touch a graph only if
stock's is over 1 MiB higher and storing lowers it by a tenth. The price is more launches and
traffic: 7 kernels for 1 above.

Upstream: pytorch#157563.
"""

import bisect
import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import ir
from torch.fx import Graph, GraphModule, Node

from ...compat.protocols import Lowering
from ...failures import fired
from ...fx import NOT_WORTH_A_LAUNCH, bytes_of, is_call, is_view

_MARK = "fusecheck_store"
_LEAST_SAVING = 0.1
"""The least share of the peak to save. For 3%, a Llama 8B layer's backward moves 250 MB more."""


def mark_values_to_store(module: GraphModule) -> None:
    program = _Program(module.graph)
    peak, _ = program.simulate(program.is_fusible)
    lower_peak, stored = program.simulate(program.is_fusible, store_early=True)
    if lower_peak < (1 - _LEAST_SAVING) * peak and peak > program.eager_peak() + NOT_WORTH_A_LAUNCH:
        fired(__name__)
        for node in stored:
            node.meta[_MARK] = True


def keep_order(stock: Callable[..., None], graph: Graph) -> None:
    """Skip stock's reordering of a marked graph, which would put all matmuls before the sums."""
    if not any(_MARK in node.meta for node in graph.nodes):
        stock(graph)


def store_marked(result: Any, graph: Lowering, node: Node) -> Any:
    if _MARK in node.meta and isinstance(result, ir.TensorBox):
        result.realize()
        graph.no_fuse_buffer_names.add(result.get_name())
    return result


class _Program:
    """A graph's ops in order, in which a view counts as the value that it views."""

    def __init__(self, graph: Graph) -> None:
        owners: dict[Node, Node] = {}
        self._inputs: dict[Node, list[Node]] = {}
        self._users: dict[Node, list[Node]] = {}
        for node in graph.nodes:
            inputs = [owners[x] for x in node.all_input_nodes if x in owners]
            if is_view(node) or node.target is operator.getitem:
                if inputs:
                    owners[node] = inputs[0]
            elif node.op == "output" or (node.op == "call_function" and not _is_size(node)):
                owners[node], self._users[node] = node, []
                self._inputs[node] = list(dict.fromkeys(inputs))
                for value in self._inputs[node]:
                    self._users[value].append(node)
        self._step = {node: step for step, node in enumerate(self._inputs)}
        self._bytes = {node: bytes_of(node) for node in self._inputs}
        self._calls = {node for node in self._inputs if is_call(node)}
        self._call_steps = sorted(self._step[node] for node in self._calls)

    def is_fusible(self, node: Node) -> bool:
        return self._calls.isdisjoint([node, *self._users[node]])

    def eager_peak(self) -> int:
        def is_inside_an_op(node: Node) -> bool:
            op = _eager_op(node)
            same_op = all(_eager_op(user) == op for user in self._users[node])
            return op != str(node.target) and same_op and self.is_fusible(node)

        return self.simulate(is_inside_an_op, in_place=False)[0]

    def simulate(
        self, is_put_off: Callable[[Node], bool], store_early: bool = False, in_place: bool = True
    ) -> tuple[int, list[Node]]:
        """The peak in bytes, and the values that were stored early in order to free others."""
        memory = _Memory(self._bytes)
        waiting_on: dict[Node, set[Node]] = {}
        peak, stored = 0, []
        for node, inputs in self._inputs.items():
            memory.hold(node, set().union(*(memory.held[x] for x in inputs)))
            shared = set().union(*(waiting_on.get(x, ()) for x in inputs))
            for value in inputs:
                if self._users[value][-1] is node:
                    memory.release(value)
                    waiting_on.pop(value, None)
            shared = {x for x in shared if x in waiting_on}
            put_off = is_put_off(node)
            if put_off and store_early and self._blocks_memory(node, memory):
                put_off = False
                stored.append(node)
            if put_off:
                waiting_on[node] = {node, *shared}
            else:
                reuses = in_place and node not in self._calls
                reuses = reuses and self._bytes[node] in memory.held_only_by(node)
                peak = max(peak, memory.live + (0 if reuses else self._bytes[node]))
                # The kernel also stores the values on its way that have other users.
                for value in (node, *shared):
                    memory.release(value)
                    memory.hold(value, {value})
                    waiting_on.pop(value, None)
            if not self._users[node]:
                memory.release(node)
        return peak, stored

    def _blocks_memory(self, node: Node, memory: "_Memory") -> bool:
        """Whether `node` would keep more than its own size alive across a call."""
        if not self._users[node]:
            return False
        next_call = self._call_steps[bisect.bisect(self._call_steps, self._step[node])]
        waits = next_call < self._step[self._users[node][0]]
        return waits and sum(memory.held_only_by(node)) > self._bytes[node]


class _Memory:
    """The buffers that each live value keeps alive."""

    def __init__(self, sizes: dict[Node, int]) -> None:
        self.held: dict[Node, set[Node]] = {}
        self.live = 0
        self._sizes = sizes
        self._holders: Counter[Node] = Counter()

    def hold(self, value: Node, buffers: set[Node]) -> None:
        self.held[value] = buffers
        self.live += sum(self._sizes[x] for x in buffers if not self._holders[x])
        self._holders.update(buffers)

    def release(self, value: Node) -> None:
        self.live -= sum(self.held_only_by(value))
        self._holders.subtract(self.held.pop(value))

    def held_only_by(self, value: Node) -> list[int]:
        return [self._sizes[x] for x in self.held[value] if self._holders[x] == 1]


def _eager_op(node: Node) -> str:
    """The name of the op in eager. We compare names, since copying a graph can copy the op."""
    return str(node.meta.get("original_aten", node.target))


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), int | torch.SymInt | torch.SymBool | torch.SymFloat)
