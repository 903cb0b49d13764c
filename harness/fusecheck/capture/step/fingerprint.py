"""A number that is the same for ranks that trace and launch the same, backwards aside."""

import zlib
from collections.abc import Iterable
from dataclasses import dataclass

from ...plan.launch import Launch
from ...plan.model import Graph
from ...plan.outline import launch_line
from .origin import FOR_A_GRAPH


@dataclass
class Fingerprint:
    value: int = 0
    traced: int = 0
    """The graphs that Dynamo has made."""
    graph_runs: int = 0

    def add(self, text: str) -> None:
        self.value += zlib.crc32(text.encode())

    def add_launch(self, what: Launch | int) -> None:
        if isinstance(what, int) or what.kind == "graph":
            self.graph_runs += 1
        elif what.reason not in FOR_A_GRAPH:
            self.add(launch_line(what))

    def runs_if_comparable(self, compiled: Iterable[Graph]) -> int | None:
        """The graph runs, or None unless the compiled forwards match Dynamo's graphs one to one.

        A backend may cut each of Dynamo's graphs into several, or compile nothing of one.
        """
        forwards = sum(graph.phase != "backward" for graph in compiled)
        return self.graph_runs if forwards in (0, self.traced) else None
