"""`hostler inspect`: explains a model's quantisation, and estimates the memory that it needs."""

import asyncio
import json
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

from hostler_backends.engines import able_engines
from hostler_backends.engines.engine import Engine
from hostler_backends.models import describe
from hostler_backends.models.info import ModelError, ModelInfo
from hostler_backends.models.memory import kv_cache_bytes, size_words
from hostler_backends.models.quantization import explain
from hostler_backends.models.source import Repo, parse_source, source_name

from ..budget import Budget
from ..config import Settings, inherit, load_settings
from ..inventory.assembly import Assembly
from ..inventory.speculation import SpeculationChooser
from ..status import speculation_status
from ..variants import AnyVariant, Unservable, as_planned, engine_for, environment, from_file, on_engine, speculation_of
from . import CommandError
from .tables import console, table, text

Report = dict[str, Any]
"""What `--json` prints. The tables are made from it too."""

_CONTEXTS = (2048, 8192, 32_768, 65_536, 131_072)
_KV_BITS = (16, 8, 4)


def run(arguments: Namespace) -> None:
    settings = load_settings(arguments.config)
    budget = Budget.of(settings.memory)
    variant = _find_variant(arguments.source, settings, budget)
    if _ask_engine(variant):
        variant = _find_variant(arguments.source, settings, budget)
    assert variant.info is not None
    report = _report(variant.info, variant, budget, arguments.context, arguments.kv_bits)
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        _show(report, budget)


def _ask_engine(variant: AnyVariant) -> bool:
    """Has the variant's engine measure it afresh, and says whether one was installed to ask."""
    assert variant.info is not None
    env = environment(variant.settings)
    try:
        engine = engine_for(variant.settings, variant.info)
    except ModelError:
        return False
    asyncio.run(engine.measure(variant.info.path, env))
    speculation = speculation_of(variant)
    if speculation and speculation.draft:
        asyncio.run(engine.measure(speculation.draft.path, env))
    return True


def _find_variant(name: str, settings: Settings, budget: Budget) -> AnyVariant:
    """Makes a variant from a source on the disk. If there is no such source, `name` is looked up in the catalog."""
    source = parse_source(name, Path.cwd())
    path = source.downloaded() if isinstance(source, Repo) else source
    if path is None or not path.exists():
        for variant in Assembly(settings, budget).catalog().named(name):
            if variant.info:
                return variant
    if path is None:
        raise CommandError(f"{source} is not on this disk. Get it with: hostler pull {source}")

    info = describe(path)
    gpu = budget.machine.gpu
    variant = from_file(source_name(source), inherit(settings.defaults, source=source), info, gpu)
    engines = able_engines(info.format, info.task)
    if isinstance(variant, Unservable) and engines:
        # Its memory can be estimated from its header even when no installed engine runs it.
        guessed = on_engine(variant.model, variant.settings, engines[0], info, gpu)
        fitted = budget.fit([guessed])[guessed]
        return replace(variant, planned=as_planned(fitted))
    variant = SpeculationChooser().apply(variant)
    return budget.fit([variant])[variant]


def _report(info: ModelInfo, variant: AnyVariant, budget: Budget, context: int | None, kv_bits: int | None) -> Report:
    """Gathers the model's facts, and estimates its memory at the chosen settings and at the usual others."""
    planned = as_planned(variant)
    engine = planned.adapter if planned and isinstance(planned.adapter, Engine) else None
    chosen_context = engine.context if engine else None
    context = context or chosen_context or info.context_length or _CONTEXTS[0]
    kv_bits = kv_bits or variant.settings.kv_bits or 16

    def estimate(tokens: int, bits: int) -> dict[str, Any]:
        kv_cache = kv_cache_bytes(info.shape, tokens, bits)
        kv_pool = None
        memory = None
        fits = None
        if engine:
            sized = replace(engine, context=tokens, kv_bits=bits)
            kv_cache = sized.kv_bytes(requests=1)
            kv_pool = sized.kv_bytes(sized.concurrency)
            memory = sized.footprint.of(1)
            fits = memory <= budget.bytes
        return {
            "context": tokens,
            "kv_bits": bits,
            "kv_cache_bytes": kv_cache,
            "kv_pool_bytes": kv_pool,
            "memory_bytes": memory,
            "fits": fits,
        }

    limit = info.context_length or _CONTEXTS[-1]
    below_limit = [tokens for tokens in _CONTEXTS if tokens < limit]
    contexts = sorted({context, limit, *below_limit})
    largest_first = sorted(info.tensors, key=lambda kind: info.tensors[kind].bytes, reverse=True)
    return {
        "path": str(info.path),
        "format": info.format,
        "architecture": info.architecture,
        "task": info.task,
        "vision": info.vision,
        "context_length": info.context_length,
        "quantization": info.quantization,
        "quantization_meaning": explain(info),
        "parameters": info.parameters,
        "bits_per_weight": round(info.bits_per_weight, 4),
        "weights_bytes": info.weights_bytes,
        "tensor_types": {kind: vars(info.tensors[kind]) for kind in largest_first},
        "engine": engine.name if engine else None,
        "parallel": engine.concurrency if engine else None,
        **speculation_status(variant),
        "measured": engine is not None and engine.measured.layers is not None,
        "problem": variant.problem if isinstance(variant, Unservable) else None,
        "notices": variant.notices,
        **estimate(context, kv_bits),
        "budget_bytes": budget.bytes,
        "estimates": [estimate(tokens, bits) for tokens in contexts for bits in _KV_BITS],
    }


def _show(report: Report, budget: Budget) -> None:
    out = console()
    out.print(text(report["path"]))
    out.print(table(("Format", report["format"].upper()), _fact_rows(report)), "")
    out.print(table(("TENSOR TYPE", "PARAMETERS", "SIZE", "BITS"), _tensor_rows(report)), "")
    if report["engine"]:
        _show_memory(report, budget)
    elif not report["problem"]:
        out.print("No engine runs this kind of model in this format.")
    for warning in filter(None, [report["problem"], *report["notices"]]):
        out.print(text(f"Warning: {warning}"))


def _show_memory(report: Report, budget: Budget) -> None:
    out = console()
    kv_columns = [f"{bits}-BIT KV" for bits in _KV_BITS]
    out.print(f"Memory of one {report['engine']} worker, and of one request's KV cache:")
    out.print(table(("CONTEXT", *kv_columns), _memory_rows(report)), "")
    out.print(f"* the chosen context. ! over the memory budget of {budget}.")
    source = f"was measured by {report['engine']}" if report["measured"] else "is a guess from the header"
    out.print(f"The cache's shape {source}.")


def _fact_rows(report: Report) -> list[tuple[str, str]]:
    kind = f"{report['architecture']}, {report['task']}"
    if report["vision"]:
        kind += ", sees images"
    limit = f"{report['context_length']:,} tokens" if report["context_length"] else "not stated"
    return [
        ("Model", kind),
        ("Parameters", f"{report['parameters']:,}"),
        ("Context limit", limit),
        ("Quantisation", f"{report['quantization']} ({report['quantization_meaning']})"),
        ("Weights", f"{size_words(report['weights_bytes'])}, {report['bits_per_weight']:.2f} bits per weight"),
        ("Speculation", " ".join(filter(None, [report["speculate"], report["draft"]])) or "-"),
    ]


def _tensor_rows(report: Report) -> list[tuple[object, ...]]:
    rows: list[tuple[object, ...]] = []
    for kind, tensors in report["tensor_types"].items():
        share = tensors["parameters"] / report["parameters"]
        bits = None
        if tensors["parameters"]:
            bits = f"{tensors['bytes'] * 8 / tensors['parameters']:.2f}"
        rows.append((kind, f"{share:.1%}", size_words(tensors["bytes"]), bits))
    return rows


def _memory_rows(report: Report) -> list[list[str]]:
    """Makes a row for each context, with a cell for each width of the KV cache."""
    rows: dict[int, list[str]] = {}
    for estimate in report["estimates"]:
        context = estimate["context"]
        if context not in rows:
            chosen_mark = " *" if context == report["context"] else ""
            rows[context] = [f"{context:,}{chosen_mark}"]
        cell = f"{size_words(estimate['memory_bytes'])} (KV {size_words(estimate['kv_cache_bytes'])})"
        if not estimate["fits"]:
            cell += " !"
        rows[context].append(cell)
    return list(rows.values())
