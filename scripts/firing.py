"""For each fix, a workload on which it acts."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from fusecheck import Case, Env, Plan, Runner
from fusecheck.scheduler.registry import FIXES
from fusecheck.workload.reference import WorkloadRef
from scripts.defects import DEFECTS
from scripts.witnesses import ROOT, Fault


def without_speed_fixes(workload: Callable[..., Any], *kept: str) -> Callable[..., Case]:
    """The speed fixes generate kernels of their own, which would hide what the others do."""

    def repaired(env: Env, **params: Any) -> Case:
        from fusecheck.scheduler.backend import compile_graph

        built = workload(env, **params)
        case = built if isinstance(built, Case) else Case(*built)
        options = {"fusecheck.fixes": ["correctness", "memory", *kept]}
        return replace(case, compile={"backend": compile_graph, "options": options})

    repaired.__name__ = workload.__name__
    return repaired


@dataclass(frozen=True)
class Run:
    workload: str
    """FILE:NAME within `fixtures/`."""
    params: dict[str, Any] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)

    repairs_only: bool = False
    """For a fix of code that a speed fix would replace."""

    def build(self, env: Env, **params: Any) -> Any:
        workload = WorkloadRef.of(f"{ROOT}/fixtures/{self.workload}").load()
        return (without_speed_fixes(workload) if self.repairs_only else workload)(env, **params)

    def on(self, runner: Runner, **options: Any) -> Plan:
        workload = lambda env, **params: self.build(env, **params)  # noqa: E731
        return runner.run(workload, **{"params": self.params, **self.options, **options})


FOUR_RANKS = {"world_size": 4}
FIRING = {
    **{
        row.fix: Run(row.workload, options=row.options, repairs_only="mix_order" in row.fix)
        for row in reversed(DEFECTS)
        if isinstance(row, Fault)
    },
    "cancelled_sizes": Run(
        "defects/gathers.py:rotate_gathered_rows", {"tokens": (12, 8), "width": 256}
    ),
    "async_tp_gathers": Run("defects/gathers.py:gather_then_matmuls", {"form": "rows"}, FOUR_RANKS),
    "async_tp_groups": Run(
        "defects/gathers.py:gather_then_matmuls", {"batch": 2, "enabled": False}, FOUR_RANKS
    ),
    "written_overlap": Run("defects/overlaps.py:all_reduce_beside_matmul", options=FOUR_RANKS),
    "custom_collectives": Run("defects/custom_ops.py:exchange_then_all_reduce", options=FOUR_RANKS),
    "buffer_reuse": Run("defects/inplace.py:inplace_norm_layers", {"layers": 4}),
    "scatter_through_views": Run("defects/inplace.py:kv_pool_write", {"form": "layer"}),
    "running_sums": Run("defects/experts.py:expert_sum", {"step": "gated"}),
    "peak_order": Run("defects/orders.py:late_reader"),
    "chunked_writes": Run("defects/overwrites.py:chunks_into_buffer", {"form": "rows"}),
    "embedding_gradients": Run("defects/edge_values.py:repeated_tokens"),
    "half_atomics": Run("corpus/everyday.py:position_bias"),
    "crowded_atomics": Run("corpus/hard_pieces.py:crowded_table"),
    "pool_offsets": Run("corpus/everyday.py:pool_gradient", {"batch": 2}),
    "joined_in_place": Run("corpus/everyday.py:norm_router_pad"),
    "small_top_k": Run("corpus/everyday.py:router_top_k"),
    "nested_reductions": Run("defects/quantisers.py:add_norm_quant", {"scales": 128}),
    "mix_order_shapes": Run("defects/norm_backwards.py:rms_norm", {"rows": 2048, "columns": 4096}),
    "repeated_functions": Run("corpus/everyday.py:head_norm_rotation"),
    "rows_in_registers": Run("defects/quantisers.py:add_norm_quant"),
    "short_rows": Run("corpus/everyday.py:bias_norm"),
    "long_rows": Run("corpus/everyday.py:vocabulary_softmax", {"rows": 512}),
    "tiled_casts": Run("corpus/everyday.py:images_to_channels_last"),
    "idle_buffers": Run("defects/orders.py:wide_layers"),
    "repeated_heads": Run("defects/few_tokens.py:grouped_attention"),
    "few_token_matmuls": Run("defects/few_tokens.py:feed_forward"),
    "chunked_loss": Run("defects/losses.py:projection_loss", {"hidden": 256, "vocabulary": 32003}),
    "shared_launches": Run("corpus/everyday.py:rope_cache_write", {"tokens": 16}),
}
NEEDED = [fix.name for fix in FIXES if fix.is_needed()]
