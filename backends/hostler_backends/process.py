"""Starts a program, keeps the tail of its output, and stops it with all that it started. No policy."""

import asyncio
import os
import signal
import subprocess
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

_MAX_LINE = 2000

# Waits on a pipe that only Hostler holds. If Hostler dies the pipe closes, and the worker's group is killed.
_LIFELINE = 'read _ || kill -s KILL -- "-$0"'


class LogTail:
    """The last lines that a program wrote."""

    def __init__(self, length: int = 200) -> None:
        self._lines: deque[bytes] = deque(maxlen=length)
        self._partial = b""

    def write(self, data: bytes) -> None:
        *lines, rest = (self._partial + data).replace(b"\r", b"\n").split(b"\n")
        self._lines.extend(line[:_MAX_LINE] for line in lines if line.strip())
        self._partial = rest[:_MAX_LINE]

    def last(self, count: int) -> list[str]:
        lines = [*self._lines, self._partial] if self._partial.strip() else list(self._lines)
        return [line.decode(errors="replace") for line in lines[-count:]]


class Process(asyncio.SubprocessProtocol):
    """A program in a process group of its own."""

    pid: int
    _transport: asyncio.SubprocessTransport
    _lifeline: asyncio.subprocess.Process

    def __init__(self, log: LogTail) -> None:
        self._log = log
        self.exited = asyncio.Event()
        self._output_closed = asyncio.Event()

    @classmethod
    async def start(cls, command: Sequence[str], env: Mapping[str, str], log: LogTail) -> "Process":
        transport, process = await asyncio.get_running_loop().subprocess_exec(
            lambda: cls(log),
            *command,
            env=env,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        process._transport, process.pid = transport, transport.get_pid()
        try:
            process._lifeline = await asyncio.create_subprocess_exec(
                *("/bin/sh", "-c", _LIFELINE, str(process.pid)),
                stdin=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError:
            process._signal(signal.SIGKILL, [])
            transport.close()
            raise
        return process

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._log.write(data)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self._output_closed.set()

    def process_exited(self) -> None:
        self.exited.set()

    @property
    def ending(self) -> str:
        code = self._transport.get_returncode() or 0
        return f"was killed by signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exited with status {code}"

    async def stop(self, grace: float) -> None:
        """Returns when the program and its children are gone, and their last output has been read."""
        family = self._descendants()
        if grace and not self.exited.is_set():
            self._signal(signal.SIGTERM, family)
            self._signal(signal.SIGCONT, family)  # a stopped process acts on no other signal
            await self._wait(family, grace)
        self._signal(signal.SIGKILL, family)
        await self.exited.wait()
        await self._wait(family, 1)
        self._transport.close()
        with suppress(ProcessLookupError):
            self._lifeline.kill()
        await self._lifeline.communicate(b"")

    async def _wait(self, family: list[psutil.Process], seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.exited.wait()
                await self._output_closed.wait()
                while any(map(_alive, family)):
                    await asyncio.sleep(0.01)

    def _descendants(self) -> list[psutil.Process]:
        """A child may have left the group, where a signal to the group would miss it."""
        if not self.exited.is_set():
            with suppress(psutil.Error):
                return psutil.Process(self.pid).children(recursive=True)
        return []

    def _signal(self, number: signal.Signals, family: list[psutil.Process]) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS says EPERM for a group of zombies
            os.killpg(self.pid, number)
        for child in family:
            with suppress(psutil.Error, OSError):
                if os.getpgid(child.pid) != self.pid:
                    child.send_signal(number)


def _alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
