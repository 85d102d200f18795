"""`hostler load`: asks the running Hostler to start a model's worker."""

from argparse import Namespace

from ..logs import printable
from .remote import Remote


def run(arguments: Namespace) -> None:
    answer = Remote(arguments).call("POST", "/hostler/load", {"model": arguments.model}, timeout=None)
    worker = answer["worker"]
    if worker["pid"]:
        print(printable(f"{worker['id']} is ready."))
    else:
        print(printable(f"{worker['id']} is on another machine, which loads it when a request needs it."))
