"""Runs a server for the length of a `with` block, on loopback."""

import os
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def running(command: list, is_up, **options):
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = subprocess.Popen(list(map(str, command)), start_new_session=True, **(quiet | options))
    try:
        deadline = time.monotonic() + 120
        while not is_up():
            if process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"{command[0]} did not come up")
            time.sleep(0.02)
        yield process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


_HTTP = httpx.Client(trust_env=False)


def answers(port: int, path: str, **request):
    """A test of whether a server is up. With a body it posts."""

    def test() -> bool:
        with suppress(httpx.TransportError):
            return _HTTP.request(
                "POST" if "json" in request else "GET", f"http://127.0.0.1:{port}{path}", **request
            ).is_success
        return False

    return test
