"""`hostler completion`"""

from argparse import Namespace

import shtab

from . import parser


def run(arguments: Namespace) -> None:
    print(shtab.complete(parser(), arguments.shell))
