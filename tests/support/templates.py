"""The chat templates that llama.cpp ships, and real workers that render them. They are read from its source."""

import asyncio
import json
import os
import subprocess
import tempfile
from contextlib import asynccontextmanager, contextmanager
from dataclasses import replace
from pathlib import Path

from hostler.dialects import ROUTES
from hostler.upstream.client import Client
from hostler.upstream.connection import Broken
from hostler.upstream.upstream import Upstream
from hostler_backends.engines import ENGINES
from hostler_backends.engines.engine import PythonEngine
from hostler_backends.engines.tool_template import with_tools
from hostler_backends.models import describe

from . import real
from .harness import client, listening, stop, wait_until

_FOLDER = Path(os.environ.get("LLAMA_CPP_SOURCE", "/no/source"), "models", "templates")


def shipped_names():
    return sorted(file.stem for file in _FOLDER.glob("*.jinja"))


def shipped(name):
    """The file of the template of this name."""
    if not _FOLDER.is_dir():
        real.lacking("LLAMA_CPP_SOURCE doesn't name a folder with llama.cpp's source. .ci/run fetches it")
    return _FOLDER / f"{name}.jinja"


def parrot_with(name, engine):
    """A config's variant that runs the parrot with a shipped template in the place of its own."""
    template = shipped(name).read_text()
    template = with_tools(template) or template
    if engine == "llama-server":
        return real.parrot_variant(engine, context=4096, args=["--chat-template", template])
    return real.parrot_variant(engine, context=4096, env={"HOSTLER_CHAT_TEMPLATE": template})


@contextmanager
def llama_server_with(name, port):
    """Runs a llama-server of the test's own, which serves the parrot as `m` with a shipped template."""
    command = [real.need("llama-server"), "--model", real.model(real.PARROT_GGUF), "--alias", "m", "--ctx-size", "4096"]
    command += ["--host", "127.0.0.1", "--port", str(port), "--jinja", "--chat-template-file", shipped(name)]
    process = subprocess.Popen(command)
    try:
        with client() as http:
            wait_until(lambda: listening(port) and http.get(f"http://127.0.0.1:{port}/health").is_success)
        yield
    finally:
        stop(process)


@asynccontextmanager
async def worker_with(name, engine):
    """Runs the parrot as if a shipped template were its own, and yields its `Upstream` once that has probed it."""
    template = shipped(name).read_text()
    info = replace(describe(Path(real.parrot_variant(engine)["source"])), template=template)
    # The MLX parrot's tokenizer has no first token, but those of the models whose templates write one do.
    args = ("--chat-template-args", '{"bos_token": "<s>"}') if engine == "mlx-lm" else ()
    adapter, _ = ENGINES[engine](model="m", info=info, context=256, parallel=1, args=args).as_installed(os.environ)
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # A socket's path must be short.
        socket = f"{folder}/worker.sock"
        env = {adapter.template_variable: template, **adapter.environment(os.environ, socket)}
        process = subprocess.Popen(adapter.command(socket), env=env)
        upstream = Upstream(name, Client("http://localhost/v1", socket=socket), adapter)
        try:
            while not await _is_up(upstream):
                assert process.poll() is None, "the worker exited"
                await asyncio.sleep(0.02)
            await upstream.probe_template()
            yield upstream
        finally:
            stop(process)


async def _is_up(upstream):
    try:
        await upstream.client.ask("/health")
    except Broken:
        return False
    return True


async def prompt_for(upstream, path, body):
    """The prompt that a worker makes of a client's request, or its error."""
    request, _ = ROUTES[path].read(json.dumps({"model": "m", **body}).encode())
    return await render(upstream, upstream.adapter.to_engine_request(request))


async def render(upstream, body):
    """The prompt that a worker makes of a body, or its error."""
    if isinstance(upstream.adapter, PythonEngine):
        # These refuse to offer tools whose calls they can't parse, which is not a matter of the history.
        body = {**body, "tool_choice": "none"}
    try:
        return (await upstream.client.ask("/apply-template", body))["prompt"]
    except Broken as broken:
        return f"The worker {broken}."
