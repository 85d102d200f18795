"""Standard output and standard error, written by a thread so that they can never hold up a request.

A write blocks for as long as a pipe is not read, a terminal is paused or a disk hangs. So texts wait in a bounded
queue. Those that find it full, or can't be written, are dropped and counted.
"""

import atexit
import os
import select
from collections import deque
from contextlib import suppress
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from threading import Event, Thread

STDOUT = 1
STDERR = 2

_MAX_WAITING = 10_000
_MAX_FILE_BYTES = 10 * 2**20
_EXIT_SECONDS = 1  # How long the last lines may hold up Hostler's exit.


class Output:
    """The queue and its thread. Nothing is written before `start`."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[int, str]] = deque()  # Each text with its descriptor.
        self._wakeup = Event()
        self._is_closing = False
        self._file: Path | None = None
        # Each of the two counts has one thread that writes to it.
        self._overflowed = 0
        self._failed = 0
        self._reported = 0

    @property
    def dropped_lines(self) -> int:
        return self._overflowed + self._failed

    def start(self, file: Path | None) -> None:
        """Starts the thread. Given a file, it sends both streams there, or raises OSError."""
        _fill_closed_descriptors()
        self._file = file
        self._open_file()
        thread = Thread(target=self._run, name="output", daemon=True)
        thread.start()
        atexit.register(self._close, thread)

    def write(self, descriptor: int, text: str) -> None:
        """Queues a line until the next `flush`."""
        if len(self._waiting) < _MAX_WAITING:
            self._waiting.append((descriptor, text))
        else:
            self._overflowed += 1

    def flush(self) -> None:
        """Has the queued lines written, and doesn't wait for that."""
        if self._waiting:
            self._wakeup.set()

    def _close(self, thread: Thread) -> None:
        self._is_closing = True
        self._wakeup.set()
        thread.join(_EXIT_SECONDS)

    def _run(self) -> None:
        while self._waiting or not self._is_closing:
            self._wakeup.wait(0 if self._is_closing else None)
            self._wakeup.clear()
            taken = [self._waiting.popleft() for _ in range(len(self._waiting))]
            # A full file is rotated before the write, so that these lines are not moved to the old one.
            with suppress(OSError):
                self._rotate_file()
            for descriptor, entries in groupby(taken, itemgetter(0)):
                self._write_lines(descriptor, [text for _, text in entries])
            with suppress(OSError):
                self._report_drops()

    def _write_lines(self, descriptor: int, lines: list[str]) -> None:
        try:
            _write_all(descriptor, "\n".join(lines))
        except OSError:
            self._failed += len(lines)

    def _report_drops(self) -> None:
        dropped = self.dropped_lines
        if dropped > self._reported:
            _write_all(STDERR, f"{dropped - self._reported} lines were dropped, because the log could not be written.")
            self._reported = dropped

    def _rotate_file(self) -> None:
        """Renames a full file to NAME.1, and starts a new one."""
        if self._file and os.fstat(STDERR).st_size > _MAX_FILE_BYTES:
            with suppress(FileNotFoundError):
                self._file.replace(f"{self._file}.1")
            self._open_file()

    def _open_file(self) -> None:
        if self._file:
            descriptor = os.open(self._file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
            os.dup2(descriptor, STDOUT)
            os.dup2(descriptor, STDERR)
            os.close(descriptor)


def _fill_closed_descriptors() -> None:
    """Opens the null device as each closed standard stream. A client's socket would else get its number and the log."""
    while (descriptor := os.open(os.devnull, os.O_RDONLY)) <= STDERR:
        # It is read-only, so that a line which is written to it counts as dropped.
        os.set_inheritable(descriptor, True)
    os.close(descriptor)


def _write_all(descriptor: int, text: str) -> None:
    data = memoryview(f"{text}\n".encode(errors="backslashreplace"))
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            # Another program that shares the pipe or the terminal has made it non-blocking.
            select.select([], [descriptor], [])


output = Output()
