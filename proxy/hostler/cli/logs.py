"""`hostler logs`"""

import time
from argparse import Namespace
from urllib.parse import urlencode

from ..logs import printable
from .remote import Remote


def run(arguments: Namespace) -> None:
    remote, path = Remote(arguments), f"/hostler/logs?{urlencode({'model': arguments.model or ''})}"
    answer = remote.call("GET", path)
    while True:
        for line in answer["lines"]:
            when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(line["time"]))
            print(when, printable(line["source"]), "\n  ".join(map(printable, line["text"].split("\n"))), flush=True)
        if not arguments.follow:
            return
        time.sleep(0.3)
        answer = remote.wait_out(f"{path}&after={answer['last']}")
