"""Starts a program, keeps the tail of its output, and stops it with all that it started. No policy."""

import asyncio
import secrets
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from . import family

_MAX_LINE = 2000

# Waits on a pipe that only Hostler holds, which needs no parent-death signal. It is told the worker's pid, and the
# pipe closes if Hostler dies. A shell waits cheaply; Python is started only then, for those who left the group.
_LIFELINE = """
read pid && read _
[ -z "$pid" ] || kill -s STOP -- "-$pid"
"$0" -P "$1" "$2" "$pid"
[ -z "$pid" ] || kill -s KILL -- "-$pid"
[ -z "$3" ] || rm -rf -- "$3"
"""


class LogTail:
    """The last lines that a program wrote."""

    def __init__(self, on_line: Callable[[str], None] = lambda line: None, length: int = 20) -> None:
        self._on_line = on_line
        self._lines: deque[bytes] = deque(maxlen=length)
        self._partial = b""

    def write(self, data: bytes) -> None:
        *lines, rest = (self._partial + data).replace(b"\r", b"\n").split(b"\n")
        for line in (line[:_MAX_LINE] for line in lines if line.strip()):
            self._lines.append(line)
            self._on_line(line.decode(errors="replace"))
        self._partial = rest[:_MAX_LINE]

    def last(self, count: int) -> list[str]:
        lines = [*self._lines, self._partial] if self._partial.strip() else list(self._lines)
        return [line.decode(errors="replace") for line in lines[-count:]]


class Process(asyncio.SubprocessProtocol):
    """A program in a process group of its own."""

    pid: int
    _transport: asyncio.SubprocessTransport
    _lifeline: asyncio.subprocess.Process

    def __init__(self, log: LogTail, mark: str) -> None:
        self._log, self._mark = log, mark
        self.exited = asyncio.Event()
        self._output_closed = asyncio.Event()

    @classmethod
    async def start(
        cls, command: Sequence[str], env: Mapping[str, str], log: LogTail, scratch: Path | None = None
    ) -> "Process":
        """`scratch` is a folder to remove if Hostler is killed."""
        mark = secrets.token_hex(16)
        lifeline = await asyncio.create_subprocess_exec(
            *("/bin/sh", "-c", _LIFELINE, sys.executable, family.__file__, mark, scratch or ""),
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            transport, process = await asyncio.get_running_loop().subprocess_exec(
                lambda: cls(log, mark),
                *command,
                env={**env, family.MARK: mark},
                stdin=subprocess.DEVNULL,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except BaseException:
            await _dismiss(lifeline)
            raise
        process._transport, process.pid, process._lifeline = transport, transport.get_pid(), lifeline
        assert lifeline.stdin is not None
        lifeline.stdin.write(b"%d\n" % process.pid)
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
        members = await asyncio.to_thread(family.members, self._mark, None if self.exited.is_set() else self.pid)
        if grace and not self.exited.is_set():
            family.send(signal.SIGTERM, self.pid, members)
            family.send(signal.SIGCONT, self.pid, members)  # a stopped process acts on no other signal
            await self._wait(members, grace)
        family.send(signal.SIGKILL, self.pid, members)
        await self.exited.wait()
        await self._wait(members, 1)
        self._transport.close()
        await _dismiss(self._lifeline)

    async def _wait(self, members: list[psutil.Process], seconds: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.exited.wait()
                await self._output_closed.wait()
                while any(map(family.alive, members)):
                    await asyncio.sleep(0.01)


async def _dismiss(lifeline: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        lifeline.kill()
    await lifeline.communicate(b"")
