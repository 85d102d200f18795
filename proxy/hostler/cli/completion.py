"""`hostler completion`: prints a shell's completion script."""

from argparse import ArgumentParser, Namespace

import shtab

from .arguments import parser


def run(arguments: Namespace) -> None:
    top = parser()
    for command in _subcommands(top):
        for action in command._actions:
            if action.metavar in ("FILE", "SOURCE"):
                # shtab reads this attribute, which argparse does not declare.
                vars(action)["complete"] = shtab.FILE
    print(shtab.complete(top, arguments.shell))


def _subcommands(top: ArgumentParser) -> list[ArgumentParser]:
    """Returns the subcommands' parsers. argparse keeps them in the only action whose `choices` is a dict."""
    by_name = next(action.choices for action in top._actions if isinstance(action.choices, dict))
    return list(by_name.values())
