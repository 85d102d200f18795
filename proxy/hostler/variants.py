"""A variant: one way to run a model, with everything that its settings left open decided."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from zlib import crc32

from hostler_backends.engines import ENGINES, choose_engine
from hostler_backends.engines.adapter import Adapter
from hostler_backends.engines.command import Command
from hostler_backends.engines.engine import Engine
from hostler_backends.machine import Gpu
from hostler_backends.models.info import Format, ModelError, ModelInfo
from hostler_backends.models.memory import Footprint

from .config import ServerSettings, VariantSettings

DEFAULT_PARALLEL = 4


@dataclass(frozen=True)
class Server:
    """Where an attached server's API is."""

    name: str
    settings: ServerSettings
    base_url: str  # up to, and usually including, /v1


@dataclass(frozen=True, eq=False, kw_only=True)
class Variant:
    model: str
    settings: VariantSettings
    format: Format
    adapter: Adapter | None = None  # None when there is nothing to start
    problem: str | None = None  # why it can't serve now
    info: ModelInfo | None = field(default=None, repr=False)
    server: Server | None = None
    parallel: int | None = None  # None is no limit
    context: int | None = None  # None is unknown
    footprint: Footprint = Footprint()  # noqa: RUF009 - frozen
    settled: bool = False  # a worker runs with this context, so the budget leaves it as it is
    too_large: bool = False  # for the memory budget
    by_speed: bool = False  # `prefer: fastest`
    rank: int = 0  # a lower one is preferred, and equal ones share the load

    @property
    def pins(self) -> tuple[str, ...]:
        runner = self.server.name if self.server else self.adapter.name if self.info and self.adapter else ""
        return tuple(filter(None, (self.format, self.info.quantization.lower() if self.info else "", runner.lower())))

    @property
    def key(self) -> str:
        """What its measured speed is filed under."""
        words = (*(self.settings.command or ()), *self.settings.args)  # as a checksum, because they may hold keys
        key = f"{self.adapter.name if self.adapter else ''} {self.origin} {crc32(ascii(words).encode()):x}"
        return key.encode(errors="replace").decode()

    @property
    def label(self) -> str:
        return f"{self.model}@{self.server.name}" if self.server else f"{self.model}-{self.format}"

    @property
    def origin(self) -> str:
        """What it is made from. A command's arguments are left out, because they may hold keys."""
        if self.server:
            return f"{self.adapter.model if self.adapter else self.model} on {self.server.name}"
        return self.settings.command[0] if self.settings.command else str(self.settings.source)

    def on(self, engine: Engine) -> "Variant":
        footprint = engine.footprint if self.settings.memory is None else Footprint(self.settings.memory)
        return replace(self, adapter=engine, parallel=engine.concurrency, context=engine.context, footprint=footprint)

    def with_context(self, tokens: int) -> "Variant":
        """At most the model's own limit."""
        assert isinstance(self.adapter, Engine)
        return self.on(replace(self.adapter, context=min(tokens, self.adapter.info.context_length or tokens)))

    def runs_like(self, other: "Variant") -> bool:
        """Whether a worker started for one can serve the other."""
        mine, theirs = ((v.adapter, v.server, v.format, v.settings.env, v.footprint) for v in (self, other))
        return mine == theirs

    def succeeds(self, other: "Variant") -> bool:
        """Whether it is the other one after a change of settings: the same weights on the same engine."""
        mine, theirs = (
            (v.info, v.settings.command, v.settings.server, v.settings.model, type(v.adapter)) for v in (self, other)
        )
        return mine == theirs


def environment(settings: VariantSettings) -> Mapping[str, str]:
    return {name: value for name, value in os.environ.items() if name != "HOSTLER_API_KEY"} | dict(settings.env)


def unusable(model: str, settings: VariantSettings, problem: str, kind: Format = Format.OTHER) -> Variant:
    return Variant(model=model, settings=settings, format=settings.format or kind, problem=problem)


def from_command(model: str, settings: VariantSettings, command: tuple[str, ...]) -> Variant:
    if shutil.which(command[0], path=environment(settings).get("PATH")) is None:
        return unusable(
            model, settings, f"The program {command[0]} was not found, or is not executable. Check its path."
        )
    return Variant(
        model=model,
        settings=settings,
        format=settings.format or Format.OTHER,
        adapter=Command(model=settings.model or model, args=command + settings.args, continues=settings.continues),
        parallel=settings.parallel or DEFAULT_PARALLEL,
        context=settings.context,
        footprint=Footprint(settings.memory or 0),
    )


def from_file(model: str, settings: VariantSettings, info: ModelInfo, gpu: Gpu | None) -> Variant:
    variant = Variant(model=model, settings=settings, format=info.format, info=info)
    wanted = settings.engine
    if wanted and "engine" in settings.inherited and ENGINES[wanted].format is not info.format:
        wanted = None  # an engine set for a whole model speaks only of its own format
    try:
        if settings.format not in (None, info.format) and "format" not in settings.inherited:
            raise ModelError(f"{info.path} is {info.format.upper()}, not {settings.format}. Remove `format`.")
        engine = choose_engine(info.format, info.task, wanted, environment(settings))
    except ModelError as error:
        return replace(variant, problem=str(error))
    return on_engine(variant, engine, info, gpu)


def on_engine(variant: Variant, kind: type[Engine], info: ModelInfo, gpu: Gpu | None) -> Variant:
    """Where the settings give no context, the budget chooses one afterwards."""
    settings = variant.settings
    parallel = settings.parallel or DEFAULT_PARALLEL
    engine = kind(
        model=variant.model,
        info=info,
        context=0,
        parallel=parallel,
        kv_bits=settings.kv_bits,
        args=settings.args,
        gpu=gpu,
    )
    return variant.on(engine).with_context(settings.context or 1)
