"""A running Hostler's duties to its machine: it notifies systemd, rotates its log, and keeps a busy Mac awake."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from ..config import ConfigError

_STDOUT = 1
_STDERR = 2
_MAX_LOG_BYTES = 10 * 2**20
_UPKEEP_SECONDS = 1.0  # the longest time between two watchdog pings, and between two checks of the log's size
_PINGS_PER_WATCHDOG_PERIOD = 4

# A Mac is kept awake for this long after the last request, so that each turn of an agent doesn't start a process.
_AWAKE_SECONDS = 2


class Host:
    """The machine and the service manager that Hostler runs under.

    It takes systemd's variables out of the environment. Create it before any worker starts, so that none inherits them.
    """

    def __init__(self, log_file: Path | None) -> None:
        self._notify_address = os.environ.pop("NOTIFY_SOCKET", "")
        if self._notify_address.startswith("@"):
            # systemd writes "@" for the zero byte that begins the address of an abstract socket.
            self._notify_address = "\0" + self._notify_address[1:]

        watchdog_microseconds = os.environ.pop("WATCHDOG_USEC", "")
        os.environ.pop("WATCHDOG_PID", None)
        self._has_watchdog = watchdog_microseconds.isdecimal()
        self._upkeep_seconds = _UPKEEP_SECONDS
        if self._has_watchdog:
            watchdog_seconds = int(watchdog_microseconds) / 1e6
            self._upkeep_seconds = min(watchdog_seconds / _PINGS_PER_WATCHDOG_PERIOD, _UPKEEP_SECONDS)
        self._next_upkeep_at = float("-inf")

        self._caffeinate_program = shutil.which("caffeinate") if sys.platform == "darwin" else None
        self._caffeinate: subprocess.Popen[bytes] | None = None
        self._last_busy_at = float("-inf")

        self._log_file = log_file
        try:
            self._open_log()
        except OSError as error:
            raise ConfigError(f"Can't write the log to {log_file}: {error.strerror}.") from None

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
            if now >= self._next_upkeep_at:
                self._next_upkeep_at = now + self._upkeep_seconds
                if self._has_watchdog:
                    self.notify("WATCHDOG=1")
                self._rotate_log()

    def _keep_awake(self, wanted: bool) -> None:
        """Starts or stops macOS's `caffeinate`, which prevents idle sleep while it runs."""
        if wanted and self._caffeinate_program and not self._caffeinate:
            # With -w it ends when Hostler does, even if Hostler is killed.
            self._caffeinate = subprocess.Popen([self._caffeinate_program, "-i", "-w", str(os.getpid())])
        elif self._caffeinate and not wanted:
            self._caffeinate.kill()
            self._caffeinate.wait()
            self._caffeinate = None

    def _rotate_log(self) -> None:
        """Renames a full log to NAME.1, and starts a new one."""
        if self._log_file and os.fstat(_STDERR).st_size > _MAX_LOG_BYTES:
            with suppress(FileNotFoundError):
                self._log_file.replace(f"{self._log_file}.1")
            self._open_log()

    def _open_log(self) -> None:
        """Redirects standard output and standard error to the log file, if there is one."""
        if self._log_file:
            descriptor = os.open(self._log_file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            os.dup2(descriptor, _STDOUT)
            os.dup2(descriptor, _STDERR)
            os.close(descriptor)
