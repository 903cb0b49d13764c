"""The host's time to start a launch or a graph. It is fitted to steps that the host holds up."""

from collections.abc import Mapping

from ..launch import OF_EAGER_CODE, Launch
from ..model import Graph
from .launches import ATTENTION, COMMUNICATION, CONVOLUTIONS, GENERATED, MATMULS, Price

Constants = Mapping[str, float]
_KINDS = {
    GENERATED: "kernel",
    MATMULS: "matmul",
    ATTENTION: "attention",
    CONVOLUTIONS: "convolution",
    COMMUNICATION: "collective",
}


def for_launch(launch: Launch, price: Price, constants: Constants) -> float:
    kind = "kernel" if launch.is_kernel else _KINDS.get(price.part, "op")
    if price.communication:  # Async TP's ops are Python, and start each chunk on its own.
        return len(launch.group or (0,)) * (constants["matmul"] + constants["collective"])
    if launch.kind == "extern" and kind != "attention":
        # A call within a graph has no module of the user's around it.
        kind = "call in a graph"
    elif kind == "op" and "batch_norm" in launch.ops[0]:
        kind = "batch norm"
    tensors, is_list, _ = launch.size.partition(" tensors of ")
    listed = int(tensors) if is_list and tensors.isdecimal() else 0
    own = constants[kind] + listed * constants["listed tensor"]
    return own + constants["backward op"] * launch.reason.startswith(OF_EAGER_CODE)


def for_graph(graph: Graph, constants: Constants) -> float:
    """The host's time for a graph: its guards and wrappers, and its allocations or replays."""
    argument = "argument" if graph.phase == "inference" else "argument in training"
    checks = constants["graph"] + graph.arguments * constants[argument]
    if graph.cuda_graphs:
        return checks + graph.cuda_graphs * constants["replay"]
    return checks + graph.allocations * constants["allocation"]


def starts_backward(launch: Launch, graph: Graph | None) -> bool:
    """Whether the launch is in a backward. A step's first waits for autograd's thread to wake."""
    return graph.phase == "backward" if graph else launch.reason.startswith(OF_EAGER_CODE)
