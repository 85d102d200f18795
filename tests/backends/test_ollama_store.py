"""Ollama's store, in its old and new layouts. The new one is laid out here as Ollama's source describes it."""

import sqlite3
from contextlib import closing

import pytest

from hostler.catalog import Catalog
from hostler.errors import HostlerError
from hostler_backends.discovery import discover
from support import files
from support.stores import Q4, found, ollama, ollama_blob, ollama_manifest, ollama_new_tag, ollama_tag, snapshot

WITH_VISION = {"tensors": {"token_embd.weight": ("Q8_0", 64, 64), "v.blk.0.attn_k.weight": ("F16", 8, 8)}}


@pytest.fixture
def store(home):
    return home / ".ollama/models"


def manifest_list(store, **by_runner):
    """A list of manifests. One that is None has not been downloaded."""
    digests = {runner: ollama_blob(store, manifest) if manifest else "0" * 64 for runner, manifest in by_runner.items()}
    return {"manifests": [{"runner": runner, "digest": f"sha256:{digest}"} for runner, digest in digests.items()]}


def reasons():
    return {"/".join(each.path.parts[-2:]): each.reason for each in discover([])[1]}


def test_a_store_with_only_the_new_folder(store):
    ollama_new_tag(store, "qwen3:8b", ollama_manifest(store, model={}, projector={"architecture": "clip"}))
    groups, skipped = discover([])
    assert (groups["qwen3-8b"].aliases, groups["qwen3-8b"].builds[0].vision, skipped) == (("qwen3:8b",), True, [])


def test_a_converted_model_is_served_once_under_its_own_name(store):
    original = ollama_manifest(store, model={"architecture": "gptoss"})
    converted = ollama_manifest(store, model={"architecture": "gpt-oss", "general": Q4})
    ollama_new_tag(store, "gpt-oss:20b", manifest_list(store, mlx=None, ggml=original, llamacpp=converted))
    ollama_tag(store, "gpt-oss:20b", original)
    ollama_tag(store, f"llamacpp:{ollama_blob(store, converted)}", converted)
    assert (found(), reasons()) == ({"gpt-oss-20b": ["Q4_K_M"]}, {})


def test_a_list_gives_the_build_that_was_downloaded(store):
    plain = ollama_manifest(store, model={})
    tensors = ollama_manifest(store, tensor={})
    ollama_new_tag(store, "a:1b", manifest_list(store, llamacpp=None, ggml=plain))
    ollama_new_tag(store, "b:1b", manifest_list(store, llamacpp=None, mlx=tensors))
    ollama_new_tag(store, "c:1b", manifest_list(store, llamacpp=ollama_manifest(store, model=None)))
    ollama_new_tag(store, "d:1b", {"manifests": [{"runner": "llamacpp", **plain}]})
    ollama_new_tag(store, "e:1b", {"manifests": [None, 3, {"digest": "sha256:../x"}]})
    assert list(found()) == ["a-1b", "d-1b"]
    assert {name: reason.split()[1] for name, reason in reasons().items()} == {
        "b/1b": "stored",
        "c/1b": "a",
        "e/1b": "no",
    }


@pytest.mark.parametrize(
    ("blob", "cause"), [({"architecture": "gptoss"}, "gptoss, is Ollama's own"), (WITH_VISION, "encoder among")]
)
def test_a_blob_that_only_ollama_loads_leaves_its_names_to_a_build_that_runs(home, blob, cause):
    ollama(home, "gpt-oss:20b", model=blob)
    assert found() == {}
    assert cause in reasons()["gpt-oss/20b"]

    working = files.gguf(snapshot(home, "ggml-org/gpt-oss-20b-GGUF") / "gpt-oss-20b-Q8_0.gguf")
    ((name, group),) = discover([])[0].items()
    assert (name, [info.path for info in group.builds]) == ("gpt-oss-20b", [working])
    assert group.aliases == ("gpt-oss:20b", "ggml-org/gpt-oss-20b")
    assert cause in reasons()["gpt-oss/20b"]


def test_a_missing_projector_costs_a_notice(home):
    ollama(home, "llava:7b", model={}, projector=None)
    (info,) = discover([])[0]["llava-7b"].builds
    assert not info.vision
    assert "takes no images" in info.notices[0]


def test_the_folder_that_the_app_was_given(home):
    moved = home / "big disk?/models"
    ollama_new_tag(moved, "qwen3:8b", ollama_manifest(moved, model={}))
    database = home / "Library/Application Support/Ollama/db.sqlite"
    database.parent.mkdir(parents=True)
    database.write_text("This is not a database.")
    assert found() == {}

    database.unlink()
    with closing(sqlite3.connect(database, isolation_level=None)) as app:
        app.execute("PRAGMA journal_mode = WAL")
        app.execute("CREATE TABLE settings (id INTEGER, models TEXT)")
        app.execute("INSERT INTO settings VALUES (1, '')")
        assert found() == {}
        app.execute("UPDATE settings SET models = ?", [str(moved)])
        assert list(found()) == ["qwen3-8b"]
    assert list(found()) == ["qwen3-8b"]


def test_a_request_for_a_skipped_blob_is_told_why(home):
    ollama(home, "gpt-oss:latest", model={"architecture": "gptoss"})
    ollama(home, "gemma3:4b", model=WITH_VISION)
    catalog = Catalog(skipped=discover([])[1])
    for name in ("gpt-oss", "gpt-oss:latest", "gemma3:4b", "gemma3-4b"):
        with pytest.raises(HostlerError, match="loads only in Ollama"):
            catalog.select(name)
