"""The adapter for any OpenAI-compatible program that the config names as a `command`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ..protocol.request import Request
from .adapter import CHAT_PROBE, EMBED_PROBE, RERANK_PROBE, TEXT_PROBE, Program

PORT = "${PORT}"


@dataclass(frozen=True, kw_only=True)
class Command(Program):
    """A program that listens on the port that it is given. `args` is its whole command line."""

    name = "command"
    listens_on_socket = False

    def command(self, address: str) -> list[str]:
        return [word.replace(PORT, address) for word in self.args]

    def environment(self, inherited: Mapping[str, str], address: str) -> dict[str, str]:
        return {**inherited, "PORT": address}

    @property
    def probes(self) -> Sequence[Request]:
        # Nothing says what kind of model it runs.
        return CHAT_PROBE, TEXT_PROBE, EMBED_PROBE, RERANK_PROBE
