"""A DTensor training step keeps its fusions, and async TP hides its collectives."""

import pytest

from fixtures.training import tensor_parallel_step, two_dimensional_step


@pytest.fixture
def params(sizes):
    # The final norm and the head give one layer both of its seams.
    return {"layers": 1, **sizes}


def assert_elementwise_work_is_fused(plan):
    plan.assert_fused("silu", "mul", phase="forward")
    plan.assert_fused("pow", "rsqrt", phase="forward")


@pytest.mark.parametrize(("world_size", "scheduler"), [(4, "stock"), (8, "fixed")])
def test_async_tensor_parallel(fusion, params, on_gpu, world_size, scheduler):
    plan = fusion.run(
        tensor_parallel_step, params=params, world_size=world_size, scheduler=scheduler
    )
    plan.assert_collectives_overlapped(phase="forward")
    plan.assert_collectives_overlapped(phase="backward")
    assert_elementwise_work_is_fused(plan)
    if on_gpu:
        fusion.assert_golden(plan)


@pytest.mark.parametrize(("world_size", "scheduler"), [(4, "fixed"), (8, "stock")])
def test_two_dimensional_mesh(fusion, params, on_gpu, world_size, scheduler):
    plan = fusion.run(
        two_dimensional_step, params=params, world_size=world_size, scheduler=scheduler
    )
    half = world_size // 2
    for phase, of_weights in (("forward", "all_gather"), ("backward", "reduce_scatter")):
        calls = [x for x in plan.ranks[0].launches(phase) if x.kind == "collective"]
        across = [call for call in calls if call.group == [0, half]]
        assert sum(of_weights in call.ops[0] for call in across) == 8  # One for each linear layer.
        assert {tuple(call.group) for call in calls} == {(0, half), tuple(range(half))}
    assert_elementwise_work_is_fused(plan)
    if on_gpu:
        fusion.assert_golden(plan)
