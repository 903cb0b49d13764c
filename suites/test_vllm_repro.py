"""From vLLM's own model under async TP to a script for upstream. Needs vLLM, and no GPU."""

from importlib import metadata
from pathlib import Path

import pytest

from fusecheck import cli
from fusecheck.common.releases import release_name
from fusecheck.repro.trials import as_workload

ENGINE = {
    "max_num_batched_tokens": 8192,
    "kv_cache_dtype": "fp8",
    "compilation_config": {
        "use_inductor_graph_partition": True,
        "pass_config": dict.fromkeys(
            ("enable_noop", "enable_sequence_parallelism", "enable_async_tp"), True
        ),
    },
}


@pytest.mark.extended
@pytest.mark.starts_ranks
def test_the_split_norm_becomes_a_short_script(h100, tmp_path):
    try:
        releases = [release_name(metadata.version(name)) for name in ("vllm", "torch")]
    except metadata.PackageNotFoundError:
        pytest.skip("needs vLLM: see docs/vllm.md")
    if releases != ["0.11", "2.9"]:
        pytest.skip("the norm splits under vLLM 0.11 with torch 2.9")
    model, script = Path(__file__).parents[1] / "fixtures/vllm/llama-70b-fp8", tmp_path / "repro.py"
    words = ["fusecheck.integrations.vllm:model", "--target=h100", "--world-size=4"]
    words += [f"--param=path={model}", "--param=layers=2", f"--param=engine={ENGINE}"]
    assert cli.main(["explain", *words, f"--repro={script}"]) == 0
    text = script.read_text()
    assert len(text.splitlines()) < 50 and "vllm" not in text.lower()
    plans = [h100.run(as_workload, params={"text": text}, scheduler=x) for x in ("stock", "fixed")]
    assert [plan.kernel_count for plan in plans] == [2, 1]
    assert "symbolic_size" in {miss.category for miss in plans[0].missed}
