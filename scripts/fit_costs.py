"""Fit the cost model to an H100's timings: `python -m scripts.fit_costs FILE... [--write]`.

Each FILE comes from `scripts.corpus`. A fifth of the corpus is kept out of the fit, to judge it.
"""

import argparse
import json
import math
import statistics
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy
from scipy.optimize import least_squares

from fusecheck.bench.results import Row
from fusecheck.costs import model
from fusecheck.costs.device import Device
from fusecheck.costs.work import Work
from fusecheck.targets.description import BUILT_IN, Description
from scripts.corpus import read

JUDGED_FROM = 10.0
"""Microseconds. Shorter kernels are mostly their launch."""
_PULL = 0.6
"""Towards the present constants, for those that the corpus says little about."""


class Sample(NamedTuple):
    work: Work
    microseconds: float


def h100() -> Device:
    return Device.with_properties(
        argparse.Namespace(**Description.load(BUILT_IN["h100"]).properties)
    )


def is_held_out(row: Row) -> bool:
    """By model, so that its training is not fitted while its prefill judges."""
    case = str(row.params["name"]).partition(":")[0] if "name" in row.params else row.label
    return zlib.crc32(case.removesuffix(" backward").encode()) % 5 == 0


def samples(rows: Iterable[Row]) -> list[Sample]:
    """Each distinct kernel once, with the median of its runs."""
    runs: dict[str, list[float]] = {}
    for kernel in (x for row in rows for timing in row.timings.values() for x in timing.profile):
        if kernel.work:
            runs.setdefault(json.dumps(kernel.work), []).append(kernel.microseconds)
    return [Sample(Work(**json.loads(work)), statistics.median(x)) for work, x in runs.items()]


def errors(found: Sequence[Sample], constants: model.Constants) -> list[float]:
    device, long = h100(), (x for x in found if x.microseconds > JUDGED_FROM)
    estimates = ((model.microseconds(x.work, device, constants), x.microseconds) for x in long)
    return sorted(abs(estimate / measured - 1) for estimate, measured in estimates)


def fit(found: Sequence[Sample]) -> dict[str, float]:
    device, present = h100(), model.fitted()
    names = [name for name in present if name != "error"]
    start = numpy.log([present[name] for name in names])
    # Ours count double: they are fewer, and every merge rests on one.
    weights = [
        min(1, x.microseconds / JUDGED_FROM) ** 0.5 * (2 if x.work.kind == "block" else 1)
        for x in found
    ]

    def residuals(logs: numpy.ndarray) -> list[float]:
        constants = dict(zip(names, numpy.exp(logs).tolist(), strict=True))
        ratios = (model.microseconds(x.work, device, constants) / x.microseconds for x in found)
        misfits = (weight * math.log(ratio) for weight, ratio in zip(weights, ratios, strict=True))
        return [*misfits, *(_PULL * (logs - start))]

    best = least_squares(residuals, start, loss="soft_l1", f_scale=0.15, max_nfev=30).x
    return {name: float(f"{math.exp(x):.4g}") for name, x in zip(names, best, strict=True)}


def summary(found: Sequence[float]) -> str:
    close = sum(error <= 0.35 for error in found) / len(found)
    median = statistics.median(found)
    return f"{len(found)} kernels, median error {median:.1%}, {close:.1%} within 35%"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--write", action="store_true", help="fit, and replace the constants")
    options = parser.parse_args()
    rows = [row for file in options.files for row in read(file)]
    inside = samples(row for row in rows if not is_held_out(row))
    known = {repr(sample.work) for sample in inside}
    outside = [x for x in samples(filter(is_held_out, rows)) if repr(x.work) not in known]
    if not all(any(x.microseconds > JUDGED_FROM for x in part) for part in (inside, outside)):
        parser.error("too few kernels were timed: measure more of the corpus")
    constants = dict(model.fitted())
    if options.write:
        constants = fit(inside)
        constants["error"] = round(statistics.median(errors(outside, constants)), 3)
        model.CONSTANTS_FILE.write_text(json.dumps(constants, indent=1) + "\n")
    print(f"in the fit: {summary(errors(inside, constants))}")
    print(f"outside it: {summary(errors(outside, constants))}")


if __name__ == "__main__":
    main()
