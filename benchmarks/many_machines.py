"""Simulates 2 to 50 machines through the pure scheduler, and reports how the time of a plan grows.

Every machine has 4 slots, and their speeds range over threefold. There are six clients for each machine, so a third
of them wait, and each sends its next request as its last one ends. Run this with tests/ on PYTHONPATH.
"""

import heapq
import random
import time
from dataclasses import replace
from itertools import count

from hostler.fleet.actions import Admit, Predict
from hostler.fleet.draft import Snapshot
from hostler.fleet.scheduler import plan
from hostler.fleet.states import WorkerGroup
from hostler.speeds import Speed
from running import conclude
from support.scheduling import BUDGET, SWAP_AFTER, group, waiter

MACHINE_COUNTS = (2, 5, 10, 20, 50)
SLOTS = 4
CLIENTS_PER_MACHINE = 6
REQUESTS = 2000
REPLY_TOKENS = 100


def machine(number: int, machines: int) -> WorkerGroup:
    result = group(f"machine{number}", 0, attached=True, parallel=SLOTS)
    result.variant = replace(result.variant, server=replace(result.variant.server, name=f"machine{number}"))
    slowness = 1 + 2 * number / (machines - 1)
    result.speed = Speed(prefill=0.001 * slowness, decode=0.01 * slowness, slowdown=0, reply_tokens=REPLY_TOKENS)
    return result


def simulate(machines: int) -> tuple[float, float]:
    """Returns the mean seconds of a plan, and the share of the machines' summed throughput that was used."""
    chance = random.Random(machines)
    groups = [machine(number, machines) for number in range(machines)]
    waiters = [waiter(*groups, arrived=0) for _ in range(machines * CLIENTS_PER_MACHINE)]
    endings = []
    tiebreak = count()
    now = 0.0
    planning_seconds = 0.0
    tokens_done = 0.0
    for _ in range(REQUESTS):
        began = time.process_time()
        actions = plan(Snapshot(waiters, [], BUDGET, SWAP_AFTER), now)
        planning_seconds += time.process_time() - began
        for action in actions:
            if isinstance(action, Predict):
                action.waiter.prediction = action
            elif isinstance(action, Admit):
                waiters.remove(action.waiter)
                worker = action.grant.worker
                worker.in_flight += 1
                worker.grants.append(action.grant)
                tokens = REPLY_TOKENS * chance.uniform(0.5, 1.5)
                ends_at = now + tokens * worker.group.speed.decode
                heapq.heappush(endings, (ends_at, next(tiebreak), tokens, action.grant))
        now, _, tokens, grant = heapq.heappop(endings)
        grant.worker.in_flight -= 1
        grant.worker.grants.remove(grant)
        tokens_done += tokens
        waiters.append(waiter(*groups, arrived=now))
    tokens_done += sum(tokens - (end - now) / grant.worker.group.speed.decode for end, _, tokens, grant in endings)
    most_per_second = sum(SLOTS / each.speed.decode for each in groups)
    return planning_seconds / REQUESTS, tokens_done / now / most_per_second


def main() -> None:
    targets = {}
    for machines in MACHINE_COUNTS:
        seconds, share = simulate(machines)
        print(f"{machines:3} machines: {seconds * 1e6:7.0f} us a plan, {share:.0%} of their summed throughput")
        targets[f"{machines} machines: {share:.0%} >= 90% of the summed throughput"] = share >= 0.9
    conclude(targets)


if __name__ == "__main__":
    main()
