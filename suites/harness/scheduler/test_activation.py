"""The fixed scheduler is off unless asked for, and no cache mixes it up with stock."""

import os
import subprocess
import sys
import threading
from contextlib import nullcontext
from importlib import metadata
from pathlib import Path

import pytest
import torch
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.codegen.simd import SIMDKernel
from torch._inductor.compile_fx_ext import _SerializedFxCompile
from torch._inductor.ir import View
from torch._inductor.scheduler import Scheduler
from torch._inductor.utils import fresh_inductor_cache
from torch.fx.experimental.sym_node import SymNode

from fusecheck import Backend, fixed_scheduler
from fusecheck.common import releases
from fusecheck.common.patches import Patches
from fusecheck.scheduler import caches
from fusecheck.scheduler.activation import statuses, switch
from fusecheck.scheduler.backend import compile_graph
from fusecheck.scheduler.registry import FIXES


@pytest.fixture
def compiled_under():
    """The scheduler of each compilation. The functions here need no kernel, so no C++ compiler."""
    seen = []

    def note(stock, *args):
        seen.append("fixed" if switch.current else "stock")
        return stock(*args)

    torch._dynamo.reset()
    counters.clear()
    with fresh_inductor_cache(), Patches() as patches:
        patches.wrap(Scheduler, "codegen", note)
        yield seen
    torch._dynamo.reset()


def square(x):
    return x @ x


def project(x):
    return x @ WEIGHT


WEIGHT = torch.eye(4)


def test_everything_is_undone_on_exit():
    before = [dict(vars(cls)) for cls in (SIMDKernel, Scheduler)]
    with pytest.raises(ZeroDivisionError), fixed_scheduler():
        with fixed_scheduler():
            pass
        assert dict(vars(Scheduler)) != before[1]
        raise ZeroDivisionError
    assert [dict(vars(cls)) for cls in (SIMDKernel, Scheduler)] == before


def test_dynamo_keeps_one_entry_for_each_scheduler(compiled_under):
    compiled = torch.compile(square)
    for _ in range(3):
        compiled(torch.ones(4, 4))
        with fixed_scheduler():
            compiled(torch.ones(4, 4))
    assert compiled_under == ["stock", "fixed"]


def test_disk_caches_serve_each_scheduler_its_own_code(compiled_under):
    for _ in range(2):
        for fixes in ([], None):
            torch._dynamo.reset()
            with fixed_scheduler(fixes):
                torch.compile(square)(torch.ones(4, 4))
    assert compiled_under == ["stock", "fixed"]
    assert counters["inductor"]["fxgraph_cache_hit"] == 2


@pytest.mark.parametrize(("forward", "backward"), [(None, []), ([], None)])
def test_a_late_backward_gets_its_forwards_scheduler(compiled_under, forward, backward):
    with fixed_scheduler(forward):
        out = torch.compile(project)(torch.ones(4, 4, requires_grad=True))
    with fixed_scheduler(backward):
        thread = threading.Thread(target=out.backward, args=(torch.ones(4, 4),))
        thread.start()
        thread.join()
    assert compiled_under == ["fixed" if forward is None else "stock"] * 2


def test_the_backend_fixes_only_its_own_graphs(compiled_under):
    x = torch.ones(4, 4, requires_grad=True)
    out = torch.compile(project, backend=compile_graph, options={"max_fusion_size": 8})(x)
    torch.compile(square)(x.detach())
    out.backward(torch.ones(4, 4))
    assert compiled_under == ["fixed", "stock", "fixed"]


def test_an_unknown_fix_is_refused():
    with pytest.raises(ValueError, match="no fix is called 'rows'"), fixed_scheduler("rows"):
        pass


def test_a_fix_without_its_hook_stands_aside(monkeypatch):
    stock = vars(SymNode)["expr"]
    monkeypatch.delattr(View, "resolve_negative_size")
    with pytest.warns(UserWarning, match="cancelled_sizes is off"), fixed_scheduler("speed"):
        assert vars(SymNode)["expr"] is stock


@pytest.mark.parametrize("version", ["2.7.1", "2.17.0.dev20270101+cu130", "3.0.0a0"])
def test_an_unsupported_torch_gets_a_warning(version):
    with pytest.warns(UserWarning, match=r"supports torch 2\.8 to 2\.16"):
        releases.warn_if_unsupported(version)


def test_each_fix_finds_its_hooks_or_is_not_needed():
    found = {fix.name: status for fix, status in statuses()}
    assert set(found.values()) <= {"active", "not needed"}
    assert found["symbolic_rows"] == "active"
    assert found["buffer_reuse"] == ("active" if releases.running() == (2, 8) else "not needed")


def test_a_missing_hook_shows_in_the_statuses(monkeypatch):
    monkeypatch.delattr(Scheduler, "dep_size_hint")
    before = dict(vars(SIMDKernel))
    assert [fix.name for fix, status in statuses() if status == "hook missing"] == ["symbolic_rows"]
    assert dict(vars(SIMDKernel)) == before


def test_a_purpose_chooses_its_fixes_whole():
    with fixed_scheduler(["memory", "dropped_copies"]):
        chosen = {fix.name for fix in switch.current}
    assert chosen == {"dropped_copies", *(fix.name for fix in FIXES if fix.purpose == "memory")}


def test_the_backend_covers_recompiles(compiled_under):
    compiled = torch.compile(square, backend=compile_graph)
    for size in (4, 5, 6):
        compiled(torch.ones(size, size))
    assert compiled_under == ["fixed", "fixed"]


def test_the_backend_passes_mode_and_options_on(compiled_under):
    seen = []

    def note(stock, *args):
        seen.append((config.triton.cudagraphs, config.max_fusion_size, len(switch.current)))
        return stock(*args)

    with Patches() as patches:
        patches.wrap(Scheduler, "codegen", note)
        torch.compile(square, backend=compile_graph, mode="reduce-overhead")(torch.ones(4, 4))
        options = {"max_fusion_size": 8, "fusecheck.fixes": "running_sums"}
        torch.compile(project, backend=compile_graph, options=options)(torch.ones(4, 4))
    assert seen == [(True, config.max_fusion_size, len(FIXES)), (False, 8, 1)]


@pytest.mark.starts_ranks
def test_the_backend_needs_no_import(tmp_path):
    if not metadata.entry_points(group="torch_dynamo_backends", name="fusecheck"):
        pytest.skip("fusecheck is not installed")
    program = (
        "import sys, torch\n"
        "compiled = torch.compile(lambda x: x @ x, backend='fusecheck', mode='reduce-overhead')\n"
        "print([compiled(torch.ones(n, n)).sum().item() for n in (2, 3)])\n"
        "print('fusecheck.scheduler.repairs.sizes.symbolic_rows' in sys.modules)\n"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert printed.splitlines() == ["[8.0, 27.0]", "True"]


def test_two_threads_compile_at_once_each_under_its_own_scheduler(compiled_under):
    from torch._inductor.compile_fx import compile_fx_inner
    from torch.fx.experimental.proxy_tensor import make_fx

    both_compiling, seen = threading.Barrier(2, timeout=60), {}

    def meet(stock, *args):
        first_is_there.set()
        both_compiling.wait()
        seen[threading.current_thread().name] = SymNode.expr.fget is not plain, bool(switch.current)
        both_compiling.wait()
        return stock(*args)

    def compile_under(fixes, graph):
        with fixed_scheduler() if fixes else nullcontext():
            compile_fx_inner(graph, [torch.ones(4, 4)])

    plain, first_is_there = SymNode.expr.fget, threading.Event()
    graphs = {name: make_fx(lambda x: (x @ x,))(torch.ones(4, 4)) for name in ("stock", "fixed")}
    threads = [
        threading.Thread(target=compile_under, args=(name == "fixed", graph), name=name)
        for name, graph in graphs.items()
    ]
    with Patches() as patches:
        patches.wrap(Scheduler, "fuse_nodes", meet)
        for thread in reversed(threads):
            thread.start()
            first_is_there.wait(60)  # Inductor's own start is not safe in two threads at once.
        for thread in threads:
            thread.join()
    assert seen == {"stock": (True, False), "fixed": (True, True)}


def test_a_patch_acts_only_on_the_thread_that_asked_for_its_fix():
    entered, checked, answers = threading.Event(), threading.Event(), {}

    def ask(name):
        try:
            answers[name] = _SerializedFxCompile.serialize_compile(None)
        except TypeError:
            answers[name] = "stock's"

    def fixed():
        with fixed_scheduler():
            ask("fixed")
            entered.set()
            checked.wait(60)

    thread = threading.Thread(target=fixed)
    thread.start()
    entered.wait(60)
    ask("stock")
    checked.set()
    thread.join()
    assert answers == {"fixed": None, "stock": "stock's"}


def test_a_block_on_the_main_thread_holds_for_all_threads(compiled_under):
    with fixed_scheduler():
        thread = threading.Thread(target=torch.compile(square), args=(torch.ones(4, 4),))
        thread.start()
        thread.join()
    assert compiled_under == ["fixed"]


def test_fixes_go_with_a_mode_and_follow_an_enclosing_block(compiled_under):
    seen = []

    def note(stock, *args):
        seen.append((config.triton.cudagraphs, [fix.name for fix in switch.current]))
        return stock(*args)

    with Patches() as patches:
        patches.wrap(Scheduler, "codegen", note)
        torch.compile(square, backend=Backend("running_sums"), mode="reduce-overhead")(
            torch.ones(4, 4)
        )
        with fixed_scheduler("dropped_copies"):
            torch.compile(project, backend=compile_graph, mode="reduce-overhead")(torch.ones(4, 4))
    assert seen == [(True, ["running_sums"]), (True, ["dropped_copies"])]


def test_the_backend_tells_its_config_and_resets_cuda_graphs(compiled_under, monkeypatch):
    from torch._inductor import cudagraph_trees

    compiled = torch.compile(square, backend=Backend("memory"), mode="reduce-overhead")
    told = compiled.get_compiler_config()
    assert told["triton.cudagraphs"] and "running_sums" in told["fusecheck.fixes"]
    compiled(torch.ones(4, 4))
    resets = []
    monkeypatch.setattr(cudagraph_trees, "reset_cudagraph_trees", lambda: resets.append(1))
    torch._dynamo.reset()
    assert resets


@pytest.mark.skipif(torch.__version__ < "2.10", reason="needs aot_compile for other backends")
def test_the_backend_compiles_ahead_of_time(compiled_under, tmp_path):
    with torch._dynamo.config.patch(enable_aot_compile=True):
        compiled = torch.compile(square, backend=compile_graph, fullgraph=True)
        compiled.aot_compile(((torch.ones(4, 4),), {})).save_compiled_function(tmp_path / "saved")
        with open(tmp_path / "saved", "rb") as file:
            assert torch.compiler.load_compiled_function(file)(torch.ones(4, 4)).sum() == 64
    assert compiled_under == ["fixed"]


CACHED = """
import contextlib, sys, torch, fusecheck
from torch._inductor.scheduler import Scheduler

compiled_here, codegen = [], Scheduler.codegen
Scheduler.codegen = lambda scheduler: compiled_here.append(1) or codegen(scheduler)

def original(x):
    return x @ x

for way in sys.argv[1:]:
    if way != "also":  # As in a new process. `also` keeps the function, and changes the backend.
        square = type(original)(original.__code__.replace(), globals())
    torch._dynamo.reset()
    compiled_here.clear()
    torch._dynamo.utils.counters.clear()
    early = torch.compile(square) if way == "early" else None
    is_fixed = way in ("block", "early")
    with fusecheck.fixed_scheduler("memory") if is_fixed else contextlib.nullcontext():
        backend = fusecheck.Backend() if way in ("backend", "also") else "inductor"
        (early or torch.compile(square, backend=backend))(torch.ones(4, 4))
    print(way, torch._dynamo.utils.counters["stats"]["unique_graphs"], len(compiled_here))
    if torch._dynamo.config.caching_precompile:
        from torch._dynamo.precompile_context import PrecompileContext

        PrecompileContext.save_to_dynamo_cache()
        PrecompileContext.clear()
"""


def run_cached(folder, ways, **variables):
    (folder / "cached.py").write_text(CACHED)
    variables |= {"TORCHINDUCTOR_CACHE_DIR": str(folder), "TORCHINDUCTOR_VEC_ISA_OK": "1"}
    command = [sys.executable, "cached.py", *ways.split()]
    return subprocess.check_output(command, cwd=folder, env=os.environ | variables, text=True)


@pytest.mark.starts_ranks
@pytest.mark.skipif(torch.__version__ < "2.10", reason="needs the cache of precompiled frames")
def test_precompiled_frames_serve_only_their_own_scheduler(tmp_path):
    ways = "stock stock backend backend early stock also block block"
    said = run_cached(tmp_path, ways, TORCH_CACHING_PRECOMPILE="1")
    assert said.split()[1::3] == list("101010110")


@pytest.mark.starts_ranks
def test_fixed_code_is_not_left_to_a_stock_subprocess(tmp_path):
    said = run_cached(tmp_path, "block", TORCHINDUCTOR_FX_COMPILE_MODE="subprocess")
    assert said.split() == ["block", "1", "1"]


def test_the_cache_key_covers_the_cost_models_constants(monkeypatch):
    read = Path.read_bytes

    def key_with(extra):
        changed = lambda path: read(path) + extra * (path.name == "constants.json")  # noqa: E731
        monkeypatch.setattr(Path, "read_bytes", changed)
        for each in vars(caches).values():
            getattr(each, "cache_clear", int)()
        return caches.key_of(FIXES)

    assert key_with(b" ") != key_with(b"")


def test_a_cached_graph_still_tells_of_the_fix_that_failed(compiled_under, monkeypatch):
    from fusecheck.scheduler.repairs.ordering import running_sums

    monkeypatch.setenv("FUSECHECK_STRICT", "0")
    monkeypatch.setattr(running_sums, "mark_values_to_store", lambda: 1 / 0)
    for _ in range(2):
        torch._dynamo.reset()
        with pytest.warns(UserWarning, match="running_sums failed.*ZeroDivisionError"):
            torch.compile(square, backend=compile_graph)(torch.ones(4, 4))
    assert compiled_under == ["fixed"]
