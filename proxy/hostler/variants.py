"""Variants. A variant is one way to run a model, with everything decided that its settings left open."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from zlib import crc32

from hostler_backends.engines import ENGINES, advice_after_refusal, choose_engine
from hostler_backends.engines.adapter import Adapter
from hostler_backends.engines.command import Command
from hostler_backends.engines.engine import Engine
from hostler_backends.engines.mlx_lm import MlxLm
from hostler_backends.engines.mlx_vlm import MlxVlm
from hostler_backends.engines.speculation import Speculation
from hostler_backends.machine import Gpu
from hostler_backends.models.info import Format, ModelError, ModelInfo
from hostler_backends.models.measurement import Measurement
from hostler_backends.models.memory import Footprint
from hostler_backends.models.source import Repo

from .config import ServerSettings, VariantSettings

DEFAULT_PARALLEL = 4
LOCAL = "local"  # This machine's name, beside those of the servers and the paired machines.


@dataclass(eq=False)
class Pin:
    """How a paired machine is known, and where it was last found."""

    fingerprint: str  # The SHA-256 of its certificate.
    address: str


@dataclass(frozen=True)
class Machine:
    """Where variants run: this machine, a paired one, or an attached server."""

    name: str
    kind: str  # It is local, paired or attached.
    address: str | None
    problem: str | None  # It completes "the machine ...", and is None while the machine is up.


@dataclass(frozen=True)
class Server:
    """Where an attached server's API is."""

    name: str
    settings: ServerSettings
    base_url: str  # Up to the routes, so it usually ends in /v1.
    pin: Pin | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class _Described:
    """What is known of a variant whether or not it can be served."""

    model: str
    settings: VariantSettings
    format: Format
    info: ModelInfo | None = field(default=None, repr=False)  # What its files say. Commands and servers have none.
    rank: int = 0  # A lower one is preferred, and equal ones share the load.
    by_speed: bool = False  # Its model has `prefer: fastest`.
    is_ranked_by_user: bool = False  # Its model has a `prefer` list, which then chooses among machines too.
    is_on_hostler: bool = False  # It is another Hostler's, so a request that one has forwarded can't have it.
    # What that Hostler says of it.
    far_selectors: tuple[str, ...] = ()
    far_quantization: str | None = None
    missing_draft: Repo | None = None  # The draft model that it names, until that has been downloaded.

    @property
    def origin(self) -> str:
        """What it is made from. A command's arguments are left out, because they may hold keys."""
        settings = self.settings
        if settings.server:
            return f"{settings.model or self.model} on {settings.server}"
        return settings.command[0] if settings.command else str(settings.source or self.model)

    @property
    def machine(self) -> str:
        return self.settings.server or LOCAL

    @property
    def quantization(self) -> str | None:
        return self.info.quantization if self.info else self.far_quantization

    @cached_property
    def id(self) -> str:
        """What another Hostler calls it."""
        return f"{crc32(ascii((self.model, self.key, self.format)).encode()):08x}"

    @property
    def label(self) -> str:
        """Its name in messages, and the start of its workers' ids."""
        if self.settings.server:
            return f"{self.model}@{self.settings.server}"
        return f"{self.model}-{self.format}"

    @property
    def selectors(self) -> tuple[str, ...]:
        """The suffixes that select it in a name such as `model:gguf`: format, quantisation, and engine or server."""
        selectors: list[str] = [self.format]
        if self.info:
            selectors += [self.info.quantization, self.adapter_name]
        elif self.settings.server:
            selectors += [*self.far_selectors, self.settings.server]
        return tuple(dict.fromkeys(selector.lower() for selector in selectors if selector))

    @property
    def key(self) -> str:
        """What its measured speed is filed under, in bench.json too."""
        # The arguments appear only as a checksum, because they may hold keys.
        words = (*(self.settings.command or ()), *self.settings.args)
        key = f"{self.adapter_name} {self.origin} {crc32(ascii(words).encode()):x}"
        return key.encode(errors="replace").decode()

    @property
    def adapter_name(self) -> str:
        """An engine's name, `command` or `server`. It is empty if nothing was found to run it."""
        raise NotImplementedError

    @property
    def notices(self) -> tuple[str, ...]:
        """What its user should know, in whole sentences, although it doesn't stop it from being served."""
        return self.info.notices if self.info else ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Variant(_Described):
    """A variant that can be served: by an engine, by a command, or by an attached server."""

    adapter: Adapter
    server: Server | None = None
    concurrency: int | None = None  # The requests that one worker may have at once. None means no limit.
    context: int | None = None  # In tokens. None means that it is not known.
    footprint: Footprint = Footprint()  # noqa: RUF009 - frozen
    keeps_context: bool = False  # A worker runs with this context, so the budget doesn't choose another.
    context_notice: str | None = None  # It says that the budget left only a very short context, and what would help.
    speculates_by_default: bool = False  # `speculate: auto` turned it on, so the budget may turn it off.
    speculation_notice: str | None = None  # It says why an inherited `speculate` doesn't apply.
    # These are for an MLX model that sees. inventory/vision.py explains them.
    why_blind: str | None = None  # Why it has no companion to take its images, with the fix.
    is_companion: bool = False
    leaves_text: bool = False  # It is a companion that fits beside its text variant, and so leaves the text to that.

    @property
    def adapter_name(self) -> str:
        return self.adapter.name

    @property
    def managed(self) -> bool:
        """Whether Hostler starts and stops its workers."""
        return self.server is None

    @property
    def notices(self) -> tuple[str, ...]:
        return (*super().notices, *self.adapter.notices, *filter(None, [self.context_notice, self.speculation_notice]))

    def with_engine(self, engine: Engine) -> "Variant":
        """Returns it as run by this engine, which decides its concurrency, context and memory."""
        footprint = engine.footprint if self.settings.memory is None else Footprint(self.settings.memory)
        return replace(
            self, adapter=engine, concurrency=engine.concurrency, context=engine.context, footprint=footprint
        )

    def with_context(self, tokens: int) -> "Variant":
        """Returns an engine's variant with this context, or with the model's own limit if that is less."""
        engine = self.adapter
        assert isinstance(engine, Engine)
        return self.with_engine(replace(engine, context=min(tokens, engine.info.context_length or tokens)))

    def with_speculation(self, speculation: Speculation) -> "Variant":
        assert isinstance(self.adapter, Engine)
        return self.with_engine(replace(self.adapter, speculation=speculation))

    def accompanies(self, other: "Variant") -> bool:
        """Says whether it is the companion that takes the other one's images."""
        return self.is_companion and not other.is_companion and (self.model, self.info) == (other.model, other.info)

    def runs_like(self, other: "Variant") -> bool:
        """Says whether a worker that was started for one can serve the other."""
        return (
            self.adapter == other.adapter
            and self.server == other.server
            and self.format == other.format
            and self.settings.env == other.settings.env
            and self.footprint == other.footprint
        )

    def succeeds(self, other: "Variant") -> bool:
        """Says whether it is the other one after a change of settings: the same weights on the same engine."""
        return (
            self.info == other.info
            and type(self.adapter) is type(other.adapter)
            and self.settings.command == other.settings.command
            and self.settings.server == other.settings.server
            and self.settings.model == other.settings.model
        )

    def unservable(self, problem: str, too_large: bool = False) -> "Unservable":
        """Returns it as one that is ready to run but for this problem."""
        return Unservable(
            model=self.model,
            settings=self.settings,
            format=self.format,
            info=self.info,
            rank=self.rank,
            by_speed=self.by_speed,
            is_on_hostler=self.is_on_hostler,
            far_selectors=self.far_selectors,
            far_quantization=self.far_quantization,
            missing_draft=self.missing_draft,
            problem=problem,
            too_large=too_large,
            planned=self,
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Unservable(_Described):
    """A variant that can't be served now. It stays in the catalog, so that a request for it is told why."""

    problem: str  # In whole sentences, with the fix.
    too_large: bool = False  # The problem is that it can never fit in the memory budget.
    planned: Variant | None = None  # How it would run, if it is only too large or its server is down.

    @property
    def adapter_name(self) -> str:
        return self.planned.adapter_name if self.planned else ""


AnyVariant = Variant | Unservable


def as_planned(variant: AnyVariant) -> Variant | None:
    """Returns how a variant runs or would run, for showing it. That is None if its files or its engine are missing."""
    return variant if isinstance(variant, Variant) else variant.planned


def unmeasured_engine(variant: AnyVariant) -> Engine | None:
    """Returns the first of `unmeasured_engines`, if there is one."""
    return next(iter(unmeasured_engines(variant)), None)


def unmeasured_engines(variant: AnyVariant) -> list[Engine]:
    """Lists the engine of a variant and that of its draft model, where they have not yet been asked about it."""
    planned = as_planned(variant)
    if not (planned and isinstance(planned.adapter, Engine)):
        return []
    engines = (planned.adapter, planned.adapter.draft_engine)
    return [engine for engine in engines if engine and engine.measurement is None]


def speculation_of(variant: AnyVariant) -> Speculation | None:
    """Returns how a variant speculates or would. That is None for a command or a server, of which it is unknown."""
    planned = as_planned(variant)
    return planned.adapter.speculation if planned and isinstance(planned.adapter, Engine) else None


def environment(settings: VariantSettings) -> Mapping[str, str]:
    """Returns Hostler's own environment, without its key, and with a variant's `env` on top."""
    inherited = {name: value for name, value in os.environ.items() if name != "HOSTLER_API_KEY"}
    return inherited | dict(settings.env)


def unreadable(model: str, settings: VariantSettings, problem: str) -> Unservable:
    """Returns the variant for a program or a file that is missing or can't be read."""
    return Unservable(model=model, settings=settings, format=settings.format or Format.OTHER, problem=problem)


def from_command(model: str, settings: VariantSettings, command: tuple[str, ...]) -> AnyVariant:
    if shutil.which(command[0], path=environment(settings).get("PATH")) is None:
        problem = f"The program {command[0]} was not found, or is not executable. Check its path."
        return unreadable(model, settings, problem)
    adapter = Command(
        model=settings.model or model,
        args=command + settings.args,
        continues=settings.continues,
        task=settings.task,
        ready_path=settings.ready,
    )
    return Variant(
        model=model,
        settings=settings,
        format=settings.format or Format.OTHER,
        adapter=adapter,
        concurrency=settings.parallel or DEFAULT_PARALLEL,
        context=settings.context,
        footprint=Footprint(settings.memory or 0),
    )


def engine_for(settings: VariantSettings, info: ModelInfo) -> type[Engine]:
    """Returns the engine that the settings name, or else the best installed one. It raises a ModelError for none."""
    if settings.format not in (None, info.format) and "format" not in settings.inherited:
        raise ModelError(f"{info.path} is {info.format.upper()}, not {settings.format}. Remove `format`.")
    wanted = settings.engine
    if wanted and "engine" in settings.inherited and ENGINES[wanted].format is not info.format:
        # An engine that is set for a whole model applies only to the variants of its own format.
        wanted = None
    env = environment(settings)
    engine = choose_engine(info.format, info.task, wanted, env)
    if engine is MlxLm and info.vision and not (wanted or settings.args) and MlxVlm.installed(env):
        # mlx-vlm knows many models that see, of which mlx-lm can't load even the text part.
        measurement = engine.last_measurement(info.path, env)
        if measurement and measurement.refusal:
            return MlxVlm
    return engine


def from_file(model: str, settings: VariantSettings, info: ModelInfo, gpu: Gpu | None) -> AnyVariant:
    """Returns the variant for a model's files, with whatever its engine has said of them before."""
    try:
        engine = engine_for(settings, info)
        measurement = engine.last_measurement(info.path, environment(settings))
        # A dry run has no `args`, and they may be just what the model needs, such as `--trust-remote-code`.
        if measurement and measurement.refusal and not settings.args:
            advice = advice_after_refusal(info, environment(settings))
            raise ModelError(" ".join([engine.explain_refusal(measurement.refusal), *info.notices, *advice]))
    except ModelError as error:
        return Unservable(model=model, settings=settings, format=info.format, info=info, problem=str(error))
    return on_engine(model, settings, engine, info, gpu, measurement)


def on_engine(
    model: str,
    settings: VariantSettings,
    kind: type[Engine],
    info: ModelInfo,
    gpu: Gpu | None,
    measurement: Measurement | None = None,
) -> Variant:
    """Returns the variant for a model's files on this engine. Without a `context`, the budget chooses one later."""
    engine = kind(
        model=model,
        info=info,
        context=0,
        parallel=settings.parallel or DEFAULT_PARALLEL,
        kv_bits=settings.kv_bits,
        args=settings.args,
        gpu=gpu,
        wired=settings.wired,
        memory_setting=settings.memory,
        measurement=measurement,
    )
    variant = Variant(model=model, settings=settings, format=info.format, info=info, adapter=engine)
    return variant.with_context(settings.context or 1)
