"""For each fix, a workload on which it acts."""

from dataclasses import dataclass, field

from fusecheck.scheduler.registry import FIXES
from fusecheck.workload.reference import WorkloadRef
from suites.defects import DEFECTS
from suites.repairs import without_speed_fixes
from suites.witnesses import ROOT, Fault


@dataclass(frozen=True)
class Run:
    workload: str
    """FILE:NAME within `fixtures/`."""
    params: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)

    repairs_only: bool = False
    """For a fix of code that a speed fix would replace."""

    def build(self, env, **params):
        workload = WorkloadRef.of(f"{ROOT}/fixtures/{self.workload}").load()
        return (without_speed_fixes(workload) if self.repairs_only else workload)(env, **params)

    def on(self, runner, **options):
        workload = lambda env, **params: self.build(env, **params)  # noqa: E731
        return runner.run(workload, **{"params": self.params, **self.options, **options})


FOUR_RANKS = {"world_size": 4}
FIRING = {
    **{
        row.fix: Run(row.workload, options=row.options, repairs_only="mix_order" in row.fix)
        for row in reversed(DEFECTS)
        if isinstance(row, Fault)
    },
    "cancelled_sizes": Run("gathers.py:rotate_gathered_rows", {"tokens": (12, 8), "width": 256}),
    "async_tp_gathers": Run("gathers.py:gather_then_matmuls", {"form": "rows"}, FOUR_RANKS),
    "async_tp_groups": Run(
        "gathers.py:gather_then_matmuls", {"batch": 2, "enabled": False}, FOUR_RANKS
    ),
    "written_overlap": Run("overlaps.py:all_reduce_beside_matmul", options=FOUR_RANKS),
    "custom_collectives": Run("custom_ops.py:exchange_then_all_reduce", options=FOUR_RANKS),
    "buffer_reuse": Run("inplace.py:inplace_norm_layers", {"layers": 4}),
    "scatter_through_views": Run("inplace.py:kv_pool_write", {"form": "layer"}),
    "running_sums": Run("experts.py:expert_sum", {"step": "gated"}),
    "peak_order": Run("orders.py:late_reader"),
    "chunked_writes": Run("overwrites.py:chunks_into_buffer", {"form": "rows"}),
    "embedding_gradients": Run("edge_values.py:repeated_tokens"),
    "half_atomics": Run("everyday.py:position_bias"),
    "crowded_atomics": Run("hard_pieces.py:crowded_table"),
    "pool_offsets": Run("everyday.py:pool_gradient", {"batch": 2}),
    "joined_in_place": Run("everyday.py:norm_router_pad"),
    "small_top_k": Run("everyday.py:router_top_k"),
    "nested_reductions": Run("quantisers.py:add_norm_quant", {"scales": 128}),
    "mix_order_shapes": Run("norm_backwards.py:rms_norm", {"rows": 2048, "columns": 4096}),
    "repeated_functions": Run("everyday.py:head_norm_rotation"),
    "rows_in_registers": Run("quantisers.py:add_norm_quant"),
    "short_rows": Run("everyday.py:bias_norm"),
    "long_rows": Run("everyday.py:vocabulary_softmax", {"rows": 512}),
    "tiled_casts": Run("everyday.py:images_to_channels_last"),
    "few_token_matmuls": Run("few_tokens.py:feed_forward"),
    "chunked_loss": Run("losses.py:projection_loss", {"hidden": 256, "vocabulary": 32003}),
    "shared_launches": Run("everyday.py:rope_cache_write", {"tokens": 16}),
}
NEEDED = [fix.name for fix in FIXES if fix.is_needed()]
