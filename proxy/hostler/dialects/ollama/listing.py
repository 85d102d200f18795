"""The catalog and the workers as Ollama lists them."""

import hashlib
import time
from contextlib import suppress

from hostler_backends.engines.engine import Engine
from hostler_backends.protocol.request import Json

from ...fleet import Worker
from ...variants import AnyVariant, as_planned
from ..capabilities import capabilities_of, context_of
from ..dialect import ViewContext
from ..translation import timestamp

_VERSION = "0.13.4"  # The version of Ollama whose API this is. Clients compare it, and need whole numbers.
_A_CENTURY = 100 * 365 * 86400  # It stands for never, because an expiry must be a date.


def version(view: ViewContext) -> Json:
    return {"version": _VERSION}


def tags(view: ViewContext) -> Json:
    """Lists the models, each described by its preferred variant, with the capabilities of all."""
    entries = []
    for model in view.catalog.models.values():
        if model.is_listed:
            variants = model.servable or model.variants
            entry = _entry(variants[0])
            entry["modified_at"] = _modified(variants[0])
            entry["capabilities"] = capabilities_of(variants)
            context = context_of(model.servable)
            if context:
                entry["details"]["context_length"] = context
            entries.append(entry)
    return {"models": entries}


def processes(view: ViewContext) -> Json:
    """Lists the loaded models, each once."""
    by_model = {worker.variant.model: _process(worker) for worker in view.running}
    return {"models": list(by_model.values())}


def _process(worker: Worker) -> Json:
    variant = worker.variant
    size = variant.footprint.of(1)
    is_on_gpu = isinstance(variant.adapter, Engine) and variant.adapter.gpu is not None
    seconds_left = _A_CENTURY if variant.settings.pinned else max(worker.idle_until - time.monotonic(), 0)
    return {
        **_entry(variant),
        "size": size,
        "size_vram": size if is_on_gpu else 0,
        "context_length": variant.context or 0,
        "expires_at": timestamp(time.time() + min(seconds_left, _A_CENTURY)),
    }


def show(view: ViewContext) -> Json:
    """Describes one model by its preferred variant, with the capabilities of all."""
    selection = view.catalog.select(view.name)
    variants = selection.servable or selection.variants
    first = variants[0]
    info = first.info
    planned = as_planned(first)
    context = planned.context if planned else None
    architecture = info.architecture if info else "unknown"
    facts: Json = {"general.architecture": architecture, "general.basename": selection.model.name}
    if context:
        facts[f"{architecture}.context_length"] = context
    if info:
        facts["general.parameter_count"] = info.parameters
        facts[f"{architecture}.embedding_length"] = info.shape.width
    return {
        "modelfile": "",
        "parameters": f"num_ctx {context}" if context else "",
        "template": info.template if info else "",
        "details": _details(first),
        "model_info": facts,
        "capabilities": capabilities_of(variants),
        "modified_at": _modified(first),
    }


def _entry(variant: AnyVariant) -> Json:
    name = variant.model if ":" in variant.model else f"{variant.model}:latest"
    digest = hashlib.sha256(f"{name} {variant.origin}".encode(errors="replace")).hexdigest()
    size = variant.info.weights_bytes if variant.info else 0
    return {"name": name, "model": name, "size": size, "digest": digest, "details": _details(variant)}


def _details(variant: AnyVariant) -> Json:
    info = variant.info
    return {
        "parent_model": "",
        "format": variant.format,
        "family": info.architecture if info else "",
        "families": [info.architecture] if info else [],
        "parameter_size": _parameter_size(info.parameters if info else 0),
        "quantization_level": info.quantization if info else "",
    }


def _parameter_size(count: int) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.1f}B"
    return f"{count / 1e6:.0f}M" if count else ""


def _modified(variant: AnyVariant) -> str:
    if variant.info:
        with suppress(OSError, ValueError, OverflowError):
            return timestamp(variant.info.path.stat().st_mtime)
    return timestamp(0)
