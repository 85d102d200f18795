"""The files in deploy/, with a real Prometheus."""

import json
import math
import shutil
import subprocess
from pathlib import Path

import pytest

from support import real
from support.harness import TIMED_GAP, client, free_port, listening, stop, wait_until

pytestmark = pytest.mark.slow

DEPLOY = Path(__file__).parents[2] / "deploy"


def promtool(*words, **options):
    """Runs promtool in deploy/prometheus."""
    if not (shutil.which("promtool") and shutil.which("prometheus")):
        real.lacking("Prometheus is not installed")
    result = subprocess.run(["promtool", *words], cwd=DEPLOY / "prometheus", capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def test_the_config_is_valid_and_each_alert_fires_when_it_should():
    promtool("check", "config", "prometheus.yml")
    promtool("test", "rules", "alerts_test.yml")


def test_every_panel_has_data_under_traffic(lab):
    variants = [lab.scripted(gap=TIMED_GAP).variant(format=kind) for kind in ("mlx", "gguf")]
    hostler = lab.hostler(models={"m": {"variants": variants}})
    port = free_port()

    def traffic():
        return [hostler.chat(name) for name in ("m:mlx", "m:gguf")]

    traffic()
    promtool("check", "metrics", input=hostler.http.get("/metrics").text)
    config = Path(shutil.copytree(DEPLOY / "prometheus", lab.folder / "prometheus"), "prometheus.yml")
    config.write_text(
        config.read_text().replace("localhost:7420", hostler.url.removeprefix("http://")).replace("15s", "250ms")
    )
    options = [
        f"--config.file={config}",
        f"--web.listen-address=127.0.0.1:{port}",
        f"--storage.tsdb.path={lab.folder}/db",
    ]
    lab.stack.callback(stop, subprocess.Popen(["prometheus", *options]))
    wait_until(lambda: listening(port))
    panels = json.loads((DEPLOY / "grafana/hostler.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    assert len(queries) > len(panels) >= 10
    with client(base_url=f"http://127.0.0.1:{port}") as http:

        def has_data(query):
            query = query.replace("$model", ".*").replace("$__rate_interval", "1m")
            reply = http.get("/api/v1/query", params={"query": query})
            return reply.is_success and any(
                math.isfinite(float(each["value"][1])) for each in reply.json()["data"]["result"]
            )

        for query in queries:
            wait_until(lambda query=query: has_data(query) or not traffic())
