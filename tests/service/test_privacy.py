"""The warnings about folders that macOS keeps from a launchd job. They go by paths, so they can be tested anywhere."""

import os
import re
import sys
from pathlib import Path

import pytest

from hostler.catalog import Catalog
from hostler.config import Settings
from hostler.service.privacy import privacy_warnings, protected_folders
from support import files
from support.harness import config_text, free_port
from support.mac import Mac


@pytest.mark.parametrize(
    ("path", "folder"),
    [
        ("~/Documents", "~/Documents"),
        ("~/Desktop/models/a.gguf", "~/Desktop"),
        ("~/downloads/a.gguf", "~/Downloads"),
        ("~/Library/Mobile Documents/com~apple~CloudDocs/a.gguf", "~/Library/Mobile Documents"),
        ("~/Library/CloudStorage/Dropbox/a.gguf", "~/Library/CloudStorage"),
        ("~/models/../Documents/a.gguf", "~/Documents"),
        ("/Volumes/My Disk", "/Volumes/My Disk"),
        ("/Volumes/My Disk/models/a.gguf", "/Volumes/My Disk"),
        ("/System/Volumes/Data~/Documents/a.gguf", "~/Documents"),
        ("~/Documents2/a.gguf", None),
        ("~/models/Documents/a.gguf", None),
        ("~/Library/Caches/llama.cpp", None),
        ("/Volumes", None),
    ],
)
def test_a_protected_folder_is_known_by_its_path(path, folder):
    def expand(text):
        return Path(text.replace("~/", "/Users/me/"))

    assert list(protected_folders(expand(path), Path("/Users/me"))) == ([expand(folder)] if folder else [])


@pytest.mark.parametrize(
    ("links", "folders"),
    [
        ({"models": "Documents/models"}, {"Documents"}),
        ({"models": "hop", "hop": "/Volumes/SSD"}, {"/Volumes/SSD"}),
        ({"models/a.gguf": "../Downloads/a.gguf"}, {"Downloads"}),
        ({"models": "Desktop/hop", "Desktop/hop": "../free"}, {"Desktop"}),
        ({"models": "Desktop/hop", "Desktop/hop": "/Volumes/SSD"}, {"Desktop", "/Volumes/SSD"}),
        ({"models": "Documents/models", "Documents": "free"}, set()),
        ({"models": "hop", "hop": "models"}, set()),
    ],
)
def test_every_link_on_the_way_is_followed(tmp_path, links, folders):
    for name, target in links.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).symlink_to(target)
    assert set(protected_folders(tmp_path / "models/a.gguf", tmp_path)) == {tmp_path / name for name in folders}


def test_the_interpreter_is_warned_of_and_the_grant_goes_to_the_real_one(tmp_path, monkeypatch):
    python = tmp_path / "Documents/.venv/bin/python"
    python.parent.mkdir(parents=True)
    python.symlink_to(sys.executable)
    monkeypatch.setattr(sys, "executable", str(python))
    warnings = privacy_warnings(Settings(discover=None), Catalog([], []), tmp_path)
    (warning,) = (each for each in warnings if f"out of {tmp_path}/Documents " in each)
    assert "needs it for Python." in warning
    assert f"add {python.resolve()} to Full Disk Access" in warning


def program(path):
    path.parent.mkdir(parents=True)
    path.write_text("#!/bin/sh\n")
    path.chmod(0o755)
    return path


def needs_by_folder(output):
    return dict(re.findall(r"out of (.*) unless it has a grant, and the service needs it for (.*)\. Move", output))


def test_install_and_doctor_name_each_folder_and_what_is_in_it(lab):
    Mac(lab)
    home = lab.home
    engine = program(home / "Desktop/bin/llama-server")
    server = program(home / "Library/CloudStorage/server")
    program(lab.folder / "tools/launchctl")
    files.gguf(home / "Downloads/linked.gguf")
    (home / "models").mkdir()
    (home / "models/linked.gguf").symlink_to(home / "Downloads/linked.gguf")
    (home / ".ollama").mkdir()
    (home / ".ollama/models").symlink_to("/Volumes/SSD/ollama")
    models = {
        "far": "/Volumes/NAS/far.gguf",
        "own": {"command": [str(server), f"--model={home}/Downloads/linked.gguf", "--key", "/Volumes/secret"]},
    }
    config = home / "Documents/config.yaml"
    config.parent.mkdir()
    config.write_text(config_text(listen=f"127.0.0.1:{free_port()}", models=models, discover=[str(home / "models")]))
    env = {"PATH": f"{engine.parent}:{lab.folder}/tools:{os.defpath}"}

    installed = lab.command("service", "install", "--config", config, env=env)
    assert (installed.returncode, len(list(home.rglob("*.plist")))) == (0, 1)
    for output in (installed.stderr, lab.command("doctor", "--config", config, env=env).stdout):
        assert needs_by_folder(output) == {
            f"{home}/Documents": "the config",
            f"{home}/Desktop": "llama-server, the model linked",
            f"{home}/Downloads": "the model own, the model linked",
            f"{home}/Library/CloudStorage": "the model own",
            "/Volumes/NAS": "the model far",
            "/Volumes/SSD": f"the models in {home}/.ollama/models",
        }
    for_linux = lab.command("service", "install", "--print", "--manager", "systemd", "--config", config, env=env)
    assert (for_linux.returncode, for_linux.stderr) == (0, "")
