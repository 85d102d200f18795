"""Runs the `hostler` command with a Mac's clocks and its service manager: `mac.py FILE ARGUMENTS...`.

On a Mac that sleeps, every process stops, Python's monotonic clocks stop too, and libuv's clock and the wall clock run
on. Stopping the processes gives all of that but for Python's clocks, so those are set back by the time that FILE holds.
"""

import os
import signal
import sys
import time
from pathlib import Path

import psutil


class Mac:
    """Makes a Lab's commands run in this way."""

    def __init__(self, lab):
        self._file = lab.folder / "slept"
        self._file.write_text("0")
        lab.program = [sys.executable, "-P", __file__, self._file]

    def sleep(self, seconds, *pids):
        """Puts these processes to sleep, and wakes them."""
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        try:
            while any(psutil.Process(pid).status() != psutil.STATUS_STOPPED for pid in pids):
                time.sleep(0.01)
            began = time.monotonic_ns()
            time.sleep(seconds)
            slept = int(self._file.read_text()) + time.monotonic_ns() - began
            self._file.write_text(str(slept))
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGCONT)


def main():
    file = Path(sys.argv.pop(1))
    running_ns = time.monotonic_ns

    def awake_ns():
        while True:
            slept = file.read_text()
            now = running_ns()
            if slept and slept == file.read_text():  # Otherwise it fell asleep between the two readings.
                return now - int(slept)

    time.monotonic_ns = awake_ns
    time.monotonic = lambda: awake_ns() / 1e9

    from hostler import cli
    from hostler.service import managers

    managers.NATIVE = "launchd"
    cli.main()


if __name__ == "__main__":
    main()
