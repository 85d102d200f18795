"""From names to variants."""

import asyncio
import sys

import pytest

from hostler.budget import Budget
from hostler.config import Settings, load_settings
from hostler.errors import HostlerError
from hostler.fleet import Fleet, Ticket
from hostler.inventory.assembly import DEFAULT_ORDER, Assembly
from hostler.metrics import Metrics
from hostler.upstream.listing import Listed, Listing
from hostler_backends.engines import ENGINES, choose_engine
from hostler_backends.models.info import Format, ModelError, Task
from hostler_backends.protocol.abilities import Ability
from support import files

CONFIG = """
discover: false
models:
  qwen: {aliases: [gpt-4o, "claude-*"], engine: llama-cpp-python, variants: [mlx, q.gguf]}
  Qwen: {command: sh, aliases: "*-mini"}
  small: {command: sh, aliases: ["claude-haiku-*", "gpt-*"]}
  phi-3b: {engine: llama-server, variants: [mlx, q.gguf]}
  claude-opus: {command: sh}
  mixed: {prefer: gguf, variants: [{server: a}, {command: sh}, {server: b}, q.gguf, e.gguf]}
servers: {a: "http://a", b: "http://b"}
"""


def installed(monkeypatch, *names):
    """Makes it seem that just these engines are installed."""
    for name, engine in ENGINES.items():
        monkeypatch.setattr(engine, "installed", lambda env, name=name: name in names)


@pytest.fixture
def catalog(tmp_path, monkeypatch):
    installed(monkeypatch, *ENGINES)
    files.mlx(tmp_path / "mlx", files.quantized("embed", 64, 64), quantization={"bits": 4, "group_size": 64})
    files.gguf(tmp_path / "q.gguf", general={"general.file_type": 15})
    files.gguf(tmp_path / "e.gguf", "bert", pooling_type=1)
    (tmp_path / "c.yaml").write_text(CONFIG)
    listing = Listing(
        "http://a/v1", {name: Listed(name) for name in ("mixed", "small", "llama:8b", "phi:latest")}, None
    )
    return Assembly(load_settings(tmp_path / "c.yaml"), Budget.of(2**40), {"a": listing, "b": listing}).catalog()


@pytest.mark.parametrize(
    ("name", "model", "formats"),
    [
        ("qwen", "qwen", DEFAULT_ORDER),
        ("qwen:latest", "qwen", DEFAULT_ORDER),
        ("qwen:mlx", "qwen", ["mlx"]),
        ("qwen:GGUF", "qwen", ["gguf"]),
        ("qwen:Q4_K_M", "qwen", ["gguf"]),
        ("qwen:4bit", "qwen", ["mlx"]),
        ("Qwen", "Qwen", ["other"]),
        ("SMALL", "small", ["other"]),
        ("gpt-4o", "qwen", DEFAULT_ORDER),
        ("GPT-4o:mlx", "qwen", ["mlx"]),
        ("Claude-Opus", "claude-opus", ["other"]),
        ("claude-sonnet:gguf", "qwen", ["gguf"]),
        ("claude-sonnet-v1:0", "qwen", DEFAULT_ORDER),
        ("claude-haiku-4", "small", ["other"]),
        ("llama:8b", "llama:8b", ["other", "other"]),
        ("llama:8b:latest", "llama:8b", ["other", "other"]),
        ("phi:3b-q4_K_M", "phi-3b", ["gguf"]),
        ("phi", "phi:latest", ["other", "other"]),
    ],
)
def test_a_name_means(catalog, name, model, formats):
    selection = catalog.select(name)
    assert (selection.model.name, [variant.format for variant in selection.variants]) == (model, formats)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("smal", r"Did you mean small\?"),
        ("QWEN", "could mean qwen or Qwen"),
        ("gpt-5-mini", "could mean Qwen or small"),
        ("qwen:q8_0", "no variant 'q8_0'.*qwen:q4_k_m"),
        ("claude-x:q8_0", "no variant 'q8_0'"),
        ("small:mlx", "no variant 'mlx'"),
        ("zzz", "/v1/models"),
    ],
)
def test_a_name_is_not_found(catalog, name, message):
    with pytest.raises(HostlerError, match=message) as caught:
        catalog.select(name)
    assert (caught.value.status, caught.value.code) == (404, "model_not_found")


def test_prefer_then_the_listed_order_and_servers_with_one_name_share_a_rank(catalog):
    ranks = [(variant.origin.rpartition("/")[2], variant.rank) for variant in catalog.select("mixed").variants]
    assert ranks == [("q.gguf", 0), ("e.gguf", 1), ("mixed on a", 2), ("mixed on b", 2), ("sh", 3)]


def test_only_variants_that_can_serve_the_request_are_candidates(catalog):
    def engines(name, *needs):
        return [variant.adapter.name for variant in catalog.select(name).able_to(frozenset(needs))]

    assert engines("qwen", Ability.GENERATE, Ability.XTC) == ["mlx-lm"]
    assert engines("qwen", Ability.GENERATE, Ability.JSON) == ["llama-cpp-python", "mlx-lm"]
    assert engines("mixed", Ability.GENERATE, Ability.IMAGES) == ["server", "server", "command"]
    assert engines("mixed:gguf", Ability.EMBED) == ["llama-server"]
    with pytest.raises(HostlerError, match="mlx on mlx-lm can't see images") as caught:
        engines("qwen:mlx", Ability.GENERATE, Ability.IMAGES)
    assert caught.value.status == 400


def test_the_engine_is_the_first_that_is_installed_and_a_missing_one_gives_its_line(monkeypatch):
    installed(monkeypatch, "llama-cpp-python")
    assert choose_engine(Format.GGUF, Task.CHAT, None, {}).name == "llama-cpp-python"
    with pytest.raises(ModelError, match=r"llama-server is not installed. Run: .*install.* llama.cpp$"):
        choose_engine(Format.GGUF, Task.RERANK, None, {})
    with pytest.raises(ModelError, match=r"pip install .*'mlx-lm>=") as caught:
        choose_engine(Format.MLX, Task.CHAT, None, {})
    assert sys.executable in str(caught.value)


def test_a_request_on_an_attached_server_keeps_the_machine_awake(catalog):
    async def busy_before_and_during():
        fleet = Fleet(Metrics(), Settings(), 0)
        attached = [variant for variant in catalog.variants if variant.settings.server]
        fleet.sync(attached)
        before = fleet.busy
        async with fleet.lease(Ticket(0, attached)):
            return before, fleet.busy

    assert asyncio.run(busy_before_and_during()) == (False, True)
