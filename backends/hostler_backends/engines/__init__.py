"""One adapter an engine. An engine's quirks stop here."""

from collections.abc import Mapping

from ..models.info import Format, ModelError, Task
from .adapter import Adapter
from .engine import Engine
from .llama_cpp_python import LlamaCppPython
from .llama_server import LlamaServer
from .llama_server_api import LlamaServerApi
from .mlx_lm import MlxLm

ENGINES: Mapping[str, type[Engine]] = {engine.name: engine for engine in (MlxLm, LlamaServer, LlamaCppPython)}
"""In order of preference."""

_TASK_WORDS = {Task.CHAT: "chat", Task.EMBED: "embedding", Task.RERANK: "reranking"}


def able_engines(kind: Format, task: Task) -> list[type[Engine]]:
    return [engine for engine in ENGINES.values() if engine.format is kind and task in engine.tasks]


def choose_engine(kind: Format, task: Task, wanted: str | None, env: Mapping[str, str]) -> type[Engine]:
    candidates = [engine for engine in ENGINES.values() if engine.format is kind]
    if wanted:
        if ENGINES[wanted] not in candidates:
            names = " or ".join(engine.name for engine in candidates)
            raise ModelError(f"{wanted} doesn't run {kind.upper()} models. Set `engine` to {names}, or leave it out.")
        candidates = [ENGINES[wanted]]
    able = [engine for engine in able_engines(kind, task) if engine in candidates]
    if not able:
        raise ModelError(
            f"{candidates[0].name} doesn't run {_TASK_WORDS[task]} models. Use a GGUF build on llama-server."
        )
    for engine in able:
        if engine.installed(env):
            return engine
    raise ModelError("; or ".join(f"{engine.name} is not installed. Run: {engine.install_line()}" for engine in able))


def adapter_for_listing(model: str, owned_by: object, continues: bool) -> tuple[Adapter, Format]:
    """What an attached server gives away about itself in its model list."""
    if owned_by == "llamacpp":
        return LlamaServerApi(model=model, continues=continues), Format.GGUF
    return Adapter(model=model, continues=continues), Format.OTHER


def listing_interrupts(owned_by: object) -> bool:
    """Any second request to llama_cpp.server, even for its model list, ends its live stream."""
    return owned_by == "me"
