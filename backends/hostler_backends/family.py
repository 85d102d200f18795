"""Finds and signals a program's family: the program and every process that it started.

An engine may be started by a wrapper script, and may start processes of its own. No one way finds them all, so three
are used together:

- The process group holds all that have not left it.
- The tree of children holds those that left the group, for as long as their parents live.
- A marker in the environment, which children inherit, finds those that left the group and lost their parents.

Run as `python family.py MARKER PID`, it kills the family. process.py's lifeline does that, so this file must import
nothing from its package.
"""

import os
import signal
import sys
from contextlib import suppress

import psutil

MARKER_VARIABLE = "HOSTLER_WORKER"


def members(marker: str, pid: int | None) -> list[psutil.Process]:
    """The program, its descendants, and every process with this marker.

    Pass the program's `pid` only while it runs, because afterwards another process may have that number.
    """
    found = set(_with_descendants(pid)) if pid else set()
    for process in psutil.process_iter():
        # psutil 7.2 on macOS now and then raises SystemError here.
        with suppress(psutil.Error, OSError, SystemError):
            if process.environ().get(MARKER_VARIABLE) == marker:
                found.add(process)
    return list(found)


def alive(process: psutil.Process) -> bool:
    """Whether a process still runs. A zombie doesn't."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def cpu_seconds(pid: int) -> float:
    """The CPU time that a process and its descendants have used. The engine may be a child of a wrapper."""
    seconds = 0.0
    for process in _with_descendants(pid):
        with suppress(psutil.Error):
            times = process.cpu_times()
            seconds += times.user + times.system
    return seconds


def send(signal_number: signal.Signals, group: int, family: list[psutil.Process]) -> None:
    """Signals a process group, and those of the family that have left it. No process gets the signal twice."""
    # macOS refuses permission to signal a group that holds only zombies.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal_number)
    for process in family:
        with suppress(psutil.Error, OSError):
            if os.getpgid(process.pid) != group:
                process.send_signal(signal_number)


def _with_descendants(pid: int) -> list[psutil.Process]:
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


def main() -> None:
    marker = sys.argv[1]
    pid = int(sys.argv[2]) if sys.argv[2] else None  # it is empty if Hostler died before it knew the pid
    for member in members(marker, pid):
        with suppress(psutil.Error):
            member.kill()


if __name__ == "__main__":
    main()
