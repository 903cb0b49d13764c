"""Recording every graph that Inductor compiles within a block."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch._dynamo import convert_frame
from torch._dynamo import utils as dynamo_utils
from torch._guards import CompileContext
from torch._inductor import compile_fx
from torch._inductor.codecache import BypassFxGraphCache, FxGraphCache
from torch._inductor.graph import GraphLowering, SubgraphLowering
from torch._inductor.output_code import CompiledFxGraph

from ..common.errors import UsageError
from ..common.patches import Patches, arguments_of
from ..plan import Graph, RankPlan
from ..plan.model import Settings
from ..scheduler.failures import graphs_changed
from .breaks import first_line
from .conditions import add_cuda_graphs
from .graphs import Described, describe_graph
from .guards import failed_guards
from .misses import RefusalLog
from .provenance import Provenance
from .schedule import Schedule, ScheduledLaunch
from .settings import add_current
from .step.graph_runs import run_graph
from .step.tape import OTHER_THREADS, Tape
from .step.totals import Totals
from .step.watch import EagerWatch, current_stream

_FRAMES, _BACKWARDS = "_compile.compile_inner", "compile_fx.<locals>.bw_compiler"
_OF_BOTH_SIDES = "recompiled", "cuda_graphs", "not_in_cuda_graphs", "tokens", "copied_bytes"


class Recorder:
    """`before_run` is called with each graph just before its compiled code runs.

    A graph's `calls` count its runs, until `take_calls` sets them back. `watch` sees the
    graphs' runs, and while it is pushed, all that is launched between them.

    Explanations call a dynamic size by the name of the one among `parameters` that has its value.
    """

    def __init__(
        self,
        before_run: Callable[[Graph], None] | None = None,
        parameters: Mapping[str, int] | None = None,
        on_graph: Callable[[Graph], None] | None = None,
        watch: EagerWatch | None = None,
    ) -> None:
        self.watch = watch or EagerWatch(Tape(), Totals(all_inside=True))
        self._parameters, self._on_graph = parameters or {}, on_graph
        self.graphs: list[Graph] = []
        self._before_run = before_run
        self._by_lowering: WeakKeyDictionary[Any, Described] = WeakKeyDictionary()
        self._by_compiled: dict[int, Described] = {}
        self._positions: dict[int, int] = {}
        self._settings = Settings()
        self._depth = 0
        self._counted_twice = 0.0
        self._patches = Patches()

    def __enter__(self) -> "Recorder":
        with Patches() as patches:
            self._provenance, self._schedule = Provenance(patches), Schedule(patches)
            self._refusals = RefusalLog(patches)
            self._breaks = self.watch.follow_dynamo(patches)
            self._earlier_breaks = dynamo_utils.counters["graph_break"].copy()
            # A cache hit would skip the scheduler. Both caches ask this, whatever the options say.
            patches.wrap(FxGraphCache, "_check_can_cache", _refuse_cache)
            patches.wrap(convert_frame, "_compile", self._frame)
            patches.wrap(compile_fx, "_compile_fx_inner", self._note_settings)
            patches.wrap(GraphLowering, "run", self._nested)
            patches.wrap(GraphLowering, "codegen", self._codegen)
            patches.wrap(CompiledFxGraph, "__init__", self._pair)
            patches.wrap(CompiledFxGraph, "__call__", self._call)
            self._patches = patches.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._patches.close()

    def rank_plan(self, rank: int) -> RankPlan:
        breaks = dynamo_utils.counters["graph_break"] - self._earlier_breaks
        failures = (item for items in dynamo_utils.guard_failures.values() for item in items)
        reasons = [*map(first_line, breaks.elements()), *self._breaks.skipped.values()]
        settings = replace(self._settings, fixes_that_acted=sorted(+graphs_changed))
        return RankPlan(
            rank,
            self.graphs,
            graph_breaks=reasons,
            breaks=self._breaks.incidents(reasons),
            failed_guards=failed_guards(),
            settings=settings if self.graphs else None,
            skipped_frames=len(self._breaks.skipped),
            recompiles=list(dict.fromkeys(first_line(getattr(x, "reason", x)) for x in failures)),
        )

    def take_calls(self) -> list[int]:
        """How often each graph has run since this was last asked."""
        calls = [graph.times for graph in self.graphs]
        for graph in self.graphs:
            graph.calls = 0
        return calls

    def compile_seconds(self) -> float:
        """The time spent compiling since Dynamo's metrics were last reset."""
        return _seconds_in(_FRAMES) + _seconds_in(_BACKWARDS) - self._counted_twice

    def _frame(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Note the time of a backward that compiles in this frame, as a dynamic one does."""
        before = _seconds_in(_BACKWARDS)
        try:
            return stock(*args, **kwargs)
        finally:
            self._counted_twice += _seconds_in(_BACKWARDS) - before

    def _note_settings(self, stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not self._depth:
            add_current(self._settings)
        return stock(*args, **kwargs)

    def _nested(self, stock: Callable[..., Any], *args: Any) -> Any:
        self._depth += 1
        try:
            return stock(*args)
        finally:
            self._depth -= 1

    def _codegen(self, stock: Callable[..., Any], graph: Any) -> Any:
        if isinstance(graph, SubgraphLowering):
            return stock(graph)
        if self._depth:  # A candidate that autotuning compiles in order to time it.
            with self._schedule.recording(None):
                return stock(graph)
        if graph.cpp_wrapper or getattr(graph, "fx_wrapper", False):
            raise UsageError(
                "fusecheck reads the Python wrapper: turn cpp_wrapper and fx_wrapper off"
            )
        steps: list[ScheduledLaunch] = []
        with self._schedule.recording(steps):
            result = self._nested(stock, graph)
        described = describe_graph(
            graph, steps, result[0].value, self._provenance, self._refusals, self._parameters
        )
        self._refusals.clear()
        self._provenance.clear()
        compile_id = CompileContext.current_compile_id()
        described.graph.recompiled = bool(compile_id and compile_id.frame_compile_id)
        self._by_lowering[graph] = described
        return result

    def _pair(self, stock: Callable[..., None], compiled: Any, *args: Any, **kwargs: Any) -> None:
        """Maps a CompiledFxGraph to its Graph by id, since equal graphs share a cache key."""
        given = arguments_of(stock, (compiled, *args), kwargs)
        # Read this first, since `stock` turns it off when it refuses CUDA graphs.
        wants_cuda_graphs = bool(given["cudagraphs"])
        stock(compiled, *args, **kwargs)
        self._by_compiled.pop(id(compiled), None)
        if described := self._by_lowering.get(given["graph"]):
            self._by_compiled[id(compiled)], graph = described, described.graph
            if wants_cuda_graphs and "cuda" in compiled.device_types:
                static = given["static_input_idxs"] or ()
                add_cuda_graphs(graph, compiled, static, described.outside_partitions)
                copied = (x for at, x in enumerate(described.input_bytes) if at not in static)
                graph.copied_bytes = sum(copied) * bool(graph.cuda_graphs)
            # List it only now, since code that Triton rejects may be generated again without a fix.
            self._list(graph)

    def _list(self, graph: Graph) -> None:
        self._positions[id(graph)], graph.calls = len(self.graphs), 0
        self.graphs.append(graph)
        if self._on_graph:
            self._on_graph(graph)

    def _listed(self, other: Described, first: Graph) -> Described:
        """The other side of a graph's branch joins the plan, as a graph, when it first runs."""
        if id(graph := other.graph) not in self._positions:
            for name in _OF_BOTH_SIDES:
                setattr(graph, name, getattr(first, name))
            graph.is_other_side = True
            self._list(graph)
        return other

    def _call(self, stock: Callable[..., Any], compiled: Any, inputs: list[Any]) -> Any:
        watch, run = self.watch, partial(stock, compiled, inputs)
        is_nested = watch.is_within_op
        is_watched = watch.is_on_this_thread or is_nested
        with watch.paused():
            if not (described := self._by_compiled.get(id(compiled))):
                return run()
            if described.other and not described.is_for(inputs):
                described = self._listed(described.other, described.graph)
            graph, position = described.graph, self._positions[id(described.graph)]
            if self._before_run:
                self._before_run(graph)
            graph.calls = graph.times + 1
            watch.totals.add_graph(position, graph, is_watched)
            if not is_watched:
                watch.tape.unseen[OTHER_THREADS] = None
            if is_nested or not is_watched:
                watch.tape.add(position, current_stream(), runs_model=True)
                return run()
            return run_graph(watch, position, graph, described.buffers, compiled, inputs, run)


def _refuse_cache(*args: Any, **kwargs: Any) -> None:
    raise BypassFxGraphCache("fusecheck is recording")


def _seconds_in(phase: str) -> float:
    return float(sum(dynamo_utils.compilation_time_metrics.get(phase, ())))
