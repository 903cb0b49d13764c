"""Comparing with eager: rounding passes, and a wrong kernel does not."""

import pytest
import torch

from fixtures.models.layers import add_norm, randn, scalar, to_fp8
from fusecheck import Backend, Case, RankError
from fusecheck.targets.checks.compare import difference, further_than_stock
from suites.targets import is_described

pytestmark = pytest.mark.starts_ranks


@pytest.fixture
def real(request, fusion):
    """The run's own target if it runs anything, else the CPU."""
    return fusion if not is_described(fusion) else request.getfixturevalue("cpu")


def miscompiled(x, damage):
    return damage(x) if torch.compiler.is_compiling() else x


def zero_at(index):
    def damage(x):
        x = x.clone()
        x[index] = 0
        return x

    return damage


DAMAGE = {
    "nothing": lambda x: x,
    "two_percent": lambda x: x * 1.02,
    "last_row": zero_at(-1),
    "last_column": zero_at((slice(None), -1)),
    "nan": lambda x: x / (torch.arange(x.shape[-1], device=x.device) > 0) * 1,
    "shifted": lambda x: x.roll(1, -1),
}


def seam(env, damage, quantise):
    def fn(x, residual, gain, scale):
        normed = miscompiled(add_norm(x, residual, gain)[0], DAMAGE[damage])
        return to_fp8(normed, scale) if quantise else normed

    gain = 1 + randn(env, 1024) / 4
    return fn, (randn(env, 256, 1024), randn(env, 256, 1024), gain, scalar(env, 0.02))


@pytest.mark.parametrize("quantise", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_only_rounding_passes(real, damage, quantise):
    params = {"damage": damage, "quantise": quantise}
    if damage == "nothing":
        assert real.run(seam, params=params).matches_eager
        return
    with pytest.raises(RankError, match="results differ from eager"):
        real.run(seam, params=params)


def test_the_wrong_rank_is_named(real):
    def workload(env):
        return (lambda x: miscompiled(x.sin(), lambda x: x + (env.rank == 1))), [randn(env, 64)]

    with pytest.raises(RankError, match=r"differ from eager on rank 1\nrank at fault: 1"):
        real.run(workload, world_size=2)


def test_a_parameters_gradient_is_compared(real):
    def workload(env):
        layer = torch.nn.Linear(16, 16, device=env.device)

        def fn(x):
            bias = miscompiled(layer.bias, lambda b: 2 * b - b.detach())
            return x @ layer.weight + bias

        return fn, [randn(env, 8, 16, dtype=torch.float32)]

    with pytest.raises(RankError) as failure:
        real.run(workload)
    assert failure.value.details.split(" has ")[0].strip() == "the gradient of layer.bias"


@pytest.mark.parametrize("step", [1, 2])
def test_mutations_are_compared_from_one_starting_point(real, step):
    def workload(env):
        counter, history = torch.zeros(8, device=env.device), []

        def fn(x):
            x.add_(miscompiled(1, lambda _: step))
            history.append(len(history))
            return counter.add_(1) * len(history)

        return fn, [randn(env, 8)]

    if step == 1:
        assert real.run(workload).matches_eager
        return
    with pytest.raises(RankError, match=r"args\[0\] after the call"):
        real.run(workload)


def test_further_calls_are_compared(real):
    def workload(env):
        def fn(x):
            return miscompiled(x.sin(), lambda y: y + (x.shape[0] > 8))

        return Case(fn, [randn(env, 8)], calls=[[randn(env, 16)]])

    with pytest.raises(RankError, match="call 2, output"):
        real.run(workload)


def test_a_reference_and_a_tolerance(real):
    def workload(env, tolerance):
        x = randn(env, 64, dtype=torch.float32)
        return Case(lambda x: x * 1.01, [x], reference=lambda x: x, tolerance=tolerance)

    assert real.run(workload, params={"tolerance": 0.02}).matches_eager
    with pytest.raises(RankError, match=r"relative error 0\.01, over 0\.005"):
        real.run(workload, params={"tolerance": 0.005})


def test_random_numbers_are_not_compared(real):
    plan = real.run(lambda env: (lambda x: torch.dropout(x, 0.5, True), [randn(env, 64)]))
    assert plan.matches_eager is None
    assert "not compared with eager: the workload draws random numbers" in plan.notes


def test_noise_that_builds_up_in_training_passes(real):
    def workload(env):
        with env.device:
            layer = torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
        return layer.bfloat16(), [randn(env, 4, 32, 64, grad=True)]

    assert real.run(workload).matches_eager


def test_int8_quantisation_passes(real):
    def workload(env):
        def fn(x, gain):
            return (add_norm(x, x, gain)[0] * 20).round().clamp(-127, 127).to(torch.int8)

        return fn, [randn(env, 64, 512), randn(env, 512)]

    assert real.run(workload).matches_eager


def test_a_loss_is_not_held_to_eagers_luck():
    def judged(compiled, eager):
        return difference(torch.tensor(compiled), torch.tensor(eager), None, torch.tensor(7.0))

    assert judged(7.0007, eager=7.00001) is None
    assert "relative error" in judged(7.01, eager=7.00001)
    assert "relative error" in judged(7.0007, eager=7.0)  # Nothing was rounded.


def test_a_jump_from_rounding_excuses_no_third_result():
    eager = torch.eye(64)
    unrounded = eager.roll(1, 0)
    assert difference(unrounded, eager, None, unrounded) is None
    assert "both with eager's roundings" in difference(eager.roll(2, 0), eager, None, unrounded)
    assert difference(eager * 0, eager, None, unrounded)


def test_a_result_must_not_be_much_further_from_eager_than_stocks():
    eager, noise = torch.ones(100), torch.linspace(-0.02, 0.02, 100)
    assert further_than_stock(eager + noise, eager, eager - noise / 2) is None
    assert "relative error" in further_than_stock(eager + 10 * noise, eager, eager + noise)
    assert "NaN" in further_than_stock(eager / noise.relu(), eager, eager + noise)
    assert "1 elements" in further_than_stock(torch.eye(9)[0].long(), *torch.zeros(2, 9).long())


def test_a_fix_that_drops_a_rounding_is_caught(h100):
    def workload(env):
        from fixtures.defects.edge_values import top_k_threshold
        from fusecheck.scheduler import rounding

        stock = vars(rounding).setdefault("stock_settled", rounding.settled)

        def settled(ops, value, dtype):
            is_this_run = torch.distributed.group.WORLD is env.group
            return value if is_this_run else stock(ops, value, dtype)

        rounding.settled = settled
        fn, args = top_k_threshold(env)
        options = {"fusecheck.fixes": "small_top_k"}
        return Case(fn, args, compile={"backend": Backend(), "options": options})

    with pytest.raises(RankError, match="much further from eager than under stock"):
        h100.run(workload, interpret=True)


def test_no_large_value_hides_an_error_beside_it():
    right = torch.full((64,), 3.0)
    overflowed = right.index_fill(0, torch.tensor(0), torch.inf)
    assert difference(-right, overflowed, None, right)
    masked = torch.arange(64) % 2 == 0
    assert difference(*(x.masked_fill(masked, -1e9) for x in (-right, right)), None, None)
    assert difference(right.double() * 1e200, right.double() * -3e200, None, None)
    assert difference(1e300, 1e100, None, None)
