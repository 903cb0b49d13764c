"""Writes into a buffer's slices are put off to one kernel, which keeps all chunks alive.

Defect: in `for part in parts: out[part] = f(x[part] @ weight)`, which is written so to save memory,
all writes become one kernel at the end, and every chunk lives until then.

Cause: a write into a slice is made in place only if the buffers before and after it are needed in
memory anyway, which within a chain of writes neither is.

Fix: write each chunk of a result into its buffer as soon as it is computed.

Safe because: we only say that they are needed there. Whether a write may go in place is still
stock's decision. The price is a launch for each chunk, so it acts only where over 1 MiB would wait.

Upstream: pytorch#195631.
"""

from torch._inductor.fx_passes import reinplace
from torch.fx import Graph, Node

from ...failures import fired
from ...fx import NOT_WORTH_A_LAUNCH, bytes_of, is_call, is_view, viewed

_MARK = "fusecheck_in_memory"


def mark_chains(graph: Graph) -> None:
    for last in graph.find_nodes(op="call_function", target=reinplace._generalized_scatter):
        chain = _chain(last) if _is_needed_in_memory(last) else []
        if len(chain) > 1 and _bytes_held(chain) > NOT_WORTH_A_LAUNCH:
            fired(__name__)
            for write in chain:
                write.meta[_MARK] = write.args[0].meta[_MARK] = True


def is_in_memory(stocks_answer: bool, node: Node) -> bool:
    return stocks_answer or _MARK in node.meta


def _is_needed_in_memory(node: Node) -> bool:
    return any(
        _is_needed_in_memory(user)
        if is_view(user)
        else is_call(user) and user.target is not reinplace._generalized_scatter
        for user in node.users
    )


def _chain(last: Node) -> list[Node]:
    """The writes that lead to `last`, first to last. Empty if they are into an input."""
    chain, write = [], last
    while write.target is reinplace._generalized_scatter:
        chain.append(write)
        write = viewed(write.args[0])
    return chain[::-1] if write.op == "call_function" else []


def _bytes_held(chain: list[Node]) -> int:
    """The bytes of the calls' results that would needlessly stay alive until the last write."""
    held, seen = 0, set(chain)
    for write in chain[:-1]:
        waiting = [write.args[1]]
        while waiting:
            node = waiting.pop()
            if node not in seen and node.op == "call_function":
                seen.add(node)
                if is_call(node) and not is_view(node):
                    held += bytes_of(node) if _is_only_for(node, write) else 0
                else:
                    waiting += node.all_input_nodes
    return held


def _is_only_for(node: Node, write: Node) -> bool:
    """Whether the write is the last to need the value."""
    return all(
        user is write or (user < write and not is_call(user) and _is_only_for(user, write))
        for user in node.users
    )
