"""record the GPU at hand, as a target for machines that lack it"""

import argparse
import sys

from ..common.errors import UsageError
from ..common.files import write_atomically
from ..common.text import count
from ..targets.description import BUILT_IN, Description
from ..targets.gpus import find_gpus
from .options import output_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", type=int, default=0, metavar="N", help="among the visible GPUs (default: 0)")
    add("--save", type=output_file, metavar="PATH", help="default: standard output")


def main(options: argparse.Namespace) -> int:
    found = find_gpus()
    if not found.gpus:
        built_in = ", ".join(BUILT_IN)
        raise UsageError(f"no GPU to describe: {found.problem}\nThese are built in: {built_in}")
    if not 0 <= options.device < len(found.gpus):
        raise UsageError(f"no device {options.device}: CUDA sees {count(len(found.gpus), 'GPU')}")
    gpu = found.gpus[options.device]
    if gpu.problem:
        raise UsageError(f"cannot describe the {gpu.name}: {gpu.problem}")
    description = Description(gpu.name, "recorded from the CUDA driver", gpu.properties)
    if options.save:
        write_atomically(options.save, str(description))
        print(f"saved the {gpu.name} as {options.save}", file=sys.stderr)
    else:
        print(description, end="")
    if description.model in BUILT_IN:
        print(_beside_built_in(description), file=sys.stderr)
    return 0


def _beside_built_in(ours: Description) -> str:
    """Say how a description differs from the built-in one, whose golden files it shares."""
    theirs = Description.load(BUILT_IN[ours.model]).properties
    differences = [
        f"\n  {name}: {value} here, {theirs[name]} built in"
        for name, value in ours.properties.items()
        if value != theirs[name]
    ]
    verdict = "differs from" if differences else "has the properties of"
    return f"it {verdict} the built-in target {ours.model}{''.join(differences)}"
