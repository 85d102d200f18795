"""`hostler rm`, on caches that the tests lay out in a home of their own."""

import hashlib
import os
import subprocess

import pytest

from hostler.cli import CommandError
from hostler.cli.rm.choice import choose
from hostler.cli.rm.uses import config_warnings
from hostler.config import load_settings
from hostler_backends.models.info import ModelError
from support import files
from support.harness import config_text, free_port
from support.hub import Hub, repo_of, weights
from support.stores import Q4, ollama, snapshot
from support.terminal import Terminal


@pytest.fixture(autouse=True)
def own_home(lab, monkeypatch):
    """Gives this process the lab's environment, so that nothing here can reach the real cache."""
    for name in os.environ.keys() - lab.env.keys():
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(lab.home))


def configure(lab, **config):
    """Writes a config that discovers models, and whose address nothing listens on."""
    path = lab.folder / "config.yaml"
    path.write_text(config_text(**{"listen": f"127.0.0.1:{free_port()}", "discover": [], **config}))
    return path


def cached(lab, repo, contents, revision="abc"):
    """Puts files in the cache as a download does, and returns their snapshot."""
    folder = snapshot(lab.home, repo, revision)
    for name, data in contents.items():
        blob = folder.parent.parent / "blobs" / hashlib.sha256(data).hexdigest()
        blob.write_bytes(data)
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).symlink_to(os.path.relpath(blob, (folder / name).parent))
    return folder


def two_builds(lab):
    return {"M-Q8_0.gguf": weights(lab), "M-Q4_K_M.gguf": weights(lab, 32, general=Q4)}


def readable(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file())


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file() and not path.is_symlink())


def remove(lab, text, **config):
    """Deletes what a text means, checks that this frees what was promised, and returns the choice."""
    choice = choose(text, load_settings(configure(lab, **config)))
    before = bytes_in(lab.folder)
    for removal in choice.removals:
        removal.carry_out()
    assert before - bytes_in(lab.folder) == sum(removal.freed_bytes for removal in choice.removals)
    return choice


def test_it_asks_first_and_deletes_what_pull_fetched(lab):
    hub = Hub(lab.stack, {"a/M-GGUF": {"M-Q8_0.gguf": weights(lab, 1024)}})
    config = configure(lab)
    assert lab.command("pull", "a/M-GGUF", "--force", "--config", config, env=hub.env).returncode == 0
    repo = lab.home / ".cache/huggingface/hub/models--a--M-GGUF"
    pulled = readable(repo)

    terminal = Terminal(lab, "rm", "m", "--config", config)
    assert "All of a/M-GGUF, 1 MiB\n  deletes M-Q8_0.gguf\nThis frees 1 MiB.\n" in terminal.expect("[y/N]")
    terminal.type("\r")
    assert terminal.exit_status() == 1
    assert readable(repo) == pulled

    terminal = Terminal(lab, "rm", "m", "--config", config)
    terminal.expect("[y/N] ")
    terminal.type("y\r")
    assert terminal.exit_status() == 0
    assert terminal.output.endswith("[y/N] y\nDeleted 1 MiB.\n")
    assert not repo.exists()


def test_without_a_terminal_it_needs_yes(lab):
    folder = cached(lab, "a/M-GGUF", two_builds(lab))
    command = [*lab.program, "rm", "m:q8_0", "--config", configure(lab)]
    refused = subprocess.run(command, input="y\n", capture_output=True, text=True, env=lab.env)
    assert refused.returncode == 1
    assert "add --yes" in refused.stderr
    assert "deletes M-Q8_0.gguf\n  keeps M-Q4_K_M.gguf" in refused.stdout
    assert readable(folder) == ["M-Q4_K_M.gguf", "M-Q8_0.gguf"]


@pytest.mark.parametrize("text", ["m:q8_0", "a/M-GGUF:Q8_0", "hf.co/a/M-GGUF:q8_0", "{folder}/M-Q8_0.gguf"])
def test_one_quantisation_goes_from_every_revision_and_the_others_stay(lab, text):
    old = cached(lab, "a/M-GGUF", {"M-Q8_0.gguf": weights(lab, 96)}, revision="old")
    folder = cached(lab, "a/M-GGUF", two_builds(lab) | {"mmproj-F16.gguf": weights(lab, architecture="clip")})
    other = cached(lab, "a/Other-GGUF", {"Other-Q8_0.gguf": weights(lab)})
    remove(lab, text.format(folder=folder))
    assert readable(old) == []
    assert readable(folder) == ["M-Q4_K_M.gguf", "mmproj-F16.gguf"]
    assert len(readable(folder.parent.parent / "blobs")) == 2

    remove(lab, "m")
    assert not folder.parent.parent.exists()
    assert readable(other) == ["Other-Q8_0.gguf"]


def test_all_the_shards_go_but_not_a_blob_that_another_build_shares(lab):
    shards = {"Q8_0/M-Q8_0-00001-of-00002.gguf": b"eight", "Q8_0/M-Q8_0-00002-of-00002.gguf": b"shared"}
    others = {"M-Q4_0-00001-of-00002.gguf": b"four", "M-Q4_0-00002-of-00002.gguf": b"shared"}
    folder = cached(lab, "a/M-GGUF", shards | others)
    (removal,) = remove(lab, "a/M-GGUF:Q8_0").removals
    assert (removal.deleted, removal.freed_bytes) == (sorted(shards), len(b"eight"))
    assert {name: (folder / name).read_bytes() for name in readable(folder)} == others


def test_a_name_covers_its_builds_in_every_repo(lab):
    gguf = cached(lab, "a/M-GGUF", two_builds(lab))
    mlx = cached(lab, "b/M-bf16", repo_of(files.mlx(lab.folder / "mlx")))
    assert {removal.repo.id for removal in remove(lab, "M").removals} == {"a/M-GGUF", "b/M-bf16"}
    assert not gguf.exists()
    assert not mlx.exists()


def test_what_another_program_fetched_stays_with_the_configs_that_it_needs(lab):
    folder = cached(lab, "a/M", repo_of(files.mlx(lab.folder / "mlx")) | {"onnx/model.onnx": b"weights"})
    remove(lab, "m")
    assert readable(folder) == ["config.json", "onnx/model.onnx", "tokenizer.json"]


def test_an_unfinished_download_goes_only_with_the_whole_repo(lab):
    folder = cached(lab, "a/M-GGUF", {"M-Q8_0.gguf": weights(lab), "mmproj-F16.gguf": b"projector"})
    partial = folder.parent.parent / "blobs/123.incomplete"
    partial.write_bytes(b"half")
    remove(lab, "m")
    assert partial.exists()
    assert readable(folder) == ["mmproj-F16.gguf"]
    remove(lab, "a/M-GGUF")
    assert not folder.parent.parent.exists()


def test_a_damaged_repo_goes_only_as_a_whole(lab):
    folder = cached(lab, "a/M-GGUF", two_builds(lab))
    (folder / "M-Q4_K_M.gguf").resolve().unlink()
    with pytest.raises(ModelError, match=r"is damaged.*hostler rm a/M-GGUF"):
        remove(lab, "m")
    remove(lab, "a/M-GGUF")
    assert not folder.parent.parent.exists()


def test_a_cache_without_symlinks_loses_only_that_build(lab):
    folder = snapshot(lab.home, "a/M-GGUF")
    for name, data in two_builds(lab).items():
        (folder / name).write_bytes(data)
    remove(lab, "m:q8_0")
    assert readable(folder) == ["M-Q4_K_M.gguf"]


@pytest.mark.parametrize("text", ["m:q8_0", "a/M-GGUF"])
@pytest.mark.parametrize("link", ["snapshots/abc/M-Q8_0.gguf", "blobs", "snapshots/abc", "snapshots", "."])
def test_no_link_is_followed_out_of_the_cache(lab, link, text):
    folder = snapshot(lab.home, "a/M-GGUF")
    if link == "blobs":
        cached(lab, "a/M-GGUF", two_builds(lab))
    else:
        for name, data in two_builds(lab).items():
            (folder / name).write_bytes(data)
    outside = lab.folder / "outside"
    outside.mkdir()
    moved = folder.parent.parent / link
    moved.rename(outside / "moved")
    moved.symlink_to(outside / "moved")
    before = readable(outside)
    if (link, text) == (".", "a/M-GGUF"):
        with pytest.raises(ModelError, match="is a link to"):
            remove(lab, text)
    else:
        remove(lab, text)
    assert before
    assert readable(outside) == before


def test_another_apps_model_stays_and_that_app_is_named(lab):
    ollama(lab.home, "m:latest", model={"general": Q4})
    ollama(lab.home, "own:20b", model={"architecture": "gptoss"})
    files.gguf(lab.home / ".lmstudio/models/a/Studio-GGUF/Studio-Q8_0.gguf")
    files.gguf(lab.home / ".cache/llama.cpp/Cpp-Q8_0.gguf")
    mine = files.gguf(lab.folder / "mine/Mine-Q8_0.gguf")
    config = {"discover": [str(mine.parent)], "models": {"run": {"command": ["true", "${PORT}"]}}}
    advice = {
        "m": "Delete it with: ollama rm m:latest",
        "own:20b": "Delete it with: ollama rm own:20b",
        "studio": "is LM Studio's",
        "cpp": "is in llama.cpp's cache",
        "mine": "is not in the Hugging Face cache",
        str(mine): "is not in the Hugging Face cache",
        "run": "is run by a command",
    }
    for text, words in advice.items():
        choice = remove(lab, text, **config)
        assert choice.removals == []
        assert words in choice.elsewhere[0]

    refused = lab.command("rm", "m", "--yes", "--config", configure(lab))
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "ollama rm m:latest" in refused.stderr

    folder = cached(lab, "a/M-GGUF", {"M-Q8_0.gguf": weights(lab)})
    assert "ollama rm m:latest" in remove(lab, "m").elsewhere[0]
    assert not folder.exists()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("mistyped", "There is no model 'mistyped'"),
        ("quick", "is a preset"),
        ("m:q2_k", "has no variant 'q2_k'"),
        ("a/M-GGUF:Q2_K", "has not been downloaded"),
        ("a/Absent", "has not been downloaded"),
    ],
)
def test_a_name_that_is_not_exactly_a_download_deletes_nothing(lab, text, reason):
    folder = cached(lab, "a/M-GGUF", two_builds(lab))
    models = {"m": {"source": "a/M-GGUF:Q8_0", "aliases": ["*"]}, "quick": {"base": "m"}}
    with pytest.raises(CommandError, match=reason):
        remove(lab, text, models=models)
    assert len(readable(folder)) == 2


def test_a_folder_of_gguf_files_is_no_build(lab):
    folder = cached(lab, "a/M-GGUF", two_builds(lab))
    with pytest.raises(ModelError, match="is no build of a/M-GGUF"):
        remove(lab, str(folder))


def test_it_warns_of_what_the_config_still_names(lab):
    folder = cached(lab, "a/M-GGUF", two_builds(lab))
    drafted = {"source": "a/M-GGUF:Q4_K_M", "speculate": str(folder / "M-Q8_0.gguf")}
    models = {"gone": "a/M-GGUF:Q8_0", "stays": "a/M-GGUF:Q4_K_M", "drafted": drafted}
    settings = load_settings(configure(lab, models=models))
    assert config_warnings(settings, choose("gone", settings).removals) == [
        "Warning: the config's gone uses a/M-GGUF:Q8_0. Remove it there, or Hostler will download it again.",
        f"Warning: the config's drafted uses {folder}/M-Q8_0.gguf. Remove it there, or it will be missing.",
    ]


def test_a_running_hostler_forgets_the_model(lab):
    folder = cached(lab, "a/M-GGUF", two_builds(lab))
    hostler = lab.hostler(discover=[], defaults={"env": {"PATH": "/no/such"}})
    config = configure(lab)

    absent = lab.command("rm", "m:q8_0", "--yes", "--config", config, "--url", f"127.0.0.1:{free_port()}")
    assert absent.returncode == 1
    assert "No Hostler answers" in absent.stderr
    assert len(readable(folder)) == 2

    assert lab.command("rm", "m:q8_0", "--yes", "--config", config, "--url", hostler.url).returncode == 0
    (model,) = hostler.status()["models"]
    assert [variant["quantization"] for variant in model["variants"]] == ["Q4_K_M"]


def test_a_plain_build_is_never_deleted_in_place_of_a_dynamic_one(lab):
    old = cached(lab, "a/M-GGUF", {"M-UD-Q4_K_M.gguf": weights(lab, 96)}, revision="old")
    folder = cached(lab, "a/M-GGUF", two_builds(lab))
    remove(lab, "a/M-GGUF:UD-Q4_K_M")
    assert readable(old) == []
    with pytest.raises(CommandError, match="has not been downloaded"):
        remove(lab, "a/M-GGUF:UD-Q4_K_M")
    assert remove(lab, "mine", models={"mine": "a/M-GGUF:UD-Q4_K_M"}).removals == []
    assert readable(folder) == ["M-Q4_K_M.gguf", "M-Q8_0.gguf"]


def test_a_users_own_file_in_a_repos_folder_goes_only_with_the_repo_and_by_name(lab):
    folder = cached(lab, "a/M-GGUF", {"M-Q8_0.gguf": weights(lab)})
    notes = folder.parent.parent / "notes.txt"
    notes.write_text("Mine.")
    remove(lab, "a/M-GGUF:Q8_0")
    assert notes.exists()
    assert remove(lab, "a/M-GGUF").removals[0].deleted == ["notes.txt"]


def test_a_config_file_is_no_build(lab):
    folder = cached(lab, "a/M-GGUF", two_builds(lab) | {"config.json": b"{}"})
    with pytest.raises(ModelError, match="no build"):
        remove(lab, str(folder / "config.json"))


def test_it_warns_of_a_lora_that_the_config_uses(lab):
    lora = cached(lab, "a/Lora-GGUF", {"L-F16.gguf": weights(lab)}) / "L-F16.gguf"
    settings = load_settings(configure(lab, models={"m": {"source": "a/M-GGUF", "args": ["--lora", str(lora)]}}))
    (warning,) = config_warnings(settings, choose("a/Lora-GGUF", settings).removals)
    assert f"uses {lora}" in warning
