"""The catalog and the fleet as JSON, for the routes and the commands."""

from typing import Any

from .catalog import Model
from .fleet import Worker
from .variants import Variant


def model_status(model: Model) -> dict[str, Any]:
    return {
        "name": model.name,
        "aliases": model.aliases,
        "variants": [_variant(each, model) for each in model.variants],
    }


def _variant(variant: Variant, model: Model) -> dict[str, Any]:
    others = {pin for other in model.variants if other is not variant for pin in other.pins}
    return {
        "format": variant.format,
        "quantization": variant.info.quantization if variant.info else None,
        "bits_per_weight": round(variant.info.bits_per_weight, 2) if variant.info else None,
        "pinned_name": next((f"{model.name}:{pin}" for pin in variant.pins if pin not in others), None),
        "key": variant.key,
        "engine": variant.adapter.name if variant.adapter else None,
        "source": variant.origin,
        "context": variant.context,
        "parallel": variant.parallel,
        "replicas": 1 if variant.server else variant.settings.replicas,
        "task": variant.info.task if variant.info else None,
        "weights_bytes": variant.info.weights_bytes if variant.info else None,
        "memory_bytes": variant.footprint.of(1),
        "fits": not variant.too_large,
        "problem": variant.problem,
    }


def worker_status(worker: Worker) -> dict[str, Any]:
    variant = worker.variant
    first = worker.pool.workers[:1] == [worker]  # it carries the weights that its replicas share
    return {
        "id": worker.id,
        "model": variant.model,
        "variant": variant.key,
        "format": variant.format,
        "engine": variant.adapter.name if variant.adapter else None,
        "state": worker.state,
        "pid": worker.pid,
        "in_flight": worker.in_flight,
        "parallel": worker.parallel,
        "context": variant.context,
        "memory_bytes": variant.footprint.of(1) if first else variant.footprint.each,
    }
