"""`hostler rm`: deletes a model from the Hugging Face cache, after saying what that frees."""

import sys
from argparse import Namespace
from collections.abc import Sequence

from hostler_backends.models.memory import size_words
from hostler_backends.models.removal import Removal

from ...config import load_settings
from ...logs import printable
from .. import CommandError
from .choice import choose
from .uses import RunningHostler, config_warnings

_MAX_NAMES_SHOWN = 6


def run(arguments: Namespace) -> None:
    settings = load_settings(arguments.config)
    choice = choose(arguments.model, settings)
    if not choice.removals:
        raise CommandError("\n".join(map(printable, ["Nothing was deleted.", *choice.elsewhere])))
    hostler = RunningHostler(arguments, choice.removals)
    freed = size_words(sum(removal.freed_bytes for removal in choice.removals))

    for removal in choice.removals:
        _describe(removal)
    warnings = config_warnings(settings, choice.removals) or hostler.warnings
    for line in (*choice.elsewhere, *warnings, f"This frees {freed}."):
        print(printable(line), flush=True)
    if not arguments.yes:
        _confirm()

    for removal in choice.removals:
        removal.carry_out()
    print(f"Deleted {freed}.", flush=True)
    hostler.stop_serving()


def _describe(removal: Removal) -> None:
    extent = "All of" if removal.is_whole else "Part of"
    print(printable(f"{extent} {removal.repo}, {size_words(removal.freed_bytes)}"))
    if removal.deleted:
        print(printable(f"  deletes {_listed(removal.deleted)}"))
    if removal.kept:
        print(printable(f"  keeps {_listed(removal.kept)}"))


def _listed(names: Sequence[str]) -> str:
    """Lists a repo's files. Weights come first and are never left out, because they are what the user decides on."""
    weights = [name for name in names if name.endswith((".gguf", ".safetensors"))]
    others = [name for name in names if name not in weights]
    shown = weights + others[: max(_MAX_NAMES_SHOWN - len(weights), 0)]
    more = f" and {len(names) - len(shown)} more" if len(shown) < len(names) else ""
    return ", ".join(shown) + more


def _confirm() -> None:
    """Asks the user, and raises unless the answer is yes."""
    if sys.stdin is None or not sys.stdin.isatty():
        raise CommandError("Nothing was deleted, because there is no terminal to ask at. To delete it, add --yes.")
    # The question goes to standard error, so that it shows even if the output is piped.
    print("Delete? [y/N] ", end="", file=sys.stderr, flush=True)
    if sys.stdin.buffer.readline().strip().lower() not in (b"y", b"yes"):
        raise CommandError("Nothing was deleted.")
