"""Records the witnesses in the table of defects that no other suite has a golden file for."""

import re

import pytest

from fixtures.defects.experts import expert_sum
from fixtures.defects.inplace import inplace_norm_layers, kv_pool_write
from fusecheck import RankError
from fusecheck.runner import Mismatch
from scripts.defects import DEFECTS
from scripts.matrix import RELEASES
from scripts.witnesses import CRASHES, FINE, ROOT, WRONG, Fault

pytestmark = pytest.mark.parametrize("scheduler", ["stock", "fixed"])


@pytest.fixture(autouse=True)
def in_the_table(fusion):
    if fusion.target != "h100" or fusion.release not in RELEASES:
        pytest.skip("the table has the releases of the matrix, on the h100 target")


def test_layers_that_mutate(fusion, scheduler):
    fusion.assert_golden(fusion.run(inplace_norm_layers, params={"layers": 4}, scheduler=scheduler))


def test_a_write_to_one_layer(fusion, scheduler):
    fusion.assert_golden(fusion.run(kv_pool_write, params={"form": "layer"}, scheduler=scheduler))


def test_a_running_sum(fusion, scheduler):
    fusion.assert_golden(fusion.run(expert_sum, params={"step": "gated"}, scheduler=scheduler))


def observe(fusion, fault, scheduler):
    workload = f"{ROOT}/fixtures/{fault.workload}"
    try:
        plan = fusion.run(workload, scheduler=scheduler, interpret=not fault.crash, **fault.options)
    except Mismatch:
        return WRONG
    except RankError as error:
        if "outside its buffers" in str(error):
            return WRONG
        if fault.crash and re.search(fault.crash, str(error)):
            return CRASHES
        raise
    assert fault.crash or plan.matches_eager, plan.notes
    return FINE


@pytest.mark.parametrize(
    "fault", [row for row in DEFECTS if isinstance(row, Fault)], ids=lambda fault: fault.key
)
def test_outcome(fusion, pytestconfig, fault, scheduler):
    if not fault.applies_to(fusion.release):
        pytest.skip(f"needs torch {fault.since}")
    outcome = observe(fusion, fault, scheduler)
    if pytestconfig.getoption("fusion_update_golden"):
        fault.record(fusion.release, scheduler, outcome)
    assert outcome == fault.outcome(fusion.release, scheduler), "to accept: --update-golden"
