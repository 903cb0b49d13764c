"""The misses of a Plan as CSV."""

import csv
import io

from ..plan import Plan
from .phrases import access_text

_COLUMNS = (
    *("rank", "graph", "phase", "category", "fixable", "shared", "bytes", "buffer", "launches"),
    *("reason", "first_access", "first_source", "second_access", "second_source", "calls"),
    "microseconds",
)


def misses_as_csv(plan: Plan) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(_COLUMNS)
    for rank in plan.ranks:
        for number, graph in enumerate(rank.graphs, 1):
            for miss in graph.missed:
                launches = " ".join(str(launch + 1) for launch in miss.launches)
                row = [rank.rank, number, graph.phase, miss.category, miss.fixable, miss.shared]
                row += [miss.bytes, miss.buffer, launches, miss.reason]
                row += [part for x in miss.accesses for part in (access_text(x), x.source or "")]
                writer.writerow(map(_inert, [*row, graph.calls, miss.microseconds]))
    return text.getvalue()


def _inert(cell: object) -> object:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell
