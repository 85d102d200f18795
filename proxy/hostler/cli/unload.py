"""`hostler unload`: asks the running Hostler to stop a model's workers."""

from argparse import Namespace

from ..logs import printable
from .remote import Remote


def run(arguments: Namespace) -> None:
    answer = Remote(arguments).call("POST", "/hostler/unload", {"model": arguments.model}, timeout=None)
    worker_ids = answer["unloaded"]
    if worker_ids:
        print(printable(f"Unloaded {', '.join(worker_ids)}."))
    else:
        print(printable(f"{arguments.model} has no worker to unload."))
