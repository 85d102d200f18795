"""How long reading a GGUF header with a large vocabulary takes, beside the `gguf` package, and a launch with 200."""

import shutil
import statistics
import tempfile
import time
import timeit
from pathlib import Path

import gguf

from hostler_backends.models.gguf import describe_gguf
from hostler_backends.models.gguf_header import known_vocabularies
from running import conclude, hostler
from support import files

VOCABULARY_SIZE = 150_000
MODELS = 200
FAMILIES = 20  # The models of a family share one vocabulary.
LAYERS = 36
TENSORS_PER_LAYER = 11


def write_model(path: Path, family: int) -> None:
    tokens = [f"{family}token{number}" for number in range(VOCABULARY_SIZE)]
    tokenizer = {
        "tokenizer.ggml.tokens": tokens,
        "tokenizer.ggml.merges": tokens[::-1],
        "tokenizer.ggml.token_type": [1] * VOCABULARY_SIZE,
    }
    tensors = {}
    for layer in range(LAYERS):
        for part in range(TENSORS_PER_LAYER):
            tensors[f"blk.{layer}.part_{part}.weight"] = ("Q8_0", 32)
    files.gguf(path, tensors=tensors, general=tokenizer, block_count=LAYERS)


def write_models(folder: Path) -> list[Path]:
    """Writes one model of each family, and then copies of those."""
    paths = [folder / f"model-{number}.gguf" for number in range(MODELS)]
    for number, path in enumerate(paths):
        if number < FAMILIES:
            write_model(path, family=number)
        else:
            shutil.copy(paths[number % FAMILIES], path)
    return paths


def measure_header(path: Path) -> dict[str, bool]:
    """Times reading one header, each time as if its vocabulary had not been seen before."""
    runs = timeit.repeat(lambda: describe_gguf(path), setup=known_vocabularies.clear, number=1, repeat=21)
    ours = statistics.median(runs)
    theirs = timeit.timeit(lambda: gguf.GGUFReader(path), number=1)
    print(f"one header: {ours * 1000:.0f} ms; the gguf package: {theirs * 1000:.0f} ms; ratio {ours / theirs:.4f}")
    return {"a header in under 100 ms": ours < 0.1}


def measure_launch(folder: str) -> dict[str, bool]:
    """Times a launch that discovers the folder's models: until it listens, and until it has listed them."""
    began = time.monotonic()
    with hostler(discover=[folder]) as http:
        listening = time.monotonic() - began
        names = [model["id"] for model in http.get("/v1/models").json()["data"]]
        listed = time.monotonic() - began
        again = http.get("/v1/models").elapsed.total_seconds()
    print(f"{MODELS} models: /health at {listening:.2f} s, the first list at {listed:.1f} s, later in {again:.2f} s")
    found = [name for name in names if name.startswith("model-")]
    return {"listening within 1 s": listening < 1, "all listed": len(found) == MODELS}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = write_models(Path(folder))
        conclude(measure_header(paths[0]) | measure_launch(folder))


if __name__ == "__main__":
    main()
