"""Compares the KV cache in Hostler's budget with the engine's own, for each family at its real size.

The weights are hollow, and no engine loads them. `kv_caches.py WORD...` runs only the cases with all of those words.
"""

import os
import sys
import tempfile
from dataclasses import replace

from running import conclude
from support import hollow
from support.engine_caches import measured_engine, real_cache_bytes
from support.families import FAMILIES

GIB = 2**30

# Each engine's writer, context and slots. MLX builds a node for each token of each recurrent layer, so it gets fewer.
ENGINES = {"llama-server": (hollow.gguf, 32_768, 4), "mlx-lm": (hollow.mlx, 2048, 1)}


def main() -> None:
    ratios = []
    for name, (write, context, slots) in ENGINES.items():
        for family in FAMILIES:
            case = f"{name:14}{family:32}"
            if not all(word in case for word in sys.argv[1:]):
                continue
            with tempfile.TemporaryDirectory() as folder:
                os.environ["XDG_CACHE_HOME"] = folder
                engine = measured_engine(name, write(family, folder), context=context, parallel=slots)
                real = real_cache_bytes(engine)
            ratio = engine.kv_bytes(slots) / real
            guess = replace(engine, measurement=None).kv_bytes(slots) / real
            print(f"{case}{real / GIB:6.2f} GiB; measured {ratio:.2f} times that, header {guess:.2f}", flush=True)
            ratios.append(ratio)
    conclude({"0.95 to 1.15 times the engine's": all(0.95 <= ratio <= 1.15 for ratio in ratios)})


if __name__ == "__main__":
    main()
