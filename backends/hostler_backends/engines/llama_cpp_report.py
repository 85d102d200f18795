"""Reads a measurement from what llama.cpp logs as it makes a context. These are the lines that matter, shortened:

    print_info: n_swa = 1024
    model has unused tensor blk.40.attn_q.weight (size = 9437184 bytes) -- ignoring
    llama_kv_cache: size = 1280.00 MiB ( 16384 cells, ...
    llama_kv_cache_iswa: creating     SWA KV cache, size = 1536 cells
    llama_kv_cache: size = 1200.00 MiB (  1536 cells, ...
    llama_memory_recurrent: size =   62.81 MiB (     1 cells, ...
    sched_reserve:        CPU compute buffer size =   522.50 MiB
    sched_reserve: graph nodes  = 2462

The context must have been made with `DRY_RUN_CONTEXT` tokens, one slot and a 16-bit KV cache.
"""

import math
import re
from collections.abc import Sequence

from ..models.info import Layer
from ..models.measurement import NO_ANSWER, Measurement
from ..models.memory import MIB, STATE_VALUE_BYTES

DRY_RUN_CONTEXT = 16_384  # It is long enough that two decimals of a MiB give even a tiny model's size.

_KV_VALUE_BYTES = 2

_REFUSAL = re.compile(r"error loading model: (.+)")
_WINDOW = re.compile(r"print_info: n_swa += (\d+)")
_UNUSED_TENSOR = re.compile(r"model has unused tensor (\S+) \(size = (\d+) bytes")
_NEXT_CACHE_SLIDES = re.compile(r"creating +SWA KV cache")
_KV_CACHE = re.compile(r"llama_kv_cache: size = +([\d.]+) MiB \( *(\d+) cells")
_STATE = re.compile(r"llama_memory_recurrent: size = +([\d.]+) MiB")
_COMPUTE_BUFFER = re.compile(r"compute buffer size = +([\d.]+) MiB")
_PAST_REPORT = re.compile(r": graph.*nodes +=")


def is_past_report(line: str) -> bool:
    return _PAST_REPORT.search(line) is not None


def read_report(lines: Sequence[str]) -> Measurement:
    layers = []
    compute_bytes = 0
    unused: dict[str, int] = {}  # Each tensor's bytes, by its name.
    window = None
    slides = False
    for line in lines:
        if match := _REFUSAL.search(line):
            return Measurement(refusal=match[1].strip())
        if match := _WINDOW.search(line):
            window = int(match[1])
        elif match := _UNUSED_TENSOR.search(line):
            unused[match[1]] = int(match[2])
        elif _NEXT_CACHE_SLIDES.search(line):
            slides = True
        elif match := _KV_CACHE.search(line):
            # Any other cache grows with the context, even a compressed one that has fewer cells than tokens.
            tokens = int(match[2]) if slides else DRY_RUN_CONTEXT
            kv_values = round(float(match[1]) * MIB / tokens / _KV_VALUE_BYTES)
            layers.append(Layer(kv_values=kv_values, window=window if slides else None))
            slides = False
        elif match := _STATE.search(line):
            layers.append(Layer(state_values=math.ceil(float(match[1]) * MIB / STATE_VALUE_BYTES)))
        elif match := _COMPUTE_BUFFER.search(line):
            compute_bytes += int(float(match[1]) * MIB)
    # The compute buffers come last. Without them the report was cut short, and without a cache it may be worded anew.
    if not (compute_bytes and layers):
        return NO_ANSWER
    return Measurement(layers=tuple(layers), compute_bytes=compute_bytes, unused_bytes=sum(unused.values()))
