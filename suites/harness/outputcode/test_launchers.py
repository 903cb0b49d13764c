"""Logs that launchers and containers have prefixed or wrapped, and logs that are not whole."""

import gzip
import itertools
import json
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch

from fixtures.defects import seams
from fusecheck import FusecheckError, Plan, UsageError, cli
from fusecheck.outputcode.importer import import_plan
from fusecheck.outputcode.op_names import ops_in
from fusecheck.plan import plan as plan_module
from suites.harness.outputcode.test_import import logged, shape
from suites.harness.plans import fused, split

pytestmark = pytest.mark.starts_ranks
HEADER = "V1225 13:07:35.325000 {pid} torch/_inductor/graph.py:2371] [0/0] [__output_code] "


def training(env):
    weight = torch.randn(64, 64, device=env.device, requires_grad=True)
    return lambda x: (x @ weight).softmax(-1), (torch.randn(8, 64, device=env.device),)


@pytest.fixture(scope="module")
def seam(h100):
    return h100.run(seams.sequence_parallel, world_size=4)


@pytest.fixture(scope="module")
def step(h100):
    return h100.run(training)


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(lines, name="log"):
    Path(name).write_text("".join(f"{line}\n" for line in lines))
    return Path(name)


def texts(plan):
    return [line.partition("[__output_code] ")[2] for line in logged(plan)]


def docker(line):
    parts = re.findall(".{1,16384}", line + "\n", re.DOTALL)
    return "\n".join(json.dumps({"log": part, "stream": "stderr"}) for part in parts)


# What stands before a line of process `n`, and the process id and rank that torch gives.
LAUNCHERS = {
    "pipeline": lambda n: (f"(Worker_PP{n // 2}_TP{n % 2} pid={n + 7}) ", n + 7, None),
    "data parallel": lambda n: (f"(Worker_DP{n // 2}_TP{n % 2} pid={n + 7}) ", n + 7, n % 2),
    "two nodes": lambda n: (f"[default{n % 2}]:", 7 + n % 2, n),
    "ray": lambda n: (f"(RayWorkerWrapper pid=7, ip=10.0.0.{n}) ", 7, None),
    "slurm": lambda n: (f" {n}: ", 7, None),
    "kubernetes": lambda n: (f"[pod/job-{n}/main] 2026-12-25T13:07:35.1Z ", 1, None),
    "compose": lambda n: (f"job-{n}  | ", 1, 0),
    "no launcher": lambda n: ("", 7 + n, None),
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_ranks_stay_apart(seam, step, launcher):
    plans, streams = [seam, step, step, seam], []
    for number, plan in enumerate(plans):
        label, pid, rank = LAUNCHERS[launcher](number)
        prefix = label + f"[rank{rank}]:" * (rank is not None) + HEADER.format(pid=pid)
        streams.append([prefix + text for text in texts(plan)])
    turns = itertools.chain.from_iterable(itertools.zip_longest(*streams, fillvalue=""))
    found = import_plan(saved(turns))
    assert [(rank.rank, shape(rank)) for rank in found.ranks] == [*enumerate(map(shape, plans))]


def cri(line):
    parts = [("P", line[:150]), ("F", line[150:])] if len(line) > 150 else [("F", line)]
    return "\n".join(f"2026-12-25T13:07:35.1Z stderr {flag} {part}" for flag, part in parts)


WRAPPERS = {
    "docker": docker,
    "containerd": cri,
    "fluentd": lambda x: json.dumps({"kubernetes": {"pod_name": "a"}, "message": x}),
    "cloud": lambda x: json.dumps({"jsonPayload": {"content": x}, "severity": "ERROR"}),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrapped_lines_lose_nothing(seam, wrapper):
    lines = logged(seam)
    lines[3] += " " * 20_000
    found = import_plan(saved(map(WRAPPERS[wrapper], lines)))
    assert found.code == import_plan(saved(lines)).code
    assert cli.main(["explain", str(saved(map(WRAPPERS[wrapper], lines), "job.json"))]) == 0


@pytest.mark.parametrize(
    "change",
    [
        lambda at, line: re.sub(" +", " ", line),
        lambda at, line: f"{at:>6}\t{line}",
        lambda at, line: f"Dec 25 13:07:{at % 60:02} node python[7]: {line}",
    ],
    ids=["collapsed blanks", "line numbers", "syslog"],
)
def test_other_changes_lose_nothing(step, change):
    found = import_plan(saved(itertools.starmap(change, enumerate(logged(step)))))
    assert (len(found.ranks), shape(found)) == (1, shape(step))


def test_a_gzipped_log(seam):
    packed = gzip.compress(saved(logged(seam)).read_bytes())
    Path("log.gz").write_bytes(packed)
    assert shape(import_plan(Path("log.gz"))) == shape(seam)
    Path("log.gz").write_bytes(packed[:-500])
    with pytest.raises(FusecheckError, match="cut short"):
        import_plan(Path("log.gz"))


def test_a_log_that_is_cut_anywhere_never_passes(step, capsys):
    lines = logged(step)
    saved(lines, "whole")
    last = max(at for at, line in enumerate(lines) if "compiled_module_main(" in line)
    for end in range(1, last + 1):
        assert cli.main(["diff", "whole", str(saved(lines[:end]))]) == 2, lines[end - 1]
    assert "no regression" not in capsys.readouterr().out
    assert cli.main(["diff", "whole", "whole"]) == 0


def test_an_excerpt_is_never_no_regression(seam, capsys):
    saved(logged(seam), "whole")
    saved([line for line in seam.code.split("\n") if ".run(" in line][:1], "excerpt")
    assert cli.main(["explain", "excerpt"]) == 0
    assert cli.main(["diff", "whole", "excerpt"]) == 2
    assert "cannot rule out a regression" in capsys.readouterr().err


def test_lines_that_ray_has_dropped(seam):
    lines = logged(seam)
    lines[9] += " [repeated 3x across cluster]"
    with pytest.raises(FusecheckError, match="RAY_DEDUP_LOGS=0"):
        import_plan(saved(lines))


def test_the_trace_of_a_standalone_compile(h100):
    plan = h100.run(training, config={"triton.autotune_at_compile_time": True})
    block = 'r"""\nCompile-time auto-tuning block: \ntriton_poi_fused_0.run(buf0)\n"""\n'
    entry = 'V1225 13:07:35.3 7 graph.py:1] {"inductor_output_code": {}, "has_payload": "0"}\n\t'
    codes = (block + graph.code for graph in plan.graphs)
    found = import_plan(saved(entry + code.replace("\n", "\n\t") for code in codes))
    assert shape(found) == shape(plan)


OLD = """\
from ctypes import c_void_p, c_long
cpp_fused__to_copy_native_layer_norm_0 = async_compile.cpp_pybinding(['float*', 'double*'], '''
extern "C" void kernel() {}
''')
def call(args):
    assert_size_stride(arg0_1, (4, 8), (8, 1))
    buf0 = empty_strided_cpu((4, 8), (8, 1), torch.float64)
    cpp_fused__to_copy_native_layer_norm_0(arg0_1, buf0)
    buf1_work = dist.all_reduce(buf0, async_op=True, group=buf1_pg)
    buf0 = _wait_tensor(buf0)
    launch_rockets(buf0)
    return (buf0, )
"""


def test_cpu_kernels_and_older_collectives_are_read_and_the_rest_is_said():
    plan = import_plan(saved([OLD]))
    assert [(x.kind, x.ops, x.bytes) for x in plan.launches] == [
        ("cpp", ["_to_copy", "native_layer_norm"], 32 * 12),
        ("collective", ["all_reduce"], 0),
    ]
    assert "not understood: launch_rockets" in plan.notes[-1]
    assert import_plan(saved(["    cpp_fused_add_0(arg0_1, buf0)"])).kernel_count == 1


def test_op_names_keep_their_underscores():
    name = "triton_per_fused__log_softmax__to_copy_add_native_layer_norm_backward_wait_tensor_12"
    ops = ["_log_softmax", "_to_copy", "add", "native_layer_norm_backward", "wait_tensor"]
    assert ops_in(name) == ops


def test_ordinary_lines_cost_no_memory(seam):
    def peak(lines):
        log = saved([*(f"step {at}: loss 3.2" for at in range(lines)), *logged(seam)])
        tracemalloc.start()
        import_plan(log)
        used = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return used

    peak(1)
    assert peak(100_000) < peak(1) + 100_000


def test_plans_through_pipes_and_under_any_name():
    fused().save("fused.json")
    Path("split.txt").write_text(json.dumps(split().to_json(), sort_keys=True))
    command = f"{sys.executable} -m fusecheck diff <(cat fused.json) <(cat split.txt)"
    done = subprocess.run(["bash", "-c", command], capture_output=True, text=True)
    assert (done.returncode, "a regression" in done.stdout) == (1, True)
    assert cli.main(["diff", "fused.json", "split.txt"]) == 1


def test_a_damaged_plan_is_told_in_the_users_terms(monkeypatch, capsys):
    data = split().to_json()
    del data["ranks"][0]["graphs"][0]["launches"][1]["bytes"]
    Path("plan.json").write_text(json.dumps(data))
    assert cli.main(["diff", "plan.json", "plan.json"]) == 2
    assert "launch 2 of graph 1 of captured rank 1 lacks 'bytes'" in capsys.readouterr().err
    monkeypatch.setattr(plan_module, "SIZE_LIMIT", 100)
    with pytest.raises(UsageError, match="over the limit"):
        Plan.load("plan.json")


def test_a_crash_is_no_verdict(monkeypatch, capsys):
    fused().save("plan.json")
    monkeypatch.setattr("fusecheck.cli.diff.diff", lambda *plans: 1 / 0)
    assert cli.main(["diff", "plan.json", "plan.json"]) == 3
    assert "a fault in fusecheck" in capsys.readouterr().err
