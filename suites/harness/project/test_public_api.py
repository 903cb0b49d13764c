"""What the manual of a release has shown keeps working. Add to these lists with each release."""

import argparse
import importlib
import inspect
import re
from importlib import metadata

import pytest

import fusecheck
from fusecheck.cli import main
from fusecheck.pytest_plugin.fixture import Fusion
from suites.harness.manual import ROOT

IMPORT_PATHS = {
    "fusecheck": "Case Env FusecheckError Graph Launch Missed Plan RankError RankPlan Runner "
    "UsageError",
    "fusecheck.scheduler": "fixed_scheduler",
}
RUN = "params world_size scheduler config all_ranks compile_kernels interpret measure_memory"
ARGUMENTS = {
    fusecheck.Case: "fn args calls compile dynamo reference tolerance passes",
    fusecheck.Env: "device rank world_size group mesh",
    fusecheck.Runner: "target require_gpu",
    fusecheck.Runner.run: f"workload {RUN} timeout",
    Fusion.run: f"workload {RUN} ranks_may_differ",
    Fusion.assert_golden: "plan name",
    Fusion.assert_inline: "actual expected",
    Fusion.known_defect: "what releases when raises",
    fusecheck.Plan.assert_fused: "producer consumer phase",
    fusecheck.Plan.assert_not_fused: "producer consumer phase",
    fusecheck.Plan.assert_kernel_count: "expected phase kind",
    fusecheck.Plan.assert_collectives: "expected phase",
    fusecheck.Plan.assert_collectives_overlapped: "phase group",
    fusecheck.Plan.assert_no_more_kernels_per_layer: "other marker phase",
    fusecheck.Plan.kernels_per_layer: "marker phase",
    fusecheck.Plan.assert_allocations: "expected at_most phase",
    fusecheck.Plan.assert_peak_within: "factor",
    fusecheck.Plan.assert_missed: "category phase",
    fusecheck.Plan.assert_code: "checks phase",
    fusecheck.Launch.assert_code: "checks",
}
WORKLOAD = (
    "world-size target scheduler param config timeout all-ranks no-all-ranks compile-kernels "
    "interpret measure-memory"
)
FLAGS = {
    "bench": "param config vary also without phase repeats jobs json plot",
    "describe": "device save",
    "diff": f"{WORKLOAD} python after-scheduler after-config after-param after-python json html",
    "explain": f"{WORKLOAD} suggest all code json save csv html",
    "fixes": "json",
    "init": "file",
    "review": "list json accept reject label release write-in-ci",
    "run": "scheduler save",
    "summary": "base",
}
PYTEST_FLAGS = (
    "fusion-target fusion-timeout fusion-all-ranks no-fusion-all-ranks update-golden prune-golden "
    "write-in-ci golden-summary require-gpu fusion-html html"
)
ENTRY_POINTS = {
    ("console_scripts", "fusecheck"),
    ("pytest11", "fusecheck.plugin"),
    ("torch_dynamo_backends", "fusecheck"),
    ("vllm.general_plugins", "fusecheck"),
}
CAUGHT_INSIDE = {
    "Unreadable",
    "CannotInterpret",
    "Invalid",
    "Unsupported",
    "Unprovable",
    "Refused",
    "Inconclusive",
}


@pytest.mark.parametrize("path", IMPORT_PATHS)
def test_import_paths(path):
    module = importlib.import_module(path)
    assert [name for name in IMPORT_PATHS[path].split() if not hasattr(module, name)] == []


@pytest.mark.parametrize("function", ARGUMENTS, ids=lambda function: function.__qualname__)
def test_arguments(function):
    assert set(ARGUMENTS[function].split()) <= inspect.signature(function).parameters.keys()


def flags_in(text):
    return set(re.findall(r"--([\w-]+)", text))


@pytest.mark.parametrize("command", FLAGS)
def test_flags(command):
    parser = argparse.ArgumentParser()
    importlib.import_module(f"fusecheck.cli.{command}").add_arguments(parser)
    assert set(FLAGS[command].split()) <= flags_in(parser.format_help())


def test_pytests_flags(project):
    assert set(PYTEST_FLAGS.split()) <= flags_in(str(project.runpytest("--help").stdout))


def test_entry_points():
    declared = metadata.distribution("fusecheck").entry_points
    assert {(point.group, point.name) for point in declared} >= ENTRY_POINTS
    assert all(point.load() for point in declared)


def test_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"fusecheck {metadata.version('fusecheck')}\n"


def test_every_exception_that_reaches_a_user_is_exported():
    sources = "".join(path.read_text() for path in (ROOT / "harness").rglob("*.py"))
    defined = set(re.findall(r"^class ([A-Z]\w+)\(\w*(?:Error|Exception)\)", sources, re.M))
    assert "Mismatch" in defined
    assert defined - CAUGHT_INSIDE <= set(fusecheck.__all__)


def test_the_reference_has_every_exported_name():
    page = (ROOT / "docs" / "api.md").read_text()
    for name in fusecheck.__all__:
        assert getattr(fusecheck, name)
        assert re.search(rf"`{name}\b", page), name
