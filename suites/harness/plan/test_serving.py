"""A server's step, built by hand: its price for the whole model, and its golden sections."""

import dataclasses

import pytest

from fusecheck import Launch, Plan, UsageError
from fusecheck.golden import store
from fusecheck.integrations.vllm.hub import folder_of
from fusecheck.integrations.vllm.layers import chosen
from fusecheck.plan.model import Server
from fusecheck.plan.serving import Attention, Batch, Experts, Layer, Serving
from fusecheck.report.diff import diff
from fusecheck.report.terminal import explanation
from suites.harness.plan.test_playout import matmul, plan, rank

ATTEND = Launch("eager", ["unified_attention_with_output"], 1000, "8", "vllm::attend", dtypes=[])
ROUTE = Launch("eager", ["moe_forward"], 1000, "8", "vllm::moe_forward", dtypes=[])
HEADS = Attention(16, 2, 128, 0, 1024)


def served(stands_for=(1, 1), context=1024, version="0.11.2", mixes=None, attention=HEADS):
    def step(requests):
        layer = [ATTEND, ROUTE if mixes else matmul(requests)]
        made = rank(*layer * len(stands_for), matmul(requests, 32768))
        layers = [Layer(times, attention, mixes) for times in stands_for]
        made.step.serving = Serving(Batch(requests, requests, context), layers)
        return made

    first, table = step(8), [step(requests).step for requests in (1, 512)]
    first.server = Server(f"vllm {version}", {"AsyncTPPass": 4, "IdlePass": 0}, 1 << 34, 99, table)
    return plan(first)


def test_two_layers_have_the_price_of_all():
    cut, whole = served((79, 1)).step, served((1,) * 80).step
    assert cut.microseconds == pytest.approx(whole.microseconds)
    assert cut.busy_microseconds == pytest.approx(whole.busy_microseconds)


def test_attention_follows_the_context_up_to_its_window():
    def attending(**options):
        return served(**options).timeline.parts()["attention"]

    assert attending(context=65536) > 8 * attending(context=1024)
    window = dataclasses.replace(HEADS, window=1024)
    assert attending(context=65536, attention=window) == pytest.approx(attending(), rel=0.05)
    assert not diff(served(), served(context=65536)).regressed


def test_few_tokens_read_only_the_experts_that_they_choose():
    times = served(mixes=Experts(128, 128, 2, 1 << 23, 1 << 24, 0, 1)).batch_times()
    assert times[512] > 2 * 128 * (1 << 24) / 3.35e6 > 3 * times[1]


def test_explain_has_the_table_and_a_saved_plan_keeps_it(tmp_path):
    (original := served((79, 1))).save(tmp_path / "plan.json")
    loaded = Plan.load(tmp_path / "plan.json")
    assert loaded.batch_times() == original.batch_times() and [*loaded.batch_times()] == [1, 512]
    text = explanation(loaded)
    assert "2 layers were built, and time and memory are for all 80" in text
    assert "the KV cache gets 17.2 GB" in text and "AsyncTPPass 4" in text and "tokens/s" in text


def test_the_matches_of_a_pass():
    served().assert_pass_matched("AsyncTPPass", 4)
    for name, times, told in [
        ("AsyncTPPass", 5, "matched 4 times, not 5"),
        ("IdlePass", None, "matched 0 times"),
        ("AsyncPass", 0, "did not run; those that did: AsyncTPPass, IdlePass"),
    ]:
        with pytest.raises(AssertionError, match=told):
            served().assert_pass_matched(name, times)


def test_two_releases_of_vllm_on_one_torch_keep_their_own_plans(tmp_path):
    path, old, new = tmp_path / "golden.txt", served(), served((1, 1, 1), version="0.12.0")
    store.update(path, plan(rank(matmul())))
    store.update(path, old)
    problem, stand_in = store.check(path, new)
    assert problem and stand_in == "2.11 with vllm 0.11"
    store.update(path, new)
    assert [*store.read(path).plans] == ["2.11 with vllm 0.11", "2.11 with vllm 0.12"]
    assert store.check(path, old) == store.check(path, new) == (None, None)
    store.forget(path, "2.11")
    assert not path.exists()


@pytest.mark.parametrize(
    ("kinds", "at_least", "kept"),
    [
        ("a" * 80, 1, {0: 79, 1: 1}),
        ("ddd" + "m" * 58, 2, {0: 2, 1: 1, 3: 57, 4: 1}),
        ("sssssf" * 10 + "ss", 2, {0: 51, 1: 1, 5: 9, 11: 1}),
        ("aaab", 1, {0: 3, 3: 1}),
        ("a", 1, {0: 1}),
    ],
)
def test_a_layer_of_each_kind_is_kept(kinds, at_least, kept):
    assert chosen(kinds, at_least) == kept


def test_a_hub_id_needs_only_its_config(tmp_path, monkeypatch):
    model = tmp_path / "hub" / "models--team--model"
    (snapshot := model / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    (model / "refs").mkdir()
    (model / "refs" / "main").write_text("0" * 40)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.chdir(tmp_path)
    assert folder_of("team/model") == snapshot
    with pytest.raises(UsageError, match="'team/other' is no folder, and the Hub did not give"):
        folder_of("team/other")
    with pytest.raises(UsageError, match=r"there is no config\.json in 'hub/typo'"):
        folder_of("hub/typo")
