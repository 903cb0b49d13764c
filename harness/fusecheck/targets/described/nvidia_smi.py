"""`nvidia-smi` for a described GPU, which programs call to log or to count their GPUs."""

import argparse
import os
import shlex
import sys
from pathlib import Path

from ..description import Description


def install(folder: Path) -> None:
    """Put the command into `folder`, for the front of a rank's PATH."""
    folder.mkdir()
    script = folder / "nvidia-smi"
    script.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m {__name__} "$@"\n')
    script.chmod(0o700)


def _fields(gpu: Description, index: int) -> dict[str, tuple[object, str]]:
    """Each value with its unit. The GPU is idle."""
    facts = gpu.properties
    memory = facts["total_memory"] >> 20, "MiB"
    uuid = f"GPU-00000000-0000-0000-0000-{index:012}"
    return {
        **dict.fromkeys(("name", "gpu_name"), (gpu.name, "")),
        **dict.fromkeys(("uuid", "gpu_uuid"), (uuid, "")),
        **dict.fromkeys(("memory.total", "memory.free"), memory),
        **dict.fromkeys(("memory.used", "memory.reserved"), (0, "MiB")),
        **dict.fromkeys(("utilization.gpu", "utilization.memory"), (0, "%")),
        **dict.fromkeys(("clocks.max.sm", "clocks.sm"), (facts["clock_rate"] // 1000, "MHz")),
        "clocks.max.memory": (facts["memory_clock_rate"] // 1000, "MHz"),
        "index": (index, ""),
        "count": (_count(), ""),
        "compute_cap": (f"{facts['major']}.{facts['minor']}", ""),
    }


def _count() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def main() -> None:
    parser = argparse.ArgumentParser(prog="nvidia-smi", add_help=False, allow_abbrev=False)
    parser.add_argument("-L", "--list-gpus", action="store_true")
    parser.add_argument("-i", "--id", default="")
    parser.add_argument("--query-gpu")
    parser.add_argument("--query-compute-apps")
    parser.add_argument("--format", default="csv")
    options, _ = parser.parse_known_args()
    gpu = Description.of_this_rank()
    chosen = [int(x) for x in options.id.split(",") if x.isdigit()] or range(_count())
    gpus = [_fields(gpu, index) for index in chosen]
    query = options.query_gpu or options.query_compute_apps
    if not query:
        print("A GPU described by fusecheck, with no driver.\n" * (not options.list_gpus), end="")
        for fields in gpus:
            print(
                "GPU {}: {} (UUID: {})".format(*(fields[x][0] for x in ("index", "name", "uuid")))
            )
        return
    names, unknown = [name.strip() for name in query.split(",")], ("[N/A]", "")
    if "noheader" not in options.format:
        units = (gpus[0].get(name, unknown)[1] for name in names)
        print(
            ", ".join(x + f" [{unit}]" * bool(unit) for x, unit in zip(names, units, strict=True))
        )
    for fields in gpus if options.query_gpu else ():
        cells = (fields.get(name, unknown) for name in names)
        with_units = "nounits" not in options.format
        print(", ".join(f"{value} {unit * with_units}".strip() for value, unit in cells))


if __name__ == "__main__":
    main()
