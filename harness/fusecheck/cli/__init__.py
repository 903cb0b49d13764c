"""The command. Exit status: 0 fine, 1 a failure or a regression, 2 wrong usage, 3 a crash."""

import argparse
import importlib
import io
import pkgutil
import sys
import traceback
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from ..common import __version__, secrets
from ..common.errors import FusecheckError, UsageError
from ..common.text import printable


def _commands() -> list[ModuleType]:
    """A module of this package is a command if it has `add_arguments` and `main`."""
    names = (found.name for found in pkgutil.iter_modules(__path__))
    modules = (importlib.import_module(f"{__name__}.{name}") for name in names)
    return [module for module in modules if hasattr(module, "add_arguments")]


def main(argv: Sequence[str] | None = None) -> int:
    hidden = secrets.find(sys.argv[1:] if argv is None else argv)

    class Parser(argparse.ArgumentParser):
        def error(self, message: str) -> NoReturn:
            super().error(secrets.hide(message, hidden))

    parser = Parser(prog="fusecheck", description="See what torch.compile fuses.")
    parser.add_argument("--version", action="version", version=f"fusecheck {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _commands():
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(command=module.main)
        module.add_arguments(command)
    options = parser.parse_args(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return int(options.command(options))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        sys.stdout = None
        return int(getattr(options, "status_without_verdict", 0))
    except Exception as error:
        status = _report(error, options, hidden)
        return int(getattr(options, "status_without_verdict", status))


def _report(error: Exception, options: argparse.Namespace, hidden: frozenset[str]) -> int:
    """Tell the user, and return the exit status."""
    if isinstance(error, FusecheckError):
        print(printable(secrets.hide(f"fusecheck: {error}", hidden)), file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    if isinstance(error, OSError):
        print(f"fusecheck: {error}", file=sys.stderr)
        # For `diff`, the status 1 is a verdict.
        return 2 if options.command.__module__.endswith(".diff") else 1
    if isinstance(error, MemoryError):
        print("fusecheck: out of memory", file=sys.stderr)
        return 3
    traceback.print_exception(error)
    print("fusecheck: this is a fault in fusecheck, and no verdict", file=sys.stderr)
    return 3
