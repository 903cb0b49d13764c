"""`fusecheck explain --repro`, from the command line to a script that shows the same."""

import os
import subprocess
import sys
from contextlib import nullcontext

import pytest

from fusecheck import Plan, cli, runner
from fusecheck.cli import reproducing
from fusecheck.common.releases import release_name
from fusecheck.plan.listing import Listing
from fusecheck.report.misses import fixable_misses
from fusecheck.repro.trials import as_workload
from suites.harness.conftest import ROOT
from suites.harness.sabotage import applied, sabotaged

pytestmark = pytest.mark.starts_ranks

MISSES = f"{ROOT}/fixtures/defects/misses.py:missed_fusion"
MODEL = """
import torch

@torch.library.custom_op("acme::secret_attention", mutates_args=())
def attention(x: torch.Tensor, token: str) -> torch.Tensor:
    return x.clone()

attention.register_fake(lambda x, token: torch.empty_like(x))

def layer(env, tokens=512):
    table = torch.tensor([0.987654] * 255 + [0.123456], device=env.device)
    gain = torch.ones(tokens, device=env.device, requires_grad=True)

    def fn(secret_input, gain):
        x = attention(secret_input.tanh(), "hunter2")
        return (x * table).sum(-1).flip(0).sin(), x * gain.flip(0)[:, None]

    x = torch.randn(tokens, 256, device=env.device)
    torch._dynamo.mark_dynamic(x, 0)
    torch._dynamo.mark_dynamic(gain, 0)
    return fn, (x, gain)

def crashes(env):
    def refuse_erf(graph):
        if any("erf" in str(node.target) for node in graph.nodes):
            raise AssertionError("only this workload's own pass fails")

    import fusecheck
    x = torch.randn(8, 8, device=env.device)
    return fusecheck.Case(lambda x: x.erf(), (x,), passes=[refuse_erf])

def fuses(env):
    return (lambda x: x.sin().cos()), (torch.randn(8, device=env.device),)

def unloadable(env):
    raise OSError("no weights")
"""


@pytest.fixture
def explain(warm_rank, monkeypatch, tmp_path, capsys):
    """Gives the exit status and standard error."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "secret_model.py").write_text(MODEL)
    monkeypatch.setattr(reproducing, "warming_up", lambda runner: nullcontext())

    def run(*words):
        status = cli.main(["explain", "--target=h100", *map(str, words)])
        return status, capsys.readouterr().err

    return run


@pytest.fixture
def script(tmp_path):
    return tmp_path / "repro.py"


def compiled(h100, script, **options):
    return h100.run(as_workload, params={"text": script.read_text()}, **options)


def categories(plan):
    return [entry.miss.category for entry in fixable_misses(plan.graphs)]


def needs_release(h100, release):
    if release_name(h100.run(MISSES).torch) != release:
        pytest.skip(f"stock has this defect on torch {release}")


CAUSES = "limit", "symbolic_size", "flip", "rand_seed", "reshape", "foreach", "template", "async_tp"


@pytest.mark.parametrize("cause", CAUSES)
def test_the_script_shows_the_same_miss(explain, h100, script, cause):
    ranks = 4 if cause == "async_tp" else 1
    words = f"--param=cause={cause}", f"--world-size={ranks}", "--save=plan.json"
    status, said = explain(MISSES, *words, "--repro", script)
    assert status == 0, said
    wanted = categories(Plan.load("plan.json"))[0]
    assert wanted in categories(compiled(h100, script, world_size=ranks))
    text = script.read_text()
    assert len(text.splitlines()) < 50
    assert ("max_fusion_size" in text) == (cause == "limit")
    assert ("mark_dynamic" in text) == (cause == "symbolic_size")


def test_a_saved_plan_gives_each_miss_and_nothing_of_the_users(explain, h100, script, tmp_path):
    assert (
        explain("secret_model.py:layer", "--save=plan.json", "--config=b2b_gemm_pass=True")[0] == 0
    )
    (tmp_path / "secret_model.py").unlink()
    entries = fixable_misses(Plan.load("plan.json").graphs)
    flips = {x.graph.phase: at for at, x in enumerate(entries) if x.miss.category == "flip"}
    for at in (flips["forward"], flips["backward"]):
        assert explain("plan.json", "--repro", script, "--miss", at + 1)[0] == 0
        assert entries[at].miss.category in categories(compiled(h100, script))
        text = script.read_text()
        for private in ("secret", "acme", "hunter2", "0.987", "0.123", tmp_path.name, "b2b_gemm"):
            assert private not in text
        assert "mark_dynamic" in text and "tanh" not in text


def test_a_compile_crash_is_shrunk(explain, h100, script):
    needs_release(h100, "2.11")
    source = f"{ROOT}/fixtures/defects/combos.py:bounded_reductions"
    options = "--config=combo_kernels=True", "--config=benchmark_combo_kernel=False"
    status, said = explain(source, *options, "--repro", script)
    assert status == 1 and "wrote" in said and "rank at fault" in said
    with pytest.raises(runner.RankError, match="Dynamic shape on reduction dimension"):
        compiled(h100, script)
    assert "square" not in script.read_text()


def test_a_wrong_result_is_shrunk_to_a_script_that_fails_by_itself(explain, h100, script):
    needs_release(h100, "2.11")
    source = f"{ROOT}/fixtures/defects/reported.py:replaced_prefix_gradient"
    status, said = explain(source, "--interpret", "--repro", script)
    assert status == 1 and "wrote" in said and "results differ from eager" in said
    with pytest.raises(runner.Mismatch, match="gradient"):
        compiled(h100, script, interpret=True)
    assert compiled(h100, script, interpret=True, scheduler="fixed").matches_eager
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.returncode == 1 and "Tensor-likes are not close" in done.stderr


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["secret_model.py:crashes"], 1, "no graph shows the failure"),
        (["secret_model.py:unloadable"], 1, "failed before any graph was compiled"),
        (["secret_model.py:fuses"], 2, "there is no fixable miss"),
        ([MISSES, "--miss=9"], 2, "there is no miss 9: the plan has 1 fixable miss"),
        ([MISSES, "--miss=0"], 2, "numbered from 1"),
        ([MISSES, "--save=repro.py"], 2, "would overwrite the file of --save"),
        (["repro.py:fuses"], 2, "would overwrite the file of SOURCE"),
    ],
    ids=["not alone", "no graph", "no miss", "too high", "zero", "same file", "source"],
)
def test_without_a_script_the_file_is_left_alone(explain, script, words, status, message):
    script.write_text(MODEL)
    found, said = explain(*words, "--repro", script)
    assert found == status and message in said
    assert script.read_text() == MODEL


def test_miss_needs_repro(explain):
    assert explain(MISSES, "--miss=1") == (
        2,
        "fusecheck: --miss chooses the miss for --repro: add --repro FILE\n",
    )


def test_plans_that_cannot_give_a_script_say_why(explain, h100, script, tmp_path):
    plan = h100.run(MISSES, params={"cause": "flip"})
    (graph,) = plan.graphs

    def said_of(packed):
        graph.listing = packed
        plan.save("plan.json")
        status, said = explain("plan.json", "--repro", script)
        assert status and not script.exists()
        return said

    def with_op(old, new):
        changed = Listing.unpack(original)
        next(x for x in changed.nodes if old in x.op).op = new
        return changed.packed()

    original = graph.listing
    assert "record it again" in said_of("")
    assert "damaged" in said_of(original[:40])
    assert "'torch.load' is no op of torch's" in said_of(with_op("sin", "torch.load"))
    assert "no script was written for the flip miss" in said_of(with_op("rev", "aten.tile.default"))
    (tmp_path / "job.log").write_text(plan.code)
    assert "a log or a profile" in explain("job.log", "--repro", script)[1]


def test_a_fault_that_the_workload_patched_in_gives_no_script(command, project):
    project.makepyfile(
        patched=f"from {sabotaged.__module__} import *\n"
        f"wrong = sabotaged({applied.__name__}(torch.sin, (8, 8)), 'sin', 'cos')"
    )
    result = command("explain", "patched.py:wrong", "--target=h100", "--interpret", "--repro=r.py")
    assert result.ret == 1 and not (project.path / "r.py").exists()
    result.stderr.fnmatch_lines(["*no graph shows the difference*", "*results differ from eager*"])


@pytest.mark.extended
def test_a_programs_script_is_a_program_that_needs_only_torch(command, project):
    project.makepyfile(
        train="""
        import torch
        step = torch.compile(lambda x: x.cos().sum(-1).roll(1).sin())
        step(torch.randn(512, 512, device="cuda"))
        """
    )
    assert command("run", "--target=h100", "--save=plan.json", "train.py").ret == 0
    assert command("explain", "plan.json", "--repro=my repro.py").ret == 0
    again = command("run", "--target=h100", "--save=again.json", "my repro.py")
    assert again.ret == 0 and categories(Plan.load("again.json")) == ["roll"]
    alone = "import runpy, sys; sys.modules['fusecheck'] = None; "
    alone += "runpy.run_path('my repro.py', run_name='__main__')"
    no_gpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    said = subprocess.check_output([sys.executable, "-c", alone], env=no_gpu, text=True)
    assert "kernels on cpu" in said
