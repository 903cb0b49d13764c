"""Random programs give eager's results under the fixed scheduler, and compile if stock does."""

import pytest

from fixtures.random_programs import random_program
from fusecheck import RankError
from fusecheck.runner import Mismatch
from suites.targets import is_described

SEEDS = range(10)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_program(fusion, seed):
    options = {"params": {"seed": seed}, "interpret": is_described(fusion)}
    try:
        plan = fusion.run(random_program, scheduler="fixed", **options)
    except RankError as fixed:
        try:
            fusion.run(random_program, scheduler="stock", **options)
        except RankError as stock:
            if isinstance(stock, Mismatch) == isinstance(fixed, Mismatch):
                pytest.xfail(f"stock fails too: {stock.what}")
        pytest.fail(f"{fixed}\nto see the program: python -m scripts.fuzz --show --seed {seed}")
    assert plan.matches_eager, plan.notes
