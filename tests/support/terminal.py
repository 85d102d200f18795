"""Runs a `hostler` command in a pseudo-terminal, as a user at a keyboard would."""

import os
import re
import select
import subprocess
import sys
from contextlib import suppress

from support.harness import stop, wait_until

CTRL_C = "\x03"
CTRL_D = "\x04"
UP = "\x1b[A"
LEFT = "\x1b[D"

# It makes the terminal the command's controlling one, so that Ctrl-C and a hang-up reach its process group.
_LOG_IN = "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY); os.execv(sys.argv[1], sys.argv[1:])"


class Terminal:
    """A running command, and all that it has written to its terminal."""

    def __init__(self, lab, *arguments, stdout=None):
        master, slave = os.openpty()
        self._master = lab.stack.enter_context(os.fdopen(master, "r+b", buffering=0))
        self._received = b""
        self._read_up_to = 0
        command = [sys.executable, "-ISc", _LOG_IN, *lab.program, *map(str, arguments)]
        env = {name: value for name, value in lab.env.items() if name != "NO_COLOR"} | {"TERM": "xterm"}
        streams = {"stdin": slave, "stdout": stdout or slave, "stderr": slave}
        self.process = subprocess.Popen(command, env=env, cwd=lab.folder, start_new_session=True, **streams)
        lab.stack.callback(stop, self.process)
        os.close(slave)

    @property
    def output(self):
        with suppress(OSError):  # Linux raises once the command has closed the terminal.
            while select.select([self._master], [], [], 0)[0] and (data := self._master.read(65536)):
                self._received += data
        return self._received.decode(errors="replace").replace("\r\n", "\n")

    def type(self, keys):
        self._master.write(keys.encode())

    def expect(self, text):
        """Waits for the text, and returns what was written from the last expected text to the end of this one."""
        pattern = re.compile(re.escape(text))
        try:
            found = wait_until(lambda: pattern.search(self.output, self._read_up_to))
        except AssertionError:
            raise AssertionError(f"{text!r} never came after {self.output[self._read_up_to :]!r}") from None
        written = found.string[self._read_up_to : found.end()]
        self._read_up_to = found.end()
        return written

    def hang_up(self):
        self._master.close()

    def exit_status(self):
        def has_ended():
            assert "Traceback" not in self.output, self.output
            return self.process.poll() is not None

        wait_until(has_ended)
        assert "Traceback" not in self.output, self.output
        return self.process.returncode
