"""What Hostler costs beside smg and vllm-router, measured from outside in one run. Exits 1 if a target is missed.

ttft_us     time added to the first token, 1 KB chat, one client
agent_us    the same for a 200 KB chat of 200 messages
request_us  proxy CPU per non-streaming request of 16 tokens, 16 clients
token_us    proxy CPU per streamed token, 64 streams at 100 tokens/s each
rss_mb      resident memory afterwards
"""

import argparse
import json
import statistics
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import uvloop

from running import answers, conclude, free_port, running
from workloads import KEY, one_round

PEERS = {"smg": ["smg", "launch"], "vllm-router": ["vllm-router"]}
TARGETS = {"ttft_us": 0.8, "agent_us": 0.6, "request_us": 2.0, "token_us": 1.5, "rss_mb": 1.0}


def commands(folder: Path, peers: Path, engine_port: int):
    """Hostler runs as users run it: with a key, its guards, its metrics and its log."""
    url, port = f"http://127.0.0.1:{engine_port}", free_port()
    config = {"listen": f"127.0.0.1:{port}", "discover": False, "api_keys": [KEY.decode()], "servers": {"engine": url}}
    (folder / "config.yaml").write_text(json.dumps(config))
    yield "hostler", port, [sys.executable, "-m", "hostler", "serve", "--config", folder / "config.yaml"]
    for name, (program, *words) in PEERS.items():
        port = free_port()
        words += ["--host", "127.0.0.1", "--port", port, "--worker-urls", url, "--policy", "cache_aware"]
        words += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        yield name, port, [peers / program, *words]


def measure(peers: Path, rounds: int) -> dict[str, dict[str, float]]:
    hello = {"model": "bench", "messages": [{"role": "user", "content": "Hi"}]}
    with ExitStack() as stack:
        folder, direct = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port()
        engine = [sys.executable, Path(__file__).with_name("free_engine.py"), direct]
        stack.enter_context(running(engine, answers(direct, "/health")))
        proxies = {}
        for name, port, command in commands(folder, peers, direct):
            log = stack.enter_context((folder / name).open("w"))
            is_up = answers(
                port, "/v1/chat/completions", json=hello, headers={"authorization": f"Bearer {KEY.decode()}"}
            )
            proxies[name] = port, stack.enter_context(running(command, is_up, stdout=log, stderr=log, cwd=folder)).pid
        results = [{name: uvloop.run(one_round(direct, *at)) for name, at in proxies.items()} for _ in range(rounds)]
    return {
        name: {key: statistics.median(r[name][key] for r in results) for key in row} for name, row in results[0].items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", type=Path, required=True, help="the folder that holds smg and vllm-router")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    table = measure(arguments.peers.absolute(), arguments.rounds)
    ours = table["hostler"]
    ratios = {key: value / min(table[peer][key] for peer in PEERS) for key, value in ours.items()}
    print(f"{'':24}" + "".join(f"{key:>12}" for key in ours))
    for name, row in table.items():
        print(f"{name:24}" + "".join(f"{value:12.0f}" for value in row.values()))
    print(f"{'ratio to the better peer':24}" + "".join(f"{ratio:12.2f}" for ratio in ratios.values()))
    targets = {f"{key} ratio <= {most}": ratios[key] <= most for key, most in TARGETS.items()}
    conclude(targets)


if __name__ == "__main__":
    main()
