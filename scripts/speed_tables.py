"""Measure the tables of docs/speed.md on a GPU: `python -m scripts.speed_tables FOLDER [TABLE]...`.

Writes every table to FOLDER/speed.md, the timings to speed.json, and a plot to speed.png. Each row
is also printed as it is measured.
"""

import argparse
import dataclasses
import json
import statistics
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

from fusecheck.bench.plot import as_picture
from fusecheck.bench.results import Report, Row
from fusecheck.bench.run import run
from fusecheck.bench.table import as_table
from fusecheck.bench.trial import Trial

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
BACKWARD_SHAPES = (
    *((1024, 8192), (2048, 4096), (2048, 8192), (4096, 4096)),
    *((4096, 8192), (8192, 8192), (32768, 768), (32768, 4096)),
)
EVERYDAY = (
    *("rms_norm", "layer_norm", "softmax", "loss", "group_norm", "norm_then_pool"),
    *("norm_then_transpose", "norm_then_gate", "centre_columns", "scale_by_largest"),
)
PLOTTED = ("norm_quant", "silu_quant", "field", "backward")


def trial(workload: str, **params: Any) -> Trial:
    return Trial(str(FIXTURES / workload.replace(":", ".py:")), params)


def backward(rows: int, columns: int, **options: Any) -> Trial:
    plain = trial("defects/norm_backwards:rms_norm", rows=rows, columns=columns)
    return dataclasses.replace(plain, phases=["backward"], **options)


def at_token_counts() -> Iterator[Trial]:
    for n in (1, 16, 64):
        for scales in ("static", "token", 128):
            yield trial("defects/quantisers:add_norm_quant", rows=n, scales=scales)
            yield trial("defects/quantisers:silu_mul_quant", rows=n, scales=scales)
        for name in ("norm_mxfp8", "silu_quant_matmul", "quant_alone", "qk_norm_rope"):
            yield trial(f"defects/quantisers:{name}", rows=n)
        yield trial("defects/quantisers:respelled_quant", rows=n)
        yield trial("defects/quantisers:dynamic_tiles", rows=[max(n, 16)], scales=(8, 128))
        for name in ("rms_norm", "norm_backward", "both_sums", "modulation_table"):
            yield trial(f"defects/norm_backwards:{name}", rows=n)
        yield trial("defects/norm_backwards:keepdim_gain", rows=(1, n))
        yield trial("defects/norm_backwards:shifted_sequence", batch=n, seq=3)
        yield from (trial("corpus/row_reductions:everyday", form=form, rows=n) for form in EVERYDAY)
        yield trial("defects/shards:shard_norm_quant", tokens=[4 * n])
        yield trial("defects/shards:unbacked_norm_quant", tokens=[4 * n])
        yield trial("defects/experts:expert_sum", tokens=[n])
        yield trial("defects/inplace:inplace_norm_layers", tokens=n)
        yield trial("defects/inplace:kv_pool_write", tokens=n)
        for name in ("bert", "distilgpt2", "llama", "qwen3"):
            yield trial(f"models/transformers_models:{name}", layers=1, tokens=n)


def at_default_sizes() -> Iterator[Trial]:
    """But for those of the other tables."""
    for name in ("bert", "distilgpt2", "llama", "qwen3"):
        yield trial(f"models/transformers_models:{name}", layers=1)
    modules = {
        "defects/norm_backwards": "norm_backward shifted_sequence keepdim_gain"
        " modulation_table both_sums",
        "defects/quantisers": "respelled_quant dynamic_tiles",
        "defects/shards": "shard_norm_quant unbacked_norm_quant",
        "defects/experts": "expert_sum",
        "defects/inplace": "inplace_norm_layers inplace_norm_of_views"
        " copy_then_overwrite swap_inputs",
        "defects/combos": "two_dropouts bounded_reductions foreach_step",
        "defects/stale_reads": "copied_slice read_before_foreach permuted_in_place"
        " assembled_argument copy_of_updated_input",
        "defects/misses": "missed_fusion",
        "generators/general_programs": "random_program",
        "generators/random_blocks": "random_blocks",
    }
    for module, names in modules.items():
        yield from (trial(f"{module}:{name}") for name in names.split())
    yield from (trial("corpus/row_reductions:everyday", form=form) for form in EVERYDAY)


TABLES = {
    "norm_quant": [
        trial("defects/quantisers:add_norm_quant", rows=rows, hidden=hidden, scales=scales)
        for scales, rows, hidden in product(
            ("static", "token", 128, 32), (2048, 8192), (4096, 5120, 7168, 8192)
        )
    ],
    "silu_quant": [
        trial("defects/quantisers:silu_mul_quant", hidden=hidden, scales=scales)
        for scales, hidden in product(("token", 128, 32), (3584, 8192, 14336))
    ],
    "field": [
        *(
            trial(f"defects/quantisers:{x}")
            for x in ("norm_mxfp8", "silu_quant_matmul", "qk_norm_rope")
        ),
        *(trial("defects/quantisers:quant_alone", scales=x) for x in (128, (128, 1), (128, 128))),
        trial("defects/shards:unbacked_norm_quant", tokens=[8192]),
    ],
    "norm_tiles": [
        trial("defects/quantisers:add_norm_quant", rows=rows, hidden=4096, scales=scales)
        for rows, scales in product((2048, 16384), ((32, 1), (128, 1), (128, 128)))
    ],
    "backward": [backward(*shape) for shape in BACKWARD_SHAPES],
    "widths": [
        backward(32768, columns, also={"triton.mix_order_reduction": False})
        for columns in (256, 512, 1024, 2048, 4096, 8192, 16384)
    ],
    "harm": [
        dataclasses.replace(case, without=["speed"])
        for case in (*at_default_sizes(), *at_token_counts())
    ],
}


def harm(report: Report) -> str:
    """The worst that the speed fixes do, where they change the code."""
    pairs = [
        (row.label, row.timings["without speed"], row.timings["fixed"])
        for row in report.rows
        if {"without speed", "fixed"} <= row.timings.keys()
    ]
    slower = [(b.median / a.median, label) for label, a, b in pairs if a.code != b.code]
    compiling = [
        (b.compile_seconds / a.compile_seconds, label)
        for label, a, b in pairs
        if a.compile_seconds and b.compile_seconds
    ]
    lines = [f"The speed fixes change the code in {len(slower)} of {len(pairs)} cases."]
    for what, ratios in (("Run time there", slower), ("Compile time in all", compiling)):
        mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
        worst = "; ".join(f"{ratio:.2f} {label}" for ratio, label in sorted(ratios)[:-6:-1])
        lines.append(f"{what}: {mean:.2f} x as a geometric mean. Worst: {worst}.")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=", ".join(TABLES))
    parser.add_argument("--jobs", type=int, default=1, help="compile this many cases at once")
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"no table is called {min(unknown)}")
    options.folder.mkdir(parents=True, exist_ok=True)
    chosen = {name: TABLES[name] for name in options.tables or TABLES}
    trials = [case for cases in chosen.values() for case in cases]
    rows: dict[int, list[Row]] = {}

    def keep(case: Trial, measured: list[Row]) -> None:
        rows[id(case)] = measured
        for row in measured:
            print(json.dumps(dataclasses.asdict(row)), flush=True)

    whole = run(trials, workers=options.jobs, on_trial=keep)
    reports = {
        name: dataclasses.replace(whole, rows=[row for case in cases for row in rows[id(case)]])
        for name, cases in chosen.items()
    }
    timings = {name: report.to_json() for name, report in reports.items()}
    (options.folder / "speed.json").write_text(json.dumps(timings))
    text = [f"## {name}\n\n{as_table(report)}\n" for name, report in reports.items()]
    if "harm" in reports:
        text.append(harm(reports["harm"]))
    (options.folder / "speed.md").write_text("\n".join(text) + "\n")
    plotted = [row for name in PLOTTED if name in reports for row in reports[name].rows]
    if plotted:
        picture = options.folder / "speed.png"
        picture.write_bytes(as_picture(dataclasses.replace(whole, rows=plotted), picture))


if __name__ == "__main__":
    main()
