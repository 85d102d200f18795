"""`hostler pull`: downloads a model from Hugging Face, and says how to ask for it."""

from argparse import Namespace
from pathlib import Path

from hostler_backends.models import describe
from hostler_backends.models.hub import download
from hostler_backends.models.source import Repo, parse_repo

from ..budget import Budget
from ..config import Settings, load_settings
from ..inventory.assembly import Assembly
from ..variants import AnyVariant, Unservable
from . import CommandError


def run(arguments: Namespace) -> None:
    settings = load_settings(arguments.config)
    repo = parse_repo(arguments.repo)
    if repo is None:
        raise CommandError(f"{arguments.repo!r} is not a repo. Write it like org/name, or org/name:Q4_K_M.")
    info = describe(download(repo, unusable={}))
    print(f"{Repo(repo.id)} ({info.quantization}) is at {info.path}")

    variant = _variant_at(info.path, settings)
    if variant is None:
        print(f"Serve it with: hostler serve {repo}")
    elif isinstance(variant, Unservable):
        print(f"Its name is {variant.model}, but it can't be served now. {variant.problem}")
    else:
        print(f"Ask for it as {variant.model}, or {variant.model}:{variant.selectors[-1]} for exactly this build.")


def _variant_at(path: Path, settings: Settings) -> AnyVariant | None:
    """Finds the catalog's variant whose weights are at `path`."""
    catalog = Assembly(settings, Budget.of(settings.memory)).catalog()
    for variant in catalog.variants:
        if variant.info and variant.info.path.resolve() == path.resolve():
            return variant
    return None
