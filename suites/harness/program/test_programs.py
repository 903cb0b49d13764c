"""Unmodified programs on a described GPU, and on real ranks."""

import re
import shutil
from pathlib import Path

import psutil
import pytest

from fusecheck import FusecheckError, Plan, ProgramFailed, RankError, UsageError
from fusecheck.golden.format import Golden
from fusecheck.golden.reader import ranks_of
from fusecheck.program.request import ProgramRequest
from fusecheck.program.run import run_program
from fusecheck.report.diff import diff
from fusecheck.report.misses import fixable_misses

pytestmark = pytest.mark.starts_ranks
SAMPLES = Path(__file__).parents[1] / "samples" / "programs"


@pytest.fixture
def record(h100, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def record(
        *command, source=None, runner=h100, scheduler="stock", steps=None, config=None, **options
    ):
        if source:
            Path(command[0]).write_text(f"import torch\n{source}")
        return run_program(runner, ProgramRequest.of(command, scheduler, steps, config), **options)

    return record


def calls(plan):
    return [(graph.phase, graph.calls) for graph in plan.graphs]


def collectives(plan):
    return {launch.ops[0] for launch in plan.launches if launch.kind == "collective"}


def test_a_step_counts_each_graph_as_often_as_it_ran(project, command):
    shutil.copy(SAMPLES / "train.py", project.path)
    result = command("run", "--target=h100", "--world-size=8", "--steps=2", "train.py", "fsdp")
    assert (result.ret, result.outlines) == (0, ["step 0: loss 1.000"])
    plan = Plan.load("fusecheck-plan.json")
    assert (plan.target, plan.world_size, [rank.rank for rank in plan.ranks]) == ("h100", 8, [0, 7])
    assert calls(plan) == [("forward", 3), ("backward", 3)]
    assert plan.step.kernels == 3 * plan.kernel_count
    costs = sum(miss.bytes for miss in plan.missed if miss.fixable)
    assert sum(entry.bytes for entry in fixable_misses(plan.graphs)) == 3 * costs > 0
    result.stderr.fnmatch_lines(["read an invented value: train.py:*: print(f*loss.item()*"])

    golden = str(Golden({plan.release: str(plan)}))
    assert golden.startswith("fusecheck golden 5")
    recorded = Golden.parse(golden.encode(), "golden").plans[plan.release]
    assert [graph.calls for graph in ranks_of(recorded)[0].graphs] == [3, 3]
    assert "] all_gather_base" in recorded  # FSDP's, between the blocks.
    oftener = Plan.load("fusecheck-plan.json")
    for rank in oftener.ranks:
        rank.graphs[0].calls = 6
    assert diff(plan, oftener).regressed


def test_ddp_splits_graphs_at_its_buckets(record):
    plan = record(SAMPLES / "train.py", "ddp", world_size=1, steps=1)
    assert [phase for phase, _ in calls(plan)].count("forward") == 2


@pytest.mark.extended
def test_context_parallel_ranks_differ(record):
    plan = record(SAMPLES / "train.py", "cp", world_size=2, steps=1)
    assert "all_to_all_single" in collectives(plan)
    assert not plan.ranks_agree


def test_what_scripts_do_around_their_models(record):
    Path("trained.pt").write_text("a real checkpoint")
    plan = record(SAMPLES / "habits.py", world_size=2)
    assert calls(plan) == [("forward", 4), ("backward", 4)]
    assert plan.ranks[0].steps == 2
    assert "template" in {launch.kind for launch in plan.launches}
    lines = (SAMPLES / "habits.py").read_text().splitlines()
    marked = [line.strip() for line in lines if line.endswith("# invented")]
    assert [line.split(": ", 1)[1] for line in plan.invented] == marked
    assert Path("trained.pt").read_text() == "a real checkpoint"
    assert "held back: change trained.pt" in plan.notes


def test_a_program_is_a_test_with_a_golden_file(project):
    shutil.copy(SAMPLES / "train.py", project.path)
    project.makepyfile(
        test_step="""
        def test_step(fusion):
            plan = fusion.run_program(["train.py", "tp"], world_size=2, steps=1, scheduler="fixed")
            plan.assert_collectives("all_reduce", phase="forward")
            assert plan.scheduler == "fixed"
            fusion.assert_golden(plan)
        """
    )
    project.runpytest_subprocess("--fusion-target=a100", "--update-golden").assert_outcomes(
        passed=1
    )
    (golden,) = project.path.rglob("*.a100.txt")
    assert "forward graph 1, 3 calls:" in golden.read_text()


@pytest.mark.extended
def test_work_that_leaves_the_compiled_function(record):
    source = """
import sys
weight = torch.ones(256, 256, device="cuda")
inside = sys.argv[1] == "inside"
step = torch.compile(lambda x: (x @ weight).relu() if inside else x @ weight)
for _ in range(int(sys.argv[2])):
    y = step(weight)
    y = y if inside else y.relu()
"""
    before, after, longer = (
        record("serve.py", *words, source=source)
        for words in (("inside", "2"), ("outside", "2"), ("outside", "3"))
    )
    change = diff(before, after)
    assert change.regressed
    assert "more work runs in eager: 1x relu" in str(change)
    assert "this line adds relu\n    serve.py:9: y = y if inside else y.relu()" in str(change)
    assert str(after) == str(longer) and "eager      [256 x 256] relu" in str(after)


def test_a_compiled_optimiser_ends_a_step_and_is_part_of_it(record):
    source = """
model = torch.nn.Linear(8, 8).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
forward, step = torch.compile(model), torch.compile(optimizer.step)
while True:
    forward(torch.ones(2, 8).cuda()).sum().backward()
    step()
"""
    plan = record("loop.py", source=source, steps=2, timeout=300)
    assert calls(plan) == [("forward", 1), ("backward", 1), ("inference", 1)]


def test_constants_and_standalone_compile_need_no_driver(record):
    source = """
x = torch.ones(64, device="cuda")
torch.compile(lambda x: x.sin() + x * 0)(x)
def alone(graph, inputs):
    return torch._inductor.standalone_compile(graph, inputs, dynamic_shapes="from_graph")
torch.compile(lambda x: x.cos(), backend=alone)(x)
"""
    plan = record("folds.py", source=source)
    plan.kernels[0].assert_code("CHECK: .sin(")
    plan.kernels[1].assert_code("CHECK: .cos(")


@pytest.mark.parametrize(
    ("source", "line", "way_out"),
    [
        (
            "op = torch.library.custom_op('a::b', lambda x: x + 1, mutates_args=(), "
            "schema='(Tensor x) -> Tensor')\nop(torch.ones(2).cuda())",
            3,
            "torch.library.register_fake",
        ),
        (
            "loss = torch.randn(9).cuda().normal_().sum()\nassert loss.item() < 0.5",
            3,
            "had to invent:.*lost.py:3.*FUSECHECK_DESCRIBED_GPU",
        ),
        ("x = torch.randn(99, device='cuda')\nwhile x.max() > 0.5: pass", 3, "Bound the loop"),
    ],
    ids=["no fake implementation", "branch", "endless loop"],
)
def test_what_cannot_be_described_names_the_line_and_the_way_out(record, source, line, way_out):
    with pytest.raises(RankError) as raised:
        record("lost.py", source=source)
    assert re.search(rf'lost.py(", line |:){line}', str(raised.value))
    assert re.search(way_out, str(raised.value), re.DOTALL)


def test_idioms_of_real_programs(record, monkeypatch):
    monkeypatch.setenv("GROUP_SIZE", "128")
    plan = record(SAMPLES / "idioms.py", world_size=2)
    assert any("all_reduce(rows" in line for line in plan.invented)


@pytest.mark.extended
def test_every_collective_and_module_that_torch_lists(record, capfd):
    record(SAMPLES / "every_op.py", "6")
    lines = capfd.readouterr().out.splitlines()
    assert [line for line in lines if not line.startswith("works:")] == []
    assert {"works: c10d::allreduce_coalesced_ cuda", "works: nn.GRU"} <= set(lines)


def test_the_recompile_limit_fails_a_program_whose_step_still_has_a_plan(record):
    source = """
import torch._inductor.config
torch._inductor.config.max_fusion_size = 64
torch._dynamo.config.suppress_errors = True
torch._dynamo.config.recompile_limit = 1
model = torch.nn.Linear(8, 8).cuda()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
forward = torch.compile(lambda x, name: model(x).sin().sum() * len(name))
for name in ("first", "second"):
    forward(torch.ones(2, 8).cuda(), name).backward()
    optimizer.step()
    assert torch._inductor.config.max_fusion_size == 1
    assert not torch._dynamo.config.automatic_dynamic_local_pgo
"""
    with pytest.raises(ProgramFailed, match="would stop compiling") as raised:
        record("limit.py", source=source, world_size=2, config={"max_fusion_size": 1})
    plan = raised.value.plan
    assert calls(plan) == [("forward", 1), ("backward", 1)] and len(plan.ranks) == 2
    assert "after 1 step" in plan.failure and plan.config == {"max_fusion_size": "1"}


def test_a_crash_in_native_code_names_the_line(record):
    source = "import ctypes\nctypes.string_at(torch.ones(2).cuda().data_ptr(), 8)"
    with pytest.raises(RankError, match=r'(?s)crash.py", line 3.*reads the memory of a GPU'):
        record("crash.py", source=source)


def test_ranks_that_wait_for_each_other_do_not_hang(record):
    source = """
import torch.distributed as dist
dist.init_process_group("nccl")
dist.recv_object_list([None], src=1 - dist.get_rank())
"""
    with pytest.raises(RankError, match="wait for each other"):
        record("stuck.py", source=source, world_size=2)


@pytest.mark.extended
def test_a_program_gets_suggestions(project, command):
    source = """
import torch
torch.compile(lambda x: x.sin().sum(1).cos())(torch.ones(64, 64, device="cuda"))
"""
    project.makepyfile(small=source)
    result = command("run", "--target=h100", "--config=max_fusion_size=1", "--suggest", "small.py")
    result.stderr.fnmatch_lines(["*--config max_fusion_size=1024 removes*"])


def test_real_ranks_meet_without_listening_beyond_loopback(record, cpu):
    source = """
import psutil, torch.distributed as dist
dist.init_process_group("gloo")
total = torch.ones(4, 4)
dist.all_reduce(total)
assert torch.compile(lambda x: x @ x)(total)[0, 0] == 16
listening = [x for x in psutil.Process().net_connections() if x.status == "LISTEN"]
assert all(x.laddr.ip in ("127.0.0.1", "::1") for x in listening), listening
"""
    plan = record("sum.py", source=source, runner=cpu, world_size=2)
    assert (plan.device, [rank.rank for rank in plan.ranks]) == ("cpu", [0, 1])


def test_the_time_limit_ends_all_that_was_started(record):
    Path("hang.py").write_text(
        "import os, subprocess, sys, time\n"
        "if os.environ['RANK'] == '0':\n"
        "    open('child', 'w').write(str(subprocess.Popen(['sleep', '600']).pid))\n"
        "    time.sleep(600)\n"
    )
    with pytest.raises(RankError, match="timed out after 2 s"):
        record("hang.py", timeout=2, allow_writes=["child"])
    child = int(Path("child").read_text())
    psutil.wait_procs([psutil.Process(child)] if psutil.pid_exists(child) else [], 5)
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie"


def test_another_ranks_last_words_are_shown(record):
    Path("quit.py").write_text("import os, sys\nos.environ['RANK'] == '0' or sys.exit('no data')")
    with pytest.raises(RankError, match="exited with status 1\nrank at fault: 3\nno data"):
        record("quit.py", world_size=4)


def test_a_program_that_compiles_nothing_does_not_pass(record):
    Path("idle.py").touch()
    with pytest.raises(FusecheckError, match="nothing was compiled"):
        record("idle.py")


@pytest.mark.parametrize(
    ("command", "steps", "message"),
    [
        ("train.py --lr 1", None, "as a list"),
        (["-m"], None, "give a script"),
        (["absent.py"], None, "there is no script"),
        (["-m", "train"], 0, "whole number from 1"),
    ],
)
def test_wrong_requests(command, steps, message):
    with pytest.raises(UsageError, match=message):
        ProgramRequest.of(command, "stock", steps)


def test_ranks_need_a_target(command):
    result = command("run", "--world-size=4", "-m", "this")
    assert result.ret == 2
    result.stderr.fnmatch_lines(["*need a --target*"])
