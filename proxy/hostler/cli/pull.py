"""`hostler pull`: downloads a model from Hugging Face, and says how to ask for it."""

import asyncio
from argparse import Namespace
from contextlib import suppress
from functools import partial
from pathlib import Path

from hostler_backends.engines.download import check_runnable
from hostler_backends.models import describe
from hostler_backends.models.hub import download
from hostler_backends.models.info import ModelError, ModelInfo
from hostler_backends.models.source import Repo, parse_repo, source_name

from ..budget import Budget
from ..config import Settings, VariantSettings, load_settings
from ..inventory.assembly import Assembly
from ..inventory.downloads import has_own_setup, settings_for
from ..variants import AnyVariant, Unservable, engine_for, environment, from_file
from . import CommandError


def run(arguments: Namespace) -> None:
    settings = load_settings(arguments.config)
    repo = parse_repo(arguments.repo)
    if repo is None:
        raise CommandError(f"{arguments.repo!r} is not a repo. Write it like org/name, or org/name:Q4_K_M.")
    tuning = settings_for(repo, settings)

    check = None
    if not (arguments.force or has_own_setup(tuning)):
        check = partial(check_runnable, env=environment(tuning))
    info = describe(download(repo, unusable={}, check=check), task=tuning.task)
    print(f"{Repo(repo.id)} ({info.quantization}) is at {info.path}")
    for notice in info.notices:
        print(f"Warning: {notice}")

    _ask_engine(info, tuning)
    print(_advice(repo, info, tuning, settings))


def _ask_engine(info: ModelInfo, tuning: VariantSettings) -> None:
    """Has the engine measure the downloaded files. Its answer is remembered, so every list of models shows it."""
    with suppress(ModelError):
        asyncio.run(engine_for(tuning, info).measure(info.path, environment(tuning)))


def _advice(repo: Repo, info: ModelInfo, tuning: VariantSettings, settings: Settings) -> str:
    """Says how to ask for the model, or why it can't be served."""
    if info.needs_args and not tuning.args:
        return f"It can't be served now. It {info.needs_args}"
    budget = Budget.of(settings.memory)
    variant = _variant_at(info.path, settings, budget)
    if isinstance(variant, Unservable):
        return f"Its name is {variant.model}, but it can't be served now. {variant.problem}"
    if variant:
        exact_name = f"{variant.model}:{info.quantization.lower()}"
        return f"Ask for it as {variant.model}, or {exact_name} for exactly this build."

    # Discovery is off or has passed over it, so it is judged as it would be on the command line.
    variant = from_file(source_name(repo), tuning, info, budget.machine.gpu)
    variant = budget.fit([variant])[variant]
    if isinstance(variant, Unservable):
        return f"It can't be served now. {variant.problem}"
    return f"Serve it with: hostler serve {repo}"


def _variant_at(path: Path, settings: Settings, budget: Budget) -> AnyVariant | None:
    """Finds the catalog's variant whose weights are at `path`."""
    for variant in Assembly(settings, budget).catalog().variants:
        if variant.info and variant.info.path.resolve() == path.resolve():
            return variant
    return None
