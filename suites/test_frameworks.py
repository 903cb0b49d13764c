"""Unmodified training scripts that use PyPI's libraries, on a described GPU."""

import os
from pathlib import Path

import pytest

from fusecheck import FusecheckError
from fusecheck.program.request import ProgramRequest
from fusecheck.program.run import run_program
from fusecheck.report.terminal import explanation
from suites.targets import is_described

pytest.importorskip("lightning")
pytestmark = pytest.mark.starts_ranks
SCRIPTS = Path(__file__).parents[1] / "fixtures" / "frameworks"


@pytest.fixture
def record(fusion, tmp_path, monkeypatch):
    if not is_described(fusion):
        pytest.skip("concerns what a described GPU stands in for")
    monkeypatch.chdir(tmp_path)

    def record(name, *arguments, **options):
        return fusion.run_program([SCRIPTS / f"with_{name}.py", *arguments], **options)

    return record


def eager_ops(plan):
    return {work.op for work in plan.ranks[0].eager}


@pytest.mark.parametrize("kind", ["ddp", pytest.param("fsdp2", marks=pytest.mark.extended)])
def test_trainer_saves_and_real_checkpoints_survive(record, kind):
    real = [f"out/checkpoint-{step}/model.safetensors" for step in (1, 4)]
    real.append("out/final/model-00001-of-00003.safetensors")
    for file in map(Path, real):
        file.parent.mkdir(parents=True)
        file.write_text("REAL")
    plan = record("trainer", kind, "out", world_size=4)
    assert plan.ranks[0].steps == 2 and plan.step.kernels
    assert ("all_gather_copy_in" in eager_ops(plan)) == (kind == "fsdp2")
    assert "held back: delete out/checkpoint-4" in plan.notes
    files = {str(x): x.read_text() for x in Path().rglob("*") if x.is_file()}
    assert files == dict.fromkeys(real, "REAL")


@pytest.mark.extended
def test_lightning(record):
    plan = record("lightning", world_size=4)
    plan.assert_fused("gelu", "layer_norm", phase="forward")
    assert "held back: create lightning_logs" in plan.notes and not os.listdir()


@pytest.mark.extended
def test_megatron_with_its_distributed_optimiser(record):
    plan = record("megatron", world_size=8, steps=2)
    assert plan.ranks[0].steps == 2 and plan.step.kernels
    assert any("all_gather" in op for op in eager_ops(plan))


@pytest.mark.extended
def test_a_pipeline_starts_the_stages_that_the_last_one_waits_for(h100):
    program = ProgramRequest.of([SCRIPTS / "with_pipeline.py"], "stock", 2)
    plan = run_program(h100, program, world_size=4)
    assert [rank.rank for rank in plan.ranks] == [0, 1, 2, 3]
    for rank in plan.ranks:
        assert {graph.calls for graph in rank.graphs} - {0} == {8}
        assert f"rank {rank.rank}: a step: {rank.totals().launches} launches" in explanation(plan)


@pytest.mark.extended
def test_diffusers_under_max_autotune(record):
    plan = record("diffusers", world_size=4)
    assert [(graph.calls, graph.last_calls) for graph in plan.graphs] == [(1, 4)]
    assert any(note.startswith("nothing was timed") for note in plan.notes)


def test_trackers_send_nothing_even_when_the_program_insists(fusion, record, server, monkeypatch):
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    Path("tracks.py").write_text(
        "import mlflow, wandb\n"
        "wandb.init(mode='online').log({'loss': 1})\n"
        f"mlflow.set_tracking_uri({server.url!r})\n"
        "mlflow.log_metric('loss', 1)\n"
        f"mlflow.MlflowClient({server.url!r}).create_experiment('own client')\n"
    )
    with pytest.raises(FusecheckError, match="nothing was compiled"):
        fusion.run_program(["tracks.py"])
    assert server.methods == [] and os.listdir() == ["tracks.py"]
