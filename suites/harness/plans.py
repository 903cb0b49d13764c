"""Plans built by hand, for testing what lies to the right of the Plan without starting torch."""

from fusecheck import Graph, Launch, Plan, RankPlan
from fusecheck.plan import Op


def graph(ops, *launches):
    """`ops` maps `name#tag` to its inputs. A launch is a kind followed by the ops it computes."""
    order = list(ops)
    dataflow = [Op([op.split("#")[0]], [order.index(x) for x in ops[op]]) for op in order]
    made = [
        Launch(
            kind,
            sorted({op.split("#")[0] for op in computed}),
            bytes=1000,
            size="n x 8",
            code=f"kernel of {' '.join(computed)}",
            computes=[order.index(op) for op in computed],
        )
        for kind, *computed in map(str.split, launches)
    ]
    return Graph("inference", made, allocations=2, peak_bytes=64, code="call()", dataflow=dataflow)


def plan(*graphs, torch="2.11.0"):
    """One rank for each graph."""
    ranks = [RankPlan(rank, [each]) for rank, each in enumerate(graphs)]
    return Plan("seam", torch, "h100", "h100", "stock", len(ranks), ranks)


SEAM = {"add": [], "mean": ["add"], "clamp": ["mean", "add"]}


def fused(**options):
    return plan(graph(SEAM, "reduction add mean clamp"), **options)


def split(**options):
    return plan(graph(SEAM, "reduction add mean", "pointwise add clamp"), **options)
