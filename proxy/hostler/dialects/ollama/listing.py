"""The catalog and the workers as Ollama lists them."""

import hashlib
import time
from contextlib import suppress

from hostler_backends.engines.engine import Engine
from hostler_backends.protocol.abilities import Ability
from hostler_backends.protocol.request import Json

from ...catalog import Model
from ...fleet import Worker
from ...variants import Variant
from ..dialect import ViewContext
from ..translation import timestamp

_VERSION = "0.13.4"  # of the API. Clients compare it, and want whole numbers

_CAPABILITIES = {
    Ability.GENERATE: "completion",
    Ability.TOOLS: "tools",
    Ability.IMAGES: "vision",
    Ability.EMBED: "embedding",
}
_A_CENTURY = 100 * 365 * 86400


def version(view: ViewContext) -> Json:
    return {"version": _VERSION}


def tags(view: ViewContext) -> Json:
    firsts = ((model.usable or model.variants)[0] for model in view.catalog.models.values() if model.offered)
    return {"models": [{**_entry(variant), "modified_at": _modified(variant)} for variant in firsts]}


def processes(view: ViewContext) -> Json:
    return {"models": list({worker.variant.model: _process(worker) for worker in view.running}.values())}


def _process(worker: Worker) -> Json:
    variant = worker.variant
    size, on_gpu = variant.footprint.of(1), isinstance(variant.adapter, Engine) and variant.adapter.gpu is not None
    left = _A_CENTURY if variant.settings.pinned else min(max(worker.idle_until - time.monotonic(), 0), _A_CENTURY)
    loaded = {"size": size, "size_vram": size * on_gpu, "context_length": variant.context or 0}
    return {**_entry(variant), **loaded, "expires_at": timestamp(time.time() + left)}


def show(view: ViewContext) -> Json:
    choice = view.catalog.choose(view.name)
    model = Model(choice.model.name, tuple(choice.variants))
    variants = model.usable or model.variants
    first, info = variants[0], variants[0].info
    # Nothing says what a command or a server runs, and a client that saw "embedding" might not offer it for chat.
    able = {
        each
        for v in variants
        for each in (v.adapter.abilities if v.adapter and v.info else (Ability.GENERATE, Ability.TOOLS))
    }
    capabilities = [word for ability, word in _CAPABILITIES.items() if ability in able]
    architecture = info.architecture if info else "unknown"
    facts: Json = {"general.architecture": architecture, "general.basename": model.name}
    if first.context:
        facts[f"{architecture}.context_length"] = first.context
    if info:
        facts |= {"general.parameter_count": info.parameters, f"{architecture}.embedding_length": info.shape.width}
    return {
        "modelfile": "",
        "parameters": f"num_ctx {first.context}" if first.context else "",
        "template": info.template if info else "",
        "details": _details(first),
        "model_info": facts,
        "capabilities": capabilities + ["thinking"] * any(each.info.thinks for each in variants if each.info),
        "modified_at": _modified(first),
    }


def _entry(variant: Variant) -> Json:
    name = variant.model if ":" in variant.model else f"{variant.model}:latest"
    digest = hashlib.sha256(f"{name} {variant.origin}".encode(errors="replace")).hexdigest()
    size = variant.info.weights_bytes if variant.info else 0
    return {"name": name, "model": name, "size": size, "digest": digest, "details": _details(variant)}


def _details(variant: Variant) -> Json:
    info = variant.info
    count = info.parameters if info else 0
    return {
        "parent_model": "",
        "format": variant.format,
        "family": info.architecture if info else "",
        "families": [info.architecture] if info else [],
        "parameter_size": f"{count / 1e9:.1f}B" if count >= 1e9 else f"{count / 1e6:.0f}M" if count else "",
        "quantization_level": info.quantization if info else "",
    }


def _modified(variant: Variant) -> str:
    with suppress(OSError, ValueError, OverflowError):
        if variant.info:
            return timestamp(variant.info.path.stat().st_mtime)
    return timestamp(0)
