"""The settings, with their defaults. A field that is annotated with a reader is a key of the config."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from hostler_backends.engines import ENGINES
from hostler_backends.engines.speculation import Drafter
from hostler_backends.models.info import Format, Task
from hostler_backends.models.source import Source
from hostler_backends.protocol.preset import Preset
from hostler_backends.protocol.request import Json

from . import amounts, presets, shell, types
from .amounts import Percent
from .document import Value
from .keys import Rights, secrets
from .redaction import without_keys
from .types import Address

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The settings that a variant inherits from its model and from `defaults`."""

    engine: Annotated[str | None, types.one_of(ENGINES)] = None
    task: Annotated[Task | None, types.task] = None
    context: Annotated[int | None, amounts.or_auto(amounts.whole(16, 2**24))] = None
    replicas: Annotated[int, amounts.whole(1, 64)] = 1
    parallel: Annotated[int | None, amounts.or_auto(amounts.whole(1, 4096))] = None
    kv_bits: Annotated[int | None, types.kv_bits] = None
    speculate: Annotated[Drafter | Source | None, types.speculate] = None
    wired: Annotated[bool, types.flag] = True
    preload: Annotated[bool, types.flag] = False
    pinned: Annotated[bool, types.flag] = False
    idle_unload: Annotated[float, amounts.timeout] = 15 * 60
    start_timeout: Annotated[float, amounts.timeout] = 5 * 60
    probe_interval: Annotated[float, amounts.timeout] = 5
    probe_timeout: Annotated[float, amounts.timeout] = 10
    stall_timeout: Annotated[float, amounts.timeout] = 2 * 60
    resume: Annotated[str, types.one_of(("same_variant", "any_variant", "never"))] = "same_variant"
    stream_tool_calls: Annotated[bool, types.flag] = False
    continues: Annotated[bool, types.flag] = False
    memory: Annotated[int | None, amounts.size] = None
    format: Annotated[Format | None, types.model_format] = None
    args: Annotated[tuple[str, ...], shell.arguments] = ()
    env: Annotated[Mapping[str, str], shell.environment] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, kw_only=True)
class VariantSettings(Tuning):
    """One way to run a model. Exactly one of `source`, `command` and `server` says what runs."""

    source: Annotated[Source | None, types.source] = None
    command: Annotated[tuple[str, ...] | None, shell.command] = None
    server: Annotated[str | None, Value.text] = None
    model: Annotated[str | None, Value.text] = None
    ready: Annotated[str | None, types.url_path] = None

    place: str = field(default="", compare=False)  # The file, line and key, for messages.
    inherited: frozenset[str] = frozenset()  # The keys that were set on its model or under `defaults`.
    stated: frozenset[str] = field(default=frozenset(), compare=False)  # Those, and the keys that it sets itself.


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """An entry of `models`."""

    aliases: Annotated[tuple[str, ...], types.names] = ()
    prefer: Annotated[tuple[str, ...], types.preference] = ()
    base: Annotated[str | None, Value.text] = None
    request: Annotated[Json, presets.request_fields] = field(default_factory=dict)
    force: Annotated[Json, presets.request_fields] = field(default_factory=dict)
    system: Annotated[str | None, presets.prompt] = None

    variants: tuple[VariantSettings, ...] = ()  # A model with a `base` has none of its own.
    base_place: str = field(default="", compare=False)  # The file, line and key, for messages.

    @property
    def preset(self) -> Preset:
        return Preset(self.request, self.force, self.system)


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """An entry of `servers`: a server that someone else runs."""

    url: Annotated[str, types.url]
    api_key: Annotated[str | None, types.key] = field(default=None, repr=False)
    format: Annotated[Format | None, types.model_format] = None
    refresh: Annotated[float, amounts.timeout] = 5


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The whole config."""

    version: Annotated[int, amounts.whole(1, 1000)] = FORMAT_VERSION
    listen: Annotated[Address, types.address] = Address("localhost", 7420)  # noqa: RUF009 - frozen
    pair_listen: Annotated[Address, types.address] = Address("::", 7421)  # noqa: RUF009 - frozen
    memory: Annotated[int | Percent | None, amounts.budget] = None
    swap_after: Annotated[float, amounts.duration] = 10
    discover: Annotated[tuple[Path, ...] | None, types.folders] = ()
    api_keys: Annotated[tuple[str, ...], secrets] = field(default=(), repr=False)
    open_to_network: Annotated[bool, types.flag] = False
    allowed_hosts: Annotated[tuple[str, ...], types.hosts] = ()
    allowed_origins: Annotated[tuple[str, ...], types.origins] = ()
    saved_caches: Annotated[int, amounts.size] = 10 * 2**30
    history: Annotated[float, amounts.retention] = 30 * 86400
    background_wait: Annotated[float, amounts.timeout] = 2 * 60
    max_queue: Annotated[int, amounts.whole(1, 100_000)] = 256
    drain_timeout: Annotated[float, amounts.duration] = 30
    client_timeout: Annotated[float, amounts.timeout] = 30
    heartbeat_after: Annotated[float, amounts.timeout] = 60

    rights: Mapping[str, Rights] = field(default_factory=dict, repr=False)  # By each of `api_keys`.
    defaults: Tuning = field(default_factory=Tuning)
    models: Mapping[str, ModelSettings] = field(default_factory=dict)
    servers: Mapping[str, ServerSettings] = field(default_factory=dict)
    stated_defaults: frozenset[str] = frozenset()  # The keys under `defaults`.
    file: Path | None = None
    listen_place: str = "listen"  # The file, line and key, for messages.

    def redact(self, text: str) -> str:
        """Returns the text with every API key in it hidden."""
        return without_keys(text, self.keys)

    @property
    def keys(self) -> frozenset[str]:
        """Every API key: those that clients send, and those that are sent to servers."""
        server_keys = [server.api_key for server in self.servers.values() if server.api_key]
        return frozenset([*self.api_keys, *server_keys])
