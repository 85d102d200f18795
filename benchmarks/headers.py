"""How long a header with a large vocabulary takes, beside the `gguf` package, and a launch with 200 of them."""

import shutil
import statistics
import tempfile
import time
import timeit
from pathlib import Path

import gguf

from hostler_backends.models.gguf import describe_gguf
from running import conclude, hostler
from support import files

VOCABULARY, MODELS = 150_000, 200


def main() -> None:
    words = [f"token{n}" for n in range(VOCABULARY)]
    general = {
        "tokenizer.ggml.tokens": words,
        "tokenizer.ggml.merges": words,
        "tokenizer.ggml.token_type": [1] * VOCABULARY,
    }
    tensors = {f"blk.{layer}.part_{part}.weight": ("Q8_0", 32) for layer in range(36) for part in range(11)}
    with tempfile.TemporaryDirectory() as folder:
        path = files.gguf(Path(folder, "model-0.gguf"), tensors=tensors, general=general, block_count=36)
        ours = statistics.median(timeit.repeat(lambda: describe_gguf(path), number=1, repeat=21))
        theirs = timeit.timeit(lambda: gguf.GGUFReader(path), number=1)
        print(f"one header: {ours * 1000:.0f} ms; the gguf package: {theirs * 1000:.0f} ms; ratio {ours / theirs:.4f}")
        for number in range(1, MODELS):
            shutil.copy(path, path.with_name(f"model-{number}.gguf"))
        began = time.monotonic()
        with hostler(discover=[folder]) as http:
            listening = time.monotonic() - began
            names = [model["id"] for model in http.get("/v1/models").json()["data"]]
            listed = time.monotonic() - began
            again = http.get("/v1/models").elapsed.total_seconds()
    print(
        f"{MODELS} models: /health after {listening:.2f} s, the first list after {listed:.1f} s, later ones {again:.2f} s"
    )
    found = sum(name.startswith("model-") for name in names)
    conclude(
        {"a header in under 100 ms": ours < 0.1, "listening within 1 s": listening < 1, "all listed": found == MODELS}
    )


if __name__ == "__main__":
    main()
