"""Fit the prices of library calls, eager ops, collectives and the host. See docs/costs.md."""

import argparse
import json
import statistics
import zlib
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import optimize, sparse
from scipy.sparse.linalg import lsmr

from fixtures.timed.names import FITTED
from fusecheck.plan.price.demand import CONSTANTS_FILE, SHARPNESS, fitted
from fusecheck.plan.price.playout import play
from fusecheck.plan.price.queue import queue_of
from scripts import published_timings
from scripts.price_samples import NOT_OF_THE_KERNEL, Sample, samples_of
from scripts.timed_steps import Timed, read

_ANY_FAMILY = [0.7, -3.0, 0.1, 0.3, -0.5]
_ASSUMED = {
    "eager": [0.5, -4.0, 0.1, -0.3, -0.5],
    "eager: addresses": [0.2, 0, 0.1, 2.1, 0],
    "eager: addresses and casts": [0.3, 0, 0.1, 2.5, 0],
    "eager: vectors and casts": [0, 0, 0.1, 1.0, 0],
    "eager: transposed": [0.3, 0, 0.6, 2.5, 0],
    "eager: strided": [0.3, 0, 0.6, 2.5, 0],
    "eager: lists": [0.6, 0, 0.15, 0, 0],
    **{f"eager: {x}": [0.7, 0, 0.3, 2.0, 0] for x in ("rows", "columns", "whole", "indices")},
    **{f"eager: channels {x}": [1.0, 0, 0.6, 2.3, 0] for x in ("first", "last")},
    "eager: sorted indices": [3.2, 0, 0.8, 2.5, 0],
    "eager: tensors": [0.7, 0, 0.3, 2.3, 0],
    published_timings.WRITE: [0.9, -4.0, 0.3, 0.3, 0],
    "transfer": [0.7, -3.0, 0.2, 0, 0],
    "convolution": [1.6, -1.5, 0.2, 0.7, -0.5],
    "convolution: channels first": [0.6, 2.0, 0, 0, 0],
    "convolution depthwise": [0, 0, 0.5, 0.8, 0],
    "convolution few channels": [0, 0, 0.5, 2.0, 0],
    "matmul unaligned": [0.3, 0, 0.7, 1.5, 0.7],
    "attention backward": [0.3, 0.3, 0, 0.15, 0.15],
    # The published rows pay for a paged cache, which torch's backends do not have.
    **{
        f"attention {backend}": [-0.8, -0.6, 0, slower, slower]
        for backend, slower in {"cudnn": 0.05, "flex": 0.4, "flash": 0.6, "efficient": 1.4}.items()
    },
    **{f"attention {x}": [0, 0, 0, 0.4, 0.4] for x in ("mask", "dropout")},
    "attention fp32": [0, 0, 0, 1.2, 1.2],
}
"""Where the fit starts: the logarithms of a feature's factors, for the terms of a Demand.

They are not measured. A kind of kernel that no sample has keeps them, and counts as a rough guess.
"""
_PULL, _ROUNDS, _OUTLYING, _LEAST_FACTOR = 0.15, 24, 0.1, 0.015
_NOT_MEASURED = ("collective",)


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
    usual = [_ASSUMED.get(x, [0] * 5 if " " in x else _ANY_FAMILY) for x in names]
    # No fit can tell the launch of the cache's write from that of the attention after it.
    is_known = np.outer([name == published_timings.WRITE for name in names], [1, 0, 0, 0, 0])
    factors = start = np.array(usual, dtype=float)
    for done in range(_ROUNDS):
        parts = terms * np.exp(np.clip(powers @ factors, -20, 20))
        norm = (parts[:, 2:] ** SHARPNESS).sum(1, keepdims=True) ** (1 / SHARPNESS) + 1e-9
        slopes = np.hstack([parts[:, :2], norm * (parts[:, 2:] / norm) ** SHARPNESS])
        times = sums @ slopes.sum(1)
        errors = wanted - np.log(times)
        trust = np.sqrt(weights / np.hypot(1, errors / _OUTLYING))
        jacobian = sparse.diags(trust / times) @ sums
        jacobian = sparse.hstack([jacobian @ sparse.diags(x) @ powers for x in slopes.T])
        sizes = np.linalg.norm(factors - start, axis=1, keepdims=True) + max(0.005, 0.6**done)
        pull = _PULL * np.where(is_family, 0.1, np.where(is_kind, 0.7, 1) * (1 + 1 / sizes) ** 0.5)
        pull = np.broadcast_to(pull + 100 * is_known, factors.shape).T.ravel()
        away = (factors - start).T.ravel()
        system = sparse.vstack([jacobian, sparse.diags(pull), 0.1 * sparse.identity(len(pull))])
        scales = 1 / np.sqrt(np.asarray(system.power(2).sum(0)).ravel())
        goal = np.concatenate([trust * errors, -pull * away, 0 * pull])
        change = scales * lsmr(system.tocsr() @ sparse.diags(scales), goal, maxiter=150)[0]
        factors = factors + 0.8 * np.clip(change.reshape(5, -1).T, -0.6, 0.6)
    return _ASSUMED | {
        name: [round(float(x), 2) + 0 for x in row]
        for name, row, kept in zip(names, factors, is_kind[:, 0], strict=True)
        if kept or name in _ASSUMED or abs(row).max() > _LEAST_FACTOR
    }


def errors_outside(samples: Sequence[Sample]) -> dict[str, float]:
    """For each family, the error that two thirds of the launches stay within, when left out."""
    is_out = {x.group: zlib.crc32(x.group.encode()) % 4 == 0 for x in samples}
    fitted()["features"] = fit_features([x for x in samples if not is_out[x.group]])
    by_family, by_source = dict[str, list[float]](), dict[str, list[float]]()
    for x in (x for x in samples if is_out[x.group] and x.microseconds > 10):
        error = abs(sum(demand.microseconds() for demand in x.demands) / x.microseconds - 1)
        by_family.setdefault(x.demands[0].family, []).append(error)
        by_source.setdefault(x.source, []).append(error)
    for source, found in by_source.items():
        print(f"{source}: {len(found)} left out, median error {statistics.median(found):.1%}")
    return {name: round(float(np.quantile(x, 2 / 3)), 2) for name, x in by_family.items()}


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
    for kind, ranks, size, time in published_timings.collectives(folder):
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


def as_text(constants: dict[str, dict[str, Any]]) -> str:
    """A line for each entry."""
    sections = (
        f'"{name}": {{\n' + ",\n".join(json.dumps({x: y})[1:-1] for x, y in entries.items()) + "\n}"
        for name, entries in constants.items()
    )
    return "{\n" + ",\n".join(sections) + "\n}\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("published", type=Path, help="a folder with the published tables")
    parser.add_argument("--steps", type=Path, help="the folder that time_steps.py has filled")
    options, constants = parser.parse_args(), fitted()
    steps = [*read(options.steps, FITTED)] if options.steps else []
    samples = [sample for timed in steps for sample in samples_of(timed)]
    samples += published_timings.kernels(options.published)
    constants["collectives"] = fit_collectives(options.published)
    constants["errors"] = errors_outside(samples)
    features = fit_features(samples)
    print(
        "beside the kernels:", {x: features[x] for x in features if x.startswith(NOT_OF_THE_KERNEL)}
    )
    constants["features"] = {
        x: features[x] for x in features if not x.startswith(NOT_OF_THE_KERNEL)
    }
    seen = Counter(name for x in samples for demand in x.demands for name in demand.features)
    kinds = (x for x in constants["features"] if ":" not in x and seen[x])
    constants["kernels in the fit"] = {name: seen[name] for name in kinds}
    if whole := [x for x in steps if x.name.count("train") < 2 and "seed" not in x.name]:
        constants["host"] = fit_host(whole)
    order = "errors", "host", "collectives", "kernels in the fit", "features"
    CONSTANTS_FILE.write_text(as_text({name: constants[name] for name in order}))


if __name__ == "__main__":
    main()
