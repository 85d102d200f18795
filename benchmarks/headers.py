"""How long a header with a large vocabulary takes, beside the `gguf` package, and a launch with 200 of them."""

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

VOCABULARY, MODELS, FAMILIES = 150_000, 200, 20


def write_model(path: Path, family: int) -> Path:
    words = [f"{family}token{n}" for n in range(VOCABULARY)]
    general = {"tokenizer.ggml.tokens": words, "tokenizer.ggml.merges": words[::-1]}
    general["tokenizer.ggml.token_type"] = [1] * VOCABULARY
    tensors = {f"blk.{layer}.part_{part}.weight": ("Q8_0", 32) for layer in range(36) for part in range(11)}
    return files.gguf(path, tensors=tensors, general=general, block_count=36)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"model-{number}.gguf") for number in range(MODELS)]
        for number, path in enumerate(paths):
            shutil.copy(paths[number % FAMILIES], path) if number >= FAMILIES else write_model(path, number)
        ours = statistics.median(
            timeit.repeat(lambda: describe_gguf(paths[0]), known_vocabularies.clear, number=1, repeat=21)
        )
        theirs = timeit.timeit(lambda: gguf.GGUFReader(paths[0]), number=1)
        print(f"one header: {ours * 1000:.0f} ms; the gguf package: {theirs * 1000:.0f} ms; ratio {ours / theirs:.4f}")
        began = time.monotonic()
        with hostler(discover=[folder]) as http:
            listening = time.monotonic() - began
            names = [model["id"] for model in http.get("/v1/models").json()["data"]]
            listed = time.monotonic() - began
            again = http.get("/v1/models").elapsed.total_seconds()
    print(f"{MODELS} models: /health at {listening:.2f} s, the first list at {listed:.1f} s, later in {again:.2f} s")
    found = sum(name.startswith("model-") for name in names)
    conclude(
        {"a header in under 100 ms": ours < 0.1, "listening within 1 s": listening < 1, "all listed": found == MODELS}
    )


if __name__ == "__main__":
    main()
