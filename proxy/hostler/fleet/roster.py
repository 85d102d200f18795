"""The fleet's list of groups and workers, kept in step with the catalog. It starts and stops nothing."""

import time
from collections import defaultdict
from collections.abc import Iterable
from itertools import count

from ..speeds import Speed
from ..variants import AnyVariant, Variant
from .states import LEAVING, SERVING, End, State, Worker, WorkerGroup


class Roster:
    def __init__(self) -> None:
        self.groups: dict[Variant, WorkerGroup] = {}
        # The groups that have a process or want one, as an ordered set. A plan looks only at these, so that its cost
        # doesn't grow with the catalog.
        self.active: dict[WorkerGroup, None] = {}
        self.workers: dict[str, Worker] = {}  # By id.
        self.speeds: dict[str, Speed] = {}  # By the variant's key, so that they outlast a reload.

    def groups_of(self, variants: Iterable[AnyVariant]) -> tuple[WorkerGroup, ...]:
        """Returns the groups of those of the variants that have one."""
        return tuple([self.groups[each] for each in variants if isinstance(each, Variant) and each in self.groups])

    def adopt(self, variants: Iterable[Variant]) -> list[Worker]:
        """Gives each variant a group, and returns the workers of the groups that are left over.

        A variant that runs like one of the last catalog takes over its group, with the workers in it.
        """
        unclaimed: defaultdict[str, list[WorkerGroup]] = defaultdict(list)
        for group in self.groups.values():
            unclaimed[group.variant.model].append(group)
        self.groups = {}
        for variant in variants:
            earlier = next((group for group in unclaimed[variant.model] if group.variant.runs_like(variant)), None)
            if earlier:
                unclaimed[variant.model].remove(earlier)
                self._hand_over(earlier, variant)
            self.groups[variant] = earlier or self._new_group(variant)
        left_over = []
        for groups in unclaimed.values():
            for group in groups:
                group.retired = True
                group.wanted = 0
                self.deactivate_if_empty(group)
                left_over += group.workers
        return left_over

    def add(self, group: WorkerGroup, state: State) -> Worker:
        now = time.monotonic()
        worker = Worker(self._free_id(group.variant), group, state, last_used=now, started_at=now)
        group.workers.append(worker)
        self.workers[worker.id] = worker
        if group.variant.managed:
            self.active[group] = None
        return worker

    def remove(self, worker: Worker) -> None:
        worker.become(State.GONE)
        worker.group.workers.remove(worker)
        del self.workers[worker.id]

    def deactivate_if_empty(self, group: WorkerGroup) -> None:
        if not (group.workers or group.wanted):
            self.active.pop(group, None)

    def drain(self, worker: Worker, end: End) -> None:
        """Marks a worker as leaving, and as one that is not to be replaced."""
        if worker.state in LEAVING:
            return
        group = worker.group
        worker.become(State.DRAINING)
        worker.end = end
        still_serving = sum(1 for other in group.workers if other.state in SERVING)
        group.wanted = min(group.wanted, still_serving)
        group.drained_at = time.monotonic()

    def _free_id(self, variant: Variant) -> str:
        """Returns the lowest id that is not in use. Ids are reused, so that a metric's label has few values."""
        if not variant.managed and variant.label not in self.workers:
            return variant.label
        ids = (f"{variant.label}-{number}" for number in count(0 if variant.managed else 1))
        return next(each for each in ids if each not in self.workers)

    def _new_group(self, variant: Variant) -> WorkerGroup:
        group = WorkerGroup(variant, speed=self.speeds.setdefault(variant.key, Speed()))
        if variant.settings.preload:
            self._preload(group)
        return group

    def _hand_over(self, group: WorkerGroup, variant: Variant) -> None:
        before = group.variant.settings
        after = variant.settings
        group.variant = variant
        group.wanted = min(group.wanted, after.replicas)
        # A reload that changes nothing must not load again what was evicted or unloaded since.
        if after.preload and (not before.preload or after.replicas > before.replicas):
            self._preload(group)

    def _preload(self, group: WorkerGroup) -> None:
        if group.variant.managed:
            group.wanted = group.variant.settings.replicas
            self.active[group] = None
