"""`hostler bench`, and routing by what it found."""

import json

import pytest

from support.harness import config_text

QUICK = ("--concurrency", "1,2", "--rounds", 1, "--output-tokens", 10)


@pytest.fixture
def models(lab):
    slow, fast = (lab.scripted(words=["a"] * 10, gap=gap) for gap in (0.1, 0.01))
    variants = [slow.variant(format="gguf", parallel=1), fast.variant(format="mlx")]
    lab.workers = slow, fast
    return {"m": {"prefer": "fastest", "variants": variants}}


def test_each_variant_is_measured_and_the_fastest_is_then_preferred(lab, models):
    assert lab.hostler(models=models).chat().headers["x-hostler-format"] == "gguf"
    (lab.folder / "config.yaml").write_text(config_text(models=models))
    gguf, mlx = json.loads(lab.command("bench", "m", "--config", "config.yaml", "--json", *QUICK).stdout)["results"]
    assert gguf["asked_as"] == "m:gguf"
    assert mlx["asked_as"] == "m:mlx"
    assert mlx["load_seconds"] > 0
    assert gguf["levels"][0]["decode_tokens_per_second"] < 12.5
    assert mlx["levels"][0]["decode_tokens_per_second"] > 25
    assert [level["one_after_another"] for level in (*gguf["levels"], *mlx["levels"])] == [False, True, False, False]
    prompts = [request["body"]["messages"][0]["content"][:100] for request in lab.workers[1].seen("request")]
    assert len(set(prompts)) == len(prompts) == 4
    assert lab.hostler(models=models).chat().headers["x-hostler-format"] == "mlx"


def test_live_traffic_is_measured_too(lab, models):
    hostler = lab.hostler(models=models)
    hostler.chat("m:gguf")
    hostler.chat("m:mlx")
    assert hostler.chat().headers["x-hostler-format"] == "mlx"


def test_any_endpoint_gets_a_table(lab):
    server = lab.scripted(gap=0.01).run()
    shown = lab.command("bench", "m", "--url", server.url, *QUICK).stdout
    assert "TTFT P95" in shown
    assert shown.count("█") >= 2
    server.follow(status=404, body={"error": {"message": "no such model"}})
    assert "no such model" in lab.command("bench", "m", "--url", server.url).stderr


def test_results_of_a_newer_hostler_are_left_alone(lab, models):
    file = lab.home / ".local/state/hostler/bench.json"
    file.parent.mkdir(parents=True)
    newer = '{"version": 99, "results": {}}'
    file.write_text(newer)
    (lab.folder / "config.yaml").write_text(config_text(models=models))
    assert "newer Hostler" in lab.command("bench", "m:mlx", "--config", "config.yaml", *QUICK).stderr
    assert "newer Hostler" in lab.hostler().whole_log()
    assert file.read_text() == newer
