"""Pieces of ordinary models: what stock makes of each, and that ours gives eager's results."""

import pytest

from fixtures.corpus import everyday
from fixtures.corpus.reducing_networks import mixed_chain
from fixtures.corpus.small_networks import chain
from fixtures.defects.quantisers import qk_norm_rope
from fusecheck import Runner
from suites.releases import releases

pytestmark = pytest.mark.usefixtures("needs_triton")


def one_launch(plan):
    assert len(plan.launches) == 1


def no_call(plan):
    plan.assert_kernel_count(0, kind="extern")


def one_pass_forward(plan):
    assert {kernel.passes for kernel in plan.graphs[0].kernels} == {1}


def one_kernel(plan):
    plan.assert_kernel_count(1)


def sums_where_it_stores(plan):
    largest = max(plan.graphs[-1].kernels, key=lambda kernel: kernel.bytes)
    assert "sum" in largest.ops and len(largest.ops) > 1


def two_passes_at_most(plan):
    assert max(kernel.passes for kernel in plan.kernels) <= 2


def moves_vectors(plan):
    for graph in plan.graphs:
        work = max(graph.kernels, key=lambda kernel: kernel.bytes).work
        assert work["scalars"] < 0.1 * work["elements"]


def holds_little_but_the_gradient(plan):
    assert plan.graphs[-1].peak_bytes < 1.1 * 151936 * 1024 * 2


def heads_share_cosines(plan):
    works = [kernel.work for kernel in plan.graphs[0].kernels]
    assert 0 < sum(work["ops"].get("cos", 0) for work in works) <= 2 * 2048 * 16 * 128 / 4


def divides_no_offset(plan):
    works = [kernel.work for kernel in plan.graphs[-1].kernels]
    assert all(work["ops"].get("indirect", 0) < work["elements"] for work in works)


def stores_whole_sectors(plan):
    assert not any(kernel.work["partial_stores"] for kernel in plan.kernels)


def sums_within_warps(plan):
    assert not any("across_warps" in kernel.work["ops"] for kernel in plan.kernels)


def adds_in_float32(plan):
    assert not any(kernel.work["half_collisions"] for kernel in plan.kernels)


# The workload, its arguments, what should hold, and the releases whose stock scheduler misses it.
PIECES = {
    "bias_gelu": (everyday.bias_gelu, {}, sums_where_it_stores, releases()),
    "split_heads": (everyday.split_heads, {}, sums_where_it_stores, releases()),
    "conv_gelu": (everyday.conv_gelu, {}, sums_where_it_stores, releases()),
    "rotation": (everyday.head_norm_rotation, {}, heads_share_cosines, releases()),
    "loss": (everyday.token_loss, {}, moves_vectors, releases()),
    "z_loss": (everyday.token_loss, {"form": "z"}, one_pass_forward, releases()),
    "softmax": (everyday.vocabulary_softmax, {}, two_passes_at_most, releases()),
    "embedding": (everyday.embedding_table, {}, holds_little_but_the_gradient, releases()),
    "pad": (everyday.norm_router_pad, {}, one_kernel, releases()),
    "cache_write": (everyday.rope_cache_write, {"tokens": 16}, one_launch, releases()),
    "top_k": (everyday.router_top_k, {}, no_call, releases(last="2.14")),
    "pool": (everyday.pool_gradient, {}, divides_no_offset, releases()),
    "channels_last": (everyday.images_to_channels_last, {}, stores_whole_sectors, releases()),
    "bias_norm": (everyday.bias_norm, {}, sums_within_warps, releases()),
    "position_bias": (everyday.position_bias, {}, adds_in_float32, releases("2.11")),
    "float8": (everyday.float8_layouts, {"per": "row"}, two_passes_at_most, releases("2.11")),
}


def is_left_to_stock(fusion, piece):
    return piece in ("softmax", "pool") and fusion.release in releases("2.14")


@pytest.mark.parametrize("scheduler", ["stock", "fixed"])
@pytest.mark.parametrize("piece", PIECES)
def test_plan(fusion, piece, scheduler):
    workload, params, check, failing = PIECES[piece]
    plan = fusion.run(workload, params=params, scheduler=scheduler)
    is_stocks = scheduler == "stock" or is_left_to_stock(fusion, piece)
    with fusion.known_defect(check.__name__, releases=failing, when=is_stocks):
        check(plan)
    fusion.assert_golden(plan)


def at(name, values, **fixed):
    return [{name: value, **fixed} for value in values]


ODD_SIZES = {
    # From 2.14, stock splits a loss of fewer rows among programs, and keeps it.
    **{
        f"loss_{form}": ("token_loss", at("tokens", (541, 3), vocabulary=10007, form=form))
        for form in ("smoothed", "z", "two")
    },
    # From 2.14 only its backward is ours, and that gains too little on fewer rows.
    "loss_capped": ("token_loss", at("tokens", (1031, 3), vocabulary=10007, form="capped")),
    "softmax": ("vocabulary_softmax", at("rows", (5, 2), width=40009)),
    "embedding": ("embedding_table", at("tokens", (37, 300), vocabulary=50021, width=72)),
    "pad": ("norm_router_pad", at("tokens", (37, 5), dim=72, padded=96)),
    "cache_write": ("rope_cache_write", at("tokens", (7, 19), heads=4, kv_heads=2, slots=23)),
    "top_k": ("router_top_k", at("tokens", (37, 5), experts=60)),
    "bias_gelu": ("bias_gelu", at("tokens", (4001, 77), width=100)),
    "split_heads": ("split_heads", at("batch", [21], length=197, heads=3, dim=24)),
    "conv_gelu": ("conv_gelu", at("batch", (9, 5), side=37)),
    "image_rows": ("conv_gelu", at("batch", (9, 5), side=103)),
    "rotation": ("head_norm_rotation", at("batch", [3], length=401, heads=10, dim=80)),
    "channels_last": ("images_to_channels_last", at("batch", (120, 2), side=67)),
    "bias_norm": ("bias_norm", at("rows", (12001, 77), width=72)),
}


@pytest.mark.parametrize("case", ODD_SIZES)
def test_odd_and_dynamic_sizes_match_eager(fusion, run_checked, case):
    name, sizes = ODD_SIZES[case]
    plan = run_checked(everyday.resized, name=name, sizes=sizes)
    assert "fusecheck_kind" in plan.code or is_left_to_stock(fusion, case)
    assert not plan.ranks[0].recompiles


POOLS = {
    "overlapping": {},
    "channels_first": {"window": [3, 2], "channels_last": False},
    "uneven": {"window": [(3, 2), (1, 2), (1, 0)], "ceil_mode": True},
    "with_gaps": {"window": [(2, 3), (3, 2), 1], "ceil_mode": True, "channels_last": False},
}


@pytest.mark.parametrize("pool", POOLS)
def test_a_max_pools_gradient_matches_eager(fusion, run_checked, pool):
    sizes = at("side", (13, 8), batch=2, channels=5, **POOLS[pool])
    plan = run_checked(everyday.resized, name="pool_gradient", sizes=sizes)
    backward = "".join(kernel.code for kernel in plan.graphs[-1].kernels)
    assert "device_assert" not in backward or is_left_to_stock(fusion, "pool")


def test_a_crowded_tables_gradient_matches_eager(run_checked):
    sizes = at("pairs", (301, 90), distances=11, heads=3)
    adds_in_float32(run_checked(everyday.resized, name="position_bias", sizes=sizes))


@pytest.mark.parametrize("params", [{"distances": 32768}, {"by_rows": True}], ids=["few", "rows"])
def test_a_table_of_few_terms_or_of_rows_stays_16_bits_wide(fusion, params):
    stock, fixed = (
        fusion.run(everyday.position_bias, params=params, scheduler=x) for x in ("stock", "fixed")
    )
    assert fixed.graphs[0].peak_bytes == stock.graphs[0].peak_bytes


@pytest.mark.extended
def test_a_table_stays_a_call_on_a_gpu_without_bf16_atomics():
    with Runner("a100") as runner:
        plan = runner.run(everyday.position_bias, scheduler="fixed")
    assert [x.kind for x in plan.launches if "index_put_" in x.ops] == ["extern"]


def test_block_kernels_share_a_launch_beside_stocks_combo_kernels(run_checked):
    """vLLM sets the option, and stock's combo kernels cannot take ours."""
    plan = run_checked(qk_norm_rope, {"combo_kernels": True}, rows=37, q_heads=8, kv_heads=1)
    plan.assert_kernel_count(1)


@pytest.mark.parametrize("seed", [17, 37])
def test_no_block_kernel_gathers_from_overlapping_pool_windows(fusion, seed):
    """A loop that gathers so much took up to six times as long as stock's kernels."""
    plan = fusion.run(chain, params={"seed": seed}, scheduler="fixed")
    works = [kernel.work for kernel in plan.graphs[-1].kernels]
    assert any("max_pool2d_with_indices_backward" in kernel.ops for kernel in plan.kernels)
    assert all(work["scalars"] < 2 * work["elements"] for work in works if work["kind"] == "block")


def test_an_images_rows_are_one_pipelined_loop(fusion):
    """Height and width are two loops to Inductor, and no row begins on a cache line."""
    (kernel,) = fusion.run(everyday.conv_gelu, scheduler="fixed").graphs[0].kernels
    assert kernel.work["is_pipelined"] and kernel.work["scalars"] < 0.1 * kernel.work["elements"]


@pytest.mark.parametrize(
    ("seed", "op"),
    [(35, "avg_pool2d"), (84, "avg_pool2d_backward"), (54, "var_mean"), (98, "gelu"), (59, "max")],
    ids=["far_gather", "far_gather_in_a_loop", "spilling_row", "shared_division", "heavy_combo"],
)
def test_a_form_that_ran_slower_stays_stocks(fusion, seed, op):
    plan = fusion.run(mixed_chain, params={"seed": seed}, scheduler="fixed")
    kernel = next(x for x in plan.kernels if op in x.ops and x.bytes > 10**6)
    assert kernel.work["kind"] != "block"


def test_a_merged_backward_writes_over_an_input_as_stocks_does(fusion):
    """The column sum reads that input too, but in the same pass."""
    stock, fixed = (
        fusion.run(chain, params={"seed": 30}, scheduler=x).graphs[-1] for x in ("stock", "fixed")
    )
    assert len(fixed.kernels) < len(stock.kernels)
    assert fixed.peak_bytes < 1.1 * stock.peak_bytes


def test_a_sum_behind_an_average_pool_is_shared_among_many_programs(fusion):
    """With one program for each channel, the merged kernel took twice as long as stock's."""
    plan = fusion.run(everyday.conv_avg_pool, scheduler="fixed")
    sums = (kernel.work for kernel in plan.graphs[-1].kernels if "sum" in kernel.ops)
    work = max(sums, key=lambda work: work["elements"])
    assert work["kind"] == "block" and work["rows"] > 1000
