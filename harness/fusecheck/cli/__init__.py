"""The `fusecheck` command. Exit status: 0 fine, 1 a failure or a regression, 2 wrong usage."""

import argparse
import io
import sys
from collections.abc import Sequence

from ..errors import FusecheckError, UsageError
from ..report.terminal import printable
from . import diff, explain, fixes, run


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fusecheck", description="See what torch.compile fuses.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (explain, diff, run, fixes):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(command=module.main)
        module.add_arguments(command)
    options = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(options.command(options))
    except FusecheckError as error:
        print(printable(f"fusecheck: {error}"), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        sys.stdout = None
        return 0
    except OSError as error:
        print(f"fusecheck: {error}", file=sys.stderr)
        return 1
