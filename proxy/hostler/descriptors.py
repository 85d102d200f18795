"""File descriptors: how many Hostler may have, and whether it has run out."""

import errno
import os
import resource
from contextlib import suppress

_WANTED = 8192


def raise_limit() -> None:
    """Makes room for many connections. macOS starts a process with a limit of 256 files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED
    if hard >= 0:  # A negative limit means that there is none.
        wanted = min(wanted, hard)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))


def max_clients() -> int:
    """Returns how many clients may be connected. Each takes two descriptors, and a fifth are kept for Hostler's use."""
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return soft * 2 // 5


def are_exhausted() -> bool:
    """Says whether nothing more can be opened. A failure to reach a worker or a file then says nothing about it."""
    try:
        os.close(os.open(os.devnull, os.O_RDONLY))
    except OSError as error:
        return error.errno in (errno.EMFILE, errno.ENFILE)
    return False
