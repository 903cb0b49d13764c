"""Of the settings that differ between two plans, `diff` names those that matter."""

import json

import pytest
import torch

from fixtures.defects.shards import unbacked_norm_quant
from fusecheck import Case, FusecheckError, UsageError, cli
from fusecheck.plan.model import Settings
from fusecheck.plan.settings import FORCED_OPTIONS
from fusecheck.report.diff import diff
from fusecheck.report.narrowing import narrow
from fusecheck.report.parameters import Parameters
from suites.harness.conftest import ROOT
from suites.harness.plans import step
from suites.harness.step.edits import empty, norm

NAMES = "abcdefghijklmnop"


def names(narrowed):
    return [[setting.name for setting in each] for each in narrowed.sets]


def narrowed_among_options(is_slow, is_broken=lambda on: False):
    def plan(on):
        if is_broken(on):
            raise FusecheckError("these options do not go together")
        made = step(("exp@loss", 100 + 900 * bool(is_slow(on)) + 2 * ("a" in on)))
        made.ranks[0].settings = Settings(dict.fromkeys(on, "True"), dict.fromkeys(on, "False"))
        return made

    def compile(side, params, options):
        return plan([x for x in NAMES if options[FORCED_OPTIONS].get(x, True)])

    return narrow(diff(plan(""), plan(NAMES)), compile, Parameters({}, {}), True)


def test_one_option_among_many_takes_few_trials():
    found = narrowed_among_options(lambda on: "k" in on)
    assert names(found) == [["k"]] and found.trials <= 10
    assert [*found.lines()][1] == "  the option k is True, not False"


def test_options_that_act_only_together_are_named_together():
    assert names(narrowed_among_options(lambda on: {"c", "n"} <= {*on})) == [["c", "n"]]


def test_each_set_that_is_enough_is_named_and_the_smallest_is_first():
    found = narrowed_among_options(lambda on: {"b", "c"} <= {*on} or "o" in on)
    assert names(found) == [["o"], ["b", "c"]]


def test_a_trial_that_fails_is_told():
    found = narrowed_among_options(lambda on: "k" in on, lambda on: "k" in on and "l" not in on)
    assert names(found) == [["k", "l"]] and "did not compile" in [*found.lines()][-1]


def test_parameters_are_taken_apart():
    before = {"engine": {"fuse": True, "level": 1}, "passes": ["a", "b"], "same": 1}
    after = {
        "engine": {"fuse": False, "level": 1},
        "passes": ["b", "c"],
        "same": 1,
        "api_key": "sk-1234567890",
    }
    parameters = Parameters(before, after)
    assert [x.name for x in parameters.settings] == [
        "engine.fuse",
        "passes: a",
        "passes: c",
        "api_key",
    ]
    assert parameters.of([]) == before and parameters.of(parameters.settings) == after
    assert parameters.of(parameters.settings[2:3])["passes"] == ["a", "b", "c"]
    assert "1234567890" not in str(parameters.settings[-1])


def does_nothing(graph):
    pass


def does_nothing_either(graph):
    pass


def drops_the_sort(graph):
    for sort in [x for x in graph.nodes if "sort" in str(x.target)]:
        for values in list(sort.users):
            values.replace_all_uses_with(sort.args[0])
    graph.eliminate_dead_code()


def sorts(env, options=None, passes=(), is_edited=False):
    def fn(x):
        y = norm(torch.sort(x).values)
        return y / y.amax() if is_edited else y

    return Case(fn, (empty(env, 8192, 1024),), compile={"options": options}, passes=passes)


@pytest.fixture
def narrowed(h100):
    def narrowed(workload, before, after):
        """As between two revisions, whose settings stand in their code."""

        def compile(side, params, options):
            return h100.run(workload, config=options, **(before, after)[side])

        whole = diff(compile(0, None, {}), compile(1, None, {}))
        return narrow(whole, compile, Parameters({}, {}), False)

    return narrowed


HARMLESS = {"epilogue_fusion": False, "comment_origin": True}


@pytest.mark.starts_ranks
def test_options_in_the_users_code(narrowed):
    found = narrowed(sorts, {}, {"params": {"options": HARMLESS | {"max_fusion_size": 1}}})
    assert len(found.settings) == 3 and names(found) == [["max_fusion_size"]]


@pytest.mark.starts_ranks
def test_options_are_not_blamed_for_an_edit(narrowed):
    found = narrowed(sorts, {}, {"params": {"options": HARMLESS, "is_edited": True}})
    assert found.sets == [[]] and "happens without them too" in next(found.lines())


@pytest.mark.starts_ranks
@pytest.mark.parametrize("order", [1, -1], ids=["added", "dropped"])
def test_graph_passes(narrowed, order):
    passes = [does_nothing, drops_the_sort, does_nothing_either]
    found = narrowed(sorts, *[{}, {"params": {"passes": passes}}][::order])
    assert len(found.settings) == 3 and names(found) == [["drops_the_sort"]]


@pytest.mark.starts_ranks
def test_fixes(narrowed):
    params = {"params": {"tokens": [64]}}
    found = narrowed(unbacked_norm_quant, params, params | {"scheduler": "fixed"})
    assert ["symbolic_rows"] in names(found) and found.trials


@pytest.mark.starts_ranks
def test_a_wrong_fix_is_named(h100):
    with pytest.raises(UsageError, match="no fix is called 'symbolic'"):
        h100.run(sorts, config={"fusecheck.fixes": ["symbolic"]})


@pytest.mark.starts_ranks
def test_parameters_and_options_from_the_command_line(warm_rank, capsys):
    source = f"{ROOT}/suites/harness/report/test_narrowing.py:sorts"
    options = repr(HARMLESS | {"max_fusion_size": 1})
    words = [source, "--target=h100", "--json", f"--after-param=options={options}"]
    assert cli.main(["diff", *words, "--after-config=aggressive_fusion=True"]) == 1
    (found,) = json.loads(capsys.readouterr().out)["narrowed"]["sets"]
    assert [x["name"] for x in found] == ["options", "max_fusion_size"]
    assert cli.main(["diff", *words, "--no-narrow"]) == 1
    assert json.loads(capsys.readouterr().out)["narrowed"]["trials"] == 0
