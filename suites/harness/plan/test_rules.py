"""The rules about whole models, on plans built by hand."""

from itertools import pairwise

import pytest

from fusecheck import UsageError
from suites.harness.plans import graph, plan


def chain(*launches):
    """A graph in which each op feeds the next."""
    tagged = [
        " ".join([kind, *(f"{op}#{at}" for op in ops)])
        for at, (kind, *ops) in enumerate(map(str.split, launches))
    ]
    ops = [op for launch in tagged for op in launch.split()[1:]]
    return graph({ops[0]: [], **{op: [before] for before, op in pairwise(ops)}}, *tagged)


WHOLE = ["reduction mean clamp", "extern mm", "extern flash_attention", "pointwise silu"]
SPLIT = ["reduction mean", "pointwise clamp", *WHOLE[1:]]


def test_only_the_kernels_within_layers_count():
    padded = plan(chain("pointwise embedding", "pointwise add", *WHOLE * 3, "reduction softmax"))
    assert padded.kernels_per_layer() == 2
    padded.assert_no_more_kernels_per_layer(plan(chain(*WHOLE * 2)))
    assert plan(chain(*SPLIT)).kernels_per_layer() == 3


def test_one_split_layer_on_one_rank_fails_and_names_the_halves():
    whole = plan(chain(*WHOLE * 3))
    split = plan(chain(*WHOLE * 3), chain(*WHOLE, *SPLIT, *WHOLE))
    whole.assert_no_more_kernels_per_layer(split)
    with pytest.raises(AssertionError, match=r"on rank 1, .* has 3 kernels, against 2") as failure:
        split.assert_no_more_kernels_per_layer(whole)
    listed = str(failure.value).splitlines()[1:-1]
    assert [line.split()[-3] for line in listed] == ["mean", "clamp"]


def test_phases_are_compared_apart():
    def training(forward, backward):
        made = plan(chain(*forward * 2))
        made.graphs.append(chain(*backward * 2))
        made.graphs[0].phase, made.graphs[1].phase = "forward", "backward"
        return made

    ours, theirs = training(WHOLE, SPLIT), training(SPLIT, WHOLE)
    ours.assert_no_more_kernels_per_layer(theirs, phase="forward")
    with pytest.raises(AssertionError, match="a layer of the backward graph"):
        ours.assert_no_more_kernels_per_layer(theirs)


def test_layers_that_cannot_be_found_fail():
    stack = plan(chain(*["reduction mean", "extern scan"] * 2))
    assert stack.kernels_per_layer(marker="scan") == 1
    with pytest.raises(AssertionError, match=r"no launch has 'attention'.*marker="):
        stack.assert_no_more_kernels_per_layer(stack)
    with pytest.raises(UsageError, match="another Plan"):
        stack.assert_no_more_kernels_per_layer(3)
    stack.ranks[0].graph_breaks.append("print")
    with pytest.raises(AssertionError, match="graph break"):
        stack.kernels_per_layer(marker="scan")


FUSED = "collective fused_all_gather_matmul", "pointwise silu"


@pytest.mark.parametrize(
    "exposed",
    [
        ["collective all_gather_into_tensor", "extern _scaled_mm"],
        ["collective all_gather_into_tensor", "pointwise cat clone", "extern mm"],
        ["extern bmm", "pointwise cat", "collective reduce_scatter_tensor"],
        ["template addmm", "collective all_reduce_"],
    ],
)
def test_one_exposed_collective_fails(exposed):
    with pytest.raises(AssertionError, match="1 collective next to a matmul, not overlapped"):
        plan(chain(*FUSED, *exposed)).assert_collectives_overlapped()


@pytest.mark.parametrize(
    "apart",
    [
        ["collective all_gather_into_tensor", "reduction mean", "extern mm"],
        ["extern mm", "pointwise add cat", "collective reduce_scatter_tensor"],
        ["extern mm", "collective all_gather_into_tensor"],
    ],
)
def test_a_collective_that_no_matmul_could_hide_does_not_count(apart):
    plan(chain(*FUSED, *apart)).assert_collectives_overlapped()
    with pytest.raises(AssertionError, match="no collective is next to a matmul"):
        plan(chain(*apart)).assert_collectives_overlapped()


def test_a_group_limits_the_rule_to_one_dimension_of_a_mesh():
    mesh = plan(chain(*FUSED, "collective all_gather_into_tensor", "extern mm"))
    mesh.launches[0].group, mesh.launches[2].group = [0, 1], [0, 2]
    mesh.assert_collectives_overlapped(group=[0, 1])
    with pytest.raises(AssertionError, match="not overlapped"):
        mesh.assert_collectives_overlapped(group=[0, 2])
    with pytest.raises(UsageError, match="no rank of the group"):
        mesh.assert_collectives_overlapped(group=[2, 3])


def test_an_imported_plan_cannot_pass_for_lack_of_dataflow():
    imported = plan(chain(*FUSED))
    imported.target = "imported"
    with pytest.raises(UsageError, match="read from output code"):
        imported.assert_collectives_overlapped()
