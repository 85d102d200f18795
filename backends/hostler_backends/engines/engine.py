"""What the three engines share, so that a request means the same on each."""

import shlex
import sys
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.util import find_spec
from typing import ClassVar

import msgspec

from ..machine import Gpu
from ..models.info import Format, ModelInfo, Task
from ..models.memory import Footprint
from .adapter import CONTINUING, EMBED_PROBE, RERANK_PROBE, TEXT_PROBE, Ability, Fields, Probe, Program

SAMPLING = {"temperature": 0.8, "top_p": 0.95, "top_k": 40, "min_p": 0.0}
"""For whatever neither the request nor the model's makers chose."""

_PROBES = {Task.CHAT: TEXT_PROBE, Task.EMBED: EMBED_PROBE, Task.RERANK: RERANK_PROBE}
_MESSAGES = msgspec.json.Decoder(list[dict[str, msgspec.Raw]])
_NULL = msgspec.Raw(b"null")


@dataclass(frozen=True, kw_only=True)
class Engine(Program):
    format: ClassVar[Format]
    tasks: ClassVar[frozenset[Task]]
    chat_abilities: ClassVar[frozenset[Ability]]

    info: ModelInfo
    context: int
    parallel: int
    kv_bits: int | None = None
    gpu: Gpu | None = None

    @classmethod
    @abstractmethod
    def installed(cls, env: Mapping[str, str]) -> bool: ...

    @classmethod
    @abstractmethod
    def install_line(cls) -> str: ...

    @property
    def slots(self) -> int:
        """How many requests a worker really runs at once."""
        return self.parallel

    @property
    @abstractmethod
    def footprint(self) -> Footprint:
        """A worker's peak with every slot full. `command` passes the limits that make it true."""

    @property
    def sees_images(self) -> bool:
        return self.info.vision and Ability.IMAGES in self.chat_abilities

    @cached_property
    def abilities(self) -> frozenset[Ability]:
        if self.info.task is not Task.CHAT:
            return frozenset({Ability.EMBED if self.info.task is Task.EMBED else Ability.RERANK})
        return (self.chat_abilities | CONTINUING | {Ability.GENERATE}) - (
            set() if self.sees_images else {Ability.IMAGES}
        )

    @property
    def probes(self) -> Sequence[Probe]:
        return (_PROBES[self.info.task],)

    def environment(self, inherited: Mapping[str, str], address: str) -> dict[str, str]:
        return {**inherited, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}

    def phrase(self, fields: Fields) -> Fields:
        fields = _without_nulls(super().phrase(fields))
        if self.info.task is not Task.CHAT:
            return fields
        if isinstance(messages := fields.get("messages"), msgspec.Raw) and b"null" in bytes(messages):
            fields["messages"] = [{"content": None, **_without_nulls(each)} for each in _MESSAGES.decode(messages)]
        limit = fields.pop("max_completion_tokens", None) or fields.get("max_tokens", self.context)
        fields = {**SAMPLING, **self.info.sampling, **fields, "max_tokens": min(limit, self.context)}
        stop = fields.get("stop", [])
        fields["stop"] = [text for text in ([stop] if isinstance(stop, str) else stop) if text]
        fields["top_k"] = max(fields["top_k"], 0)  # -1 is another spelling of "off"
        if (seed := fields.pop("seed", -1)) != -1:  # and of "random"
            fields["seed"] = seed % 2**31
        return fields


def _without_nulls(fields: Fields) -> Fields:
    return {name: value for name, value in fields.items() if value != _NULL}


def worker_command(module: str) -> list[str]:
    """With -P, a file in the current folder can't shadow the engine's modules."""
    return [sys.executable, "-P", "-m", f"hostler_backends.workers.{module}"]


def pip_install(*requirements: str) -> str:
    """The line that installs into Hostler's own environment, which has no pip if uv made it."""
    if find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *requirements])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *requirements])
