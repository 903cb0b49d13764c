"""A report ranks its changes by cost, and gives each a line and a cause that is new."""

import json
import re

import pytest
import torch
import torch.distributed._functional_collectives as funcol

from fixtures.defects import reported
from fusecheck import Case, Launch, cli
from fusecheck.golden import markdown, store
from fusecheck.plan import Access, Missed
from fusecheck.plan.model import Incident
from fusecheck.plan.step import Event, Step
from fusecheck.report.comment import diff_comment
from fusecheck.report.diff import diff
from fusecheck.report.terminal import explanation
from suites.harness.plans import INSTALLED, step
from suites.harness.step import edits

NORM, LOSS = ("mean@norm mul@norm", 200), ("exp@loss sum@loss", 900)
CAPPED = "tanh@cap exp@loss sum@loss", 1800


def with_miss(plan, category, first, second):
    graph = plan.graphs[0]
    lines = [graph.dataflow[graph.launches[at].computes[-1]].source for at in (first, second)]
    accesses = [
        Access(first, "write", "i0", {}, lines[0]),
        Access(second, "read", "i0", {}, lines[1]),
    ]
    graph.missed.append(Missed(category, "why", 8, True, False, [first, second], "", accesses))
    return plan


def with_eager(plan, *launches):
    old = plan.ranks[0].step
    plan.ranks[0].step = new = Step.of([Event(graph=0), *map(Event, launches)])
    new.memory, new.found_by = old.memory, old.found_by
    return plan


def eager(op, megabytes, line):
    moved = int(megabytes * 1e6)
    return Launch(
        "eager", [op], moved, str(moved // 4), dtypes=["bf16"], source=f"train.py:7: {line}"
    )


def test_it_opens_with_time_and_memory_and_then_has_the_costliest_line():
    after = step(("neg@sign mean@norm mul@norm", 300), ("sin@other", 50), CAPPED, peak=12 * 10**8)
    found = diff(step(NORM, ("sin@other", 50), LOSS), after)
    time, _, memory, *_ = str(found).splitlines()
    assert re.fullmatch(r"the step's time \(estimated\): \S+ us -> \S+ us \(\+\S+%\)", time)
    assert memory == "peak memory: 1.0 GB -> 1.2 GB (+20.0%)"
    assert [x.source for x in found.changes[:2]] == ["model.py:5: cap", "model.py:1: sign"]
    assert found.changes[0].causes[0].text == "because: this line adds tanh"
    grown = found.steps[1].busy_microseconds - found.steps[0].busy_microseconds
    assert sum(x.microseconds or 0 for x in found.changes) == pytest.approx(grown, abs=0.1)


def test_what_one_edit_does_in_several_places_is_one_entry():
    after = step(NORM, CAPPED, ("sin@other", 50), ("tanh_backward@cap", 700))
    (change,) = diff(step(NORM, LOSS, ("sin@other", 50)), after).changes
    assert change.source.endswith("cap") and len(change.effects) == 1
    assert change.microseconds > change.effects[0].microseconds > 0


def test_a_miss_that_was_there_before_is_no_cause(tmp_path):
    before = with_miss(step(LOSS, ("gather@loss", 1)), "gather", 0, 1)
    after = with_miss(step(CAPPED, ("gather@loss tanh@cap", 1)), "gather", 0, 1)
    store.update(golden := tmp_path / "golden.txt", before)
    for told in (str(diff(before, after)), store.check(golden, after)[0]):
        assert "because: this line adds tanh\n    model.py:1: cap" in told
        assert "(gather)" not in told


def test_of_two_equal_launches_the_new_lines_is_blamed():
    for order in (1, -1):
        after = step(*[("sin@old", 100), ("sin@new", 100)][::order])
        assert diff(step(("sin@old", 100)), after).changes[0].source.endswith("new")


def test_a_small_change_in_eager_does_not_take_the_headline(tmp_path):
    before = with_eager(step(LOSS), eager("mul", 0.1, "scale"), eager("add", 5, "total"))
    after = with_eager(step(CAPPED), eager("mul", 0.2, "scale"), eager("add", 5, "total"))
    store.update(golden := tmp_path / "golden.txt", before)
    verdict = store.propose(golden, after).verdict
    assert "computes tanh (roughly" in verdict.summary and verdict.source == "model.py:1: cap"
    assert "it took roughly" in verdict.reasons[0] and "1.0 GB -> 1.0 GB" in verdict.reasons[0]
    _, small = diff(before, after).changes
    assert small.summary == "in eager, 1x mul now moves 200.0 kB, not 100.0 kB"
    assert small.source == "train.py:7: scale"


def test_only_the_new_one_of_two_like_breaks_is_named():
    before, after = step(LOSS), step(LOSS)
    for plan, lines in ((before, ["log()"]), (after, ["log()", "debug()"])):
        plan.ranks[0].graph_breaks = ["print"] * len(lines)
        plan.ranks[0].breaks = [Incident("print", f"model.py:{len(lines)}: {x}") for x in lines]
    (change,) = diff(before, after).changes
    assert [x.sources for x in change.causes] == [("model.py:2: debug()",)]


def test_an_edit_that_is_a_clear_gain_may_take_more_kernels():
    before = step(("mm@linear", 5000), ("add@norm mean@norm mul@norm clamp@norm", 100))
    parts = ("add@norm mean@norm amax@scale", 100), ("mul@norm clamp@norm div@scale", 100)
    assert diff(before, step(("scaled_mm@scale", 1000), *parts)).verdict == "improvement"
    assert diff(before, step(("mm@linear", 1000), *parts)).changes[0].rule == "split"


def test_compiling_what_ran_in_eager_is_no_setback():
    before, after = with_eager(step(LOSS), eager("sin", 1, "wave")), step(LOSS)
    after.graphs.append(step(("sin@wave", 1)).graphs[0])
    after.ranks[0].step.events.append(Event(graph=1))
    after.ranks[0].step.order.append(1)
    assert all(x.rule != "setback" for x in diff(before, after).changes)


def test_the_three_forms_tell_the_same(tmp_path, capsys):
    step(NORM, LOSS).save(before := tmp_path / "before.json")
    step(NORM, CAPPED).save(after := tmp_path / "after.json")
    files = f"--markdown={tmp_path}/report.md", f"--html={tmp_path}/report.html"
    assert cli.main(["diff", str(before), "--json", str(after), *files]) == 1
    (change,) = json.loads(capsys.readouterr().out)["changes"]
    assert change["source"] == "model.py:3: cap" and change["microseconds"] > 100
    for name in ("report.md", "report.html"):
        text = (tmp_path / name).read_text()
        told = "The step", "Peak memory", change["summary"], "this line adds tanh", change["source"]
        assert sorted(told, key=text.index) == list(told)


def test_a_users_text_stays_text_in_a_comment(tmp_path):
    text = "```|</details><img/src=x>#1[a](b)"
    after = step(NORM, (f"{text}@{text} exp@loss sum@loss", 1800))
    after.workload = f"@someone\n{text}"
    store.update(golden := tmp_path / "golden.txt", before := step(NORM, LOSS))
    proposal = store.propose(golden, step(NORM, (f"tanh@{text} exp@loss sum@loss", 1800)))
    for comment in (diff_comment(diff(before, after)), markdown.summary([proposal])):
        outside_code = re.sub(r"(?s)(`+)(?!`).*?(?<!`)\1(?!`)", "", comment)
        assert "<img/src=x>" in comment and not re.search(r"<img|@someone|\[a\]", outside_code)


def test_a_comment_fits_however_much_has_changed():
    def plan(megabytes):
        return step(*((f"op{at}@{'x' * 900}{at}", megabytes + at) for at in range(400)))

    found = diff(plan(100), plan(700))
    assert len(comment := diff_comment(found)) < 65536 and "has no room for" in comment
    assert "390 more changes" in str(found) and "more changes" not in found.text(everything=True)


def gathers_rows(env, after):
    """With a scale for each row, the cast to fp8 follows the gather."""

    def fn(shard, weight, scale, weight_scale):
        if after:
            x = funcol.all_gather_tensor(shard, 0, env.group).float()
            scale = x.abs().amax(-1, keepdim=True) / 448
            x = (x / scale).to(weight.dtype)
        else:
            x = funcol.all_gather_tensor((shard.float() / scale).to(weight.dtype), 0, env.group)
        return torch._scaled_mm(x, weight.t(), scale, weight_scale, out_dtype=torch.bfloat16)

    weight = edits.empty(env, 2048, 4096, dtype=torch.float8_e4m3fn)
    scales = (torch.ones(x, device=env.device) for x in ((), (1, 2048) if after else ()))
    return fn, (edits.empty(env, 1024, 4096), weight, *scales)


def scatters_sums(env, after):
    def fn(x, weight):
        y = x @ weight
        return funcol.reduce_scatter_tensor(y.sin() if after else y, "sum", 0, env.group)

    return fn, (edits.empty(env, 4096, 4096), edits.empty(env, 4096, 4096))


@pytest.mark.starts_ranks
@pytest.mark.parametrize(
    ("workload", "between"), [(gathers_rows, "a cast"), (scatters_sums, "sin")]
)
def test_a_lost_async_tp_fusion_names_what_is_in_the_way(h100, workload, between):
    options = {"world_size": 2, "scheduler": "fixed", "config": {"_micro_pipeline_tp": True}}
    before, after = (h100.run(workload, params={"after": x}, **options) for x in (False, True))
    first = diff(before, after).changes[0]
    assert "async TP has lost its fusion" in first.heading and "test_causes.py" in first.source
    for told in ("\n".join(first.explanation()), explanation(after)):
        assert f"between these two run {between}" in told and "no fixable misses" not in told


def pending_input(env, after):
    x, weight = edits.inputs(env)
    first = funcol.AsyncCollectiveTensor(x.clone()) if after else x.clone()
    return Case(edits.block, (first, weight), calls=[(x, weight)])


@pytest.mark.starts_ranks
@pytest.mark.skipif(
    not INSTALLED.startswith("2.11."),
    reason="2.8's guard names no class, and 2.16 has no such guard",
)
def test_a_recompile_names_its_guard_and_no_launch(h100):
    before, after = (h100.run(pending_input, params={"after": x}) for x in (False, True))
    (change,) = diff(before, after).changes
    assert change.rule == "recompile" and "edits.py" in change.source and not change.after
    assert re.search(r"guard failed: .*\bx\b.*AsyncCollectiveTensor", change.causes[0].text)


@pytest.mark.starts_ranks
@pytest.mark.parametrize(
    ("workload", "params", "told"),
    [
        (reported.pools_share_storage, {"slots": 4096}, "store_pair writes to a copy"),
        (edits.blocking_copy_to_host, {"after": True}, "a host sync in"),
        (edits.eager_sync, {"after": True}, "a host sync in synchronize"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_explain_finds_no_step_clean_that_copies_or_syncs(h100, workload, params, told):
    text = explanation(h100.run(workload, params=params))
    assert told in text and "no fixable misses" not in text


@pytest.mark.starts_ranks
def test_the_memory_curve_reaches_the_peak_within_its_graph(h100):
    plan = h100.run(edits.eager_sync, params={"after": False})
    memory = plan.ranks[0].step.memory
    assert "no fixable misses" in explanation(plan)
    assert max(size for _, _, size in memory.curve) == memory.peak_bytes > memory.curve[0][2]
    assert {within for _, within, _ in memory.curve} >= {0, 1}
