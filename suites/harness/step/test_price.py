"""A captured step has a time, and that time gives one verdict in `diff` and in a golden check."""

import functools
import json

import pytest
import torch
import torch.distributed._functional_collectives as funcol

from fusecheck import Case, Plan, UsageError, cli
from fusecheck.golden import store
from fusecheck.report.diff import diff
from fusecheck.report.terminal import explanation
from suites.harness.step import priced
from suites.harness.step.edits import block, empty, norm

pytestmark = pytest.mark.starts_ranks


@pytest.fixture(scope="module")
def both(h100):
    @functools.cache
    def both(workload):
        size = 4 if workload in priced.ON_FOUR_RANKS else 1
        return [h100.run(workload, params={"after": x}, world_size=size) for x in (False, True)]

    return both


@pytest.mark.parametrize("workload", priced.VERDICTS, ids=lambda workload: workload.__name__)
def test_diff_and_a_golden_check_give_the_same_verdict(both, tmp_path, workload):
    before, after = both(workload)
    change = diff(before, after)
    assert change.changes[0].verdict == priced.VERDICTS[workload], change
    store.update(golden := tmp_path / "golden.txt", before)
    problem, _ = store.check(golden, after)
    assert problem.startswith(priced.VERDICTS[workload]), problem


def test_gradients_that_lose_their_bucket_are_slower(both):
    before, after = both(priced.gradients_lose_bucket)
    assert after.step.microseconds > before.step.microseconds
    assert "regression: 1 all_reduce became 6" in str(diff(before, after))


def test_a_limit_on_the_step(both):
    before, after = both(priced.slower_attention_backend)
    before.assert_step_within(after, 1.0, peak=1.1)
    with pytest.raises(AssertionError, match=r"the step takes an estimated .* over 1\.02 times"):
        after.assert_step_within(before, 1.02)
    small, large = both(priced.larger_batch)
    with pytest.raises(AssertionError, match="the step's peak is"):
        large.assert_step_within(small, 3, peak=1.02)


def test_a_saved_plan_has_its_price(both, tmp_path):
    plan = both(priced.norm_no_longer_sharded)[0]
    plan.save(path := tmp_path / "plan.json")
    saved = json.loads(path.read_text())["step"]
    assert saved["microseconds"] == Plan.load(path).step.microseconds == plan.step.microseconds
    assert plan.microseconds < saved["busy_microseconds"] < saved["microseconds"]


def test_explain_opens_with_the_parts_of_the_step(both):
    plan = both(priced.norm_no_longer_sharded)[0]
    parts = plan.timeline.parts()
    assert sum(parts.values()) == pytest.approx(plan.step.microseconds, abs=0.01)
    assert parts["matmuls"] > parts["exposed communication"] > parts["generated kernels"] > 0
    lines = explanation(plan).splitlines()
    assert lines[0].startswith("the step takes about") and lines[0].endswith("at its peak")
    assert lines[1].split()[0] == "matmuls" and "0% of the launches' time is a rough" in lines[7]


def test_the_timeline_for_perfetto(both, tmp_path):
    plan = both(priced.norm_no_longer_sharded)[0]
    plan.save(path := tmp_path / "plan.json")
    assert cli.main(["explain", str(path), "--trace", str(tmp_path / "step.json")]) == 0
    events = json.loads((tmp_path / "step.json").read_text())["traceEvents"]
    on_gpu = [x for x in events if x["ph"] == "X" and x["pid"] == 0 and x["cat"] != "host"]
    assert [x["cat"] for x in on_gpu] == ["generated kernels", "communication", "matmuls"]
    assert sum(x["dur"] for x in on_gpu) == pytest.approx(plan.step.busy_microseconds, abs=0.02)


def other_sizes(env, tokens):
    x, w = empty(env, 8192, 4096), empty(env, 4096, 4096)
    torch._dynamo.mark_dynamic(x, 0)
    return Case(block, (empty(env, tokens, 4096), w), warm_up=[(x, w)])


def test_a_graph_is_priced_at_the_sizes_that_it_runs_at(h100):
    small, large = (h100.run(other_sizes, params={"tokens": x}).step for x in (1024, 8192))
    assert 5 < large.busy_microseconds / small.busy_microseconds < 10


def chain_of_misses(env):
    def fn(x):
        y = norm(x).flip(0)
        return y.sum(1), y.amax(1), y.t().contiguous(), (y * 2).roll(1, 0).sum(1)

    return Case(fn, (empty(env, 8192, 4096),), compile={"options": {"max_fusion_size": 1}})


def test_the_savings_of_misses_add_up_to_less_than_there_is(h100):
    plan = h100.run(chain_of_misses)
    savings = [miss.microseconds or 0 for miss in plan.missed if miss.fixable]
    assert len(savings) > 2 and 0 < sum(savings) < plan.microseconds
    assert "% of the step" in explanation(plan)


@torch.library.custom_op("priced::mix", mutates_args=())
def mix(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


mix.register_fake(torch.empty_like)


def custom(env):
    return lambda x: mix(norm(x)), (empty(env, 2048, 1024),)


def test_a_custom_op_is_a_guess_until_the_user_prices_it(h100, tmp_path, monkeypatch):
    guessed = h100.run(custom)
    assert "for mix, priced by its bytes" in explanation(guessed)
    monkeypatch.chdir(tmp_path)
    settings = '[tool.fusecheck.prices]\n"priced::mix" = "a[0] / 2 + {}"\n'
    (tmp_path / "pyproject.toml").write_text(settings.format(6))
    plan = h100.run(custom)
    assert plan.timeline.parts()["custom ops"] == pytest.approx(1030)
    assert not plan.timeline.guesses()
    plan.prices["mix"] = "__import__('os').getpid()"
    with pytest.raises(UsageError, match="cannot use the price of mix on 2048 x 1024"):
        explanation(plan)


def gather_and_multiply(env):
    def fn(x, w):
        return funcol.all_gather_tensor(norm(x), 0, env.group) @ w

    return fn, (empty(env, 2048, 8192), empty(env, 8192, 4096))


def test_async_tp_hides_communication_behind_its_matmul(h100):
    plain, fused = (
        h100.run(
            gather_and_multiply, world_size=8, scheduler="fixed", config={"_micro_pipeline_tp": x}
        )
        for x in (False, True)
    )
    assert any(x.kind == "collective" and x.is_matmul for x in fused.launches)
    exposed = [plan.timeline.parts()["exposed communication"] for plan in (plain, fused)]
    assert exposed[1] < exposed[0] / 2 and fused.step.microseconds < plain.step.microseconds


def in_a_mode(env, mode):
    layer = torch.nn.Linear(1024, 1024, device=env.device).requires_grad_(False)

    @torch.compiler.disable
    def run(x):
        with getattr(torch, mode)():
            return layer(x).softmax(-1)

    return lambda x: run(x), (empty(env, 4, 512, 1024, dtype=torch.float32),)


def test_inference_mode_has_the_launches_of_no_grad(h100):
    plans = [
        h100.run(in_a_mode, params={"mode": mode}, allow_eager=True)
        for mode in ("no_grad", "inference_mode")
    ]
    assert [[x.ops[0] for x in plan.ranks[0].launched()] for plan in plans] == [
        ["addmm", "_softmax"]
    ] * 2
