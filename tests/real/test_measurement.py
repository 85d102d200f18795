"""Asking the engines what a model needs, and whether they run it. The models have real widths and hollow weights."""

import json
import os
import shutil
from dataclasses import replace

import pytest
from gguf import GGUFReader
from msgspec import structs

from hostler.budget import Budget
from hostler.config import VariantSettings
from hostler.variants import from_file
from hostler_backends.engines.llama_server_build import Build
from hostler_backends.engines.speculation import Drafter
from hostler_backends.machine import apple_machine
from hostler_backends.models import describe
from support import files, hollow, real
from support.engine_caches import measured_engine, real_cache_bytes
from support.families import FAMILIES
from support.harness import wait_until

pytestmark = pytest.mark.engines

GIB = 2**30


@pytest.fixture(autouse=True)
def cache_home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def need_dry_runs(engine):
    if real.need(engine) == "llama-server" and not Build.on_path(os.environ).takes("--fit"):
        pytest.skip("this llama-server is too old to make a dry run")


@pytest.mark.parametrize("family", ["gpt-oss-20b", "Qwen3.5-35B-A3B", "GLM-4.7-Flash"])
def test_the_budgets_kv_cache_is_llama_servers_at_any_context_and_slots(tmp_path, family):
    need_dry_runs("llama-server")
    path = hollow.gguf(family, tmp_path, layers=FAMILIES[family].least_layers)
    measured = measured_engine("llama-server", path, context=32_768, parallel=4)
    for engine in (measured, replace(measured, context=3000, parallel=2, kv_bits=8)):
        assert 0.95 <= engine.kv_bytes(engine.parallel) / real_cache_bytes(engine) <= 1.15


def test_a_prediction_layer_that_llama_server_does_not_load_is_not_in_the_estimate(tmp_path):
    real.need_current_slot_files("llama-server")
    path = hollow.gguf("Qwen3.5-35B-A3B", tmp_path, layers=4)
    layer_bytes = sum(tensor.n_bytes for tensor in GGUFReader(path).tensors if tensor.name.startswith("blk.4."))
    plain = replace(measured_engine("llama-server", path, context=1024, parallel=1), gpu=None)
    drafting = replace(plain, speculation=plain.speculation_by(Drafter.MTP, None, os.environ))

    def bytes_left_out(engine):
        whole = replace(engine, measurement=structs.replace(engine.measurement, unused_bytes=0))
        return whole.footprint.each - engine.footprint.each

    assert bytes_left_out(plain) == layer_bytes > 0
    assert bytes_left_out(drafting) == 0


@pytest.mark.parametrize("family", ["gemma-4-31B", "Nemotron-3-Nano-30B-A3B"])
@pytest.mark.parametrize("name", ["llama-cpp-python", "mlx-lm"])
def test_so_is_that_of_the_python_engines(name, family):
    path = real.MODELS / real.miniature(family, real.need(name))
    engine = measured_engine(name, path, context=2048, parallel=1)
    assert 0.95 <= engine.kv_bytes(1) / real_cache_bytes(engine) <= 1.15


@pytest.mark.parametrize(("family", "gib"), [("gemma-3-4b", 0.74), ("DeepSeek-V2-Lite", 8.44)])
def test_inspect_gives_the_cache_that_a_config_alone_does_not_show(lab, family, gib):
    real.need("mlx-lm")
    report = json.loads(lab.command("inspect", hollow.mlx(family, lab.folder), "--context", 32_768, "--json").stdout)
    assert (round(report["kv_cache_bytes"] / GIB, 2), report["measured"]) == (gib, True)


def test_qwen_3_5_35b_gets_an_agents_context_and_four_slots_on_a_32_gb_mac(tmp_path):
    path = hollow.mlx("Qwen3.5-35B-A3B", tmp_path)
    measured_engine(real.need("mlx-lm"), path, context=1, parallel=1)
    mac = apple_machine(32 * GIB, "0", working_set=str(int(24.96 * GIB)))
    variant = from_file("m", VariantSettings(source=path), describe(path), mac.gpu)
    fitted = Budget.of(None, mac).fit([variant])[variant]
    assert fitted.context >= 32_768
    assert fitted.concurrency == 4


@pytest.mark.parametrize("engine", real.CHAT_ENGINES)
def test_a_model_that_its_engine_refuses_leaves_the_list_and_says_why(lab, engine):
    need_dry_runs(engine)
    folder = lab.folder / "models"
    if engine == "mlx-lm":
        copy = shutil.copytree(real.miniature("Llama-3.1-8B", engine), folder / "novel")
        config = json.loads((copy / "config.json").read_text())
        (copy / "config.json").write_text(json.dumps(config | {"model_type": "novelty"}))
    else:
        files.gguf(folder / "novel.gguf", "novelty")
    hostler = lab.hostler(discover=[str(folder)], defaults={"engine": engine})
    wait_until(lambda: hostler.model_names() == [], 120)
    error = hostler.chat("novel").json()["error"]
    assert error["code"] == "model_unavailable"
    assert f"{engine} can't load it" in error["message"]
    assert "novelty" in error["message"]
    assert hostler.metric("worker_starts_total") is None
    assert "novelty" in lab.command("models", "--config", hostler.config).stdout


def test_an_answer_is_remembered_until_the_file_changes(tmp_path):
    need_dry_runs("llama-server")
    path = tmp_path / "m.gguf"
    shutil.copy(real.miniature("gemma-3-4b", "llama-server"), path)
    engine = measured_engine("llama-server", path, context=1, parallel=1)
    assert engine.last_measurement(path, os.environ) == engine.measurement
    assert engine.last_measurement(path, real.older_llama_server()) is None
    os.utime(path, (0, 0))
    assert engine.last_measurement(path, os.environ) is None


def test_a_users_own_settings_for_llama_server_do_not_reach_a_worker(lab):
    settings = lab.home / ".config/llama.cpp/config.ini"
    settings.parent.mkdir(parents=True)
    settings.write_text("[*]\napi-key = secret\n")
    hostler = lab.hostler(models={"m": real.miniature_variant("Llama-3.1-8B", "llama-server")})
    assert hostler.chat(max_tokens=1, temperature=0).status_code == 200
