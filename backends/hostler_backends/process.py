"""Starts a program, keeps the tail of its output, and stops it with all that it started. The caller decides when.

A worker must not outlive Hostler, or it would hold a model's memory for good. If Hostler is killed it can't stop its
workers, and macOS has no signal for a parent's death. So each program gets a *lifeline*: a small shell process that
waits on a pipe whose other end only Hostler holds. However Hostler dies, the kernel closes that end, and the lifeline
wakes up and kills the program's family. When Hostler stops a program itself, it kills the lifeline before it closes
the pipe.

The lifeline is started before the program, so that there is no moment at which the program runs without one.
"""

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

_MAX_LINE_BYTES = 2000
_AFTER_KILL_SECONDS = 1  # how long to wait for killed children to go, and for their output to end
_POLL_SECONDS = 0.01

# The lifeline's arguments are Python ($0), family.py ($1), the family's marker ($2) and a folder to remove ($3).
# It is a shell because a waiting shell takes far less memory than a waiting Python. Its lines, in order:
#   1. Read the program's pid, and then wait for the pipe to close. The pid is empty if Hostler died before sending it.
#   2. Freeze the program's process group, so that it starts nothing new while its children are being looked for.
#   3. Kill the family, which includes processes that have left the group.
#   4. Kill the group, in case Python failed.
#   5. Remove the folder.
_LIFELINE_SCRIPT = """
read pid && read _
[ -z "$pid" ] || kill -s STOP -- "-$pid"
"$0" -P "$1" "$2" "$pid"
[ -z "$pid" ] || kill -s KILL -- "-$pid"
[ -z "$3" ] || rm -rf -- "$3"
"""


class LogTail:
    """The last lines that a program wrote. Each line is also passed to `on_line` as it comes."""

    def __init__(self, on_line: Callable[[str], None] = lambda line: None, length: int = 20) -> None:
        self._on_line = on_line
        self._lines: deque[bytes] = deque(maxlen=length)
        self._unfinished_line = b""

    def write(self, data: bytes) -> None:
        """Takes more of the output. Blank lines are dropped, and long ones are cut."""
        # A progress bar ends its lines with a carriage return alone.
        output = (self._unfinished_line + data).replace(b"\r", b"\n")
        *lines, rest = output.split(b"\n")
        for line in lines:
            if line.strip():
                kept = line[:_MAX_LINE_BYTES]
                self._lines.append(kept)
                self._on_line(kept.decode(errors="replace"))
        self._unfinished_line = rest[:_MAX_LINE_BYTES]

    def last(self, count: int) -> list[str]:
        """The last `count` lines, including one that has not been ended."""
        lines = list(self._lines)
        if self._unfinished_line.strip():
            lines.append(self._unfinished_line)
        return [line.decode(errors="replace") for line in lines[-count:]]


class _Lifeline:
    """The shell that kills a program's family if Hostler dies."""

    def __init__(self, shell: asyncio.subprocess.Process) -> None:
        self._shell = shell

    @classmethod
    async def start(cls, marker: str, scratch: Path | None) -> "_Lifeline":
        arguments = [sys.executable, family.__file__, marker, scratch or ""]
        shell = await asyncio.create_subprocess_exec(
            "/bin/sh",
            "-c",
            _LIFELINE_SCRIPT,
            *arguments,
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # a signal to Hostler's process group must not reach it
        )
        return cls(shell)

    def watch(self, pid: int) -> None:
        """Tells it the pid of the program, once that has been started."""
        assert self._shell.stdin is not None
        self._shell.stdin.write(b"%d\n" % pid)

    async def trigger(self) -> None:
        """Has it kill the family now, and waits until it has."""
        assert self._shell.stdin is not None
        self._shell.stdin.close()
        await self._shell.wait()

    async def cancel(self) -> None:
        """Ends it without letting it act."""
        with suppress(ProcessLookupError):
            self._shell.kill()
        await self._shell.communicate(b"")  # closes the pipe, and waits for the shell to end


class Process(asyncio.SubprocessProtocol):
    """A running program, in a process group of its own whose id is its pid. Make one with `start`."""

    pid: int
    _transport: asyncio.SubprocessTransport

    def __init__(self, log: LogTail, marker: str, lifeline: _Lifeline) -> None:
        self.exited = asyncio.Event()
        self._output_closed = asyncio.Event()
        self._log = log
        self._marker = marker
        self._lifeline = lifeline

    @classmethod
    async def start(
        cls, command: Sequence[str], env: Mapping[str, str], log: LogTail, scratch: Path | None = None
    ) -> "Process":
        """Starts a program, with both its output streams going to `log`.

        `scratch` is a folder for the lifeline to remove if Hostler is killed.
        """
        marker = secrets.token_hex(16)
        lifeline = await _Lifeline.start(marker, scratch)
        try:
            transport, process = await asyncio.get_running_loop().subprocess_exec(
                lambda: cls(log, marker, lifeline),
                *command,
                env={**env, family.MARKER_VARIABLE: marker},
                stdin=subprocess.DEVNULL,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except BaseException:
            await lifeline.cancel()
            raise
        process._transport = transport
        process.pid = transport.get_pid()
        lifeline.watch(process.pid)
        return process

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._log.write(data)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self._output_closed.set()

    def process_exited(self) -> None:
        self.exited.set()

    @property
    def ending(self) -> str:
        """How the program ended, in words that follow its name."""
        code = self._transport.get_returncode() or 0
        if code < 0:
            return f"was killed by signal {-code} ({signal.strsignal(-code)})"
        return f"exited with status {code}"

    @property
    def was_killed(self) -> bool:
        """Whether something else ended it, such as the kernel when memory was short."""
        return self._transport.get_returncode() in (-signal.SIGKILL, -signal.SIGTERM)

    async def stop(self, grace: float) -> None:
        """Ends the program and its family: with SIGTERM, and after `grace` seconds with SIGKILL.

        It returns when they are gone and their last output has been read. Call it also for a program that has exited
        by itself, whose children may still run. It never raises.
        """
        try:
            await self._stop_family(grace)
            await self._lifeline.cancel()
        except Exception:
            # Finding the family takes descriptors and a thread, and Hostler may have none left. The lifeline does.
            await self._lifeline.trigger()
            family.send(signal.SIGKILL, self.pid, [])
            await self.exited.wait()
        self._transport.close()

    async def _stop_family(self, grace: float) -> None:
        running_pid = None if self.exited.is_set() else self.pid
        members = await asyncio.to_thread(family.members, self._marker, running_pid)
        if grace and not self.exited.is_set():
            family.send(signal.SIGTERM, self.pid, members)
            family.send(signal.SIGCONT, self.pid, members)  # a suspended process handles SIGTERM only once it runs
            await self._wait_until_gone(members, grace)
        family.send(signal.SIGKILL, self.pid, members)
        await self.exited.wait()
        await self._wait_until_gone(members, _AFTER_KILL_SECONDS)

    async def _wait_until_gone(self, members: list[psutil.Process], seconds: float) -> None:
        """Waits at most this long for the program, its output and its family to end."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.exited.wait()
                await self._output_closed.wait()
                # Only a process's parent is told when it ends, so the others have to be polled.
                while any(map(family.alive, members)):
                    await asyncio.sleep(_POLL_SECONDS)
