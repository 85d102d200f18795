"""`hostler unload`"""

from argparse import Namespace

from ..logs import printable
from .remote import Remote


def run(arguments: Namespace) -> None:
    stopped = Remote(arguments).call("POST", "/hostler/unload", {"model": arguments.model}, timeout=None)["unloaded"]
    print(printable(f"Unloaded {', '.join(stopped)}." if stopped else f"{arguments.model} has no worker to unload."))
