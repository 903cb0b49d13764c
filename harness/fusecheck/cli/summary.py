"""print changed plans as Markdown, for a pull request"""

import argparse
from pathlib import Path

from ..common import settings
from ..common.errors import UsageError
from ..golden.history import changes_since
from ..golden.markdown import summary
from ..golden.pending import Pending


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--base",
        metavar="REVISION",
        help="what golden files changed since this git revision (default: what awaits review)",
    )


def main(options: argparse.Namespace) -> int:
    here = Path.cwd()
    if options.base is None:
        print(summary(Pending.near(here).read()), end="")
        return 0
    nearby = (folder / "golden" for folder in (here, *here.parents))
    folder = settings.load(here).golden or next(filter(Path.is_dir, nearby), None)
    if folder is None:
        raise UsageError("there is no golden folder here or above")
    print(summary(changes_since(options.base, folder)), end="")
    return 0
