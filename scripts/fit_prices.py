"""Fit the prices of library calls, eager ops, collectives and the host. See docs/costs.md."""

import argparse
import csv
import json
import statistics
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy import optimize, sparse
from scipy.sparse.linalg import lsmr

from fixtures.timed.names import FITTED
from fusecheck.costs.machine import H100
from fusecheck.plan.price import eager_ops
from fusecheck.plan.price.demand import CONSTANTS_FILE, SHARPNESS, Demand, fitted
from fusecheck.plan.price.launches import EAGER, GENERATED, demands_of
from fusecheck.plan.price.playout import play
from fusecheck.plan.price.queue import queue_of
from fusecheck.plan.price.sizes import Sized
from fusecheck.plan.price.timeline import Span
from fusecheck.profiler.matching import Measured, match
from scripts.timed_steps import Timed, read

_START = [0.7, -3.0, 0.1, 0.3, -0.5]
"""The logarithms of a family's factors, for the terms of a Demand."""
_PULL, _ROUNDS, _OUTLYING, _LEAST_FACTOR = 0.06, 24, 0.1, 0.015
_NOT_MEASURED = ("collective",)


@dataclass
class Sample:
    demands: list[Demand]
    microseconds: float
    weight: float
    step: str

    @property
    def family(self) -> str:
        return next(iter(self.demands[0].features))


def pairs_of(timed: Timed) -> list[tuple[Span, Measured]]:
    timeline, step = timed.plan.timeline, timed.profile.ranks[0].step
    assert timeline and step
    return [pair for pair in match(timeline.spans, step).pairs if pair[1].has_op]


def samples_of(timed: Timed) -> Iterator[Sample]:
    """A launch counts for more the longer it takes, and in a model for more than in a sweep."""
    times: dict[int, tuple[Span, list[float]]] = {}
    for span, measured in pairs_of(timed):
        if span.price.part != GENERATED:
            times.setdefault(id(span.price), (span, []))[1].append(measured.microseconds)
    for span, found in times.values():
        call = Sized.of(span.launch, {}, {})
        part, demands, guess = demands_of(call, H100)
        if part == EAGER:  # It may have no constants yet.
            demands, guess = eager_ops.demands_of(call, H100), ""
        if "bytes" not in guess:
            time = statistics.median(found)
            weight = (min(time * len(found), 1000) / 100) ** 0.3 * (1 + ("seed" not in timed.name))
            yield Sample(demands, time, weight, timed.name)


def fit_features(samples: Sequence[Sample]) -> dict[str, list[float]]:
    """Robust least squares on logarithms. A pull toward 0 removes the factors that tell little."""
    demands = [(at, demand) for at, sample in enumerate(samples) for demand in sample.demands]
    names = sorted({name for _, demand in demands for name in demand.features})
    columns = {name: at for at, name in enumerate(names)}
    cells = [
        (p, at, columns[x]) for at, (_, d) in enumerate(demands) for x, p in d.features.items()
    ]
    values, *places = zip(*cells, strict=True)
    powers = sparse.csr_matrix((values, places), dtype=float)
    sums = sparse.csr_matrix(
        (np.ones(len(demands)), ([at for at, _ in demands], range(len(demands))))
    )
    terms = np.array([demand.terms for _, demand in demands])
    wanted, weights = (
        np.log([x.microseconds for x in samples]),
        np.array([x.weight for x in samples]),
    )
    is_family = np.array([" " not in name for name in names])[:, None]
    is_kind = np.array([":" not in name for name in names])[:, None]
    factors = is_family * np.array(_START)
    for done in range(_ROUNDS):
        parts = terms * np.exp(np.clip(powers @ factors, -20, 20))
        norm = (parts[:, 2:] ** SHARPNESS).sum(1, keepdims=True) ** (1 / SHARPNESS) + 1e-9
        slopes = np.hstack([parts[:, :2], norm * (parts[:, 2:] / norm) ** SHARPNESS])
        times = sums @ slopes.sum(1)
        errors = wanted - np.log(times)
        trust = np.sqrt(weights / np.hypot(1, errors / _OUTLYING))
        jacobian = sparse.diags(trust / times) @ sums
        jacobian = sparse.hstack([jacobian @ sparse.diags(x) @ powers for x in slopes.T])
        sizes = np.linalg.norm(factors, axis=1, keepdims=True) + max(0.005, 0.6**done)
        pull = _PULL * np.where(is_family, 0.1, np.where(is_kind, 0.7, 1) * (1 + 1 / sizes) ** 0.5)
        pull = np.broadcast_to(pull, factors.shape).T.ravel()
        away = (factors - is_family * np.array(_START)).T.ravel()
        system = sparse.vstack([jacobian, sparse.diags(pull), 0.1 * sparse.identity(len(pull))])
        scales = 1 / np.sqrt(np.asarray(system.power(2).sum(0)).ravel())
        goal = np.concatenate([trust * errors, -pull * away, 0 * pull])
        change = scales * lsmr(system.tocsr() @ sparse.diags(scales), goal, maxiter=150)[0]
        factors = factors + 0.8 * np.clip(change.reshape(5, -1).T, -0.6, 0.6)
    return {
        name: [round(float(x), 2) + 0 for x in row]
        for name, row, kept in zip(names, factors, is_kind[:, 0], strict=True)
        if kept or abs(row).max() > _LEAST_FACTOR
    }


def errors_outside(samples: Sequence[Sample]) -> dict[str, float]:
    """For each family, the error that two thirds of the launches stay within, when left out."""
    is_out = {x.step: zlib.crc32(x.step.encode()) % 4 == 0 for x in samples}
    fitted()["features"] = fit_features([x for x in samples if not is_out[x.step]])
    errors: dict[str, list[float]] = {}
    for x in (x for x in samples if is_out[x.step] and x.microseconds > 10):
        time = sum(demand.microseconds() for demand in x.demands)
        errors.setdefault(x.family, []).append(abs(time / x.microseconds - 1))
    for family, found in errors.items():
        print(f"{family}: {len(found)} left out, median error {statistics.median(found):.1%}")
    return {family: round(float(np.quantile(found, 2 / 3)), 2) for family, found in errors.items()}


def fit_host(steps: Sequence[Timed]) -> dict[str, float]:
    """To the wall times, with each step's launches scaled to the sum that the profiler saw."""
    start = fitted()["host"]
    names = [name for name in start if name not in _NOT_MEASURED]
    pricers = [timed.plan.pricer for timed in steps]
    scales = [timed.busy / (timed.plan.step.busy_microseconds or 1) for timed in steps]

    def constants(logarithms: Any) -> dict[str, float]:
        return start | dict(zip(names, map(float, np.exp(logarithms)), strict=True))

    def errors(logarithms: Any) -> Any:
        found, host = [], constants(logarithms)
        for timed, pricer, scale in zip(steps, pricers, scales, strict=True):
            rank, slowed = timed.plan.ranks[0], {name: x / scale for name, x in host.items()}
            assert rank.step
            (timeline,) = play({0: queue_of(rank, rank.step, pricer.price, slowed)}, slowed)
            found.append(np.log(timeline.microseconds * scale / timed.wall))
        return np.concatenate([found, 0.05 * (logarithms - first)])

    first = np.log([start[name] for name in names])
    found = optimize.least_squares(errors, first, loss="soft_l1", f_scale=0.1, max_nfev=8).x
    return {name: round(x, 2) for name, x in constants(found).items()}


def fit_collectives(folder: Path) -> dict[str, dict[str, list[float]]]:
    """a + b sqrt(bytes) + c bytes, on every other size. The rest gives the error."""
    points: dict[tuple[str, str], dict[float, list[float]]] = {}
    for kind, ranks, size, time in _published(folder):
        points.setdefault((kind, ranks), {}).setdefault(size, []).append(time)
    tables: dict[str, dict[str, list[float]]] = {}
    errors = []
    for (kind, ranks), by_size in sorted(points.items()):
        sizes = np.array(sorted(by_size))
        times = np.array([min(by_size[size]) for size in sizes])
        terms = np.stack([sizes**0, sizes**0.5, sizes], 1) / times[:, None]
        found = optimize.nnls(terms[::2], np.ones(len(terms[::2])))[0]
        tables.setdefault(kind, {})[ranks] = [float(f"{x:.4g}") for x in found]
        left_out = ((x, time) for x in sizes[1::2] for time in by_size[x])
        errors += [abs(found @ (1, x**0.5, x) / time - 1) for x, time in left_out]
    print(f"collectives: {len(errors)} left out, median error {statistics.median(errors):.1%}")
    return tables


def _published(folder: Path) -> Iterator[tuple[str, str, float, float]]:
    for name in ("nccl.csv", "vllm_all_reduce.csv"):
        with open(folder / name, newline="") as file:
            for row in (x for x in csv.DictReader(file) if x.get("backend") != "vllm_eager"):
                kind = "vllm_" * ("backend" in row) + row["op_name"].replace(
                    "alltoall", "all_to_all"
                )
                size = int(row["message_size"]) * (1 if row.get("nccl_dtype") == "int8" else 2)
                yield kind, row["num_gpus"], size, 1000 * float(row["latency"])


def as_text(constants: dict[str, dict[str, Any]]) -> str:
    """A line for each entry."""
    sections = (
        f'"{name}": {{\n' + ",\n".join(json.dumps({x: y})[1:-1] for x, y in entries.items()) + "\n}"
        for name, entries in constants.items()
    )
    return "{\n" + ",\n".join(sections) + "\n}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=Path, help="the folder that time_steps.py has filled")
    parser.add_argument("--collectives", type=Path, help="a folder with the published tables")
    options, constants = parser.parse_args(), fitted()
    if options.collectives:
        constants["collectives"] = fit_collectives(options.collectives)
    if options.steps:
        steps = [*read(options.steps, FITTED)]
        samples = [sample for timed in steps for sample in samples_of(timed)]
        constants["errors"] |= errors_outside(samples)
        constants["features"] = fit_features(samples)
        constants["host"] = fit_host(
            [x for x in steps if "+" not in x.name and "seed" not in x.name]
        )
    order = "errors", "host", "collectives", "features"
    CONSTANTS_FILE.write_text(as_text({name: constants[name] for name in order}))


if __name__ == "__main__":
    main()
