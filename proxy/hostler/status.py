"""The catalog and the fleet as JSON, for the routes and the commands."""

from dataclasses import asdict
from typing import Any

from .catalog import Model
from .fleet import Fleet, Worker
from .variants import LOCAL, AnyVariant, Machine, Unservable, as_planned, speculation_of


def model_status(model: Model, fleet: Fleet | None = None) -> dict[str, Any]:
    return {
        "name": model.name,
        "aliases": model.aliases,
        "variants": [_variant_status(variant, model) | _workers_of(variant, fleet) for variant in model.variants],
        "base": model.base,
    }


def _workers_of(variant: AnyVariant, fleet: Fleet | None) -> dict[str, list[str]]:
    if fleet is None:
        return {}
    return {"workers": [worker.id for group in fleet.groups_of([variant]) for worker in group.workers]}


def _variant_status(variant: AnyVariant, model: Model) -> dict[str, Any]:
    info = variant.info
    planned = as_planned(variant)
    unservable = variant if isinstance(variant, Unservable) else None
    return {
        "format": variant.format,
        "machine": variant.machine,
        "quantization": variant.quantization,
        "bits_per_weight": round(info.bits_per_weight, 2) if info else None,
        "pinned_name": _name_that_selects(variant, model),
        "key": variant.key,
        "engine": variant.adapter_name or None,
        "source": variant.origin,
        "context": planned.context if planned else None,
        "parallel": planned.concurrency if planned else None,
        "replicas": 1 if variant.settings.server else variant.settings.replicas,
        **speculation_status(variant),
        "task": info.task if info else None,
        "weights_bytes": info.weights_bytes if info else None,
        "memory_bytes": planned.footprint.of(1) if planned else 0,
        "fits": not (unservable and unservable.too_large),
        "problem": unservable.problem if unservable else None,
        "notices": variant.notices,
    }


def speculation_status(variant: AnyVariant) -> dict[str, Any]:
    """Says what a variant speculates with, and the draft model's path if it has one."""
    speculation = speculation_of(variant)
    return {
        "speculate": speculation.drafter if speculation else None,
        "draft": str(speculation.draft.path) if speculation and speculation.draft else None,
    }


def _name_that_selects(variant: AnyVariant, model: Model) -> str | None:
    """Returns a name that selects this variant and no other of its model, if there is one."""
    shared = {selector for other in model.variants if other is not variant for selector in other.selectors}
    for selector in variant.selectors:
        if selector not in shared:
            return f"{model.name}:{selector}"
    is_only_local = [other for other in model.variants if other.machine == LOCAL] == [variant]
    return f"{model.name}:{LOCAL}" if is_only_local else None


def worker_status(worker: Worker) -> dict[str, Any]:
    variant = worker.variant
    # Weights that replicas share are counted on the first of them.
    is_first = worker.group.workers[:1] == [worker]
    return {
        "id": worker.id,
        "model": variant.model,
        "variant": variant.key,
        "format": variant.format,
        "engine": variant.adapter.name,
        "machine": variant.machine,
        "state": worker.state,
        "loaded": _is_loaded(worker),
        "pid": worker.pid,
        "in_flight": worker.in_flight,
        "parallel": worker.concurrency,
        "context": variant.context,
        **speculation_status(variant),
        "memory_bytes": variant.footprint.of(1) if is_first else variant.footprint.each,
    }


def _is_loaded(worker: Worker) -> bool | None:
    """Says whether a worker's model is in memory. Of a server that is no Hostler, that is not known."""
    if worker.variant.managed:
        return worker.ready_at is not None
    return worker.far.is_loaded and not worker.absence if worker.far else None


def machine_status(machine: Machine, fleet: Fleet) -> dict[str, Any]:
    workers = [worker for worker in fleet.workers.values() if worker.variant.machine == machine.name]
    reports = [worker.far for worker in workers if worker.far and not worker.absence]
    return {
        **asdict(machine),
        "loaded": list(dict.fromkeys(worker.variant.model for worker in workers if _is_loaded(worker))),
        "in_flight": sum(worker.in_flight for worker in workers),
        "other_clients": max((report.neighbours for report in reports), default=None),
    }
