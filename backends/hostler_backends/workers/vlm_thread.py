"""The one thread on which the mlx-vlm worker uses its model.

An MLX stream belongs to the thread that made it, so an array that one request's thread left unevaluated would fail in
the next one's. A tokenizer can't be shared between threads either, because each call changes its settings.
"""

from collections.abc import Callable, Generator
from concurrent.futures import ThreadPoolExecutor
from functools import wraps
from typing import ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_THREAD = ThreadPoolExecutor(max_workers=1, thread_name_prefix="model")


def on_model_thread(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Makes a function run on that thread, while its caller waits. One such function must not call another."""

    @wraps(function)
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        return _THREAD.submit(function, *args, **kwargs).result()

    return run


def stepped_on_model_thread(steps: Generator[_Result, None, None]) -> Generator[_Result, None, None]:
    """Takes each step of a generator on that thread, which is free for other calls between them."""
    try:
        while True:
            yield _THREAD.submit(next, steps).result()
    except StopIteration:
        return
    finally:
        _THREAD.submit(steps.close).result()
