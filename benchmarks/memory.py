"""Estimates against the real workers' peak resident memory under full load, on Linux: `memory.py [WORD...]`.

Words choose the cases whose names hold all of them.
"""

import random
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from running import conclude, hostler
from support import real

MB = 10**6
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
COMMA = 28  # random weights would write bytes that are no text
WORDS = ["cat", "dog", "sun", "red", "one", "sea", "map", "box"]  # one token each


def measure(engine: str, model: str, context: int, kv_bits: int) -> tuple[int, int]:
    variant = {"source": real.model(model), "engine": engine, "context": context, "kv_bits": kv_bits}
    words = random.Random(0)

    def ask(tokens: int) -> None:
        text = " ".join(words.choices(WORDS, k=tokens - 16))
        if model == real.EMBEDDER:
            http.post("/v1/embeddings", json={"model": "m", "input": [text] * 4}).raise_for_status()
        else:
            body = {"model": "m", "prompt": text, "max_tokens": 12, "logit_bias": {COMMA: 100}}
            http.post("/v1/completions", json=body).raise_for_status()

    with hostler(models={"m": variant}) as http, ThreadPoolExecutor(8) as clients:
        slots = http.post("/hostler/load", json={"model": "m"}).json()["worker"]["parallel"]
        ask(context)
        # Twice as many distinct prompts as slots, so that batches change and caches fill.
        list(clients.map(ask, [context // slots if engine == "llama-server" else context] * slots * 2))
        (worker,) = http.get("/hostler/status").json()["workers"]
        peak = re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{worker['pid']}/status").read_text())
        return worker["memory_bytes"], int(peak[1]) * 1024


def main() -> None:
    results = []
    for case in CASES:
        name = "{:17}{:34}context {:<5} kv_bits {:<3}".format(*case)
        if all(word in name for word in sys.argv[1:]):
            estimate, peak = measure(*case)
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
