"""Pieces of ordinary models: what stock makes of each, and that ours gives eager's results."""

import math
import re

import pytest

from fixtures.corpus import everyday
from fixtures.defects import costly_merges
from fixtures.defects.quantisers import qk_norm_rope
from fusecheck import Runner
from suites.kernel_code import (
    accesses_in_loops,
    dimensions_of,
    is_block_kernel,
    needed_for,
    programs_of,
)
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
        loops_over_aligned_elements(max(graph.kernels, key=lambda kernel: kernel.bytes))


def loops_over_aligned_elements(kernel):
    """Triton makes vectors only if it can tell that the first address is a multiple of one."""
    accesses = accesses_in_loops(kernel)
    assert accesses and all("(aligned + " in access for access in accesses)
    assert re.search(r"aligned = .* // (32|64) \* \1\n", kernel.code)


def holds_little_but_the_gradient(plan):
    assert plan.graphs[-1].peak_bytes < 1.1 * 151936 * 1024 * 2


def heads_share_cosines(plan):
    """Each cosine is broadcast to at least four of the elements that are stored."""
    (kernel,) = (x for x in plan.graphs[0].kernels if "cos" in x.ops)
    (cosine,) = re.findall(r"\.cos\(\w+\)", kernel.code)
    stored = dimensions_of(kernel, re.findall(r"tl\.store\(.*", kernel.code)[-1])
    shared = stored.keys() - dimensions_of(kernel, cosine).keys()
    assert math.prod(int(stored[dimension]) for dimension in shared) >= 4


def divides_no_offset(plan):
    """Stock turns each saved offset into a position, and checks its bounds first."""
    assert not any("device_assert" in kernel.code for kernel in plan.graphs[-1].kernels)


def stores_whole_sectors(plan):
    """The block has one dimension, and its neighbouring lanes store neighbouring elements."""
    (kernel,) = plan.kernels
    (address,) = re.findall(r"tl\.store\(\w+ \+ \((.*?)\), ", kernel.code)
    *copies, lanes, _program = needed_for(kernel, address)
    assert all(x.isidentifier() for x in copies)
    assert re.match(r"program \* (\d+) \+ tl\.arange\(0, \1\)", lanes)


def sums_within_warps(plan):
    """Triton would spread a row over several warps if a load of one row's shape fed its sum."""
    (kernel,) = plan.kernels
    sums = " ".join(re.findall(r"tl\.sum\(.*", kernel.code))
    loads = [x for x in needed_for(kernel, sums) if x.startswith("tl.load")]
    assert len(loads) == 2
    for load in loads:
        assert len(dimensions_of(kernel, load)) == 2 or re.search(r"zeros\(\[\d+, \d+\]", load)


def adds_in_float32(plan):
    for kernel in plan.kernels:
        for pointer in re.findall(r"tl\.atomic_add\((\w+)", kernel.code):
            assert f"'{pointer}': '*fp32'" in kernel.code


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


def test_a_table_stays_a_call_on_a_gpu_without_bf16_atomics():
    with Runner("a100") as runner:
        plan = runner.run(everyday.position_bias, scheduler="fixed")
    assert [x.kind for x in plan.launches if "index_put_" in x.ops] == ["extern"]


def test_block_kernels_share_a_launch_beside_stocks_combo_kernels(run_checked):
    """vLLM sets the option, and stock's combo kernels cannot take ours."""
    plan = run_checked(qk_norm_rope, {"combo_kernels": True}, rows=37, q_heads=8, kv_heads=1)
    plan.assert_kernel_count(1)


@pytest.mark.parametrize(
    "sizes", [{}, {"batch": 128, "channels": 16, "side": 128}], ids=["odd_side", "few_channels"]
)
def test_no_block_kernel_gathers_from_overlapping_pool_windows(fusion, sizes):
    """A loop that gathers so much took up to six times as long as stock's kernels."""
    plan = fusion.run(costly_merges.overlapping_max_pool, params=sizes, scheduler="fixed")
    gathering = [x for x in plan.kernels if "max_pool2d_with_indices_backward" in x.ops]
    assert gathering and not any(map(is_block_kernel, gathering))


def test_an_images_rows_are_one_pipelined_loop(fusion):
    """Height and width are two loops to Inductor, and no row begins on a cache line."""
    (kernel,) = fusion.run(everyday.conv_gelu, scheduler="fixed").graphs[0].kernels
    assert re.search(rf"tl\.range\(0, {254 * 254}, \d+, num_stages=3\)", kernel.code)
    loops_over_aligned_elements(kernel)


# The workload, and an op of the kernel that ran slower as a block kernel.
SLOWER = {
    "far_gather": (costly_merges.pool_into_thin_rows, "avg_pool2d"),
    "far_gather_in_a_loop": (costly_merges.softmax_behind_average_pool, "avg_pool2d_backward"),
    "spilling_row": (costly_merges.group_norm_of_odd_rows, "var_mean"),
    "shared_division": (costly_merges.channels_scaled_after_gelu, "gelu"),
    "heavy_combo": (costly_merges.pooled_maximum_beside_a_counter, "amax"),
}


@pytest.mark.parametrize("form", SLOWER)
def test_a_form_that_ran_slower_stays_stocks(fusion, form):
    workload, op = SLOWER[form]
    plan = fusion.run(workload, scheduler="fixed")
    kernel = next(x for x in plan.kernels if op in x.ops and x.bytes > 10**6)
    assert not is_block_kernel(kernel)


def test_a_merged_backward_writes_over_an_input_as_stocks_does(fusion):
    """The column sum reads that input too, but in the same pass."""
    stock, fixed = (
        fusion.run(costly_merges.norm_between_linears, scheduler=x).graphs[-1]
        for x in ("stock", "fixed")
    )
    assert len(fixed.kernels) < len(stock.kernels)
    assert fixed.peak_bytes < 1.1 * stock.peak_bytes


def test_a_sum_behind_an_average_pool_is_shared_among_many_programs(fusion):
    """With one program for each channel, the merged kernel took twice as long as stock's."""
    backward = fusion.run(everyday.conv_avg_pool, scheduler="fixed").graphs[-1]
    kernel = max((x for x in backward.kernels if "sum" in x.ops), key=lambda x: x.bytes)
    assert is_block_kernel(kernel) and programs_of(backward, kernel) > 1000


def test_partial_sums_lie_in_the_order_of_their_terms(fusion):
    plan = fusion.run(costly_merges.channels_summed_after_instance_norm, scheduler="fixed")
    assert re.search(r"tl.store\(ws_ptr \+ \(a\d+ \+ 998\*a\d+ ", plan.kernels[0].code)
