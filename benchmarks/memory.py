"""Compares Hostler's memory estimates with the real workers' peak resident memory under full load, on Linux.

`memory.py WORD...` runs only the cases whose names hold all of those words.
"""

import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from running import conclude, hostler
from support import real

MB = 10**6

# Each case is an engine, a model, a context and the bits of the KV cache.
CASES = [
    ("llama-server", real.Q8, 4096, 16),
    ("llama-server", real.Q4, 2048, 16),
    ("llama-server", "wide-Q8_0.gguf", 4096, 16),
    ("llama-server", "wide-Q8_0.gguf", 4096, 4),
    ("llama-server", real.EMBEDDER, 512, 16),
    ("llama-cpp-python", real.Q8, 2048, 16),
    ("llama-cpp-python", real.Q4, 2048, 16),
    ("llama-cpp-python", "wide-Q8_0.gguf", 4096, 16),
    ("llama-cpp-python", "wide-Q8_0.gguf", 4096, 4),
    ("llama-cpp-python", real.EMBEDDER, 512, 16),
    ("mlx-lm", real.MLX, 128, 16),
    ("mlx-lm", "wide-fp32", 1024, 16),
    ("mlx-lm", "wide-fp32", 256, 4),
]

# Every reply is forced to consist of this token, because random weights would write bytes that are not text.
COMMA = 28
WORDS = ["cat", "dog", "sun", "red", "one", "sea", "map", "box"]  # one token each


def measure(engine: str, model: str, context: int, kv_bits: int) -> tuple[int, int]:
    """Loads a worker fully, and returns Hostler's estimate and the worker's peak, in bytes."""
    variant = {"source": real.model(model), "engine": engine, "context": context, "kv_bits": kv_bits}
    generator = random.Random(0)

    def ask(tokens: int) -> None:
        """Sends a request that takes nearly that many tokens, with its reply."""
        text = " ".join(generator.choices(WORDS, k=tokens - 16))
        if model == real.EMBEDDER:
            http.post("/v1/embeddings", json={"model": "m", "input": [text] * 4}).raise_for_status()
        else:
            body = {"model": "m", "prompt": text, "max_tokens": 12, "logit_bias": {COMMA: 100}}
            http.post("/v1/completions", json=body).raise_for_status()

    with hostler(models={"m": variant}) as http, ThreadPoolExecutor(8) as clients:
        concurrency = http.post("/hostler/load", json={"model": "m"}).json()["worker"]["parallel"]
        ask(context)
        # llama-server's requests share one pool of that context. On the other engines each has a context of its own.
        tokens_each = context // concurrency if engine == "llama-server" else context
        # Twice as many distinct prompts as run at once make the batches change and the caches fill.
        requests = [clients.submit(ask, tokens_each) for _ in range(concurrency * 2)]
        for request in requests:
            request.result()
        (worker,) = http.get("/hostler/status").json()["workers"]
        return worker["memory_bytes"], peak_resident_bytes(worker["pid"])


def peak_resident_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    kibibytes = re.search(r"VmHWM:\s+(\d+) kB", status)[1]
    return int(kibibytes) * 1024


def main() -> None:
    results = []
    for engine, model, context, kv_bits in CASES:
        name = f"{engine:17}{model:34}context {context:<5} kv_bits {kv_bits:<3}"
        if all(word in name for word in sys.argv[1:]):
            estimate, peak = measure(engine, model, context, kv_bits)
            print(f"{name}estimate {estimate // MB:5} MB, peak {peak // MB:5} MB", flush=True)
            results.append((estimate, peak))
    conclude(
        {
            "never under": all(estimate >= peak for estimate, peak in results),
            "at most 25% plus 300 MB over": all(estimate <= peak * 1.25 + 300 * MB for estimate, peak in results),
        }
    )


if __name__ == "__main__":
    main()
