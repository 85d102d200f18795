"""Compares Hostler's memory estimates with the real workers' peak resident memory under full load, on Linux.

`memory.py WORD...` runs only the cases whose names hold all of those words.
"""

import random
import re
import string
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from running import conclude, hostler
from support import hollow, real

MB = 10**6
LARGE = 2000 * MB  # Under this peak, the allowances for an engine's runtime would hide an error in the rest.


@dataclass(frozen=True)
class Case:
    engine: str
    model: str  # One of the tests' models, or a family if `layers` is set.
    context: int
    kv_bits: int = 16
    layers: int | None = None  # How many of the family's layers the hollow model has.

    def __str__(self) -> str:
        model = f"{self.model}, {self.layers} layers" if self.layers else self.model
        return f"{self.engine:17}{model:36}context {self.context:<5} kv_bits {self.kv_bits:<3}"


CASES = [
    Case("llama-server", real.Q4, 2048),
    Case("llama-server", "wide-Q8_0.gguf", 4096, kv_bits=4),
    Case("llama-server", real.EMBEDDER, 512),
    Case("llama-server", "Qwen3.5-35B-A3B", 1024, layers=4),
    Case("llama-server", "gemma-4-26B-A4B", 1024, layers=6),
    Case("llama-server", "GLM-4.7-Flash", 1024, layers=6),
    Case("llama-cpp-python", real.Q4, 2048),
    Case("llama-cpp-python", real.EMBEDDER, 512),
    Case("llama-cpp-python", "Qwen3.5-35B-A3B", 1024, layers=4),
    Case("mlx-lm", "wide-fp32", 2048),
    Case("mlx-lm", "wide-fp32", 256, kv_bits=4),
    Case("mlx-lm", "Qwen3.5-35B-A3B", 64, layers=4),
]

# Every reply is forced to consist of this token, because random weights would write bytes that are not text.
COMMA = 28
WORDS = [" cat", " dog", " sun", " red", " one", " sea", " map", " box"]  # one token each
REPLY_TOKENS = 4


def measure(case: Case, folder: str) -> tuple[int, int]:
    """Loads a worker fully, and returns Hostler's estimate and the worker's peak, in bytes."""
    if case.layers:
        write = hollow.mlx if case.engine == "mlx-lm" else hollow.gguf
        source = str(write(case.model, folder, case.layers))
    else:
        source = real.model(case.model)
    variant = {"source": source, "engine": case.engine, "context": case.context, "kv_bits": case.kv_bits}
    single_tokens = string.ascii_lowercase if case.layers else WORDS
    generator = random.Random(0)

    def ask(tokens: int) -> None:
        """Sends a request that takes nearly that many tokens, with its reply."""
        text = "".join(generator.choices(single_tokens, k=tokens - 2 * REPLY_TOKENS))
        if case.model == real.EMBEDDER:
            http.post("/v1/embeddings", json={"model": "m", "input": [text] * 4}).raise_for_status()
        else:
            body = {"model": "m", "prompt": text, "max_tokens": REPLY_TOKENS, "logit_bias": {COMMA: 100}}
            http.post("/v1/completions", json=body).raise_for_status()

    with hostler(models={"m": variant}) as http, ThreadPoolExecutor(8) as clients:
        concurrency = http.post("/hostler/load", json={"model": "m"}).json()["worker"]["parallel"]
        # The second prompt is read while the first one's cache is kept.
        ask(case.context)
        ask(case.context)
        # Twice as many distinct prompts as run at once make the batches change, and fill every slot.
        requests = [clients.submit(ask, case.context // concurrency) for _ in range(concurrency * 2)]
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
    for case in CASES:
        if all(word in str(case) for word in sys.argv[1:]):
            with tempfile.TemporaryDirectory() as folder:
                estimate, peak = measure(case, folder)
            print(f"{case}estimate {estimate // MB:5} MB, peak {peak // MB:5} MB: {estimate / peak:.2f}", flush=True)
            results.append((estimate, peak))
    large = [(estimate, peak) for estimate, peak in results if peak >= LARGE]
    conclude(
        {
            "never under": all(estimate >= peak for estimate, peak in results),
            "at most 25% plus 300 MB over": all(estimate <= peak * 1.25 + 300 * MB for estimate, peak in results),
            f"at most 25% over in the {len(large)} large cases": all(each <= peak * 1.25 for each, peak in large),
        }
    )


if __name__ == "__main__":
    main()
