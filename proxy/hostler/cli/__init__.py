"""The `hostler` command.

Each subcommand is a module or a package of the same name, with a `run(arguments)` that may return the exit status.
It is imported only when its subcommand runs, so `serve` does not keep the other subcommands' libraries in memory.
"""

import io
import os
import sys
from argparse import Namespace
from importlib import import_module
from pathlib import Path

from hostler_backends.models.info import ModelError

from ..config import ConfigError
from ..config.variables import read_variables, variables_file
from ..pairing.store import PairingError
from .arguments import parse_arguments, parser

__all__ = ["CommandError", "NotAllowed", "Unreachable", "main", "parser"]

_INTERRUPTED = 130  # the exit status that shells use for Ctrl-C


class CommandError(Exception):
    """An error that ends a command, with a message that names the cause and the fix."""


class NotAllowed(CommandError):
    """The key that a command has sent lacks the right."""


class Unreachable(CommandError):
    """Nothing answered at the address of the Hostler that a command talks to."""


def main() -> None:
    """Runs the subcommand that the command line names, and exits with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model's name may hold characters that the locale can't encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    arguments = parse_arguments(sys.argv[1:])
    # A launched agent gets this, because the service's variables that are added next may be secrets.
    arguments.shell_environment = dict(os.environ)
    try:
        _read_environment(arguments)
        subcommand = import_module(f"{__name__}.{arguments.command}")
        sys.exit(subcommand.run(arguments))
    except (CommandError, ConfigError, ModelError, PairingError) as error:
        sys.exit(f"hostler: {error}")
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)
    except BrokenPipeError:
        # Python flushes standard output when it exits, which would fail again on the closed pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _read_environment(arguments: Namespace) -> None:
    """Adds the variables from an env file to the environment.

    Most commands read the installed service's file, to fill in what the shell lacks. `serve` reads only the file
    that `--env-file` names, because its workers inherit its environment.
    """
    if arguments.command == "serve":
        if arguments.env_file:
            os.environ.update(read_variables(arguments.env_file))
        return
    try:
        service_variables = read_variables(variables_file(Path.home()))
    except ConfigError as error:
        print(f"hostler: {error}", file=sys.stderr)
        return
    for name, value in service_variables.items():
        os.environ.setdefault(name, value)
