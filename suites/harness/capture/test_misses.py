"""Every unfused pair gets one reason, and it is the right one."""

import csv
import io
import re

import pytest
import torch

from fixtures.defects.misses import missed_fusion
from fixtures.models.layers import randn
from fusecheck.plan.categories import CATEGORIES
from fusecheck.report.table import misses_as_csv
from fusecheck.report.terminal import explanation
from fusecheck.suggest import suggestions

pytestmark = pytest.mark.starts_ranks

# What else is true of a workload, besides its cause.
ALSO = {
    "async_tp": {"collective", "extern", "in_between"},
    "in_between": {"extern"},
    "rand_seed": {"extern"},
    "tiling": {"loop_order"},
    "mix_order": {"split_reduction", "different_numel"},
}


def run(h100, cause, **options):
    world_size = 2 if cause in ("collective", "async_tp") else 1
    return h100.run(missed_fusion, params={"cause": cause}, world_size=world_size, **options)


@pytest.mark.parametrize("cause", [name for name in CATEGORIES if name != "unknown"])
def test_each_category_has_a_workload_that_gets_it(h100, cause):
    if cause == "mix_order" and torch.__version__ < "2.11":
        pytest.skip("needs mix-order reductions")
    if cause == "reshape" and torch.__version__ >= "2.16":
        pytest.skip("stock sees through this reshape")
    plan = run(h100, cause)
    plan.assert_missed(cause)
    assert {miss.category for miss in plan.missed} <= {cause, *ALSO.get(cause, ())}


def test_a_miss_has_its_formulas_lines_and_cost(h100):
    def workload(env):
        def fn(x):
            totals = x.sum(-1)
            return totals.flip(0).sin()

        return fn, [randn(env, 256, 512, dtype=torch.float32)]

    plan = h100.run(workload)
    (miss,) = plan.missed
    assert (miss.buffer, miss.bytes, miss.fixable) == ("float32[256]", 2 * 4 * 256, True)
    assert [(x.mode, x.index, x.ranges) for x in miss.accesses] == [
        ("write", "i0", {"i0": "256"}),
        ("read", "255 - i0", {"i0": "256"}),
    ]
    assert [source.rpartition(": ")[2] for source in miss.sources] == [
        "totals = x.sum(-1)",
        "return totals.flip(0).sin()",
    ]
    with pytest.raises(AssertionError, match=r"because \(flip\): .*\n.*totals = x.sum"):
        plan.assert_fused("sum", "sin")
    with pytest.raises(AssertionError, match="no gather miss; there are: flip"):
        plan.assert_missed("gather")
    (row,) = csv.DictReader(io.StringIO(misses_as_csv(plan)))
    assert (row["category"], row["bytes"], row["launches"]) == ("flip", "2048", "1 2")
    assert "flip" not in str(plan).replace("flip, sin", "")  # Golden files hold no misses.


def test_a_limit_is_named_with_its_value_and_a_call_in_between_with_its_name(h100):
    assert "max_fusion_size=1" in run(h100, "limit").missed[0].reason
    (miss,) = (m for m in run(h100, "in_between").missed if m.category == "in_between")
    assert miss.reason.endswith("mm has to run between them") and not miss.fixable


def test_a_buffer_with_many_readers_is_one_record(h100):
    def workload(env):
        return (lambda x: [x[: 10 + i].sin() for i in range(12)]), [randn(env, 64, 8)]

    (miss,) = h100.run(workload).missed
    assert (miss.shared, len(miss.launches)) == (True, 12)


def test_only_settings_that_work_are_suggested(h100):
    def suggested(cause):
        def recompile(label, scheduler, config):
            return run(h100, cause, scheduler=scheduler, config=config)

        return [suggestion.flags for suggestion in suggestions(run(h100, cause), recompile)]

    option = "--config triton.tiling_prevents_pointwise_fusion=False"
    assert suggested("tiling") == ["--scheduler fixed", option]
    assert suggested("split_reduction") == []  # One kernel would take five times as long.
    assert suggested("flip") == []


@pytest.mark.parametrize("model", ["bert", "distilgpt2", "llama", "qwen3"])
def test_real_models_have_no_unknown_miss(h100, model):
    pytest.importorskip("transformers")
    from fixtures.models import transformers_models

    plan = h100.run(getattr(transformers_models, model), params={"layers": 2})
    assert len(plan.missed) > 40
    assert [miss for miss in plan.missed if miss.category == "unknown"] == []
    assert all(miss.sources for miss in plan.missed if miss.fixable)


def test_repeated_layers_are_told_once(h100):
    def stack(env, layers):
        def fn(x, weight):
            for _ in range(layers):
                x = (x.sum(-1) * x) @ weight
            return x

        return fn, [randn(env, 64, 64), randn(env, 64, 64)]

    few, many = (explanation(h100.run(stack, params={"layers": n})) for n in (4, 12))
    assert len(few.splitlines()) == len(many.splitlines())
    assert re.search(r"broadcast on \w+\[64\], 12 times", many)
