"""Reading, finding and measuring real model files."""

import json

import gguf
import pytest

from hostler_backends.models.gguf_header import read_header
from support import real
from support.harness import config_text, text_of

pytestmark = pytest.mark.engines


def test_the_reader_agrees_with_the_gguf_package_on_a_real_file():
    path = real.MODELS / real.model(real.EMBEDDER)
    tensors = gguf.GGUFReader(path).tensors
    theirs = [(t.name, t.tensor_type.name, t.n_elements, t.n_bytes, tuple(t.shape)) for t in tensors]
    assert read_header(path).tensors == theirs


def test_inspect_gives_the_known_values(lab):
    report = json.loads(lab.command("inspect", real.model(real.Q8), "--context", 8192, "--json").stdout)
    assert (report["parameters"], report["kv_cache_bytes"]) == (134_515_008, 180 * 2**20)
    assert (round(report["bits_per_weight"], 1), report["weights_bytes"]) == (8.5, 143_025_408)


def test_a_new_download_is_served_without_a_restart_or_a_config(lab):
    real.need("llama-server")
    hostler = lab.hostler(discover=True)
    off = lab.hostler(discover=False)
    assert "smollm2-135m-instruct" not in hostler.model_names()
    folder = lab.home / ".lmstudio/models/someone/SmolLM2-135M-Instruct-GGUF"
    folder.mkdir(parents=True)
    (folder / real.Q8).symlink_to(real.model(real.Q8))
    assert text_of(hostler.chat("smollm2-135m-instruct", max_tokens=2, temperature=0))
    (folder.parent / real.EMBEDDER).symlink_to(real.model(real.EMBEDDER))
    assert {"smollm2-135m-instruct", "all-minilm-l6-v2"} <= set(hostler.model_names())
    assert off.model_names() == []


def test_a_real_model_is_measured_in_both_formats(lab):
    quick = ("--concurrency", "1,2", "--rounds", 1, "--output-tokens", 10)
    variants = [real.parrot_variant(engine) for engine in ("llama-server", "mlx-lm")]
    (lab.folder / "config.yaml").write_text(config_text(models={"m": {"context": 4096, "variants": variants}}))
    shown = lab.command("bench", "m", "--config", "config.yaml", *quick).stdout
    assert "m:gguf  llama-server, 8." in shown
    assert "m:mlx  mlx-lm, 32.00 bits a weight" in shown
