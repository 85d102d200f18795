"""How many bytes saved caches write in an hour of an agent's work. Exits 1 if that is over the stated bound.

It runs in real time, because the bound is a rate. The agent reads a tool's result every few seconds, and begins a new
session whenever its context is nearly full.
"""

import argparse
import re
import time

import httpx

from running import conclude, hostler, stream_reply, words
from support import real

GIB = 2**30
CONTEXT = 8192
SYSTEM_TOKENS = 2000
RESULT_TOKENS = 100
REPLY_TOKENS = 8
TOOL_SECONDS = 5
# docs/caches.md states the bound: a rate, an allowance at the start, and one last cache.
GIB_AN_HOUR = 16
GIB_AT_THE_START = 4
LARGEST_CACHE_GIB = 0.2


def written_gib(http: httpx.Client) -> float:
    sample = re.search(r"^hostler_cache_written_bytes_total\S* (\S+)", http.get("/metrics").text, re.MULTILINE)
    return float(sample[1]) / GIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=60)
    minutes = parser.parse_args().minutes
    system = {"role": "system", "content": words(SYSTEM_TOKENS)}
    chat = [system]
    prompt_sizes = []
    with hostler(models={"m": real.chat_variant("llama-server", context=CONTEXT)}) as http:
        end = time.monotonic() + minutes * 60
        while time.monotonic() < end:
            chat.append({"role": "user", "content": words(RESULT_TOKENS)})
            reply = stream_reply(http, "m", chat, REPLY_TOKENS)
            chat.append({"role": "assistant", "content": reply.text})
            prompt_sizes.append(reply.usage["prompt_tokens"])
            if prompt_sizes[-1] > CONTEXT - 3 * RESULT_TOKENS:
                chat = [system]
            time.sleep(TOOL_SECONDS)
        written = written_gib(http)
    mean_tokens = sum(prompt_sizes) / len(prompt_sizes)
    print(f"{len(prompt_sizes)} turns of {mean_tokens:.0f} tokens on average wrote {written:.1f} GiB")
    bound = GIB_AN_HOUR * minutes / 60 + GIB_AT_THE_START + LARGEST_CACHE_GIB
    conclude({f"{written:.1f} GiB <= {bound:.1f} GiB": written <= bound})


if __name__ == "__main__":
    main()
