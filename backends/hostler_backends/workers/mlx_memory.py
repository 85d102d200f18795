"""Holds MLX to the memory that Hostler has reserved for a worker."""

import argparse

import mlx.core as mx


def add_memory_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--memory", type=int, required=True, help="the bytes that are reserved for this worker")
    parser.add_argument("--wired", type=int, required=True, help="most bytes that macOS is kept from paging out")
    parser.add_argument("--buffer-cache", type=int, required=True, help="most bytes of freed buffers that MLX keeps")


def limit_memory(options: argparse.Namespace) -> None:
    mx.set_cache_limit(options.buffer_cache)
    # This is no hard limit. Above it, MLX waits for the work in flight to free its arrays before it starts more.
    mx.set_memory_limit(options.memory)
    _cap_wiring(options.wired)


def _cap_wiring(most: int) -> None:
    """Keeps an engine from wiring more than so many bytes. It asks for Metal's whole working set, in several places."""
    set_wired_limit = mx.set_wired_limit
    mx.set_wired_limit = lambda limit: set_wired_limit(min(limit, most))
