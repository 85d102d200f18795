"""Any OpenAI-compatible program that the user names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .adapter import CHAT_PROBE, EMBED_PROBE, RERANK_PROBE, TEXT_PROBE, Probe, Program

PORT = "${PORT}"


@dataclass(frozen=True, kw_only=True)
class Command(Program):
    name = "command"
    listens_on_socket = False

    def command(self, address: str) -> list[str]:
        return [word.replace(PORT, address) for word in self.args]

    def environment(self, inherited: Mapping[str, str], address: str) -> dict[str, str]:
        return {**inherited, "PORT": address}

    @property
    def probes(self) -> Sequence[Probe]:
        return CHAT_PROBE, TEXT_PROBE, EMBED_PROBE, RERANK_PROBE  # nothing says what kind of model it runs
