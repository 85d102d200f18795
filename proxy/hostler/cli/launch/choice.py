"""Chooses the model for an agent, checks that it is fit for it, and loads it."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from ...logs import printable
from .. import CommandError, NotAllowed
from ..remote import Remote
from .agents import Agent, Target, model_path

_ASSUMED_CONTEXT = 32768
_MAX_NAMES_SHOWN = 12


def choose_model(remote: Remote, agent: Agent) -> str:
    """Returns the only model that the agent can use, or else the only such one that is loaded. Otherwise it asks."""
    entries = remote.call("GET", "/v1/models", timeout=None)["data"]
    names = [entry["id"] for entry in entries if agent.needs in _capabilities(remote, entry)]
    if not names:
        fix = "Get one with `hostler pull REPO`; `hostler models` says what can't be served."
        raise CommandError(f"Hostler has no model that can {_need(agent)}, which {agent.name} needs. {fix}")
    if len(names) == 1:
        return str(names[0])
    workers = []
    with suppress(NotAllowed):
        workers = remote.call("GET", "/hostler/status")["workers"]
    loaded = {worker["model"] for worker in workers if worker["loaded"] and worker["model"] in names}
    if len(loaded) == 1:
        return str(loaded.pop())
    if sys.stdin.isatty() and sys.stderr.isatty():
        return _ask(agent, names)
    shown = printable(", ".join(names[:_MAX_NAMES_SHOWN]))
    raise CommandError(f"{agent.name} could use {len(names)} models. Name one with --model, such as: {shown}.")


def _ask(agent: Agent, names: Sequence[str]) -> str:
    numbered = {str(number): name for number, name in enumerate(names, 1)}
    for number, name in numbered.items():
        print(f"{number:>3}  {printable(name)}", file=sys.stderr)
    print(f"Which model should {agent.name} use? ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline().strip()
    if not answer:
        raise CommandError("No model was chosen. Answer with a number or a name, or give --model.")
    return numbered.get(answer, answer)


def describe_model(remote: Remote, agent: Agent, name: str) -> Target:
    """Returns what the agent must know of a model, or raises the reason that it can't use it."""
    entry = remote.call("GET", model_path(name), timeout=None)
    capabilities = _capabilities(remote, entry)
    if not entry["formats"]:
        # None of its variants can be served. So this starts nothing, and is refused with the reason.
        _load(remote, name)
    if agent.needs not in capabilities:
        raise CommandError(f"{name} can't {_need(agent)}, which {agent.name} needs. Name another model with --model.")
    return Target(
        url=remote.url,
        model=name,
        context=entry["context_length"] or _ASSUMED_CONTEXT,
        is_context_known=entry["context_length"] is not None,
        sees_images="vision" in capabilities,
        thinks="thinking" in capabilities,
    )


def _capabilities(remote: Remote, entry: dict[str, list[str]]) -> list[str]:
    if "capabilities" not in entry or "formats" not in entry:
        fix = "Restart it, or give another address with --url."
        raise CommandError(f"What answers at {remote.url} is an older Hostler, or not Hostler. {fix}")
    return entry["capabilities"]


def _need(agent: Agent) -> str:
    return "call tools" if agent.needs == "tools" else "chat"


def warnings_for(agent: Agent, target: Target) -> Iterator[str]:
    if not target.is_context_known:
        yield (
            f"Hostler doesn't know the context of {target.model}, so {target.context:,} tokens are assumed. "
            "Set its `context` in the config."
        )
    elif target.context < agent.least_context:
        yield (
            f"{target.model} has a context of {target.context:,} tokens, and {agent.name} needs "
            f"{agent.least_context:,} for ordinary jobs. Raise its `context` in the config, or use a smaller model "
            "or quantisation; `hostler inspect` shows what fits."
        )


def load_model(remote: Remote, name: str) -> None:
    """Loads the model now, because an agent would show a long load as a hang, and a failed one as an API error."""
    console = Console(stderr=True)
    description = printable(f"Loading {name}")
    if not console.is_terminal:
        print(f"{description}.", file=sys.stderr)
    columns = (SpinnerColumn(), TextColumn("{task.description}", markup=False), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        progress.add_task(description, total=None)
        _load(remote, name)


def _load(remote: Remote, name: str) -> None:
    """Loads a model by Ollama's empty prompt, which any key that may use the model may send."""
    remote.call("POST", "/api/generate", {"model": name, "stream": False}, timeout=None)
