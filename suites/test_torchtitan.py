"""torchtitan's own training step keeps its fusions. Needs torchtitan, and no GPU."""

import shlex
from importlib import metadata
from pathlib import Path

import pytest

from fusecheck.common.releases import release_name
from suites.harness.manual import follow_example
from suites.targets import is_described

LLAMA_8B = "--model.name llama3 --model.flavor 8B --training.seq-len 8192"
LAYERS = 32
ASYNC_TP = "--parallelism.enable-async-tensor-parallel"
FLOAT8 = (
    "--model.converters quantize.linear.float8 "
    "--quantize.linear.float8.enable-fsdp-float8-all-gather "
    "--quantize.linear.float8.precompute-float8-dynamic-scale-for-fsdp"
)


@pytest.fixture(params=["stock", "fixed"])
def scheduler(request):
    return request.param


def needs(release):
    """Each release has a command line of its own."""
    found = [release_name(x.version) for x in metadata.distributions(name="torchtitan")]
    if release not in found:
        pytest.skip(f"needs torchtitan {release}: see docs/programs.md")


@pytest.fixture
def folder(monkeypatch, tmp_path):
    # It writes its outputs into the current folder.
    (tmp_path / "inputs").symlink_to(Path(__file__).parents[1] / "fixtures" / "torchtitan")
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def step(fusion, scheduler, folder):
    needs("0.2")

    def step(flags, world_size, tp, batch=1, **options):
        if "8B" in flags and not is_described(fusion):
            pytest.skip("needs eight GPUs' memory")
        command = (
            "-m torchtitan.train --compile.enable --model.hf-assets-path inputs/tokenizer "
            "--training.dataset c4_test --training.dataset-path inputs/text "
            f"--parallelism.tensor-parallel-degree {tp} --training.local-batch-size {batch} {flags}"
        )
        return fusion.run_program(
            shlex.split(command), world_size=world_size, scheduler=scheduler, steps=1, **options
        )

    return step


def calls_of_blocks(plan, phase):
    """How often the graphs that hold a layer run in a step."""
    graphs = (graph for graph in plan.graphs if graph.phase == phase)
    return sum(g.calls for g in graphs if any("silu" in op.names for op in g.dataflow))


def count(plan, name):
    return sum(name in launch.ops[0] for launch in plan.launches)


def test_tensor_parallel(fusion, step):
    plan = step(f"{LLAMA_8B} --training.dtype bfloat16", world_size=8, tp=8)
    assert calls_of_blocks(plan, "forward") == LAYERS
    plan.assert_fused("pow", "rsqrt", phase="forward")
    plan.assert_fused("silu", "mul", phase="forward")
    fusion.assert_golden(plan)


@pytest.mark.parametrize("batch", [1, 2], ids="batch_of_{}".format)
def test_async_tensor_parallel(fusion, step, scheduler, batch):
    plan = step(f"{LLAMA_8B} --training.dtype bfloat16 {ASYNC_TP}", world_size=8, tp=8, batch=batch)
    with fusion.known_defect(
        "async TP fuses no all-gather at a batch of 1",
        releases=["2.11"],
        when=scheduler == "stock" and batch == 1,
    ):
        assert count(plan, "fused_all_gather_matmul") == count(plan, "all_gather") > 0
    if not count(plan, "fused_all_gather_matmul"):
        plan.assert_missed("async_tp")
    fusion.assert_golden(plan)


@pytest.mark.parametrize("flags", ["", f"{ASYNC_TP} {FLOAT8}"], ids=["bf16", "async-float8"])
def test_tensor_parallel_with_fsdp(fusion, step, flags):
    plan = step(f"{LLAMA_8B} {flags}", world_size=8, tp=4)
    assert calls_of_blocks(plan, "forward") == LAYERS
    assert bool(count(plan, "_scaled_mm")) == bool(flags)
    fusion.assert_golden(plan)


@pytest.mark.parametrize("model", ["llama3", "qwen3"])
def test_debug_model(fusion, step, model):
    plan = step(f"--model.name {model} --model.flavor debugmodel", world_size=4, tp=2, batch=2)
    plan.assert_fused("silu", "mul", phase="forward")
    fusion.assert_golden(plan)


def step_of_0_3(fusion, flags="", **options):
    needs("0.3")
    command = (
        "-m torchtitan.train --module llama3 --config llama3_debugmodel "
        "--hf-assets-path inputs/tokenizer --dataloader.dataset-path inputs/text "
        f"--parallelism.tensor-parallel-degree 2 {flags}"
    )
    return fusion.run_program(command.split(), world_size=4, steps=3, **options)


def test_0_3_at_its_defaults(fusion, folder):
    """It compiles attention alone, and replays the rest of the model from a CUDA graph."""
    plan = step_of_0_3(fusion)
    assert not calls_of_blocks(plan, "forward")
    assert any("silu" in launch.ops for launch in plan.ranks[0].launched())
    fusion.assert_golden(plan)


def test_0_3_compiled(fusion, folder, scheduler):
    """Its loss has the first word of each rank's share of the vocabulary as a constant."""
    plan = step_of_0_3(fusion, "--compile.enable", scheduler=scheduler, ranks_may_differ=True)
    assert calls_of_blocks(plan, "forward") == 6
    plan.assert_fused("silu", "mul", phase="forward")
    fusion.assert_golden(plan)


@pytest.mark.starts_ranks
def test_the_manuals_example(folder):
    needs("0.2")
    assert "calls" in follow_example("programs.md", folder)
