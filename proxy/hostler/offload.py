"""Keeps the work on a large request off the event loop, where it would hold up every other stream.

A thread helps because Python hands its lock over every few milliseconds. It can't in the middle of one call into C,
such as decoding a body, so the limits on a body keep each of those short.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, TypeVarTuple

_LARGE_BYTES = 128 * 2**10

_Result = TypeVar("_Result")
_Args = TypeVarTuple("_Args")

# There is one thread, because each further one would compete with the event loop for Python's lock.
_thread = ThreadPoolExecutor(1, "large-requests")


async def offload(size: int, work: Callable[[*_Args], _Result], *args: *_Args) -> _Result:
    """Does work on so many bytes: at once if they are few, and otherwise in the thread."""
    if size < _LARGE_BYTES:
        return work(*args)
    return await asyncio.get_running_loop().run_in_executor(_thread, work, *args)
