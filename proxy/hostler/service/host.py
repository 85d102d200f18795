"""A running Hostler's duties to its machine: it notifies systemd, and keeps a busy Mac awake."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress

_LONGEST_PING_GAP = 1.0  # in seconds
_PINGS_PER_WATCHDOG_PERIOD = 4

# A Mac is kept awake for this long after the last request, so that each turn of an agent doesn't start a process.
_AWAKE_SECONDS = 2


class Host:
    """The machine and the service manager that Hostler runs under.

    It takes systemd's variables out of the environment. Create it before any worker starts, so that none inherits them.
    """

    def __init__(self) -> None:
        self._notify_address = os.environ.pop("NOTIFY_SOCKET", "")
        if self._notify_address.startswith("@"):
            # systemd writes "@" for the zero byte that begins the address of an abstract socket.
            self._notify_address = "\0" + self._notify_address[1:]

        watchdog_microseconds = os.environ.pop("WATCHDOG_USEC", "")
        os.environ.pop("WATCHDOG_PID", None)
        self._has_watchdog = watchdog_microseconds.isdecimal()
        self._ping_gap = _LONGEST_PING_GAP
        if self._has_watchdog:
            watchdog_seconds = int(watchdog_microseconds) / 1e6
            self._ping_gap = min(watchdog_seconds / _PINGS_PER_WATCHDOG_PERIOD, _LONGEST_PING_GAP)
        self._next_ping_at = float("-inf")

        self._caffeinate_program = shutil.which("caffeinate") if sys.platform == "darwin" else None
        self._caffeinate: subprocess.Popen[bytes] | None = None
        self._last_busy_at = float("-inf")

    def notify(self, message: str) -> None:
        """Sends an sd_notify message to systemd, if systemd is listening. It never blocks or fails."""
        if not self._notify_address:
            return
        with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
            sender.setblocking(False)
            sender.sendto(message.encode(), self._notify_address)

    def tick(self, busy: bool) -> None:
        """Does the periodic work. Call it from the event loop, so that systemd's watchdog notices a stuck loop."""
        now = time.monotonic()
        if busy:
            self._last_busy_at = now
        with suppress(OSError):
            self._keep_awake(wanted=now - self._last_busy_at < _AWAKE_SECONDS)
        if self._has_watchdog and now >= self._next_ping_at:
            self._next_ping_at = now + self._ping_gap
            self.notify("WATCHDOG=1")

    def _keep_awake(self, wanted: bool) -> None:
        """Starts or stops macOS's `caffeinate`, which prevents idle sleep while it runs."""
        if wanted and self._caffeinate_program and not self._caffeinate:
            # With -w it ends when Hostler does, even if Hostler is killed.
            self._caffeinate = subprocess.Popen([self._caffeinate_program, "-i", "-w", str(os.getpid())])
        elif self._caffeinate and not wanted:
            self._caffeinate.kill()
            self._caffeinate.wait()
            self._caffeinate = None
