"""`hostler serve`: runs the proxy."""

import json
import logging
import shlex
import signal
import sys
from argparse import Namespace
from dataclasses import replace
from functools import partial

import uvloop

from hostler_backends.protocol.abilities import Ability

from .. import descriptors
from ..budget import Budget
from ..catalog import Catalog, Model
from ..config import ConfigError, Settings, config_file, load_settings, with_sources
from ..inventory.assembly import Assembly
from ..inventory.downloads import download, missing_repos
from ..logs import printable, set_up_logging
from ..loop import AwakeLoop
from ..output import STDERR, STDOUT, output
from ..service.host import Host
from ..web.listen import check_exposure, listen
from ..web.reload import Reloader
from ..web.server import serve
from . import CommandError

_MAX_NAMES_SHOWN = 8

# The route and the body of an example request for each ability, in order of preference.
_EXAMPLES: dict[Ability, tuple[str, dict[str, object]]] = {
    Ability.GENERATE: ("chat/completions", {"messages": [{"role": "user", "content": "Say hello."}], "max_tokens": 24}),
    Ability.EMBED: ("embeddings", {"input": "Hello"}),
    Ability.RERANK: ("rerank", {"query": "a pet", "documents": ["a cat", "a car"]}),
}


def run(arguments: Namespace) -> None:
    """Opens the port, prepares the sources on the command line, and serves until it is told to stop."""
    # SIGHUP asks for a reload. Until the server handles it, it must not end the process.
    signal.signal(signal.SIGHUP, lambda number, frame: None)
    try:
        output.start(arguments.log_file)
    except OSError as error:
        raise ConfigError(f"Can't write the log to {arguments.log_file}: {error.strerror}.") from None
    host = Host()
    reloader = Reloader(config_file(arguments.config))
    settings = _load_settings(arguments)
    check_exposure(settings)

    sockets = listen(settings.listen)
    configured_address = settings.listen
    bound_address = replace(configured_address, port=sockets[0].getsockname()[1])  # These differ for port 0.
    set_up_logging()
    descriptors.raise_limit()
    # While a thread works on a large request, the event loop waits this long for Python's lock, several times a token.
    sys.setswitchinterval(0.001)

    # Until the server handles SIGTERM, it raises KeyboardInterrupt, so that a download is stopped too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    budget = Budget.of(settings.memory)
    _prepare_sources(arguments.sources, settings, budget)

    def as_served(loaded: Settings) -> Settings:
        """Adds the command line's sources and the bound address to freshly loaded settings.

        A reload can't change the address, so the settings are checked against the one that is really in use.
        """
        served = with_sources(replace(loaded, listen=bound_address), arguments.sources)
        check_exposure(served)
        if loaded.listen != configured_address:
            logging.getLogger("hostler").warning("%s: takes effect only after a restart.", loaded.listen_place)
        return served

    settings = as_served(settings)
    reloader.load = lambda: as_served(_load_settings(arguments))
    _say(f"Hostler is listening on {_api_url(settings)}\nMemory budget: {budget}")
    uvloop.run(serve(settings, budget, sockets, reloader, host, partial(_greet, settings)), loop_factory=AwakeLoop)


def _load_settings(arguments: Namespace) -> Settings:
    """Loads the config, and lets `--listen` override its address."""
    settings = load_settings(arguments.config)
    if arguments.listen:
        return replace(settings, listen=arguments.listen, listen_place="--listen")
    return settings


def _say(text: str, descriptor: int = STDOUT) -> None:
    output.write(descriptor, text)
    output.flush()


def _prepare_sources(sources: list[str], settings: Settings, budget: Budget) -> None:
    """Downloads the sources on the command line, and fails if any of them can't be served.

    A broken model in the config is treated more gently: the other models are served without it.
    """
    without_models = replace(settings, models={}, discover=None)
    assembly = Assembly(with_sources(without_models, sources), budget)
    for repo in missing_repos(assembly.catalog().variants):
        _say(f"Downloading {repo}", STDERR)
        failure = uvloop.run(download(repo, settings))
        if failure:
            raise CommandError(failure)
    unservable = assembly.catalog().unservable
    if unservable:
        raise CommandError(unservable[0].problem)


def _api_url(settings: Settings) -> str:
    return f"http://{settings.listen.for_clients}/v1"


def _greet(settings: Settings, catalog: Catalog) -> None:
    """Prints the models, the live page's address, and a request to try. Preloaded models come first."""
    usable = [model for model in catalog.models.values() if model.servable]
    models = sorted(usable, key=lambda model: not model.preloads)
    lines = [f"Models: {_model_names(models)}", f"Live page: http://{settings.listen.for_clients}/ui"]
    example = _example_request(models)
    if example:
        route, body = example
        lines.append(f"Try it:\n  {_curl_command(settings, route, body)}")
    _say("\n".join(lines))


def _model_names(models: list[Model]) -> str:
    if not models:
        return "none yet. Get one with `hostler pull REPO`; `hostler models` says what was skipped."
    names = ", ".join(printable(model.name) for model in models[:_MAX_NAMES_SHOWN])
    if len(models) > _MAX_NAMES_SHOWN:
        names += f" and {len(models) - _MAX_NAMES_SHOWN} more"
    return names


def _example_request(models: list[Model]) -> tuple[str, dict[str, object]] | None:
    """Returns the route and the body of the first example that one of the models can answer."""
    for ability, (route, fields) in _EXAMPLES.items():
        for model in models:
            if any(ability in variant.adapter.abilities for variant in model.servable):
                return route, {"model": model.name, **fields}
    return None


def _curl_command(settings: Settings, route: str, body: dict[str, object]) -> str:
    words = ["curl", shlex.quote(f"{_api_url(settings)}/{route}"), "-H 'Content-Type: application/json'"]
    if settings.api_keys:
        words.append('-H "Authorization: Bearer $HOSTLER_API_KEY"')
    words += ["-d", shlex.quote(json.dumps(body))]
    return " ".join(words)
