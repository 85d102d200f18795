"""Files that the released Hostler left on users' disks still mean what they did."""

import json
import shlex
import shutil
from pathlib import Path

from hostler.config import load_settings
from support.harness import config_text

RELEASED = Path(__file__).with_name("released")

STORED_VARIABLES = {"HOSTLER_KEY": "se'sa$me#1", "STUDIO_KEY": '"quoted"', "HF_TOKEN": "hf_ a=b\\n"}
BENCH_FILE = ".local/state/hostler/bench.json"


def restore(name, target):
    """Copies a released file to where Hostler keeps it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    return shutil.copy(RELEASED / name, target)


def benched_models(lab):
    """The models that the released bench.json measured. Its results are keyed by command, so those are on PATH."""
    for program, gap in (("slow-worker", 0.05), ("fast-worker", 0.005)):
        command = shlex.join(lab.scripted(gap=gap).command()[:-1])
        (lab.folder / program).write_text(f'#!/bin/sh\nexec {command} "$PORT"\n')
        (lab.folder / program).chmod(0o755)
    lab.env["PATH"] = f"{lab.folder}:{lab.env['PATH']}"
    # Without the results, the slow variant's format would be preferred on every machine.
    variants = [{"command": "slow-worker", "format": "gguf"}, {"command": "fast-worker", "format": "other"}]
    return {"m": {"prefer": "fastest", "variants": variants}}


def test_the_config_is_found_in_its_usual_place(lab):
    restore("config.yaml", lab.home / ".config/hostler/config.yaml")
    result = lab.command("check")
    assert result.returncode == 0, result.stderr
    assert "tiny" in result.stdout


def test_the_config_with_every_example_on_reads_the_services_variables(lab, monkeypatch):
    monkeypatch.setenv("HOME", str(lab.home))
    for name in STORED_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    restore("env", lab.home / ".config/hostler/env")
    config = lab.folder / "config.yaml"
    config.write_text((RELEASED / "config.yaml").read_text().replace("\n#-", "\n"))

    settings = load_settings(config)
    assert settings.api_keys == (STORED_VARIABLES["HOSTLER_KEY"],)
    assert settings.servers["studio"].api_key == STORED_VARIABLES["STUDIO_KEY"]
    assert list(settings.models) == ["tiny", "qwen3-8b", "custom"]
    assert settings.models["qwen3-8b"].aliases == ("gpt-4o", "claude-*")
    mlx, gguf, remote = settings.models["qwen3-8b"].variants
    assert (str(mlx.source), mlx.context, mlx.idle_unload) == ("mlx-community/Qwen3-8B-4bit", 32768, 900)
    assert gguf.source == lab.home / "models/Qwen3-8B-Q4_K_M.gguf"
    assert gguf.args == ("--flash-attn", "on")
    assert (remote.server, remote.model, remote.format) == ("studio", "Qwen3-8B-MLX-4bit", "mlx")
    (custom,) = settings.models["custom"].variants
    assert custom.command == ("my-server", "--host", "127.0.0.1", "--port", "${PORT}")


def test_an_installed_service_reads_its_env_file(lab):
    worker = lab.scripted()
    hostler = lab.hostler("--env-file", RELEASED / "env", models={"m": worker.variant(env={"COPY": "${HF_TOKEN}"})})
    assert hostler.chat().status_code == 200
    assert worker.seen("start")[0]["env"]["COPY"] == STORED_VARIABLES["HF_TOKEN"]


def test_stored_bench_results_still_choose_the_fastest_variant(lab):
    models = benched_models(lab)
    assert lab.hostler(models=models).chat().headers["x-hostler-format"] == "gguf"
    restore("bench.json", lab.home / BENCH_FILE)
    assert lab.hostler(models=models).chat().headers["x-hostler-format"] == "other"


def test_a_new_bench_keeps_the_stored_results(lab):
    file = restore("bench.json", lab.home / BENCH_FILE)
    released = json.loads(file.read_text())["results"]
    (lab.folder / "config.yaml").write_text(config_text(models={"new": lab.scripted().variant()}))
    assert lab.command("bench", "new", "--config", "config.yaml", "--concurrency", 1, "--rounds", 1).returncode == 0
    results = json.loads(file.read_text())["results"]
    assert released.items() <= results.items()
    assert len(results) == len(released) + 1
