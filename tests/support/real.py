"""The real engines and models. What is missing is a visible skip, or a failure when CI=true."""

import os
import shutil
import subprocess
import sys
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

import pytest

from hostler_backends.engines import ENGINES
from hostler_backends.engines.llama_server_build import Build
from hostler_backends.models.source import cache_home

MODELS = cache_home() / "hostler-tests" / "models-1"  # a new number when a recipe changes

CHAT_ENGINES = ["llama-server", "llama-cpp-python", "mlx-lm"]
OLDER = "llama-server-6441"
OTHER_BUILDS = ["llama-server-9222", OLDER]  # They are on PATH under these names, beside the current one.

Q8 = "SmolLM2-135M-Instruct-Q8_0.gguf"
Q4 = "SmolLM2-135M-Instruct-Q4_0.gguf"
MLX = "SmolLM2-135M-Instruct-4bit"
PARROT_GGUF = "parrot-Q8_0.gguf"
PARROT_MLX = "parrot-fp32"
EMBEDDER = "all-MiniLM-L6-v2-F32.gguf"
RERANKER = "ms-marco-MiniLM-L6-v2-F32.gguf"
# These are the publishers' own checkpoints, which mlx-vlm loads as they are.
MLX_EMBEDDER = "all-MiniLM-L6-v2"
MLX_RERANKER = "ms-marco-MiniLM-L6-v2"
SMOLVLM = "SmolVLM-256M-Instruct"
WHISPER = "whisper-tiny"

# A system message replaces the template's long one. MLX on a CPU reads about eight tokens a second.
QUESTION = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "What is the capital of France?"}]
QUESTION_TOKENS = 24
END_OF_REPLY = "2"

# The `args` for a miniature, on which several threads would only wait for each other.
ON_ONE_THREAD = {
    "llama-server": ["--threads", 1],
    "llama-cpp-python": ["--n_threads", 1, "--n_threads_batch", 1],
    "mlx-lm": [],
}

# llama.cpp rounds to 16 bits differently in batches of different sizes, which can change a greedy reply even though
# the cache is right. So it is run in float32, as MLX runs the miniatures.
IN_FLOAT32 = {
    "llama-server": ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off"],
    "llama-cpp-python": ["--type_k", 0, "--type_v", 0, "--flash_attn", "false"],
    "mlx-lm": [],
}

# What an older llama-server says of a miniature that it can't load, and what that means.
_TOO_NEW = {
    "unknown model architecture": "it lacks the architecture",
    "missing tensor 'blk.0.attn_q_a_norm.weight'": "it knows DeepSeek-V2-Lite only at its real depth",
}

# The miniatures are built again when one of these modules changes.
_MINIATURES_RECIPE = ("families", "gguf_layouts", "miniatures", "mlx_layouts", "vocabulary")


def lacking(reason):
    """Skips the test because something is missing, or fails it in CI."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


def need(engine):
    """Returns the engine's name, once it is sure to be installed."""
    if not ENGINES[engine].installed(os.environ):
        lacking(f"{engine} is not installed. Run: {ENGINES[engine].install_line()}")
    return engine


def need_current_slot_files(engine):
    """Skips the test on a llama-server whose slot files have no checkpoints, and can't be written with a projector."""
    if need(engine) == "llama-server" and Build.on_path(os.environ).has_old_slot_files:
        lacking("the llama-server on PATH is older than 0.3")


def llama_cpp_source():
    """The folder with llama.cpp's source, whose templates, grammars and tests are read where they lie."""
    if "LLAMA_CPP_SOURCE" not in os.environ:
        lacking("LLAMA_CPP_SOURCE doesn't name a folder with llama.cpp's source. .ci/run fetches it")
    return Path(os.environ["LLAMA_CPP_SOURCE"])


def model(name):
    """The path of a test model, which is built on first use."""
    if not (MODELS / name).exists():
        if name == MLX or name.startswith("parrot"):
            need("mlx-lm")
        command = [sys.executable, Path(__file__).with_name("make_models.py"), MODELS / name]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode:
            lacking(f"{name} could not be built: {result.stderr[-500:]}")
    return str(MODELS / name)


def is_older_build(engine):
    """Whether an engine is a llama-server, and the one on PATH lacks a flag that the current one has."""
    return engine == "llama-server" and not Build.on_path(os.environ).takes("--load-mode")


def load_miniature(hostler, name, engine):
    """Starts a miniature's worker. It skips the test if an older llama-server says that it can't load such a model."""
    response = hostler.http.post("/hostler/load", json={"model": name})
    for error, reason in _TOO_NEW.items():
        if error in response.text and is_older_build(engine):
            pytest.skip(f"This older llama-server can't load the miniature of {name}: {reason}.")
    assert response.status_code == 200, response.text


def _engine_settings(engine):
    """The keys of a config's variant that choose an engine, or an older build of llama-server."""
    if engine in OTHER_BUILDS:
        return {"env": older_llama_server(engine), "engine": need("llama-server")}
    return {"engine": need(engine)}


def parrot_variant(engine, **settings):
    """A config's variant that runs the parrot on an engine."""
    return {**_engine_settings(engine), "source": model(PARROT_MLX if engine == "mlx-lm" else PARROT_GGUF), **settings}


def miniature(family, engine, kind="miniatures"):
    """The path of a family's miniature in an engine's format. All of its kind and format are built on first use.

    `kind` is the module that writes them: "miniatures" or "callers".
    """
    model_format = ENGINES[need(engine)].format.value
    return str(_built(kind, model_format) / (f"{family}-fp32" if model_format == "mlx" else f"{family}-F32.gguf"))


def _built(kind, model_format):
    """The folder that a module of miniatures writes, for as long as their recipe stays the same."""
    support = Path(__file__).parent
    recipe = b"".join((support / f"{module}.py").read_bytes() for module in (*_MINIATURES_RECIPE, kind))
    folder = MODELS / f"{kind}-{model_format}-{zlib.crc32(recipe):08x}"
    if not folder.exists():
        MODELS.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=MODELS) as scratch:
            partial = Path(scratch, "partial")
            # A child process writes them, so that the tests' own process never loads MLX.
            command = [sys.executable, "-m", f"support.{kind}", model_format, partial]
            subprocess.run(command, cwd=support.parent, check=True)
            with suppress(OSError):  # Another test run may have been quicker.
                partial.rename(folder)
    return folder


def miniature_variant(family, engine, **settings):
    """A config's variant that runs a family's miniature on an engine."""
    return {"engine": engine, "source": miniature(family, engine), **settings}


def media_miniature(name):
    """The path of one of media_miniatures.py's models, which are all built on first use."""
    need("mlx-vlm")
    return str(_built("media_miniatures", "mlx") / name)


def older_llama_server(build=OLDER):
    """The environment in which `llama-server` is an older build, by default the oldest that is supported."""
    if not (program := shutil.which(build)):
        lacking(f"{build} is not on PATH. .ci/run installs it")
    return {"PATH": f"{Path(program).resolve().parent}:{os.defpath}"}


def chat_variant(engine, **settings):
    """A config's variant that runs SmolLM2 on an engine."""
    return {**_engine_settings(engine), "source": model(MLX if engine == "mlx-lm" else Q8), **settings}
