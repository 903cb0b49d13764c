"""Every pass of every fix, at the stage of Inductor where it runs, in the order in which it runs.

A stage is one function of torch's. Its `before` and `around` passes nest in the order given, and
within them its `after` passes follow stock's function in the order given. A pass is named as
`FIX.FUNCTION`, and imported only on a release that needs the fix.
"""

from .passes import Stage, after, around, before, instead

_MERGING = "nested_reductions", "mix_order_shapes"
_BLOCKS = (
    *_MERGING,
    *("repeated_functions", "rows_in_registers", "short_rows", "long_rows", "tiled_casts"),
    *("few_token_matmuls", "shared_launches"),
)

TRACING = (
    Stage(
        "torch.fx.experimental.sym_node:SymNode.expr",
        after("cancelled_sizes.cancel_in_fake_size"),
    ),
    Stage(
        "torch.fx.experimental.symbolic_shapes:ShapeEnv.evaluate_expr",
        around("symbolic_rows.not_known_to_be_one", last=(2, 8)),
    ),
    Stage(
        "torch._functorch._aot_autograd.autograd_cache:check_cacheable",
        before("stale_floats.bypass_cache"),
    ),
    Stage(
        "torch._higher_order_ops.auto_functionalize:try_use_slice",
        after("shared_storage.unless_offset"),
    ),
    Stage(
        "torch._inductor.codecache:FxGraphHashDetails.__init__",
        after("shared_storage.add_offsets_to_key"),
    ),
)

GRAPH_PASSES = (
    # This graph still has the forward and the backward together.
    Stage("torch._inductor.compile_fx:joint_graph_passes", before("chunked_loss.chunk_losses")),
    Stage(
        "torch._inductor.compile_fx:fake_tensor_prop",
        around("expanded_targets.give_targets_memory"),
    ),
    Stage(
        "torch._inductor.compile_fx:post_grad_passes",
        before("repeated_heads.share_heads"),
        # Before stock's passes, the graph is still in the order in which eager runs.
        before("running_sums.mark_values_to_store"),
        # After stock's passes, the graph shows what is written in place.
        after("joined_in_place.join_in_place"),
    ),
    Stage(
        "torch._inductor.fx_passes.post_grad:reorder_for_locality",
        around("custom_collectives.keep_order_in_graph"),
        around("running_sums.keep_order"),
        around("written_overlap.keep_order_in_graph"),
    ),
    Stage(
        "torch._inductor.fx_passes.post_grad:remove_noop_ops",
        around("copied_slices.keep_copies"),
        before("dropped_copies.note_sharing"),
    ),
    Stage(
        "torch._inductor.fx_passes.post_grad:micro_pipeline_tp_pass",
        around("async_tp_gathers.gather_matrices"),
    ),
    Stage(
        "torch.distributed._symmetric_memory:is_symm_mem_enabled_for_group",
        after("async_tp_groups.is_usable"),
    ),
    Stage(
        "torch._inductor.fx_passes.reinplace:canonicalize_view_scatter_ops",
        around("unbound_slices.keep_scatters"),
    ),
    Stage(
        "torch._inductor.fx_passes.reinplace:reinplace_inplaceable_ops_core",
        before("chunked_writes.mark_chains"),
        around("aliased_results.separate_results"),
        before("scatter_through_views.write_in_place"),
        around("updated_inputs.keep_final_values"),
        # This pass puts copies back, so it must see all that was made in place.
        around("dropped_copies.restore_copies"),
        after("shared_storage.write_neighbours_in_place"),
    ),
    Stage(
        "torch._inductor.fx_passes.reinplace:is_node_realized",
        after("chunked_writes.is_in_memory"),
    ),
    Stage(
        "torch._inductor.fx_passes.reinplace:_is_layout_preserving_view_copy_back",
        after("retyped_scatters.can_write_through"),
    ),
    Stage(
        "torch._inductor.fx_passes.post_grad:decompose_auto_functionalized",
        around("shared_storage.mark_views", last=(2, 13)),
    ),
)

LOWERING = (
    Stage(
        "torch._inductor.graph:GraphLowering.run_node",
        before("foreach_stale_reads.read_first"),
        after("running_sums.store_marked"),
    ),
    Stage(
        "torch._inductor.graph:GraphLowering.call_function",
        instead("repeated_heads.lower"),
        instead("small_top_k.lower"),
        instead("joined_in_place.lower_pad"),
        instead("joined_in_place.lower_cat"),
        instead("pool_gradients.lower_average"),
        instead("pool_gradients.lower_adaptive"),
        instead("pool_gradients.lower_with_pairs"),
        instead("pool_offsets.remember_offsets"),
        instead("pool_offsets.lower"),
        instead("crowded_atomics.lower"),
        instead("crowded_atomics.lower_masked"),
        instead("half_atomics.lower"),
        instead("embedding_gradients.lower_masked"),
        instead("embedding_gradients.lower"),
        instead("foreach_self_reads.lower"),
        instead("shared_storage.lower_as_strided", last=(2, 13)),
        instead("chunking.ops.lower", of=("chunked_loss",)),
        instead("unbound_slices.lower"),
        instead("unbound_slices.lower_scatter"),
    ),
    Stage(
        "torch._inductor.graph:GraphLowering.propagate_mutation",
        around("self_copies.only_from_copies"),
    ),
    Stage("torch._inductor.ir:View.create", after("unsettled_views.settle_strides")),
    Stage("torch._inductor.ir:View.resolve_negative_size", after("cancelled_sizes.cancel_in_view")),
    Stage(
        "torch._inductor.ir:Reduction.create_multilayer",
        around("blocks.splits.remember", of=_MERGING),
    ),
    Stage(
        "torch._inductor.index_propagation:SymPyOps.to_dtype",
        after("narrow_indices.unless_it_wraps"),
    ),
    Stage(
        "torch._inductor.index_propagation:SymPyOps.index_expr",
        after("narrow_indices.unless_it_wraps"),
    ),
)

DEPENDENCIES = (
    Stage(
        "torch._inductor.comms:decide_global_ordering_of_comms",
        after("written_overlap.keep_order_in_schedule"),
        after("custom_collectives.chain_in_schedule"),
    ),
    Stage(
        "torch._inductor.scheduler:Scheduler.compute_dependencies",
        around("buffer_reuse.find_users"),
    ),
    Stage(
        "torch._inductor.scheduler:SchedulerBuffer.get_aliases",
        after("buffer_reuse.true_aliases"),
    ),
)

STOCKS_FUSION = (
    Stage("torch._inductor.scheduler:Scheduler.can_fuse", around("symbolic_rows.keep_roundings")),
    Stage(
        "torch._inductor.scheduler:Scheduler.dep_size_hint",
        after("symbolic_rows.shared_size"),
    ),
    Stage(
        "torch._inductor.scheduler:Scheduler.can_fuse_vertical",
        after("permuted_overwrites.unless_it_races"),
    ),
    Stage(
        "torch._inductor.scheduler:FusedSchedulerNode.reorder_loops_by_dep_pair",
        around("foreach_loop_order.reorder_if_flat"),
    ),
    Stage(
        "torch._inductor.scheduler:MixOrderReduction.can_fuse",
        around("mix_order_shapes.unless_ours", first=(2, 10)),
    ),
    Stage(
        "torch._inductor.codegen.simd:SIMDKernel._split_iteration_ranges",
        around("repairs.sizes.splitting.split_ranges", of=("symbolic_rows", "equal_sizes")),
    ),
    Stage("torch._inductor.tiling_utils:get_pw_red_splits", around("equal_sizes.in_own_spelling")),
    Stage("torch._inductor.tiling_utils:solve_for_tiling", around("nested_divisions.or_no_advice")),
)

OUR_FUSION = (
    Stage(
        "torch._inductor.scheduler:Scheduler.fuse_nodes",
        after("nested_reductions.merge_consumers"),
        after("mix_order_shapes.merge_column_sums"),
    ),
    # Here the kernels have the loops that they would be generated with.
    Stage(
        "torch._inductor.scheduler:Scheduler.merge_loops",
        after("repeated_functions.share_functions"),
        after("rows_in_registers.make_persistent"),
        after("short_rows.keep_rows_in_warps"),
        after("long_rows.loop_over_rows"),
        after("tiled_casts.tile"),
        after("few_token_matmuls.generate_matmuls"),
        after("shared_launches.share_if_never_reordered"),
    ),
    Stage(
        "torch._inductor.memory:reorder_for_peak_memory",
        around("shared_launches.share_in_final_order"),
        around("peak_order.choose_order"),
    ),
    Stage("torch._inductor.memory:estimate_peak_memory", around("peak_order.note_order")),
)

COMBO_KERNELS = (
    Stage(
        "torch._inductor.scheduler:Scheduler._topological_sort_nodes",
        after("combo_devices.levels_by_device"),
    ),
    Stage(
        "torch._inductor.scheduler:ForeachKernelSchedulerNode.combinable_nodes",
        around("blocks.launch.without_block_nodes", of=_BLOCKS),
        after("combo_devices.only_supported"),
    ),
    Stage(
        "torch._inductor.codegen.triton_combo_kernel:ComboKernel.codegen_static_numels_sub_kernel",
        around("combo_bounded_reductions.declare_sizes"),
    ),
    Stage(
        "torch._inductor.codegen.triton_combo_kernel:ComboKernel.jit_line",
        around("combo_constants.with_constants"),
    ),
)

CODE = (
    Stage(
        "torch._inductor.codegen.simd:SIMDScheduling.codegen_node",
        around("blocks.launch.generate", of=_BLOCKS),
    ),
    Stage(
        "torch._inductor.codegen.triton:get_kernel_category_by_source_code",
        around("blocks.launch.category", of=_BLOCKS),
    ),
    Stage(
        "torch._inductor.codegen.simd_kernel_features:SIMDKernelFeatures.select_index_dtype",
        around("narrow_indices.wide_enough"),
    ),
    Stage(
        "torch._inductor.codegen.common:CSEProxy.indirect_indexing",
        around("narrow_indices.widened"),
    ),
    Stage(
        "torch._inductor.codegen.common:CSEProxy.load",
        after("rounding.as_if_loaded", of=("small_top_k", "symbolic_rows")),
    ),
    Stage(
        "torch._inductor.codegen.simd:SIMDScheduling._codegen_mix_order_reduction",
        around("mix_order_results.generate"),
    ),
    Stage(
        "torch._inductor.scheduler:SchedulerNode.extract_pw_from_reduction",
        before("mix_order_results.note_columns"),
    ),
    Stage(
        "torch._inductor.codegen.triton:TritonKernel.partial_accumulate",
        around("mix_order_tail_rows.mask_spare_rows"),
    ),
    Stage(
        "torch._inductor.codegen.wrapper:AllocateLine.should_reuse_buffer",
        after("idle_buffers.unless_it_raises_the_peak"),
    ),
    Stage(
        "torch._inductor.codegen.wrapper:PythonWrapperCodegen.make_buffer_reuse",
        after("mix_order_results.reuse_in_shape"),
    ),
)

STAGES = (
    *(*TRACING, *GRAPH_PASSES, *LOWERING, *DEPENDENCIES),
    *(*STOCKS_FUSION, *OUR_FUSION, *COMBO_KERNELS, *CODE),
)
