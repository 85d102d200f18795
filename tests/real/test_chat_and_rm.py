"""`hostler chat` and `hostler rm` on the parrot."""

import shutil
import subprocess

import pytest

from support import parrot, real
from support.harness import alive, config_text, free_port, text_of
from support.stores import snapshot

pytestmark = pytest.mark.engines


def test_chat_serves_a_file_and_sets_its_reasoning_apart(lab):
    real.need("llama-server")
    config = lab.folder / "config.yaml"
    config.write_text(config_text(listen=f"127.0.0.1:{free_port()}"))
    command = [*lab.program, "chat", real.model(real.PARROT_GGUF), "--config", config]
    result = subprocess.run(command, input="Count.", capture_output=True, text=True, env=lab.env, timeout=120)
    assert (result.returncode, result.stdout) == (0, f"{parrot.ANSWER}\n"), result.stderr
    assert result.stderr.startswith(f"[thinking]\n{parrot.THOUGHT}\n[end of thinking]\n")


@pytest.mark.parametrize("way", ["found", "configured", "pinned"])
def test_rm_stops_the_worker_of_the_deleted_files(lab, way):
    real.need("llama-server")
    file = snapshot(lab.home, "a/M-GGUF") / "M-Q8_0.gguf"
    shutil.copy(real.model(real.PARROT_GGUF), file)
    models = {} if way == "found" else {"m": {"source": str(file), "pinned": way == "pinned"}}
    hostler = lab.hostler(discover=[], models=models)
    assert text_of(hostler.chat()) == parrot.ANSWER
    (worker,) = hostler.ready()

    result = lab.command("rm", "m", "--yes", "--config", hostler.config, "--url", hostler.url)
    assert result.returncode == 0, result.stderr
    assert f"Unloaded {worker['id']}." in result.stdout
    assert not alive(worker["pid"])
    assert hostler.workers() == []
    assert hostler.chat().json()["error"]["code"] == ("model_not_found" if way == "found" else "model_unavailable")
