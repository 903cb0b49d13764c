"""Prices and the playing out of steps that are built by hand."""

import dataclasses
import itertools

import pytest

from fusecheck import Graph, Launch, Plan, RankPlan, UsageError
from fusecheck.costs.machine import H100
from fusecheck.plan.launch import SYNCS, UNALIGNED, Operand
from fusecheck.plan.price.launches import Pricer
from fusecheck.plan.step import Event, Step
from fusecheck.report.diff import diff
from suites.harness.plans import fused


def matmul(m=8192, n=8192, k=8192, dtype="bf16", **more):
    operands = [Operand(f"{m} x {k}"), Operand(f"{k} x {n}", "transposed")]
    moved = (4 if "32" in dtype else 2) * (m * k + k * n + m * n)
    return Launch("extern", ["mm"], moved, f"{m} x {n}", dtypes=[dtype], operands=operands, **more)


def collective(op="all_reduce", elements=1 << 26, group=range(8), **more):
    moved = 4 * elements
    return Launch("collective", [op], moved, str(elements), group=[*group], dtypes=["bf16"], **more)


def time_of(launch):
    return Pricer().price(launch).microseconds


def rank(*events, number=0, waits=(), graphs=()):
    step = Step.of(Event(x) if isinstance(x, Launch) else x for x in events)
    step.waits, step.found_by = [*waits], "call"
    return RankPlan(number, [*graphs], step=step)


def plan(*ranks, world_size=8):
    return Plan("step", "2.11.0", "h100", "h100", "stock", world_size, [*ranks], machine=H100)


def test_a_matmul_follows_its_precision_and_alignment():
    times = [time_of(matmul(dtype=x)) for x in ("fp8_e4m3fn", "bf16", "tf32", "fp32")]
    assert times == sorted(times) and 500 < 2 * 8192**3 / times[1] / 1e6 < 990
    odd = matmul(n=8191, traits=[UNALIGNED])
    assert times[1] < time_of(odd) < 1.5 * times[1]  # Inductor would pad it.
    odd.kind = "eager"
    assert time_of(odd) > 2 * times[1]


@pytest.mark.parametrize("dtype", ["fp8_e4m3fn", "bf16", "tf32", "fp32"])
def test_a_larger_matmul_is_never_faster_nor_beyond_the_gpu(dtype):
    for m, n, k in itertools.product([1, 16, 512, 4096, 65536], *[[256, 4096, 65536]] * 2):
        time = time_of(matmul(m, n, k, dtype))
        assert time > 2 * m * n * k / H100.flops_per_microsecond(dtype.partition("_")[0])
        for larger in ((4 * m, n, k), (m, 4 * n, k), (m, n, 4 * k)):
            assert time_of(matmul(*larger, dtype)) > 0.9 * time, (m, n, k, larger)


def test_a_collective_is_slower_across_nodes_and_on_slower_links():
    within, across = (Pricer().price(collective(group=x)) for x in (range(8), range(0, 64, 8)))
    assert across.microseconds > 5 * within.microseconds and across.guess and not within.guess
    slower = dataclasses.replace(H100, links=H100.links | {"node": 225})
    assert Pricer(slower).price(collective()).microseconds > 1.8 * within.microseconds


def test_communication_is_exposed_unless_something_runs_beside_it():
    reduce, multiply = Event(collective(), stream=1), matmul()
    hidden = plan(rank(reduce, multiply, multiply, waits=[[2, 0]]))
    exposed = plan(rank(multiply, reduce, multiply, waits=[[1, 0], [2, 1]]))
    assert hidden.step.busy_microseconds == exposed.step.busy_microseconds
    # What the collective costs the matmul beside it still counts as exposed.
    assert hidden.timeline.parts().get("exposed communication", 0) < 0.3 * time_of(collective())
    assert exposed.timeline.parts()["exposed communication"] == pytest.approx(time_of(collective()))
    assert diff(hidden, exposed).regressed and not diff(exposed, hidden).regressed


def test_matmuls_on_two_streams_share_the_gpu():
    both = plan(rank(matmul(), Event(matmul(), stream=1), matmul(k=64), waits=[[2, 1]]))
    assert both.step.microseconds >= 0.99 * 2 * time_of(matmul())


def test_the_host_holds_up_small_launches_unless_a_cuda_graph_replays_them():
    graph = Graph("inference", [matmul(16, 512, 512)] * 200, 0, 0)
    graphs = graph, dataclasses.replace(graph, cuda_graphs=1)
    launched, replayed = (plan(rank(Event(graph=0), graphs=[x])).step for x in graphs)
    assert launched.microseconds > 2 * launched.busy_microseconds
    assert replayed.microseconds < 1.5 * replayed.busy_microseconds


def test_a_sync_keeps_the_host_from_running_ahead():
    small, sync = [matmul(16, 512, 512)] * 100, Launch("sync", ["synchronize"], 0, traits=[SYNCS])
    free, synced = (plan(rank(*small, matmul(), *x)).step for x in ([], [sync]))
    assert synced.microseconds > free.microseconds + 0.3 * time_of(matmul())


def stage(number, stages, batches):
    """It receives, computes and sends each batch, and at last waits for the final stage."""
    events, waits = [], []
    for _ in range(batches):
        if number:
            events.append(collective("recv_", 1024, peer=number - 1))
            waits.append([len(events), len(events) - 1])
        events.append(matmul(k=32768))  # Long enough for the messages not to count.
        if number + 1 < stages:
            waits.append([len(events), len(events) - 1])
            events.append(collective("send", 1024, peer=number + 1))
    if number + 1 < stages:
        events.append(collective("recv_", 1024, peer=number + 1))
        waits.append([len(events), len(events) - 1])
    events.append(matmul(16, 16, 16))
    if number:
        waits.append([len(events), len(events) - 1])
        events.append(collective("send", 1024, peer=number - 1))
    return rank(*events, number=number, waits=waits)


@pytest.mark.parametrize("captured", [(0, 1, 2, 3), (0, 1, 3)])
def test_the_stages_of_a_pipeline_wait_for_each_other(captured):
    pipeline = plan(*(stage(number, 4, 8) for number in captured), world_size=4)
    expected = (8 + 3) * time_of(matmul(k=32768))
    assert pipeline.step.microseconds == pytest.approx(expected, rel=0.03)


def test_a_message_that_nobody_sends_does_not_hang():
    alone = plan(stage(3, 4, 8), world_size=4)
    assert alone.step.microseconds == pytest.approx(8 * time_of(matmul(k=32768)), rel=0.03)


def test_a_change_within_the_error_is_no_improvement():
    before, after = plan(rank(matmul())), plan(rank(matmul(m=4096), matmul(m=3968)))
    assert after.step.microseconds < before.step.microseconds
    assert {change.verdict for change in diff(before, after).changes} == {"neutral"}


def test_a_split_is_a_regression_however_large_the_step():
    def step(*kernels):
        launches = [Launch("pointwise", ops, 1000, "8") for ops in kernels] + [matmul()] * 100
        return plan(rank(Event(graph=0), graphs=[Graph("inference", launches, 0, 0)]))

    (change,) = diff(step(["add", "mul"]), step(["add"], ["mul"])).changes
    assert (change.verdict, change.rule) == ("regression", "split")


def test_a_plan_without_a_gpu_has_no_time():
    assert fused().step.microseconds is None
    with pytest.raises(UsageError, match="captured for a GPU"):
        fused().assert_step_within(fused(), 1.02)
