"""`hostler bench --tune`: finds the fastest kind of speculation for each variant, and stores it for `speculate: auto`.

A worker's speculation is fixed when it starts. So each kind is tried in a temporary Hostler that serves only that
variant, with its own engine and settings.
"""

import json
import statistics
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from hostler_backends.engines.engine import Engine
from hostler_backends.engines.speculation import Drafter
from hostler_backends.models.info import ModelError, Task
from hostler_backends.models.source import Source

from ..budget import Budget
from ..catalog import Catalog
from ..config import load_settings, with_sources
from ..errors import HostlerError
from ..inventory.assembly import Assembly
from ..inventory.speculation import SpeculationChooser
from ..speeds import FORMAT_VERSION, add_tunings, results_file
from ..variants import AnyVariant, Unservable, Variant
from . import CommandError, prompts
from .remote import Remote
from .tables import console, table, text
from .temporary import sources_among, temporary_hostler
from .timing import TIMEOUT_SECONDS, Workload, measure, warm_up

Trial = dict[str, Any]
"""One kind's figures: `speculate`, and either `tokens_per_second` by case, or a `problem`."""

_OUTPUT_TOKENS = 256  # N-grams draft only after 24 tokens have matched, so a short reply would hide their gain.
_CONCURRENCY = (1, 4)
_PROMPTS = {"edit": prompts.edit, "prose": prompts.prose}
_LEAST_GAIN = 1.05  # Less may be noise, and is not worth a drafter's memory.
_LARGEST_DRAFT = 1 / 4  # Of the model's parameters. A larger draft costs about what it saves.


def run(arguments: Namespace) -> None:
    """Tunes, stores and prints each variant. It fails afterwards if any could not be tuned."""
    if arguments.url:
        raise CommandError("--tune starts the engines itself, so it takes no --url. Run it on that machine.")
    settings = with_sources(load_settings(arguments.config), sources_among(arguments.models))
    budget = Budget.of(settings.memory)
    catalog = Assembly(settings, budget).catalog()
    tunings = []
    problems = []
    for variant in _named_variants(catalog, arguments.models):
        try:
            tuning = _tune(_tunable(variant), catalog, budget, arguments)
        except CommandError as error:
            problems.append(f"{variant.label}: {error}")
            continue
        tunings.append(tuning)
        if not arguments.json:
            _show(tuning, variant)
    if arguments.json:
        print(json.dumps({"version": FORMAT_VERSION, "tunings": tunings}, indent=2))
    if tunings:
        _store(tunings, Remote(arguments))
    if problems:
        raise CommandError("\n".join(problems))


def _named_variants(catalog: Catalog, names: Sequence[str]) -> list[AnyVariant]:
    try:
        return list(dict.fromkeys(variant for name in names for variant in catalog.select(name).variants))
    except HostlerError as error:
        raise CommandError(str(error)) from None


def _tunable(variant: AnyVariant) -> Variant:
    """Returns the variant if Hostler is what decides how it speculates, and raises a CommandError otherwise."""
    if variant.settings.command or variant.settings.server:
        raise CommandError("A command or a server has its own flags for speculation. Set them there.")
    if isinstance(variant, Unservable):
        raise CommandError(variant.problem)
    assert isinstance(variant.adapter, Engine)
    if variant.adapter.info.task is not Task.CHAT:
        raise CommandError("Only a model that writes text can speculate.")
    if variant.adapter.speculation.by_args:
        raise CommandError("Its `args` choose how it speculates. Remove those flags to have it tuned.")
    return variant


def _tune(variant: Variant, catalog: Catalog, budget: Budget, arguments: Namespace) -> dict[str, Any]:
    workload = Workload(arguments.prompt_tokens, arguments.output_tokens or _OUTPUT_TOKENS, arguments.rounds)
    levels = arguments.concurrency or _CONCURRENCY
    kinds = _kinds(variant, catalog)
    with suppress(CommandError):
        # A running Hostler lets go of it, so that it is not in memory twice.
        Remote(arguments).call("POST", "/hostler/unload", {"model": variant.model}, timeout=None)

    trials = []
    for kind in kinds:
        print(f"{variant.label}: trying {kind}", file=sys.stderr)
        try:
            with _serving(variant, kind, budget) as remote:
                trials.append({"speculate": str(kind), "tokens_per_second": _measure(remote, levels, workload)})
        except CommandError as error:
            if kind is Drafter.OFF:
                raise
            trials.append({"speculate": str(kind), "problem": str(error)})
    return {
        "key": variant.key,
        "model": variant.model,
        "speculate": winner(trials),
        "trials": trials,
        **asdict(workload),
        "measured_at": datetime.now(UTC).isoformat(timespec="seconds"),
    }


def _kinds(variant: Variant, catalog: Catalog) -> list[Drafter | Source]:
    """Lists the values of `speculate` that the variant's model and engine have, beginning with `off`.

    The drafts are the one that its settings name, and the smallest model on the disk that has its vocabulary.
    """
    chooser = SpeculationChooser()

    def is_usable(kind: Drafter | Source) -> bool:
        try:
            return chooser.speculating(variant, kind).adapter.abilities == plain.adapter.abilities
        except ModelError:
            return False

    plain = chooser.speculating(variant, Drafter.OFF)
    assert variant.info is not None
    models = sorted((each.info for each in catalog.variants if each.info), key=lambda info: info.weights_bytes)
    small = [info.path for info in models if info.parameters <= variant.info.parameters * _LARGEST_DRAFT]
    found_draft = next(filter(is_usable, small), None)
    wanted = dict.fromkeys([Drafter.OFF, Drafter.NGRAM, Drafter.MTP, variant.settings.speculate, found_draft])
    kinds = [kind for kind in wanted if kind and is_usable(kind)]
    if kinds == [Drafter.OFF]:
        raise CommandError(
            f"{variant.adapter_name} has no way to speculate with it. A current llama-server has n-grams, and mlx-lm "
            "needs a model with full attention, and a far smaller one of its family on the disk."
        )
    return kinds


@contextmanager
def _serving(variant: Variant, kind: Drafter | Source, budget: Budget) -> Iterator[Remote]:
    """Runs a Hostler whose one model is the variant, with this kind of speculation."""
    own = variant.settings
    assert variant.info is not None
    model = {
        "source": str(variant.info.path),
        "engine": variant.adapter_name,
        "speculate": str(kind),
        "context": own.context,
        "parallel": own.parallel,
        "kv_bits": own.kv_bits,
        "wired": own.wired,
        "args": own.args,
        "env": dict(own.env),
    }
    config = {
        "discover": False,
        "saved_caches": 0,
        "history": 0,
        "memory": f"{budget.bytes}B",
        "models": {"tuned": model},
    }
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "config.yaml")
        # The values have been read once, so what looks like a variable in them is text.
        file.write_text(json.dumps(config, ensure_ascii=False).replace("${", "$${"))
        with temporary_hostler(file) as url:
            yield Remote(Namespace(url=url))


def _measure(remote: Remote, levels: Sequence[int], workload: Workload) -> dict[str, float]:
    """Returns the tokens a second of all requests together, for each prompt at each level of concurrency."""
    rates = {}
    with remote.client(TIMEOUT_SECONDS) as http:
        warm_up(http, "tuned")
        for name, prompt in _PROMPTS.items():
            for level in levels:
                figures = measure(http, "tuned", level, workload, prompt)
                rates[f"{name} x{level}"] = figures["total_tokens_per_second"]
    return rates


def winner(trials: Sequence[Trial]) -> str:
    """Returns the kind with the greatest gain over the first trial, which is `off`, unless that gain is slight."""
    best = max(trials, key=lambda trial: _gain(trial, trials[0]))
    return str(best["speculate"] if _gain(best, trials[0]) >= _LEAST_GAIN else Drafter.OFF)


def _gain(trial: Trial, plain: Trial) -> float:
    """The geometric mean of a trial's speeds over those without speculation. It is 0 for one that failed."""
    if "problem" in trial:
        return 0
    rates = trial["tokens_per_second"]
    return statistics.geometric_mean(rates[case] / rate for case, rate in plain["tokens_per_second"].items())


def _store(tunings: list[dict[str, Any]], running: Remote) -> None:
    try:
        add_tunings({tuning["key"]: tuning for tuning in tunings})
    except (OSError, ValueError) as error:
        raise CommandError(f"The winners were not stored in {results_file()}: {error}") from None
    with suppress(CommandError):
        # A request for the model list has a running Hostler read them.
        running.call("GET", "/v1/models")


def _show(tuning: dict[str, Any], variant: AnyVariant) -> None:
    out = console()
    trials = tuning["trials"]
    cases = list(trials[0]["tokens_per_second"])
    rows = []
    for trial in trials:
        if "problem" not in trial:
            rates = [f"{rate:.1f}" for rate in trial["tokens_per_second"].values()]
            rows.append((trial["speculate"], *rates, f"{_gain(trial, trials[0]):.2f}"))
    out.print(text(f"{':'.join([variant.model, *variant.selectors])}, in tokens a second"), style="bold")
    out.print(table(("SPECULATE", *(case.upper() for case in cases), "GAIN"), rows))
    for trial in trials:
        if "problem" in trial:
            out.print(text(f"{trial['speculate']} failed: {trial['problem']}"), style="yellow")
    advice = "`speculate: auto` now uses it."
    if variant.settings.speculate is not None:
        advice = "Set `speculate: auto` in the config to use it."
    out.print(text(f"The winner is {tuning['speculate']}. {advice}"), end="\n\n")
