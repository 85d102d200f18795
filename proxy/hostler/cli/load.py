"""`hostler load`"""

from argparse import Namespace

from ..logs import printable
from .remote import Remote


def run(arguments: Namespace) -> None:
    worker = Remote(arguments).call("POST", "/hostler/load", {"model": arguments.model}, timeout=None)["worker"]
    print(printable(f"{worker['id']} is ready."))
