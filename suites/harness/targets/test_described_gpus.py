"""GPUs as data: the built-in ones, and those that `fusecheck describe` records."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from fixtures.defects.shards import shard_norm_quant
from fusecheck import Runner, UsageError
from fusecheck.cli import main
from fusecheck.targets.description import BUILT_IN, Description

H100 = json.loads(BUILT_IN["h100"].read_text())

# Compiled against NVIDIA's own header, so that it checks our numbers for the attributes.
DRIVER = """
#include <cstring>
#include <cuda.h>
CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int* n) { *n = 2; return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int ordinal) { *device = ordinal; return CUDA_SUCCESS; }
CUresult cuDeviceGetUuid_v2(CUuuid* id, CUdevice d) { memset(id, d, 16); return CUDA_SUCCESS; }
CUresult cuDeviceTotalMem_v2(size_t* n, CUdevice) { *n = 85017493504; return CUDA_SUCCESS; }
CUresult cuDeviceGetName(char* name, int, CUdevice device) {
  strcpy(name, device ? "NVIDIA H100 PCIe" : "NVIDIA H100 80GB HBM3");
  return CUDA_SUCCESS;
}
#define ANSWER(name, value) case CU_DEVICE_ATTRIBUTE_##name: *out = value; return CUDA_SUCCESS;
CUresult cuDeviceGetAttribute(int* out, CUdevice_attribute attribute, CUdevice device) {
  switch (attribute) {
    ANSWER(COMPUTE_CAPABILITY_MAJOR, 9) ANSWER(COMPUTE_CAPABILITY_MINOR, 0)
    ANSWER(MULTIPROCESSOR_COUNT, device ? 114 : 132) ANSWER(WARP_SIZE, 32)
    ANSWER(MAX_REGISTERS_PER_MULTIPROCESSOR, 65536) ANSWER(MAX_THREADS_PER_MULTIPROCESSOR, 2048)
    ANSWER(MAX_THREADS_PER_BLOCK, 1024) ANSWER(L2_CACHE_SIZE, 52428800)
    ANSWER(MAX_SHARED_MEMORY_PER_BLOCK, 49152) ANSWER(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, 232448)
    ANSWER(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, 233472) ANSWER(CLOCK_RATE, 1980000)
    ANSWER(MEMORY_CLOCK_RATE, 2619000) ANSWER(GLOBAL_MEMORY_BUS_WIDTH, 5120)
    ANSWER(INTEGRATED, 0) ANSWER(MULTI_GPU_BOARD, 0)
    default: return CUDA_ERROR_INVALID_VALUE;
  }
}
"""


@pytest.fixture
def two_gpus(tmp_path, monkeypatch):
    headers = Path(find_spec("triton").origin).parent / "backends/nvidia/include"
    build = ["g++", "-xc++", "-", "-shared", "-fPIC", f"-I{headers}", "-olibcuda.so.1"]
    subprocess.run(build, input=DRIVER, text=True, cwd=tmp_path, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))


def test_describe_records_what_the_driver_says(two_gpus, tmp_path, capsys):
    assert main(["describe"]) == 0
    printed, remark = capsys.readouterr()
    assert json.loads(printed)["properties"] == H100["properties"]
    assert "has the properties of the built-in target h100" in remark

    assert main(["describe", "--device=1", f"--save={tmp_path}/pcie.json"]) == 0
    assert "multi_processor_count: 114 here, 132 built in" in capsys.readouterr().err
    assert Description.load(tmp_path / "pcie.json").name == "NVIDIA H100 PCIe"

    assert main(["describe", "--device=2"]) == 2
    assert "CUDA sees 2 GPUs" in capsys.readouterr().err


def test_describe_without_a_gpu_keeps_the_old_file(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    (tmp_path / "gpu.json").write_text("old")
    assert main(["describe", f"--save={tmp_path}/gpu.json"]) == 2
    assert "no GPU to describe" in capsys.readouterr().err
    assert (tmp_path / "gpu.json").read_text() == "old"


@pytest.mark.parametrize("model", ["a100", "b200", "h100", "h200"])
def test_a_built_in_gpu_shares_golden_files_with_its_model(model):
    assert Description.load(BUILT_IN[model]).model == Runner(model).target == model


def changed(**properties):
    return json.dumps({**H100, "properties": {**H100["properties"], **properties}})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read the GPU description"),
        ("", "cannot use .*gpu.json"),
        ("[]", "needs format, name and properties"),
        ('{"format": 1, "workload": "seam"}', "needs format, name and properties"),
        ('{"format": 3}', "upgrade fusecheck"),
        (json.dumps({**H100, "name": "../"}), "does not tell the model"),
        (json.dumps({**H100, "properties": {"major": 9}}), "lacks minor, multi_processor_count"),
        (changed(warp_size="32"), "warp_size must be a whole number"),
        (changed(multi_processor_count=0), "multi_processor_count must be a whole number from 1"),
        (changed(l2_cache_size=1), "did you mean 'L2_cache_size'"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_description_is_refused_with_its_cause(tmp_path, content, message):
    if content is not None:
        (tmp_path / "gpu.json").write_text(content)
    with pytest.raises(UsageError, match=message):
        Runner(str(tmp_path / "gpu.json"))


def test_a_misspelt_target_gets_a_suggestion():
    with pytest.raises(UsageError, match="did you mean 'b200'"):
        Runner("B200")


def attention(env):
    import torch

    query = torch.randn(1, 8, 128, 64, device=env.device, dtype=torch.bfloat16)
    return lambda q: torch.nn.functional.scaled_dot_product_attention(q, q, q), (query,)


@pytest.mark.starts_ranks
def test_a_file_decides_what_the_compiler_sees(tmp_path, monkeypatch):
    a100 = json.loads(BUILT_IN["a100"].read_text())
    a100["properties"]["multi_processor_count"] = 42
    file = tmp_path / "my gpu.json"
    file.write_text(json.dumps(a100, indent=1), encoding="utf-8-sig", newline="\r\n")
    monkeypatch.chdir(tmp_path)
    with Runner("my gpu.json") as runner:
        file.unlink()
        plan = runner.run(shard_norm_quant, params={"hidden": 512})
        assert (plan.target, plan.device) == ("a100", "a100")
        plan.assert_code("CHECK: multi_processor_count=42, cc=80")
        runner.run(attention).assert_code("CHECK: _scaled_dot_product_flash_attention")


def test_a_torch_without_triton_is_told_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(UsageError, match=r"needs Triton.*\[triton\]"):
        Runner("h100").run("fixtures.defects.misses:missed_fusion")
