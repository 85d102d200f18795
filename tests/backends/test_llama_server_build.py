"""What `doctor` says of a llama-server. The programs here only print what real builds print."""

import pytest

from hostler_backends.engines import ENGINES, llama_server_build

CURRENT = "version: 1.0.0-dev (build 0, commit unknown)"
OLD = "version: 9222 (3c585b3)"
READS_AGAIN = "read a saved conversation again"


def install(folder, name="llama-server", version=CURRENT):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text(f"#!/bin/sh\necho 'ggml_metal_device_init: GPU name: MTL0\n{version}' >&2\n")
    (folder / name).chmod(0o755)
    return folder / name


def examine(folder):
    return ENGINES["llama-server"].examine({"PATH": str(folder)}, None)


@pytest.fixture(autouse=True)
def system_config(tmp_path, monkeypatch):
    monkeypatch.setattr(llama_server_build, "SYSTEM_CONFIG", tmp_path / "config.ini")
    return tmp_path / "config.ini"


@pytest.mark.parametrize(
    ("version", "name", "is_old"),
    [
        (CURRENT, "1.0.0-dev", False),
        ("version: 1.0.0 (build 12000, commit 0a1b2c3d4)", "1.0.0, b12000, commit 0a1b2c3d4", False),
        ("version: 0.10.0 (build 1, commit 0a1b2c3)", "0.10.0, commit 0a1b2c3", False),
        ("version: 0.1.2-dev (build 10488, commit 9d77fa172)", "0.1.2-dev, b10488, commit 9d77fa172", True),
        ("version: 10068 (571d0d540)", "b10068, commit 571d0d540", True),
        ("version: 1 (3c585b3)", "commit 3c585b3", True),
        ("version: 0 (unknown)", "an unnumbered build", True),
        ("version: fork-7", "fork-7", False),
    ],
)
def test_a_build_is_called_old_only_if_its_version_shows_it(tmp_path, version, name, is_old):
    install(tmp_path, version=version)
    description, advice = examine(tmp_path)
    assert description == name
    assert READS_AGAIN in advice if is_old else advice is None


def test_the_upgrade_suits_the_way_in_which_it_was_installed(tmp_path):
    own = install(tmp_path / "bin", version=OLD)
    assert "github.com/ggml-org/llama.cpp/releases" in examine(own.parent)[1]
    install(own.parent, "brew")
    assert examine(own.parent)[1].endswith(f"remove {own} and run: brew install llama.cpp")
    own.unlink()
    own.symlink_to(install(tmp_path / "Cellar/llama.cpp/9222/bin", version=OLD))
    assert examine(own.parent)[1].endswith("run: brew upgrade llama.cpp")


@pytest.mark.parametrize("version", [CURRENT, "failed to parse server config file"])
def test_a_system_wide_config_is_pointed_out_but_not_quoted(tmp_path, system_config, version):
    install(tmp_path, version=version)
    system_config.write_text("api-key = sesame\n")
    advice = examine(tmp_path)[1]
    assert f"read {system_config}," in advice
    assert "sesame" not in advice
