"""`hostler pull`"""

from argparse import Namespace

from hostler_backends.models import describe
from hostler_backends.models.hub import download
from hostler_backends.models.source import Repo, parse_repo

from ..budget import Budget
from ..config import load_settings
from ..inventory.assembly import Assembly
from . import CommandError


def run(arguments: Namespace) -> None:
    settings = load_settings(arguments.config)
    repo = parse_repo(arguments.repo)
    if repo is None:
        raise CommandError(f"{arguments.repo!r} is not a repo. Write it like org/name, or org/name:Q4_K_M.")
    info = describe(download(repo, unusable={}))
    print(f"{Repo(repo.id)} ({info.quantization}) is at {info.path}")
    variants = Assembly(settings, Budget.of(settings.memory)).catalog().variants
    served = next((each for each in variants if each.info and each.info.path.resolve() == info.path.resolve()), None)
    if served is None:
        print(f"Serve it with: hostler serve {repo}")
    elif served.problem:
        print(f"Its name is {served.model}, but it can't be served now. {served.problem}")
    else:
        print(f"Ask for it as {served.model}, or {served.model}:{served.pins[-1]} for exactly this build.")
