"""Check the prices of steps against a real H100, on steps that are in no fit."""

import argparse
import statistics
from pathlib import Path

from fixtures.timed.names import HELD_OUT, PAIRS, VARIANTS
from fusecheck.report.diff import diff
from scripts.timed_steps import Timed, read

_DIFFERENT = 0.05


def errors_of(timed: Timed) -> tuple[float, float]:
    step = timed.plan.step
    busy, wall = step.busy_microseconds or 0, step.microseconds or 0
    return busy / timed.busy - 1, wall / timed.wall - 1


def summary(what: str, steps: list[Timed]) -> str:
    cells = [what, str(len(steps))]
    for errors in zip(*map(errors_of, steps), strict=True):
        sizes = [*map(abs, errors)]
        cells += [f"{statistics.median(sizes):.1%}", f"{max(sizes):.1%}"]
        cells.append(str(sum(size > 0.15 for size in sizes)))
    return f"| {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="which time_steps.py has filled")
    steps = {timed.name: timed for timed in read(parser.parse_args().folder, HELD_OUT)}
    for name, timed in steps.items():
        busy, wall = errors_of(timed)
        print(f"{timed.busy:8.0f} us {busy:+6.1%} {timed.wall:8.0f} us {wall:+6.1%}  {name}")
    print("| Steps | Count | Busy: median | Worst | Over 15% | Wall: median | Worst | Over 15% |")
    print(summary("Base", [steps[name] for name in VARIANTS]))
    print(summary("All", [*steps.values()]))
    print(summary("Held up by the host", [x for x in steps.values() if x.wall > 1.25 * x.busy]))
    right = different = 0
    for before, after in ((steps[one], steps[other]) for one, other in PAIRS):
        measured = after.wall / before.wall
        estimated = (after.plan.step.microseconds or 0) / (before.plan.step.microseconds or 1)
        if max(measured, 1 / measured) > 1 + _DIFFERENT:
            is_right = (measured > 1) == (estimated > 1)
            right, different = right + is_right, different + 1
            worst = (f"{x.verdict} {x.rule}" for x in diff(before.plan, after.plan).changes)
            told = next(worst, "no change") + ", the wrong way" * (not is_right)
            print(f"measured {measured:.2f}, estimated {estimated:.2f}, {told}: {after.name}")
    print(f"{right} of the {different} pairs that differ by over 5% have the right direction")


if __name__ == "__main__":
    main()
