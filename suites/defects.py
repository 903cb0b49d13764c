"""The rows of the table of defects: one witness for each, under stock and under fixed."""

from suites.witnesses import Cost, Fault

SEAM = "test_sequence_parallel.py::test_sequence_parallel[{}-4]"
COMBO = {"combo_kernels": True}
ANY_SIZE = {"triton.mix_order_reduction_non_strict_mode": True}

DEFECTS = (
    Cost("symbolic_rows", "The sequence-parallel seam splits", SEAM, kernels=2),
    Cost(
        "symbolic_rows",
        "The seam splits over the last rank's rows",
        "test_shard_rows.py::test_backed_rows[last-3-{}]",
        kernels=1,
    ),
    Cost(
        "symbolic_rows",
        "The seam splits over unbacked rows",
        "test_shard_rows.py::test_unbacked_rows[{}]",
        kernels=1,
    ),
    Cost(
        "buffer_reuse",
        "Each layer allocates a buffer",
        "test_defects.py::test_layers_that_mutate[{}]",
        allocations=3,
        suite="test_buffer_reuse.py",
    ),
    Cost(
        "scatter_through_views",
        "A write through a view copies the whole pool",
        "test_inplace_writes.py::test_a_large_pool_takes_one_scatter[{}]",
        allocations=0,
    ),
    Cost(
        "scatter_through_views",
        "A write to one layer of a pool copies it",
        "test_defects.py::test_a_write_to_one_layer[{}]",
        peak=8 * 64 * 4,
        suite="test_inplace_writes.py",
    ),
    Cost(
        "running_sums",
        "A running sum keeps all its terms alive",
        "test_defects.py::test_a_running_sum[{}]",
        peak=3 * 256 * 1024 * 4,
        suite="test_running_sums.py",
    ),
    Fault(
        "symbolic_rows",
        "The seam fails to compile over unbacked rows",
        "test_shard_rows.py",
        "shards.py:unbacked_norm_quant",
        crash="data-dependent expression",
    ),
    Fault(
        "combo_devices",
        "Combo kernels fail to compile with ops on the CPU",
        "test_combo_kernels.py",
        "combos.py:independent_ops",
        {"params": {"places": "dcdc"}, "config": COMBO},
        crash="type.self.=|'Tuple' object",
    ),
    Fault(
        "combo_constants",
        "Triton rejects a combo kernel with an argument of 1",
        "test_combo_kernels.py",
        "combos.py:two_dropouts",
        {"config": COMBO, "compile_kernels": True},
        crash="NameError|NoneType|load_seed_offset",
    ),
    Fault(
        "combo_bounded_reductions",
        "Combo kernels fail to compile with a bounded reduction",
        "test_combo_kernels.py",
        "combos.py:bounded_reductions",
        {"config": COMBO},
        crash="Dynamic shape on reduction dimension",
    ),
    Fault(
        "foreach_loop_order",
        "A foreach step with norms fails to compile",
        "test_combo_kernels.py",
        "combos.py:foreach_step",
        {"config": {"loop_ordering_after_fusion": True}},
        crash="reorder_loops_by_dep_pair",
    ),
    Fault(
        "mix_order_results",
        "A mix-order reduction loses a gradient",
        "test_mix_order.py",
        "norm_backwards.py:modulation_table",
        {"params": {"rows": 96, "dim": 64}, "config": ANY_SIZE},
        since="2.11",
    ),
    Fault(
        "mix_order_tail_rows",
        "A mix-order reduction sums rows beyond the last",
        "test_mix_order.py",
        "norm_backwards.py:both_sums",
        {"params": {"form": "exp", "rows": 101, "dim": 64}, "config": ANY_SIZE},
        since="2.11",
    ),
    Fault(
        "dropped_copies",
        "An op reads the memory that it overwrites",
        "test_inplace_writes.py",
        "inplace.py:copy_then_overwrite",
        {"params": {"form": "send"}},
    ),
    Fault(
        "retyped_scatters",
        "A write through another dtype converts the values",
        "test_inplace_writes.py",
        "inplace.py:kv_pool_write",
        {"params": {"dtype": "float16", "seen_as": "int16"}},
    ),
    Fault(
        "copied_slices",
        "A copied slice is read from its tensor's start",
        "test_stale_reads.py",
        "stale_reads.py:copied_slice",
        {"params": {"form": "rows"}},
    ),
    Fault(
        "foreach_stale_reads",
        "A read sees a later foreach op's write",
        "test_stale_reads.py",
        "stale_reads.py:read_before_foreach",
        {"params": {"form": "patched"}},
    ),
    Fault(
        "permuted_overwrites",
        "A transposed copy races with its write back",
        "test_stale_reads.py",
        "stale_reads.py:permuted_in_place",
        {"params": {"form": "transposed"}},
    ),
)
