"""The adapter for any OpenAI-compatible program that the config names as a `command`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from msgspec import Raw
from msgspec.structs import replace

from ..models.info import Task
from ..protocol.abilities import Ability
from ..protocol.request import Request
from .adapter import CHAT_PROBE, EMBED_PROBE, RERANK_PROBE, SPEECH_PROBE, TEXT_PROBE, TRANSCRIPTION_PROBE, Program

PORT = "${PORT}"

# Some servers insist on a voice, and those most often know OpenAI's first.
_SPEECH_PROBE_WITH_VOICE = replace(SPEECH_PROBE, other={**SPEECH_PROBE.other, "voice": Raw(b'"alloy"')})
_PROBES = {
    Task.CHAT: (CHAT_PROBE, TEXT_PROBE),
    Task.EMBED: (EMBED_PROBE,),
    Task.RERANK: (RERANK_PROBE,),
    Task.TRANSCRIBE: (TRANSCRIPTION_PROBE,),
    Task.SPEAK: (SPEECH_PROBE, _SPEECH_PROBE_WITH_VOICE),
}
_ABILITY_OF_TASK = {
    Task.CHAT: Ability.GENERATE,
    Task.EMBED: Ability.EMBED,
    Task.RERANK: Ability.RERANK,
    Task.TRANSCRIBE: Ability.TRANSCRIBE,
    Task.SPEAK: Ability.SPEAK,
}


@dataclass(frozen=True, kw_only=True)
class Command(Program):
    """A program that listens on the port that it is given. `args` is its whole command line."""

    name = "command"
    listens_on_socket = False

    task: Task | None = None  # The `task` setting. Without it, nothing says what kind of model the program runs.

    @cached_property
    def abilities(self) -> frozenset[Ability]:
        if self.task is None:
            return super().abilities
        own = _ABILITY_OF_TASK[self.task]
        if self.task in (Task.TRANSCRIBE, Task.SPEAK):
            return frozenset({own})
        return super().abilities.difference(_ABILITY_OF_TASK.values()) | {own}

    def command(self, address: str) -> list[str]:
        return [word.replace(PORT, address) for word in self.args]

    def environment(self, inherited: Mapping[str, str], address: str) -> dict[str, str]:
        return {**inherited, "PORT": address}

    @property
    def probes(self) -> Sequence[Request]:
        return _PROBES[self.task] if self.task else [probe for probes in _PROBES.values() for probe in probes]
