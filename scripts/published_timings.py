"""Reading the H100 timings that NVIDIA publishes with aiconfigurator. See docs/costs.md."""

import csv
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fusecheck.costs.machine import H100
from fusecheck.plan.price import attention, matmuls
from fusecheck.plan.price.demand import Demand
from scripts.price_samples import NOT_OF_THE_KERNEL, Sample

_ROWS_OF_A_TABLE = 2500
_QUANTISING, WRITE = f"{NOT_OF_THE_KERNEL}-quantising", f"{NOT_OF_THE_KERNEL}-write"


def collectives(folder: Path) -> Iterator[tuple[str, str, float, float]]:
    """Each with its kind, its ranks, its bytes and its microseconds."""
    for name in ("nccl.csv", "vllm_all_reduce.csv"):
        with open(folder / name, newline="") as file:
            for row in (x for x in csv.DictReader(file) if x.get("backend") != "vllm_eager"):
                op = row["op_name"].replace("alltoall", "all_to_all")
                size = int(row["message_size"]) * (1 if row.get("nccl_dtype") == "int8" else 2)
                kind = "vllm_" * ("backend" in row) + op
                yield kind, row["num_gpus"], size, 1000 * float(row["latency"])


def kernels(folder: Path) -> Iterator[Sample]:
    for dtype, precision in (("bfloat16", "bf16"), ("fp8", "fp8")):
        for row in _rows(folder / "matmuls.parquet", gemm_dtype=dtype):
            yield _sample(_matmul(row, precision), row, precision, row["n"], row["k"])
    plain = {"kernel_source": "vllm_flash_attn_fa3", "window_size": 0, "kv_cache_dtype": "bfloat16"}
    for way in ("prefill", "decode"):
        for row in _rows(folder / f"{way}_attention.parquet", **plain):
            yield _sample(_attention(row), row, way, row["num_heads"], row["num_key_value_heads"])


def _rows(path: Path, **wanted: object) -> list[dict[str, Any]]:
    import pyarrow.parquet

    filters = [(name, "==", value) for name, value in wanted.items()]
    rows = pyarrow.parquet.read_table(path, filters=filters).to_pylist()
    return random.Random(0).sample(rows, min(len(rows), _ROWS_OF_A_TABLE))


def _sample(demands: list[Demand], row: dict[str, Any], table: str, *shape: int) -> Sample:
    time = 1000 * row["latency"]
    return Sample(demands, time, 0.5 * (min(time, 1000) / 100) ** 0.3, f"{table} {shape}", table)


def _matmul(row: dict[str, Any], precision: str) -> list[Demand]:
    m, n, k = row["m"], row["n"], row["k"]
    moved = (1 if precision == "fp8" else 2) * k * (m + n) + 2 * m * n
    demands = [matmuls.demand(precision, (1, m, n, k), moved, H100)]
    if precision == "fp8":  # These rows include the quantisation of the input, row by row.
        memory, row_time = 5 * m * k / H100.device.bytes_per_microsecond, k / 4000
        demands.append(Demand({_QUANTISING: 1}, memory, m / 1000, row_time))
    return demands


def _attention(row: dict[str, Any]) -> list[Demand]:
    batch, heads, shared = row["batch_size"], row["num_heads"], row["num_key_value_heads"]
    queries, keys, head = row["isl"], row["isl"] + row["step"], row["head_dim"]
    moved = 4 * batch * head * (heads * queries + shared * keys)
    sizes = attention.Attention(batch, heads, shared, queries, keys, head, is_causal=queries > 1)
    # These rows include the write of the new keys and values into the cache.
    written = 8 * batch * queries * shared * head / H100.device.bytes_per_microsecond
    return [
        attention.demand(sizes, moved, H100),
        Demand({WRITE: 1}, written, batch * queries / 1000),
    ]
