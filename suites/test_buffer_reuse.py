"""An op that mutates several inputs does not keep their buffers from being reused."""

import pytest

from fixtures.defects.inplace import inplace_norm_layers, inplace_norm_of_views
from suites.targets import is_described

pytestmark = pytest.mark.parametrize("scheduler", ["stock", "fixed"])


@pytest.mark.parametrize("layers", [4, 8])
def test_allocations_stay_level_as_layers_are_added(fusion, layers, scheduler):
    params = {"layers": layers}
    plan = fusion.run(
        inplace_norm_layers, params=params, scheduler=scheduler, interpret=is_described(fusion)
    )
    with fusion.known_defect(
        "each layer allocates a buffer", releases=["2.8"], when=scheduler == "stock"
    ):
        plan.assert_allocations(3)


def test_real_aliases_keep_their_order(fusion, scheduler):
    assert fusion.run(
        inplace_norm_of_views, scheduler=scheduler, interpret=is_described(fusion)
    ).matches_eager
