"""Runs llama.cpp's own server tests on the bare engine and through Hostler, and lists those that only one passes.

The tests are run where they lie, in $LLAMA_CPP_SOURCE. This file is also the pytest plugin that adapts them: it puts
our small models in the place of theirs, and it starts a Hostler where they would start a llama-server. That Hostler has
one model, with the settings that stand for the server's flags, and a request that names no model is given its name.
Run this with tests/ on PYTHONPATH.
"""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml

from running import conclude, free_port
from support import real

SUITES = ("chat_completion", "compat_anthropic", "compat_oai_responses", "embedding", "rerank", "tokenize", "infill")
STAND_INS = {
    "test-model-stories260K": real.Q8,
    "test-model-stories260K-infill": "parrot-coder-Q8_0.gguf",
    "bert-bge-small-GGUF": real.EMBEDDER,
    "jina-reranker-v1-tiny-en-GGUF": real.RERANKER,
}
FLAGS = ("chat_template", "chat_template_file", "reasoning_format", "pooling")
TARGET = 110


def main() -> None:
    with ThreadPoolExecutor(1) as thread:
        on_engine = thread.submit(failures_and_passes, "engine")
        failures, passed = failures_and_passes("hostler")
        bare = on_engine.result()[1]
    for name in sorted(bare - passed):
        print(f"{name}\n    {failures.get(name, '')[:300]}")
    print(f"Of the {len(bare)} tests that pass on the bare engine, {len(bare & passed)} pass through Hostler.")
    conclude({f"{TARGET} pass": len(bare & passed) >= TARGET})


def failures_and_passes(server: str) -> tuple[dict[str, str], set[str]]:
    """Runs the suites, and returns each failure's message by its test, and the tests that passed."""
    folder = Path(os.environ["LLAMA_CPP_SOURCE"]) / "tools/server/tests"
    search_path = [Path(__file__).parent, *map(Path, os.environ["PYTHONPATH"].split(os.pathsep))]
    env = {"SUITE_SERVER": server, "PYTHONPATH": os.pathsep.join(str(each.resolve()) for each in search_path)}
    env["OMP_WAIT_POLICY"] = "passive"  # The two runs share the cores.
    env["LLAMA_SERVER_TEST_PORT_BASE"] = str(free_port())
    with tempfile.TemporaryDirectory() as scratch:
        report = Path(scratch) / "report.xml"
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-p",
            "llama_cpp_suite",
            "-p",
            "no:cacheprovider",
            "-p",
            "no:asyncio",
        ]
        # One test would download a picture.
        command += ["-m", "not slow", "-k", "not vision_base64", f"--junitxml={report}", f"--basetemp={scratch}/t"]
        command += [f"unit/test_{name}.py" for name in SUITES]
        subprocess.run(command, cwd=folder, env=os.environ | env, stdout=subprocess.DEVNULL)
        cases = list(ElementTree.parse(report).iter("testcase"))
    failures = {case.get("name", ""): " ".join(case[0].get("message", "").split()) for case in cases if len(case)}
    return failures, {case.get("name", "") for case in cases if not len(case)}


def pytest_collection_finish() -> None:
    sys.modules["utils"].ServerPreset.load_all = lambda: None


@pytest.fixture(autouse=True)
def adapted(monkeypatch, tmp_path):
    utils = sys.modules["utils"]
    start = utils.ServerProcess.start
    send = utils.requests.Session.request
    is_through_hostler = os.environ["SUITE_SERVER"] == "hostler"

    def start_on_stand_in(server, *arguments, **options):
        repo = (server.model_hf_repo or "").rpartition("/")[2]
        if repo not in STAND_INS:
            pytest.skip("no model stands in for this one")
        server.model_file = real.model(STAND_INS[repo])
        server.model_hf_repo = None
        server.model_hf_file = None
        server.server_path = hostler_for(server, tmp_path) if is_through_hostler else shutil.which("llama-server")
        start(server, *arguments, **options)

    def send_with_model(session, method, url, json=None, **options):
        if is_through_hostler and isinstance(json, dict):
            json = {"model": "any", **json}
        return send(session, method, url, json=json, **options)

    monkeypatch.setattr(utils.ServerProcess, "start", start_on_stand_in)
    monkeypatch.setattr(utils.requests.Session, "request", send_with_model)
    for variable in ("XDG_STATE_HOME", "XDG_CACHE_HOME", "LLAMA_CACHE"):
        monkeypatch.setenv(variable, str(tmp_path))


def hostler_for(server, folder: Path) -> Path:
    """Returns a program that runs a Hostler in the place of this llama-server."""
    args = []
    for name in FLAGS:
        if getattr(server, name):
            args += [f"--{name.replace('_', '-')}", getattr(server, name)]
    args += ["--jinja" if server.jinja else "--no-jinja"]
    args += ["--verbose"] if server.debug else []
    model = {"source": server.model_file, "aliases": ["*"], "context": server.n_ctx, "parallel": server.n_slots}
    model["args"] = args
    model["request"] = {"temperature": server.temperature, "seed": server.seed, "max_tokens": server.n_predict}
    config = {"listen": f"127.0.0.1:{server.server_port}", "discover": False}
    config["models"] = {server.model_alias or "model": model}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    program = folder / "hostler"
    command = shlex.join([sys.executable, "-m", "hostler", "serve", "--config", str(folder / "config.yaml")])
    program.write_text(f"#!/bin/sh\nexec {command}\n")
    program.chmod(0o700)
    return program


if __name__ == "__main__":
    main()
