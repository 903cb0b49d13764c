"""vLLM's own models keep their fusions under vLLM's own passes. Needs vLLM, and no GPU."""

import re
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import pytest

from fusecheck import Plan, UsageError, cli
from fusecheck.cli.sources import read_plan
from fusecheck.common.releases import release_name
from suites.harness.manual import follow_example
from suites.targets import is_described

MODEL = "fusecheck.integrations.vllm:model"
SAMPLES = Path(__file__).parent / "harness" / "samples"
LAYERS, LARGEST_BATCH, DECODE_BATCH, CONTEXT = 2, 8192, 32, 1024
# Each release's names for sequence parallelism, and for fusing its collectives with the matmuls.
PASSES = {
    "0.11": {
        "sequence": {"enable_noop": True, "enable_sequence_parallelism": True},
        "async": {
            "enable_noop": True,
            "enable_sequence_parallelism": True,
            "enable_async_tp": True,
        },
    },
    "0.26": {
        # With no threshold there is one graph, not one for each side of it.
        "sequence": {"enable_sp": True, "sp_min_token_num": 1, "fuse_allreduce_rms": False},
        "async": {
            "enable_sp": True,
            "sp_min_token_num": 1,
            "fuse_allreduce_rms": False,
            "fuse_gemm_comms": True,
        },
    },
}


class Options(NamedTuple):
    model: str
    form: str
    step: str
    world_size: int

    def __str__(self):
        return "-".join(map(str, self))


FOUNDING_CASE = Options("llama-70b-fp8", "async", "prefill", 4)
CASES = [
    Options("llama-70b-fp8", "plain", "prefill", 4),
    Options("llama-70b-fp8", "plain", "decode", 8),
    Options("llama-70b-fp8", "sequence", "prefill", 8),
    Options("llama-70b", "plain", "prefill", 8),
    Options("llama-70b", "sequence", "decode", 4),
    Options("llama-70b", "async", "prefill", 8),
    Options("qwen3-30b-a3b", "plain", "prefill", 4),
    Options("qwen3-30b-a3b", "plain", "decode", 8),
]
both_schedulers = pytest.mark.parametrize("scheduler", ["stock", "fixed"])


@pytest.fixture
def vllm(fusion, monkeypatch):
    """The installed release."""
    if not is_described(fusion):
        pytest.skip("vLLM's model is only compiled, never run")
    monkeypatch.chdir(Path(__file__).parents[1])
    try:
        return release_name(metadata.version("vllm"))
    except metadata.PackageNotFoundError:
        pytest.skip("needs vLLM: see docs/vllm.md")


def run(fusion, vllm, case, scheduler):
    compilation = {}  # Plain is as vLLM comes: cut at attention, with its default passes.
    if case.form != "plain":
        if vllm not in PASSES:
            pytest.skip(f"vLLM {vllm} has no sequence-parallel pass")
        compilation = {"use_inductor_graph_partition": True, "pass_config": PASSES[vllm][case.form]}
    if case.step == "decode":
        compilation["compile_sizes"] = [DECODE_BATCH]
    engine = {"max_num_batched_tokens": LARGEST_BATCH, "compilation_config": compilation}
    if case.model.endswith("fp8"):
        engine["kv_cache_dtype"] = "fp8"
    tokens = DECODE_BATCH if case.step == "decode" else LARGEST_BATCH
    params = {"path": f"fixtures/vllm/{case.model}", "layers": LAYERS, "tokens": tokens}
    params |= {"context": CONTEXT} if case.step == "decode" else {}
    return fusion.run(
        MODEL, params={**params, "engine": engine}, world_size=case.world_size, scheduler=scheduler
    )


def split_norms(fusion, case, scheduler):
    return fusion.known_defect(
        "vLLM's norms split over `tokens // world_size` rows",
        releases=["2.9"],
        when=scheduler == "stock" and case.form != "plain",
    )


@both_schedulers
def test_async_tp_costs_no_kernel(fusion, vllm, scheduler):
    plan = run(fusion, vllm, FOUNDING_CASE, scheduler)
    plan.assert_collectives_overlapped()
    plan.assert_pass_matched("AsyncTPPass")
    with split_norms(fusion, FOUNDING_CASE, scheduler):
        plan.assert_fused("mean", "clamp")
    with fusion.known_defect(
        "vLLM's rotation and the query's quantisation split over gathered rows",
        releases=["2.9", "2.11"],
        when=scheduler == "stock",
    ):
        assert not [miss.reason for miss in plan.missed if miss.fixable]
        plan.assert_kernel_count(12)  # As without sequence parallelism.
    fusion.assert_golden(plan)


@both_schedulers
@pytest.mark.parametrize("case", CASES, ids=str)
def test_model(fusion, vllm, case, scheduler):
    plan = run(fusion, vllm, case, scheduler)
    if case.form == "async":
        plan.assert_collectives_overlapped()
    if case.model.startswith("llama"):
        last = "clamp" if case.model.endswith("fp8") else "mul"
        plan.assert_fused("silu", last)
        with split_norms(fusion, case, scheduler):
            plan.assert_fused("mean", last)
    if case.step == "decode":
        serving = [graph for graph in plan.graphs if graph.calls]
        assert serving and all(graph.tokens == [32, 32] and graph.cuda_graphs for graph in serving)
    fusion.assert_golden(plan)


def decode(fusion, model, world_size=4, tokens=8, layers=LAYERS, **engine):
    params = {"path": f"fixtures/vllm/{model}", "tokens": tokens, "context": CONTEXT}
    return fusion.run(
        MODEL, params={**params, "layers": layers, "engine": engine}, world_size=world_size
    )


def ops_of(plan):
    return {op for launch in plan.ranks[0].launched() for op in launch.ops}


def test_deepseek_with_expert_parallelism(fusion, vllm):
    plan = decode(fusion, "deepseek-v3", 16, enable_expert_parallel=True, data_parallel_size=2)
    layers = plan.ranks[0].step.serving.layers
    assert [(x.stands_for, x.experts and x.experts.local) for x in layers] == [
        *((2, None), (1, None), (57, 16), (1, 16))
    ]
    assert {len(x.group) for x in plan.launches if x.group} == {8}
    assert 671e9 / 16 < plan.step.peak_bytes < 60e9 and plan.step.fits
    fusion.assert_golden(plan)


def test_lora(fusion, vllm):
    plan = decode(fusion, "llama-70b", enable_lora=True)
    assert {"lora_shrink", "lora_expand"} <= ops_of(plan)
    fusion.assert_golden(plan)


def test_a_multimodal_model_takes_embeddings(fusion, vllm):
    plan = decode(fusion, "gemma-3-27b")
    assert {x.attention.window for x in plan.ranks[0].step.serving.layers} == {0, 1024}
    first = next(graph for graph in plan.graphs if graph.calls and "rsqrt" in graph.code)
    assert not any("embedding" in launch.ops for launch in first.launches)
    fusion.assert_golden(plan)


def test_a_few_layers_are_priced_as_the_whole_model(fusion, vllm):
    """Nothing is compiled, which is quick."""
    engine = {"enforce_eager": True, "hf_overrides": {"num_hidden_layers": 6}, "max_num_seqs": 8}
    cut, whole = (decode(fusion, "llama-70b", 1, layers=x, **engine) for x in (1, None))
    assert len([*cut.ranks[0].launched()]) < len([*whole.ranks[0].launched()]) - 30
    assert cut.step.busy_microseconds == pytest.approx(whole.step.busy_microseconds, rel=0.01)
    assert cut.server.kv_cache_bytes == pytest.approx(whole.server.kv_cache_bytes, rel=0.01)
    assert cut.batch_times() == pytest.approx(whole.batch_times(), rel=0.02)
    assert [*cut.batch_times()] == [1, 2, 4, 8]
    assert any(re.search("argmax|sample", op) for op in ops_of(cut))


def test_speculative_decoding_verifies_its_drafts(fusion, vllm):
    drafts = {"method": "mtp", "num_speculative_tokens": 1}
    smaller = {"hf_overrides": {"n_routed_experts": 8, "n_group": 1, "topk_group": 1}}
    engine = {"speculative_config": drafts, "enforce_eager": True, "max_num_seqs": 4, **smaller}
    plan = decode(fusion, "deepseek-v3", 1, tokens=4, **engine)
    assert plan.ranks[0].step.serving.batch.tokens == 8
    attends = [x for x in plan.ranks[0].launched() if "mla_attention" in x.ops[0]]
    assert len(attends) == len(plan.ranks[0].step.serving.layers) + 1


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"path": "fixtures"}, "there is no config.json in 'fixtures'"),
        ({"layers": 81}, "the model has only 80 layers"),
        ({"engine": {"kv_cache_type": "fp8"}}, "did you mean 'kv_cache_dtype'"),
        ({"engine": {"tensor_parallel_size": 2}}, "tensor_parallel_size must be 4 here"),
        ({"engine": {"max_num_batched_tokens": 64}}, "8192 tokens are more than"),
        ({"engine": {"dtype": "bf61"}}, "vLLM refuses"),
        ({"engine": {"pipeline_parallel_size": 2}}, "cannot honour the engine argument pipeline"),
        ({"engine": {"data_parallel_size": 3}}, "must divide the world size 4"),
        ({"tokens": 8, "context": 8192}, "leaves no room in max_model_len"),
    ],
    ids=["folder", "layers", "name", "world size", "tokens", "value", "stages", "dp", "context"],
)
def test_wrong_arguments_are_named(fusion, vllm, params, message):
    with pytest.raises(UsageError, match=message):
        fusion.run(MODEL, params={"path": "fixtures/vllm/llama-70b", **params}, world_size=4)


@pytest.mark.starts_ranks
def test_the_manuals_example(vllm, tmp_path):
    (tmp_path / "models").symlink_to(Path("fixtures/vllm").resolve())
    assert "scaled_mm" in follow_example("vllm.md", tmp_path)


def test_the_variable_turns_the_fixes_on_in_vllm(fusion, vllm, monkeypatch):
    monkeypatch.setenv("FUSECHECK_FIXES", "symbolic_rows, cancelled_sizes")
    run(fusion, vllm, FOUNDING_CASE, "stock").assert_kernel_count(12)


@pytest.mark.starts_ranks
def test_the_plugin_changes_vllms_cache_key_and_is_idle_without_the_variable(vllm):
    program = """
import os, sys
from importlib.metadata import entry_points
from vllm.config import VllmConfig

(plugin,) = entry_points(group="vllm.general_plugins", name="fusecheck")
name = "compile_factors" if hasattr(VllmConfig, "compile_factors") else "compute_hash"
setattr(VllmConfig, name, lambda config: {} if name == "compile_factors" else "{}")
for fixes in ("", "all", "memory", ""):
    os.environ["FUSECHECK_FIXES"] = fixes
    plugin.load()()
    key = str(getattr(VllmConfig, name)(None)).replace(" ", "")
    print("key", key, "fusecheck.scheduler" in sys.modules)
"""
    said = subprocess.check_output([sys.executable, "-c", program], text=True)
    rows = [line.split()[1:] for line in said.splitlines() if line.startswith("key ")]
    assert rows[0] == ["{}", "False"] and rows[-1][0] == "{}"
    assert len({key for key, _ in rows}) == 3


@pytest.mark.starts_ranks
def test_a_program_with_vllms_cache(vllm, tmp_path):
    if vllm != "0.11":
        pytest.skip("the program builds vLLM's backend as 0.11 does")
    program = [str(SAMPLES / "programs" / "vllm_cache.py"), str(tmp_path / "cache")]
    starts = ["stock", "all", "all", "stock"]
    said = subprocess.check_output([sys.executable, *program, *starts], text=True)
    assert re.findall(r"compiled (\d), inherited by Ray: (\w+)", said) == [
        *(("1", "False"), ("1", "True"), ("0", "True"), ("0", "False"))
    ]
    assert said.count("fusecheck has turned on: ") == 2
    with pytest.raises(UsageError, match="has 2 caches"):
        read_plan(str(tmp_path / "cache"))
    cached = read_plan(str(tmp_path / "cache" / "rank_0_0"))
    command = ["run", "--no-target", "--save", str(tmp_path / "plan.json"), *program, "stock"]
    assert cli.main(command) == 0
    recorded = Plan.load(tmp_path / "plan.json")
    assert (
        [x.kind for x in cached.launches]
        == [x.kind for x in recorded.launches]
        == ["cpp", "extern"]
    )
