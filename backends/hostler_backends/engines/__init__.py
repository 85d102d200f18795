"""The adapters, one for each engine, and the choice between them. Nothing outside knows an engine's quirks."""

from collections.abc import Mapping

from ..models.info import Format, ModelError, ModelInfo, Task
from .adapter import Adapter
from .engine import Engine
from .llama_cpp_python import LlamaCppPython
from .llama_server import LlamaServer
from .llama_server_adapter import LlamaServerAdapter
from .mlx_lm import MlxLm
from .mlx_vlm import MlxVlm

ENGINES: Mapping[str, type[Engine]] = {engine.name: engine for engine in (MlxLm, MlxVlm, LlamaServer, LlamaCppPython)}
"""The engines by name, in order of preference."""

_TASK_WORDS = {
    Task.CHAT: "chat",
    Task.EMBED: "embedding",
    Task.RERANK: "reranking",
    Task.TRANSCRIBE: "transcription",
    Task.SPEAK: "speech",
}


def able_engines(kind: Format, task: Task) -> list[type[Engine]]:
    """Lists the engines that run this format and task, whether or not they are installed."""
    return [engine for engine in ENGINES.values() if engine.format is kind and task in engine.tasks]


def choose_engine(kind: Format, task: Task, wanted: str | None, env: Mapping[str, str]) -> type[Engine]:
    """Returns the wanted engine, or else the first installed one that is able. Its error says how to get one."""
    candidates = [engine for engine in ENGINES.values() if engine.format is kind]
    if wanted:
        if ENGINES[wanted] not in candidates:
            names = " or ".join(engine.name for engine in candidates)
            raise ModelError(f"{wanted} doesn't run {kind.upper()} models. Set `engine` to {names}, or leave it out.")
        candidates = [ENGINES[wanted]]
    able = [engine for engine in able_engines(kind, task) if engine in candidates]
    if not able:
        raise ModelError(f"{candidates[0].name} doesn't run {_TASK_WORDS[task]} models. {_way_to_run(kind, task)}")
    if MlxLm in able:
        # mlx-vlm's worker needs mlx-lm too, so it is no way around a missing one.
        able = [MlxLm]
    for engine in able:
        if engine.installed(env):
            return engine
    raise ModelError("; or ".join(not_installed(engine) for engine in able))


def advice_after_refusal(info: ModelInfo, env: Mapping[str, str]) -> list[str]:
    """Names the missing engine that may run a model which another has refused, if there is one."""
    if info.format is Format.MLX and info.vision and not MlxVlm.installed(env):
        return [f"It sees images, so mlx-vlm may run it, but {not_installed(MlxVlm)}"]
    return []


def _way_to_run(kind: Format, task: Task) -> str:
    if able := able_engines(kind, task):
        return f"Set `engine` to {able[0].name}, or leave it out."
    return "Serve it with a `command`."


def not_installed(engine: type[Engine]) -> str:
    """Says that an engine is missing, and how to get it."""
    fix = engine.why_not_installable() or f"Run: {engine.install_line()}"
    return f"{engine.name} is not installed. {fix}"


def adapter_for_listing(model: str, owned_by: object, continues: bool) -> tuple[Adapter, Format | None]:
    """Returns the adapter, and any format, for an attached server's model, by the `owned_by` of its model list."""
    if owned_by == "llamacpp":
        return LlamaServerAdapter(model=model, continues=continues), Format.GGUF
    return Adapter(model=model, continues=continues), None


def listing_interrupts(owned_by: object) -> bool:
    """Says whether asking a server for its model list would end the stream that it is sending."""
    # This is llama-cpp-python's own server, where any second request does that.
    return owned_by == "me"
