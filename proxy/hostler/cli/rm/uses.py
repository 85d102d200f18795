"""What still uses the files that are to be deleted: the config, and a running Hostler."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hostler_backends.models.removal import Removal
from hostler_backends.models.source import Repo, Source, parse_source

from ...config import Settings
from ...logs import printable
from .. import CommandError, Unreachable
from ..remote import Remote


def config_warnings(settings: Settings, removals: Sequence[Removal]) -> list[str]:
    """Warns of each model in the config whose weights, draft or other file, such as a LoRA, would go."""
    warnings = []
    for name, model in settings.models.items():
        for variant in model.variants:
            files = [Path(word) for word in variant.args if word.startswith("/")]
            for source in (variant.source, variant.speculate, *files):
                if isinstance(source, Repo | Path) and _is_deleted(source, removals):
                    outcome = "Hostler will download it again" if isinstance(source, Repo) else "it will be missing"
                    warnings.append(f"Warning: the config's {name} uses {source}. Remove it there, or {outcome}.")
    return list(dict.fromkeys(warnings))


class RunningHostler:
    """The Hostler that may be serving the files. It is asked while they exist, because a repo is matched by them."""

    def __init__(self, arguments: Namespace, removals: Sequence[Removal]) -> None:
        self._remote = Remote(arguments)
        self._names: dict[str, str] = {}  # A name to unload each affected variant by, under its key.
        self.warnings: list[str] = []
        status = self._status(is_required=arguments.url is not None)
        self._is_running = status is not None
        for model in status["models"] if status else ():
            for variant in model["variants"]:
                self._note_variant(model["name"], variant, removals)

    def stop_serving(self) -> None:
        """Has it stop the deleted variants' workers, and forget the variants."""
        if not self._is_running:
            return
        try:
            for name in self._names.values():
                answer = self._remote.call("POST", "/hostler/unload", {"model": name}, timeout=None)
                for worker_id in answer["unloaded"]:
                    print(printable(f"Unloaded {worker_id}."))
            # Listing the models makes it search the disk again.
            self._remote.call("GET", "/v1/models", timeout=None)
        except CommandError as error:
            self._warn_of(error)

    def _status(self, is_required: bool) -> Any:
        try:
            return self._remote.call("GET", "/hostler/status")
        except CommandError as error:
            if is_required:
                raise
            if not isinstance(error, Unreachable):
                self._warn_of(error)
            return None

    def _note_variant(self, model: str, variant: dict[str, Any], removals: Sequence[Removal]) -> None:
        if variant["weights_bytes"] is None or variant["key"] in self._names:
            return  # It has no files on that machine, or it is listed again for a preset.
        source = parse_source(variant["source"], Path("/"))
        if not _is_deleted(source, removals):
            return
        self._names[variant["key"]] = variant["pinned_name"] or model
        if isinstance(source, Repo):
            self.warnings.append(
                f"Warning: the running Hostler was told to serve {source}, and will download it again for a request."
            )

    def _warn_of(self, error: CommandError) -> None:
        print(printable(f"Warning: a Hostler at {self._remote.url} may go on serving it. {error}"), file=sys.stderr)


def _is_deleted(source: Source, removals: Sequence[Removal]) -> bool:
    path = source.downloaded() if isinstance(source, Repo) else source
    return path is not None and any(removal.includes(path) for removal in removals)
