"""`hostler logs`"""

import time
from argparse import Namespace
from urllib.parse import urlencode

from ..logs import printable
from .remote import Remote


def run(arguments: Namespace) -> None:
    remote, after = Remote(arguments), 0
    while True:
        answer = remote.call("GET", f"/hostler/logs?{urlencode({'model': arguments.model or '', 'after': after})}")
        for line in answer["lines"]:
            when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(line["time"]))
            print(when, printable(line["source"]), "\n  ".join(map(printable, line["text"].split("\n"))), flush=True)
        after = answer["last"]
        if not arguments.follow:
            return
        time.sleep(0.3)
