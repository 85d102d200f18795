"""Network namespaces of a test's own, joined by wires that can be slow or cut. Nothing in them can reach anything else.

A wire is a thread that carries frames between two TAP devices, because not every kernel has `netem`. A cut wire drops
frames without a sign, as a lost radio link does.
"""

import ctypes
import fcntl
import os
import select
import shutil
import struct
import subprocess
import sys
import time
from collections import deque
from contextlib import contextmanager, suppress
from threading import Thread

import pytest

_CLONE_NEWNET = 0x40000000
_TUNSETIFF = 0x400454CA
_TAP_WITHOUT_PACKET_INFO = 0x1002


def _call(function, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _current():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


class Namespace:
    """One machine's network. It has no name, and is gone with its last process."""

    def __init__(self, stack):
        if sys.platform != "linux" or not shutil.which("ip"):
            pytest.skip("network namespaces need Linux and iproute2")
        outside = _current()
        try:
            _call("unshare", _CLONE_NEWNET)
            self._descriptor = _current()
            _call("setns", outside, _CLONE_NEWNET)
        except OSError as error:
            pytest.skip(f"a network namespace can't be made here: {error}")
        finally:
            os.close(outside)
        stack.callback(os.close, self._descriptor)
        self.ip("link", "set", "lo", "up")

    @contextmanager
    def entered(self):
        """Puts this thread in it, and so the sockets, processes and threads that it makes meanwhile."""
        outside = _current()
        _call("setns", self._descriptor, _CLONE_NEWNET)
        try:
            yield
        finally:
            _call("setns", outside, _CLONE_NEWNET)
            os.close(outside)

    def ip(self, *words):
        with self.entered():
            subprocess.run(["ip", *words], check=True)

    def plug(self, address):
        """Makes a device with this address, and returns the descriptor of its frames."""
        with self.entered():
            try:
                tap = os.open("/dev/net/tun", os.O_RDWR)
                fcntl.ioctl(tap, _TUNSETIFF, struct.pack("16sH", b"wire", _TAP_WITHOUT_PACKET_INFO))
            except OSError as error:
                pytest.skip(f"a TAP device can't be made here: {error}")
        self.move_to(address)
        self.ip("link", "set", "wire", "up")
        return tap

    def move_to(self, address):
        self.ip("address", "flush", "dev", "wire")
        self.ip("address", "add", f"{address}/24", "broadcast", "+", "dev", "wire")


class Wire:
    """Joins two namespaces at 10.77.0.1 and 10.77.0.2. `seen` has all the bytes that have crossed it."""

    def __init__(self, stack, one, other, delay=0.0):
        self.delay = delay
        self.is_cut = False
        self.seen = bytearray()
        self._is_open = True
        ends = [one.plug("10.77.0.1"), other.plug("10.77.0.2")]
        for end in ends:
            stack.callback(os.close, end)
        thread = Thread(target=self._carry, args=ends, daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, self, "_is_open", False)

    def _carry(self, one, other):
        on_the_way = deque()
        while self._is_open:
            wait = max(on_the_way[0][0] - time.monotonic(), 0) if on_the_way else 0.1
            for source in select.select([one, other], [], [], wait)[0]:
                frame = os.read(source, 2**16)
                if not self.is_cut:
                    self.seen += frame
                    on_the_way.append((time.monotonic() + self.delay, other if source == one else one, frame))
            while on_the_way and on_the_way[0][0] <= time.monotonic():
                _, target, frame = on_the_way.popleft()
                with suppress(OSError):
                    os.write(target, frame)
