"""Serving a repo that must first be downloaded, from a stand-in for the hub."""

import subprocess

import psutil
import pytest

from support import real
from support.harness import HOSTLER, alive, stop, text_of, wait_until
from support.hub import Hub, weights

pytestmark = pytest.mark.engines


def test_a_configured_repo_is_downloaded_and_served(lab):
    real.need("llama-server")
    hub = Hub(lab.stack, {"a/m": {"m-Q4_0.gguf": (real.MODELS / real.model(real.Q4)).read_bytes()}})
    hostler = lab.hostler(models={"m": "a/m:Q4_0", "typo": "a/typo"}, env=hub.env)
    assert text_of(hostler.chat("m:gguf", max_tokens=2, temperature=0))
    assert "Check its spelling" in hostler.chat("typo").text


def test_sigterm_stops_the_download_of_a_launch(lab):
    real.need("llama-server")
    hub = Hub(lab.stack, {"a/m": {"m-Q8_0.gguf": weights(lab)}})
    hub.stall_at = 1000
    hostler = subprocess.Popen([*HOSTLER, "serve", "a/m", "--listen", "127.0.0.1:0"], env=lab.env | hub.env)
    lab.stack.callback(stop, hostler)
    wait_until(lambda: hub.sent)
    (child,) = psutil.Process(hostler.pid).children()
    stop(hostler)
    assert not alive(child.pid)
