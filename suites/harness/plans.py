"""Plans built by hand, for testing what lies to the right of the Plan without starting torch."""

from importlib import metadata

from fusecheck import Graph, Launch, Plan, RankPlan
from fusecheck.costs.machine import H100
from fusecheck.plan import Access, Missed, Op
from fusecheck.plan.step import Event, Memory, Step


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


def step(*launches, peak=10**9):
    """A priced plan. A launch is its ops as `name@line`, and its megabytes."""
    made, dataflow = [], []
    for ops, megabytes in launches:
        pairs = [op.split("@") for op in ops.split()]
        computes = [*range(len(dataflow), len(dataflow) + len(pairs))]
        dataflow += [
            Op([name], [at - 1] * bool(at), f"model.py:{at + 1}: {line}")
            for at, (name, line) in zip(computes, pairs, strict=True)
        ]
        names, moved = sorted({name for name, _ in pairs}), int(megabytes * 1e6)
        launch = Launch("pointwise", names, moved, str(moved // 4), computes=computes)
        launch.dtypes = ["bf16"]
        made.append(launch)
    memory = Memory(peak, peak, peak, True, curve=[[0, 0, peak // 2], [0, len(made) - 1, peak]])
    built = plan(Graph("inference", made, 2, 64, code="call()", dataflow=dataflow, calls=1))
    built.ranks[0].step = Step([Event(graph=0)], [0], memory=memory, found_by="call")
    built.machine = H100
    return built


INSTALLED = metadata.version("torch")
SEAM = {"add": [], "mean": ["add"], "clamp": ["mean", "add"]}


def fused(**options):
    return plan(graph(SEAM, "reduction add mean clamp"), **options)


def split(**options):
    return plan(graph(SEAM, "reduction add mean", "pointwise add clamp"), **options)


def stack(layers=80, split_in=(), **options):
    """Layers that repeat as a real model's do: not exactly, and with a period of several.

    The residual is stored in every second layer and the mask is rebuilt in every third. In the
    layers `split_in`, the norm is two kernels.
    """
    launches, missed = [Launch("pointwise", ["embedding"], 5000, "8*n")], []
    for layer in range(layers):
        moved = 4000 + 1000 * (layer % 2)
        if layer in split_in:
            at = len(launches)
            accesses = [
                Access(at, "write", "i0", {}, "model.py:3: x.mean()"),
                Access(at + 1, "read", "i0", {}, None),
            ]
            missed.append(
                Missed("symbolic_size", "n // 4 is odd", 8, True, False, [at, at + 1], "", accesses)
            )
            launches.append(Launch("reduction", ["add", "mean"], moved, "n x 8"))
            launches.append(Launch("pointwise", ["add", "clamp"], 3000, "8*n"))
        else:
            launches.append(Launch("reduction", ["add", "clamp", "mean"], moved, "n x 8"))
        launches += [Launch("extern", ["mm"], 9000, "n x 24")]
        launches += [Launch("pointwise", ["where"], 700, "n*n")] * (layer % 3 == 0)
        launches += [
            Launch("extern", ["attention"], 8000, "n x 8"),
            Launch("extern", ["mm"], 7000, "n x 8"),
            Launch("collective", ["all_reduce"], 2000, "n x 8"),
        ]
    launches.append(Launch("extern", ["mm"], 90000, "n x 320"))
    return plan(Graph("inference", launches, 9, 64, code="call()", missed=missed), **options)
