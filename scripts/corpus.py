"""Time the corpus on a GPU: `python -m scripts.corpus OUT.jsonl.gz [PART]...`. `--show` reads one.

Each row is written as it is measured. The file is also what `scripts.fit_costs` fits.
"""

import argparse
import dataclasses
import gzip
import json
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from fixtures.corpus import decoding, other_families
from fixtures.corpus.whole_models import HELD_OUT, NAMES
from fusecheck.bench.results import Report, Row
from fusecheck.bench.run import run
from fusecheck.bench.table import kernel_differences
from fusecheck.bench.trial import Trial
from fusecheck.common.files import from_plain_data
from scripts.speed_tables import TABLES, at_token_counts, trial

EVERYDAY = (
    *("bias_gelu", "split_heads", "conv_gelu", "head_norm_rotation", "conv_avg_pool"),
    *("conv_norm_max_pool", "token_loss", "vocabulary_softmax", "embedding_table"),
    *("norm_router_pad", "rope_cache_write", "router_top_k", "float8_layouts"),
    *("pool_gradient", "images_to_channels_last", "bias_norm", "position_bias"),
)
HARD = (
    *("odd_image_bias", "norm_then_pool", "bucketed_bias", "draft_head_two_losses"),
    *("checkpointed_twice", "three_axis_rotary"),
)
VARIANTS: dict[str, list[dict[str, Any]]] = {
    "token_loss": [
        {"vocabulary": 128256},
        *({"form": x} for x in ("capped", "smoothed", "z", "two")),
    ],
    "vocabulary_softmax": [{"rows": 16}, {"rows": 512, "width": 50257}],
    "rope_cache_write": [{"tokens": 16}],
    "router_top_k": [{"experts": 256, "k": 8}, {"tokens": 16}],
    "float8_layouts": [{"per": "row"}],
}
TUNING = {"coordinate_descent_tuning": True, "mode": "max-autotune"}


def _models(names: Sequence[str]) -> list[Trial]:
    return [trial("corpus/whole_models:model", name=name) for name in names]


def _decode_steps(names: Sequence[str]) -> list[Trial]:
    return [trial("corpus/decoding:decode_step", name=name) for name in names]


def _with_compile_times(cases: Sequence[Trial], every: int = 1, turn: int = 0) -> list[Trial]:
    """The schedulers take turns to compile first, and `turn` is the fixed one's."""
    return [
        dataclasses.replace(
            case, empty_caches=at % every == 0, fixed_first=at % (2 * every) == turn
        )
        for at, case in enumerate(cases)
    ]


PARTS = {
    "models": _with_compile_times(_models(NAMES), every=3),
    "held_out": _with_compile_times(_models(HELD_OUT)),
    "tuned": [dataclasses.replace(case, also=TUNING) for case in _models(HELD_OUT)],
    "chains": [trial("corpus/small_networks:chain", seed=seed) for seed in range(40)],
    "further": [trial("corpus/other_families:further_model", name=x) for x in other_families.NAMES],
    "mixed": [trial("corpus/reducing_networks:mixed_chain", seed=seed) for seed in range(120)],
    # Never fit these, or tune a rule on them: they tell how the fixes do on other programs.
    "unseen": [
        trial("corpus/reducing_networks:mixed_chain", seed=seed) for seed in range(360, 480)
    ],
    "everyday": [
        trial(f"corpus/everyday:{name}", **params)
        for name in EVERYDAY
        for params in ({}, *VARIANTS.get(name, ()))
    ],
    "decode": _decode_steps(decoding.NAMES),
    "held_out_decode": _with_compile_times(_decode_steps(decoding.HELD_OUT), turn=1),
    "shards": [
        trial("defects/few_tokens:layer_shard", tokens=tokens, weights=weights)
        for tokens in (1, 16, 64)
        for weights in ("bfloat16", "fp8")
    ],
    "losses": [
        trial("defects/losses:projection_loss", **params)
        for params in ({}, {"form": "z_loss"}, {"hidden": 4096, "vocabulary": 128256})
    ],
    "hard": [
        trial("corpus/hard_pieces:long_softmax", rows=32768),
        *(trial(f"corpus/hard_pieces:{name}") for name in HARD),
    ],
    "seams": [
        dataclasses.replace(case, also={})
        for name, cases in TABLES.items()
        if name != "harm"
        for case in cases
    ],
    "small": [x for x in at_token_counts() if "transformers" not in x.workload][::3],
}


def read(file: Path) -> Iterator[Row]:
    with gzip.open(file, "rt") as lines:
        yield from (from_plain_data(json.loads(line), Row) for line in lines)


def _by_case(rows: list[Row]) -> list[tuple[str, list[Row]]]:
    cases: dict[str, list[Row]] = {}
    for row in rows:
        cases.setdefault(row.label.removesuffix(" backward"), []).append(row)
    return sorted(cases.items())


def steps(rows: list[Row]) -> Iterator[str]:
    """Forward and backward together, as a Markdown table."""
    yield "| Case | Stock | Fixed | Speed | Generated | Worst graph | Memory |"
    yield "|---|--:|--:|--:|--:|--:|--:|"
    speeds: dict[str, list[tuple[float, float]]] = {}
    for label, phases in _by_case(rows):
        if not all({"stock", "fixed"} <= row.timings.keys() for row in phases):
            yield f"| {label} | not timed: {phases[0].problems} | | | | | |"
            continue
        pairs = [(row.timings["stock"], row.timings["fixed"]) for row in phases]
        stock, fixed = (sum(pair[side].median for pair in pairs) for side in (0, 1))
        generated = [sum(pair[side].generated for pair in pairs) or 1 for side in (0, 1)]
        changed = [a.generated / b.generated for a, b in pairs if a.code != b.code and b.generated]
        peaks = [timing.step_peak_bytes or 1 for timing in pairs[0]]
        ratios = stock / fixed, generated[0] / generated[1]
        speeds.setdefault(phases[0].workload, []).append(ratios)
        worst = f"{min(changed):.2f}" if changed else "-"
        times = f"{stock:.0f} | {fixed:.0f} | {ratios[0]:.3f}"
        yield f"| {label} | {times} | {ratios[1]:.2f} | {worst} | {peaks[1] / peaks[0]:.2f} |"
    for workload, found in speeds.items():
        if len(found) > 9:
            whole, own = (statistics.geometric_mean(column) for column in zip(*found, strict=True))
            yield (
                f"{workload}, {len(found)} cases: {whole:.3f} as a geometric mean, "
                f"{min(found)[0]:.3f} at worst; {own:.3f} in generated kernels"
            )


def beside_tuning(rows: list[Row]) -> Iterator[str]:
    """The speed over stock of the fixed scheduler, and of stock with each option of TUNING."""
    names = ["fixed", *(f"{name}={value}" for name, value in TUNING.items())]
    speeds = {
        label: [
            sum(row.timings["stock"].median for row in phases)
            / sum(row.timings[name].median for row in phases)
            for name in names
        ]
        for label, phases in _by_case(rows)
        if all({"stock", *names} <= row.timings.keys() for row in phases)
    }
    if speeds:
        speeds["Mean"] = [*map(statistics.geometric_mean, zip(*speeds.values(), strict=True))]
        yield f"| Case | {' | '.join(names)} |\n|---|{'--:|' * len(names)}"
        for label, ratios in speeds.items():
            yield f"| {label} | {' | '.join(f'{x:.3f}' for x in ratios)} |"


def compile_times(rows: list[Row]) -> Iterator[str]:
    ratios = [
        (fixed.compile_seconds / stock.compile_seconds, row.label)
        for row in rows
        if row.phase == "forward"
        and (stock := row.timings.get("stock"))
        and (fixed := row.timings.get("fixed"))
        and stock.compile_seconds
        and fixed.compile_seconds
    ]
    if ratios:
        mean, (worst, label) = statistics.geometric_mean(x for x, _ in ratios), max(ratios)
        yield (
            f"compile time, {len(ratios)} cases: {mean:.2f} x stock's as a geometric mean, "
            f"{worst:.2f} at worst ({label})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parser.add_argument("--jobs", type=int, default=1, help="compile this many cases at once")
    parser.add_argument("--repeats", type=int, default=20)
    parser.add_argument("--show", action="store_true", help="measure nothing")
    parser.add_argument("--kernels", action="store_true", help="show the kernels that differ")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is called {min(unknown)}")

    def keep(case: Trial, rows: list[Row]) -> None:
        with gzip.open(options.file, "at") as file:
            file.writelines(json.dumps(dataclasses.asdict(row)) + "\n" for row in rows)

    if not options.show:
        if options.file.exists():
            parser.error(f"{options.file} exists: name another file, or pass --show")
        cases = (case for part in options.parts or PARTS for case in PARTS[part])
        trials = [dataclasses.replace(case, timing_only=True) for case in cases]
        run(trials, options.repeats, options.jobs, keep)
    rows = list(read(options.file))
    differences = kernel_differences(Report("", "", options.repeats, rows)) * options.kernels
    print(*steps(rows), *beside_tuning(rows), *compile_times(rows), *differences, sep="\n")


if __name__ == "__main__":
    main()
