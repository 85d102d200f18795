"""Whether the proxy's CPU stays flat with more models and more streams, and linear in the body. Exits 1 if not."""

import json
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import uvloop

from running import answers, conclude, free_port, running
from workloads import cpu_us, run

ROUNDS = 3
FLAT = 1.25  # the machine's own noise is about a fifth


def start(stack: ExitStack, engine: int, models: int) -> tuple[int, int]:
    """Each model has two variants, so that every request is fingerprinted for affinity."""
    port, file = free_port(), Path(stack.enter_context(tempfile.TemporaryDirectory()), "config.yaml")
    variants = [{"server": name, "model": "bench"} for name in "ab"]
    names = ["bench", *(f"other-{number}" for number in range(models - 1))]
    config = {
        "listen": f"127.0.0.1:{port}",
        "discover": False,
        "models": {name: {"variants": variants} for name in names},
    }
    file.write_text(json.dumps(config | {"servers": dict.fromkeys("ab", f"http://127.0.0.1:{engine}")}))
    command = [sys.executable, "-m", "hostler", "serve", "--config", file]
    return port, stack.enter_context(running(command, answers(port, "/v1/models"))).pid


async def one_round(few: tuple[int, int], many: tuple[int, int]) -> dict[str, float]:
    async def per_request(at: tuple[int, int], each: int, messages: int) -> float:
        return await cpu_us(at[1], run(at[0], 8, each, 16, stream=False, messages=messages)) / (8 * each)

    async def per_token(streams: int) -> float:
        """The same requests and the same tokens a second in all, so that only the number of streams differs."""
        return await cpu_us(few[1], run(few[0], streams, 640 // streams, 30, gap_ms=streams * 10 // 64)) / (640 * 30)

    return {
        "10 models": await per_request(few, 150, 1),
        "1,000 models": await per_request(many, 150, 1),
        "64 streams": await per_token(64),
        "640 streams": await per_token(640),
        "200 KB": await per_request(few, 25, 201),
        "2 MB": await per_request(few, 4, 2001),
    }


def main() -> None:
    with ExitStack() as stack:
        engine = free_port()
        stack.enter_context(
            running([sys.executable, Path(__file__).with_name("free_engine.py"), engine], answers(engine, "/health"))
        )
        proxies = start(stack, engine, 10), start(stack, engine, 1000)
        rounds = [uvloop.run(one_round(*proxies)) for _ in range(ROUNDS)]
    cost = {name: statistics.median(each[name] for each in rounds) for name in rounds[0]}
    for name, microseconds in cost.items():
        print(f"{name:14}{microseconds:8.0f} us a {'token' if 'streams' in name else 'request'}")
    pairs = (("1,000 models", "10 models", FLAT), ("640 streams", "64 streams", FLAT), ("2 MB", "200 KB", 10 * FLAT))
    conclude(
        {
            f"{big} <= {most} x {small} ({cost[big] / cost[small]:.2f})": cost[big] <= most * cost[small]
            for big, small, most in pairs
        }
    )


if __name__ == "__main__":
    main()
