"""The size of the KV cache that each engine really makes for a worker, found without Hostler's arithmetic."""

import asyncio
import os
import re
import tempfile

from hostler_backends.engines import ENGINES
from hostler_backends.engines.dry_run import lines_of_dry_run
from hostler_backends.models import describe


def measured_engine(name, path, **settings):
    """Hostler's adapter for a model, once the engine has been asked about it."""
    kind = ENGINES[name]
    measurement = asyncio.run(kind.measure(path, os.environ))
    assert measurement.layers, measurement
    engine = kind(model="m", info=describe(path), measurement=measurement, **settings)
    return engine.as_installed(os.environ)[0]


def real_cache_bytes(engine):
    """The bytes of the KV cache and the recurrent states that the engine makes under this adapter's settings."""
    return _on_mlx(engine) if engine.name == "mlx-lm" else _on_llama_cpp(engine)


def _on_llama_cpp(engine):
    """Starts the worker's own command, and adds up the caches in the log of its first context."""
    verbose = ["--verbose"] if engine.name == "llama-server" else ["--verbose", "true"]
    with tempfile.TemporaryDirectory() as folder:
        command = [*engine.command(f"{folder}/worker.sock"), *verbose]
        lines = asyncio.run(lines_of_dry_run(command, os.environ, lambda line: "compute buffer size" in line))
    sizes = re.findall(r"llama_(?:kv_cache|memory_recurrent): size = +([\d.]+) MiB", "\n".join(lines))
    assert sizes, lines[-10:]
    return sum(map(float, sizes)) * 2**20


def _on_mlx(engine):
    """Gives the lazily built model a whole context for one request, and asks its cache for its size."""
    import mlx.core as mx
    from mlx_lm.models.cache import make_prompt_cache
    from mlx_lm.utils import load_model

    model, _ = load_model(engine.info.path, lazy=True)
    cache = make_prompt_cache(model)
    # The last token is a step of decoding, which cuts a sliding window down to its size.
    for tokens in (engine.context - 1, 1):
        model(mx.zeros((1, tokens), mx.int32), cache=cache)
    return sum(layer.nbytes for layer in cache)
