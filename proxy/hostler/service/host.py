"""What a running Hostler owes its machine: signs of life for systemd, a bounded log, and a Mac kept awake."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from ..config import ConfigError

_MAX_LOG_BYTES = 10 * 2**20
_AWAKE_SECONDS = 2  # after the last request, so that an agent's every turn doesn't start a process


class Host:
    """Make it before any worker starts, so that none inherits systemd's variables."""

    def __init__(self, log_file: Path | None) -> None:
        self._address = os.environ.pop("NOTIFY_SOCKET", "")
        period = os.environ.pop("WATCHDOG_USEC", "")
        os.environ.pop("WATCHDOG_PID", None)
        self._chore_gap = min(int(period) / 4e6, 1) if period.isdecimal() else 1
        self._watched = period.isdecimal()
        self._caffeinate = shutil.which("caffeinate") if sys.platform == "darwin" else None
        self._waker: subprocess.Popen[bytes] | None = None
        self._log_file = log_file
        self._chores_at = self._busy_at = float("-inf")
        try:
            self._open_log()
        except OSError as error:
            raise ConfigError(f"Can't write the log to {log_file}: {error.strerror}.") from None

    def notify(self, message: str) -> None:
        if self._address:
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.setblocking(False)
                sender.sendto(message.encode(), "\0" + self._address[1:] if self._address[0] == "@" else self._address)

    def tick(self, busy: bool) -> None:
        """Call it from the event loop, so that systemd's watchdog sees a loop that is stuck."""
        now = time.monotonic()
        self._busy_at = now if busy else self._busy_at
        with suppress(OSError):
            self._stay_awake(now - self._busy_at < _AWAKE_SECONDS)
            if now >= self._chores_at:
                self._chores_at = now + self._chore_gap
                if self._watched:
                    self.notify("WATCHDOG=1")
                self._rotate_log()

    def _stay_awake(self, wanted: bool) -> None:
        if wanted and self._caffeinate and not self._waker:
            self._waker = subprocess.Popen([self._caffeinate, "-i", "-w", str(os.getpid())])  # -w ends it with Hostler
        elif self._waker and not wanted:
            self._waker.kill()
            self._waker.wait()
            self._waker = None

    def _rotate_log(self) -> None:
        if self._log_file and os.fstat(2).st_size > _MAX_LOG_BYTES:
            with suppress(FileNotFoundError):
                self._log_file.replace(f"{self._log_file}.1")
            self._open_log()

    def _open_log(self) -> None:
        if self._log_file:
            opened = os.open(self._log_file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            os.dup2(opened, 1)
            os.dup2(opened, 2)
            os.close(opened)
