"""Whatever a fix raises, its graph is compiled without it."""

import re
import warnings
from collections import Counter
from types import SimpleNamespace

import pytest
import torch

from fixtures.defects.edge_values import repeated_tokens
from fixtures.defects.reported import scatter_into_expanded
from fixtures.models.layers import randn
from fusecheck import Case, RankError
from fusecheck.scheduler.passes import Pass
from fusecheck.scheduler.pipeline import STAGES
from fusecheck.scheduler.registry import FIXES
from scripts.defects import DEFECTS
from scripts.firing import FIRING, NEEDED
from scripts.witnesses import Fault

WARNING = re.compile(r"UserWarning: fusecheck: (.*) failed, so a graph is compiled without")


@pytest.fixture(autouse=True)
def lenient(monkeypatch):
    monkeypatch.setenv("FUSECHECK_STRICT", "0")


def with_broken(fix, workload):
    """`fix` raises where it departs from stock, so its graph may be half changed."""

    def broken(env, **params):
        from fusecheck.scheduler import failures

        class Raising(Counter):
            def __setitem__(self, name, count):
                if name == fix and torch.distributed.group.WORLD is env.group:
                    raise ValueError("broken on purpose")
                super().__setitem__(name, count)

        stock = vars(failures).setdefault("StockAttempt", failures.Attempt)
        failures.Attempt = lambda: stock(Raising())
        failures.graphs_changed.__class__ = Raising
        warnings.simplefilter("always", UserWarning)
        return workload(env, **params)

    return broken


def test_every_fix_has_a_pass_and_a_workload():
    staged = {
        name for x in STAGES for each in x.passes for name in each.of or [each.path.split(".")[0]]
    }
    assert staged == set(FIRING) == {fix.name for fix in FIXES}


def test_a_stage_runs_its_passes_in_order_on_any_function(monkeypatch):
    calls = []
    passes = SimpleNamespace(
        first=lambda x: calls.append(f"before {x}"),
        outer=lambda stock, x: stock(x + 1) * 10,
        last=lambda result: result + 2,
    )
    monkeypatch.setattr(Pass, "load", lambda each: getattr(passes, each.path.split(".")[1]))
    kinds = {"first": "before", "outer": "around", "last": "after"}
    stage = type(STAGES[0])("", *(Pass(kind, f"peak_order.{x}") for x, kind in kinds.items()))
    assert stage.chain(abs, frozenset({"peak_order"}))(-5) == 60
    assert calls == ["before -5"]
    assert stage.chain(abs, frozenset({"long_rows"})) is abs


@pytest.mark.starts_ranks
@pytest.mark.parametrize("fix", NEEDED)
def test_each_fix_raises_in_turn(h100, capsys, fix):
    run = FIRING[fix]
    options = {"params": run.params, **run.options, "scheduler": "fixed"}
    crashes = [x.crash for x in DEFECTS if isinstance(x, Fault) and x.workload == run.workload]
    try:
        plan = h100.run(with_broken(fix, run.build), **options)
    except RankError as error:
        assert crashes and crashes[0] and re.search(crashes[0], str(error)), error
        assert "on purpose" not in str(error)
        return
    assert plan.graphs and fix not in h100.graphs_changed
    named = WARNING.findall(capsys.readouterr().err)
    assert named and all(fix in names.split(", ") for names in named)
    assert len(named) <= len(plan.ranks) * sum(x.phase != "backward" for x in plan.graphs)


def scatter_then_top_k(env):
    built = scatter_into_expanded(env)
    return Case(lambda *args: built.fn(*args).topk(2), built.args)


@pytest.mark.starts_ranks
def test_a_failing_speed_fix_leaves_the_repairs_on(h100, capsys):
    workload = with_broken("small_top_k", scatter_then_top_k)
    assert h100.run(workload, scheduler="fixed", interpret=True).matches_eager
    assert "expanded_targets" in h100.graphs_changed
    assert WARNING.findall(capsys.readouterr().err) == ["small_top_k"]


@pytest.mark.starts_ranks
def test_a_fix_that_fails_in_a_backward_gives_stocks_code(h100, capsys):
    workload = with_broken("embedding_gradients", repeated_tokens)
    plan = h100.run(workload, scheduler="fixed", interpret=True)
    assert plan.matches_eager
    assert plan.graphs[-1].peak_bytes == h100.run(repeated_tokens).graphs[-1].peak_bytes
    assert WARNING.findall(capsys.readouterr().err) == ["embedding_gradients"]


@pytest.mark.starts_ranks
def test_an_error_of_stocks_stays_stocks(h100, capsys):
    def workload(env):
        def fail(nodes):
            raise KeyError("stock's own")

        options = {"_pre_fusion_custom_pass": fail}
        return Case(lambda x: x.topk(2), [randn(env, 8, 16)], compile={"options": options})

    errors = []
    for scheduler in ("stock", "fixed"):
        with pytest.raises(RankError, match="stock's own") as raised:
            h100.run(workload, scheduler=scheduler)
        errors.append(raised.value.what)
    assert errors[0] == errors[1]
    assert not WARNING.findall(capsys.readouterr().err)
