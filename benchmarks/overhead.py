"""What Hostler costs beside smg and vllm-router, measured from outside in one run. Exits 1 if a target is missed.

Hostler is measured on both of its paths. On the managed one it starts a stand-in llama-server with 64 slots. On the
attached one it forwards to the same running engine as its peers. Run this with tests/ on PYTHONPATH.

ttft_us     time added to the first token, 1 KB chat, one client
agent_us    the same for a 200 KB chat of 200 messages
request_us  proxy CPU per non-streaming request of 16 tokens, 16 clients
token_us    proxy CPU per streamed token, 64 streams at 100 tokens/s each
rss_mb      resident memory afterwards
"""

import argparse
import tempfile
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import uvloop

import proxies
from proxies import PEERS, Hostler, Proxy
from running import conclude
from workloads import Workload, added_ttft_us, cpu_per_request_us, cpu_per_token_us, resident_mb, warm_up

SLOTS = 64
METRICS = ("ttft_us", "agent_us", "request_us", "token_us", "rss_mb")

# For each of Hostler's paths, the most that a figure may be as a multiple of the better peer's.
TARGETS = {
    "managed": {"ttft_us": 1.25, "agent_us": 0.8, "request_us": 3.0, "token_us": 1.7, "rss_mb": 1.0},
    "attached": {"ttft_us": 0.8, "agent_us": 0.6, "request_us": 2.0, "token_us": 1.5, "rss_mb": 1.0},
}

Figures = dict[str, dict[str, list[float]]]
"""Each round's figure, by proxy and then by metric."""


async def measure(metric: str, proxy: Proxy, engine_port: int) -> float:
    match metric:
        case "ttft_us":
            return await added_ttft_us(proxy, engine_port, Workload(clients=1, requests_each=200, tokens=4))
        case "agent_us":
            return await added_ttft_us(
                proxy, engine_port, Workload(clients=1, requests_each=50, tokens=4, messages=201)
            )
        case "request_us":
            return await cpu_per_request_us(proxy, Workload(clients=16, requests_each=300, tokens=16, stream=False))
        case "token_us":
            return await cpu_per_token_us(proxy, Workload(clients=64, requests_each=1, tokens=300, gap_ms=10))
        case _:
            return resident_mb(proxy)


async def measure_all(running: dict[str, Proxy], engine_port: int, metrics: list[str], rounds: int) -> Figures:
    """Measures every proxy in each round.

    The machine's speed drifts, so one metric is taken from all the proxies before the next, and each round starts
    with a different proxy.
    """
    figures = {name: {metric: [] for metric in metrics} for name in running}
    order = list(running)
    for _ in range(rounds):
        for name in order:
            await warm_up(running[name])
        for metric in metrics:
            for name in order:
                figures[name][metric].append(await measure(metric, running[name], engine_port))
        order.append(order.pop(0))
    return figures


def start_proxies(stack: ExitStack, arguments: argparse.Namespace, engine_port: int) -> dict[str, Proxy]:
    """Starts the chosen proxies, and returns them in the order of the table's rows."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    checkouts = {"": proxies.THIS_CHECKOUT}
    for checkout in arguments.compare:
        checkouts[f" in {checkout}"] = checkout.resolve()
    running = {}
    for path in TARGETS:
        if path not in arguments.only:
            continue
        for number, (suffix, checkout) in enumerate(checkouts.items()):
            hostler = Hostler(folder / f"{path}-{number}", checkout)
            serving = hostler.managed(SLOTS) if path == "managed" else hostler.attached(engine_port)
            running[path + suffix] = stack.enter_context(serving)
    for name in PEERS:
        if name in arguments.only:
            serving = proxies.peer(name, arguments.peers.absolute(), folder / name, engine_port)
            running[name] = stack.enter_context(serving)
    return running


def ratios_to_better_peer(figures: Figures, name: str, metric: str) -> tuple[float, list[float]]:
    """Compares a proxy with the peer that has the lower median. Returns the ratio of the medians, and each round's."""
    ours = figures[name][metric]
    theirs = min((figures[peer][metric] for peer in PEERS), key=median)
    by_round = [our / their for our, their in zip(ours, theirs, strict=True)]
    return median(ours) / median(theirs), by_round


def print_table(figures: Figures, metrics: list[str], with_ratios: bool) -> None:
    rows = [["", *metrics]]
    for name in figures:
        rows.append([name, *(f"{median(figures[name][metric]):.0f}" for metric in metrics)])
    if with_ratios:
        for name in figures:
            if name not in PEERS:
                rows += ratio_rows(figures, name, metrics)
    width = max(len(row[0]) for row in rows)
    for label, *cells in rows:
        print(label.ljust(width) + "".join(f"{cell:>16}" for cell in cells))


def ratio_rows(figures: Figures, name: str, metrics: list[str]) -> list[list[str]]:
    ratio_row = [f"{name} / the better peer"]
    range_row = ["  range over the rounds"]
    for metric in metrics:
        ratio, by_round = ratios_to_better_peer(figures, name, metric)
        ratio_row.append(f"{ratio:.2f}")
        range_row.append(f"{min(by_round):.2f} to {max(by_round):.2f}")
    return [ratio_row, range_row]


def judge(figures: Figures, metrics: list[str]) -> dict[str, bool]:
    """Says whether this checkout meets each target that was measured."""
    verdicts = {}
    for path, limits in TARGETS.items():
        if path not in figures:
            continue
        for metric in metrics:
            ratio, _ = ratios_to_better_peer(figures, path, metric)
            verdicts[f"{path} {metric} ratio <= {limits[metric]} ({ratio:.2f})"] = ratio <= limits[metric]
    return verdicts


def parse_arguments() -> argparse.Namespace:
    names = [*TARGETS, *PEERS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peers", type=Path, metavar="FOLDER", help="the folder that holds smg and vllm-router")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--only", nargs="+", choices=names, default=names, help="the proxies to measure; ratios need both peers"
    )
    parser.add_argument("--metrics", nargs="+", choices=METRICS, default=list(METRICS), help="the columns to measure")
    parser.add_argument(
        "--compare", nargs="+", type=Path, default=[], metavar="CHECKOUT", help="other checkouts of Hostler to measure"
    )
    arguments = parser.parse_args()
    if arguments.peers is None and any(name in PEERS for name in arguments.only):
        parser.error("give --peers, or leave the peers out with --only")
    for checkout in arguments.compare:
        # Python would otherwise import the installed Hostler, which would be measured under the wrong name.
        if not (checkout / "proxy" / "hostler").is_dir():
            parser.error(f"{checkout} is not a checkout of Hostler")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    with ExitStack() as stack:
        engine_port = stack.enter_context(proxies.engine())
        running = start_proxies(stack, arguments, engine_port)
        figures = uvloop.run(measure_all(running, engine_port, arguments.metrics, arguments.rounds))
    has_peers = all(peer in figures for peer in PEERS)
    print_table(figures, arguments.metrics, with_ratios=has_peers)
    if has_peers:
        conclude(judge(figures, arguments.metrics))


if __name__ == "__main__":
    main()
