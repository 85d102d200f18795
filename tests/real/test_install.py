"""The wheel, installed as a user would: with an empty home, and no checkout on the path."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from support import real
from support.harness import text_of
from support.real import QUESTION

pytestmark = pytest.mark.engines

ROOT = Path(__file__).parents[2]


def uv(*arguments, **env):
    subprocess.run([sys.executable, "-m", "uv", "--quiet", *arguments], env=os.environ | env, check=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """By way of the source archive, which shows that that is whole too."""
    folder = tmp_path_factory.mktemp("dist")
    uv("build", "--out-dir", folder, ROOT)
    return next(folder.glob("*.whl"))


def install(lab, requirement):
    """Installs Hostler as a uv tool in the lab's folder."""
    tools = lab.folder / "tools"
    options = ("--python", sys.executable, "--constraints", ROOT / "constraints.txt")
    uv("tool", "install", *options, requirement, UV_TOOL_DIR=str(tools), UV_TOOL_BIN_DIR=str(tools / "bin"))
    lab.program = [tools / "bin/hostler"]
    lab.env = {name: value for name, value in lab.env.items() if not name.startswith("PYTHON")}
    return tools


def test_the_wheel_has_every_file_of_both_packages_and_nothing_else(wheel):
    files = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert files == {
        str(file.relative_to(ROOT / top))
        for top in ("proxy", "backends")
        for file in (ROOT / top).rglob("*")
        if file.is_file() and "__pycache__" not in file.parts and file.name != ".DS_Store"
    }


def test_it_serves_both_formats_shows_its_page_and_prints_a_service(lab, wheel):
    real.need("llama-server")
    tools = install(lab, f"{wheel}[mlx]")
    hostler = lab.hostler(real.model(real.MLX), real.model(real.Q8), defaults={"context": 256})
    for kind in ("mlx", "gguf"):
        reply = hostler.chat(f"smollm2-135m-instruct:{kind}", messages=QUESTION, temperature=0, max_tokens=9)
        assert "Paris" in text_of(reply)
        assert reply.headers["x-hostler-format"] == kind
    assert "<title>Hostler" in hostler.http.get("/ui").text
    assert hostler.http.get("/ui/app.js").status_code == 200
    for manager in ("launchd", "systemd"):
        assert (
            f"{tools}/hostler/bin/python" in lab.command("service", "install", "--print", "--manager", manager).stdout
        )


def test_without_an_engine_it_fronts_servers_and_says_how_to_get_one(lab, wheel):
    tools = install(lab, wheel)
    server = lab.scripted(models=["remote"]).run()
    lab.env["PATH"] = str(tools / "bin")
    hostler = lab.hostler(servers={"box": server.url}, models={"local": real.model(real.Q8)})
    assert text_of(hostler.chat("remote")) == "one two three"
    for words in (hostler.chat("local").json()["error"]["message"], hostler.whole_log(), lab.command("doctor").stdout):
        assert "install -c conda-forge llama.cpp" in words or "brew install llama.cpp" in words
