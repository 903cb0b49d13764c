"""vLLM's compile cache, and what a trace holds beside Python's output code."""

import pickle

import pytest

from fixtures.defects import seams
from fusecheck import FusecheckError, UsageError
from fusecheck.outputcode.importer import import_plan
from fusecheck.report.terminal import explanation
from suites.harness.outputcode.test_import import shape

pytestmark = pytest.mark.starts_ranks

HEADER = "V0101 10:00:00.000000 77 torch/_inductor/codecache.py:1] "
AOTI = """\
static inline void call_triton_poi_fused_add_relu_0(
void AOTInductorModel::run_impl(
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(2, sizes, strides, &buf0_handle));
    call_triton_poi_fused_add_relu_0(arg0_1, buf0, 32L, this->device_idx_, stream, kernels);
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_cuda_mm_out(buf1, buf0, arg1_1));
    cpp_fused__softmax_1((const float*)(buf1.data_ptr()));
} // AOTInductorModel::run_impl"""


@pytest.fixture(scope="module")
def captured(h100):
    return h100.run(seams.tensor_parallel)


@pytest.fixture(scope="module")
def code(captured):
    """As `standalone_compile` writes it, after a quoted copy of its kernels and their calls."""
    body = captured.code.partition("# AOT ID")[2].partition("\n")[2]
    return f'r"""\nCompile-time auto-tuning block: \n{body}"""\n{captured.code}'


def artifact(folder, name, content):
    (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def test_the_quoted_kernels_are_no_graph(captured, code, tmp_path):
    assert shape(import_plan(artifact(tmp_path, "c1.py", code.encode()))) == shape(captured)


@pytest.mark.parametrize(
    "name",
    ["backbone/artifact_shape_None_subgraph_0", "model", "backbone/artifact_0/ab/cab.py"],
    ids=["binary", "ahead of time", "unpacked"],
)
def test_a_cache_gives_each_ranks_graphs(captured, code, tmp_path, name):
    nested = pickle.dumps([pickle.dumps({"source_code": code}) for _ in range(2)])
    for folder in ("rank_0_0", "rank_1_0", "rank_0_1", "rank_1_1"):
        artifact(tmp_path / "hash" / folder, name, code.encode() if ".py" in name else nested)
    plan = import_plan(tmp_path)
    assert shape(plan) == shape(captured) and len(plan.ranks) == 4


def test_a_cache_is_never_unpickled_nor_taken_in_part(code, tmp_path):
    runs = f"cos\nmkdir\n(V{tmp_path / 'ran'}\ntR.".encode()
    path = artifact(tmp_path, "one/rank_0_0/model", runs + pickle.dumps(code))
    assert import_plan(tmp_path).kernel_count and not (tmp_path / "ran").exists()
    path.write_bytes(pickle.dumps(code)[:-2000])
    with pytest.raises(FusecheckError, match="model is cut short"):
        import_plan(tmp_path)
    artifact(tmp_path, "two/rank_0_0/model", pickle.dumps(code))
    with pytest.raises(UsageError, match="has 2 caches: name one"):
        import_plan(tmp_path)


def trace(folder, wrapper):
    entries = {
        '{"artifact": {"name": "recompile_reasons"}, "has_payload": "0"}': "0/0: x has grown",
        '{"compilation_metrics": {"pytorch_version": "2.11.0+cu130"}}': "",
        '{"graph_dump": {"name": "inductor_aot_wrapper_code"}, "has_payload": "0"}': wrapper,
    }
    lines = [
        line
        for entry, payload in entries.items()
        for line in (HEADER + entry, *(f"\t{x}" for x in payload.splitlines()))
    ]
    return artifact(folder, "trace.log", "\n".join(lines).encode())


def test_a_trace_of_aotinductor_with_its_version_and_recompiles(tmp_path):
    plan = import_plan(trace(tmp_path, AOTI))
    launches = [(launch.kind, *launch.ops) for launch in plan.launches]
    assert launches == [("pointwise", "add", "relu"), ("extern", "mm"), ("cpp", "_softmax")]
    text = explanation(plan)
    assert "torch 2.11.0+cu130" in text and "recompiled because: 0/0: x has grown" in text
    with pytest.raises(FusecheckError, match="is cut short"):
        import_plan(trace(tmp_path, AOTI.rpartition("\n")[0]))
