"""Whether Hostler's cost stays flat as its work grows. Exits 1 if not. Run it with tests/ on PYTHONPATH.

managed   CPU per request and the time added to the first token, with more slots and with more saved caches
attached  CPU with more models and with more streams; with a larger body it may grow in proportion
"""

import argparse
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from statistics import median

import uvloop

import proxies
from free_engine import HOST, MODEL
from proxies import Hostler, Proxy
from running import conclude
from workloads import Workload, added_ttft_us, cpu_per_request_us, cpu_per_token_us, send, warm_up

FLAT = 1.25  # The machine's own noise is about a fifth.
FEW_SLOTS = 4
MANY_SLOTS = 64
SAVED_CACHES = 256  # the most that Hostler keeps

_MAX_UNLOADS = 12
_FIRST_SAVED_CHAT = 1_000_000  # No measured chat has a number this high, so none of them finds a saved cache.


@dataclass
class Case:
    """One side of a comparison, with its figure from each round in microseconds."""

    name: str
    measure: Callable[[], Awaitable[float]]
    figures: list[float] = field(default_factory=list)


@dataclass
class Comparison:
    """One cost in a small case and in a large one, and the most that the ratio of the two may be."""

    cost: str
    small: Case
    large: Case
    limit: float = FLAT

    @property
    def ratio(self) -> float:
        return median(self.large.figures) / median(self.small.figures)


def managed_comparisons(stack: ExitStack, folder: Path, engine_port: int) -> list[Comparison]:
    """Starts three Hostlers on the managed path, and compares them. Each of their requests is a new conversation."""
    with_caches = Hostler(folder / "saved-caches")
    fill_saved_caches(with_caches)
    few_slots = stack.enter_context(Hostler(folder / "few-slots").managed(FEW_SLOTS))
    many_slots = stack.enter_context(Hostler(folder / "many-slots").managed(MANY_SLOTS))
    many_caches = stack.enter_context(with_caches.managed(MANY_SLOTS))
    for proxy in (few_slots, many_slots, many_caches):
        uvloop.run(warm_up(proxy))

    def cpu(name: str, proxy: Proxy) -> Case:
        # There are no more clients than the fewest slots, so that no request waits in the queue.
        workload = Workload(clients=FEW_SLOTS, requests_each=300, tokens=16, stream=False)
        return Case(name, partial(cpu_per_request_us, proxy, workload))

    def ttft(name: str, proxy: Proxy) -> Case:
        workload = Workload(clients=1, requests_each=200, tokens=4)
        return Case(name, partial(added_ttft_us, proxy, engine_port, workload))

    comparisons = []
    for cost, case in (("managed, CPU a request", cpu), ("managed, added TTFT", ttft)):
        comparisons += [
            Comparison(cost, case(f"{FEW_SLOTS} slots", few_slots), case(f"{MANY_SLOTS} slots", many_slots)),
            Comparison(cost, case("0 saved caches", many_slots), case(f"{SAVED_CACHES} saved caches", many_caches)),
        ]
    return comparisons


def fill_saved_caches(hostler: Hostler) -> None:
    """Fills the store as a user would: it starts a conversation in every slot, unloads the model, and repeats."""
    with hostler.managed(MANY_SLOTS) as proxy:
        for unloads in range(_MAX_UNLOADS):
            first_number = _FIRST_SAVED_CHAT + unloads * MANY_SLOTS
            workload = Workload(clients=1, requests_each=MANY_SLOTS, tokens=16, first_number=first_number)
            uvloop.run(send(proxy.port, workload))
            proxy.call("POST", "/hostler/unload", {"model": MODEL})
            if hostler.saved_caches() >= SAVED_CACHES:
                break
    saved = hostler.saved_caches()
    if saved != SAVED_CACHES:
        raise SystemExit(f"Hostler saved {saved} caches, not {SAVED_CACHES}. Is the temporary folder's disk full?")


def attached_comparisons(stack: ExitStack, folder: Path, engine_port: int) -> list[Comparison]:
    """Starts two Hostlers on the attached path, and compares them under several loads."""
    few_models = stack.enter_context(Hostler(folder / "few-models").serving(**attached_config(engine_port, 10)))
    many_models = stack.enter_context(Hostler(folder / "many-models").serving(**attached_config(engine_port, 1000)))
    short_chats = Workload(clients=8, requests_each=150, tokens=16, stream=False)
    long_chats = replace(short_chats, requests_each=25, messages=201)
    huge_chats = replace(short_chats, requests_each=4, messages=2001)
    # These two have the same requests and the same tokens a second in all, so only the number of streams differs.
    few_streams = Workload(clients=64, requests_each=10, tokens=30, gap_ms=10)
    many_streams = Workload(clients=640, requests_each=1, tokens=30, gap_ms=100)
    return [
        Comparison(
            "attached, CPU a request",
            Case("10 models", partial(cpu_per_request_us, few_models, short_chats)),
            Case("1,000 models", partial(cpu_per_request_us, many_models, short_chats)),
        ),
        Comparison(
            "attached, CPU a token",
            Case("64 streams", partial(cpu_per_token_us, few_models, few_streams)),
            Case("640 streams", partial(cpu_per_token_us, few_models, many_streams)),
        ),
        Comparison(
            "attached, CPU a request",
            Case("200 KB", partial(cpu_per_request_us, few_models, long_chats)),
            Case("2 MB", partial(cpu_per_request_us, few_models, huge_chats)),
            limit=10 * FLAT,
        ),
    ]


def attached_config(engine_port: int, models: int) -> dict:
    """Makes a config in which each model has two variants, so that every request is fingerprinted for affinity."""
    servers = dict.fromkeys(("a", "b"), f"http://{HOST}:{engine_port}")
    variants = [{"server": name, "model": MODEL} for name in servers]
    names = [MODEL, *(f"other-{number}" for number in range(models - 1))]
    return {"servers": servers, "models": {name: {"variants": variants} for name in names}}


async def measure_all(comparisons: list[Comparison], rounds: int) -> None:
    """Measures the two cases of a comparison one right after the other, because the machine's speed drifts."""
    for _ in range(rounds):
        for comparison in comparisons:
            for case in (comparison.small, comparison.large):
                case.figures.append(await case.measure())


def print_comparison(comparison: Comparison) -> None:
    line = f"{comparison.cost:24}"
    for case in (comparison.small, comparison.large):
        line += f"{case.name:>18}{median(case.figures):7.0f} us"
    pairs = zip(comparison.small.figures, comparison.large.figures, strict=True)
    by_round = [large / small for small, large in pairs]
    print(f"{line}   ratio {comparison.ratio:.2f} ({min(by_round):.2f} to {max(by_round):.2f})")


def main() -> None:
    paths = {"managed": managed_comparisons, "attached": attached_comparisons}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=paths, default=list(paths), help="the paths to measure")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        engine_port = stack.enter_context(proxies.engine())
        comparisons = []
        for path in arguments.only:
            comparisons += paths[path](stack, folder, engine_port)
        uvloop.run(measure_all(comparisons, arguments.rounds))

    verdicts = {}
    for comparison in comparisons:
        print_comparison(comparison)
        target = f"{comparison.cost}: {comparison.large.name} <= {comparison.limit} x {comparison.small.name}"
        verdicts[f"{target} ({comparison.ratio:.2f})"] = comparison.ratio <= comparison.limit
    conclude(verdicts)


if __name__ == "__main__":
    main()
