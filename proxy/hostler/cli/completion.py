"""`hostler completion`"""

from argparse import Namespace

import shtab

from . import parser


def run(arguments: Namespace) -> None:
    top = parser()
    commands = next(action.choices for action in top._actions if isinstance(action.choices, dict))
    for action in (action for command in commands.values() for action in command._actions):
        if action.metavar in ("FILE", "SOURCE"):
            vars(action)["complete"] = shtab.FILE
    print(shtab.complete(top, arguments.shell))
