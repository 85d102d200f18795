"""Whatever is listed runs, and whatever an engine runs is listed."""

import json
import os
import re
import shutil
from pathlib import Path

import gguf
import numpy as np
import pytest

from hostler_backends.engines.installation import output_of
from hostler_backends.models.gguf_header import TENSOR_TYPES
from support import files, real
from support.harness import text_of, wait_until
from support.hub import Hub, repo_of, weights
from support.stores import ollama, snapshot

pytestmark = pytest.mark.engines

LLAMA = "Llama-3.1-8B"
GREEDY = {"max_tokens": 6, "temperature": 0}


def need_dry_run():
    if "--fit" not in output_of([real.need("llama-server"), "--help"], os.environ)[1]:
        pytest.skip("this llama-server is too old for a dry run")


def mlx_copy(folder, family=LLAMA):
    return shutil.copytree(real.miniature(family, "mlx-lm"), folder)


def as_awq(folder):
    """Gives a model's projections random weights in AutoAWQ's layout."""
    from safetensors.numpy import load_file, save_file

    tensors = load_file(folder / "model.safetensors")
    random = np.random.default_rng(0)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        outputs, inputs = tensors.pop(name).shape
        module = name.removesuffix(".weight")
        tensors[f"{module}.qweight"] = random.integers(-(2**31), 2**31, (inputs, outputs // 8), dtype="i4")
        tensors[f"{module}.qzeros"] = random.integers(-(2**31), 2**31, (inputs // 32, outputs // 8), dtype="i4")
        tensors[f"{module}.scales"] = np.full((inputs // 32, outputs), 0.01, dtype="f4")
    save_file(tensors, folder / "model.safetensors")
    change_config(folder, quantization_config={"quant_method": "awq", "bits": 4, "group_size": 32})


def with_tensor_types(source, path, types):
    """Copies a GGUF model. The tensors that `types` names become zeros of that type, in Hostler's idea of its size."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(name, field.contents(), field.types[0], sub_type=field.types[-1])
    for tensor in reader.tensors:
        if tensor.name in types:
            _, block, block_bytes = TENSOR_TYPES[types[tensor.name]]
            zeros = np.zeros(tensor.n_elements // block * block_bytes, dtype="i1")
            writer.add_tensor(tensor.name, zeros, tensor.data.shape, raw_dtype=types[tensor.name])
        else:
            writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def change_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def test_awq_weights_beside_a_damaged_generation_config_are_served(lab):
    folder = mlx_copy(lab.folder / "models/Tiny-AWQ")
    as_awq(folder)
    (folder / "generation_config.json").write_bytes(b"\xff is not even text")
    hostler = lab.hostler(discover=[str(folder.parent)], defaults={"context": 512})
    assert len(text_of(hostler.chat("tiny-awq:awq", **GREEDY))) == 6
    hostler.logs("generation_config.json is not valid JSON")


def test_the_newest_tensor_types_are_served(lab):
    # This flag is about as new as the two types.
    if "--load-mode" not in output_of([real.need("llama-server"), "--help"], os.environ)[1]:
        pytest.skip("this llama-server is too old for Q2_0 and F8_E4M3")
    # llama.cpp checks each tensor's offset against its own sizes, so a wrong size in Hostler's table fails the load.
    types = {"blk.0.ffn_up.weight": 42, "blk.0.ffn_gate.weight": 43}
    with_tensor_types(real.miniature(LLAMA, "llama-server"), lab.folder / "new.gguf", types)
    hostler = lab.hostler(discover=[str(lab.folder / "new.gguf")], defaults={"context": 512})
    assert len(text_of(hostler.chat("new", **GREEDY))) == 6


def test_a_model_starts_without_another_models_projector(lab):
    path = lab.folder / "tiny-F32.gguf"
    path.symlink_to(real.miniature(LLAMA, "llama-server"))
    files.gguf(lab.folder / "mmproj-F16.gguf", "clip", {"mm.0.weight": ("F16", 32, 96)}, vision__projection_dim=96)
    hostler = lab.hostler(models={"m": {"source": str(path), "context": 512}})
    assert text_of(hostler.chat("m", **GREEDY))
    hostler.logs("another model's projector")


@pytest.mark.parametrize("engine", ["llama-server", "llama-cpp-python"])
def test_task_makes_a_decoder_embed(lab, engine):
    hostler = lab.hostler(models={"m": real.miniature_variant(LLAMA, engine, task="embed", context=512)})
    reply = hostler.http.post("/v1/embeddings", json={"model": "m", "input": ["abc", "abd", "abc"]})
    first, other, again = (np.array(each["embedding"]) for each in reply.json()["data"])
    assert first.shape == (64,)
    assert np.allclose(first, again, atol=1e-3)
    assert not np.allclose(first, other, atol=1e-3)
    assert hostler.chat("m").status_code == 400


def test_an_ollama_blob_that_the_engine_refuses_gives_way_to_a_build_that_runs(lab):
    need_dry_run()
    # Nothing in this blob's header shows that llama.cpp can't load it.
    ollama(lab.home, "tiny:1b", model={"tensors": {"token_embd.weight": ("F32", 64, 64)}})
    working = snapshot(lab.home, "a/Tiny-1B-GGUF") / "Tiny-1B-F32.gguf"
    shutil.copy(real.miniature(LLAMA, "llama-server"), working)
    env = {"OLLAMA_MODELS": str(lab.home / ".ollama/models")}
    hostler = lab.hostler(discover=True, defaults={"context": 512}, env=env)
    assert text_of(hostler.chat("tiny:1b", **GREEDY))
    wait_until(lambda: hostler.model_names() == ["tiny-1b"])
    (skipped,) = json.loads(lab.command("models", "--json", env=env).stdout)["skipped"]
    assert "is refused by llama.cpp: " in skipped["reason"]


def test_pull_asks_llama_server_before_it_downloads(lab):
    need_dry_run()
    # Only weights of 32 MiB or more are judged before the download.
    padded = Path(real.miniature(LLAMA, "llama-server")).read_bytes() + bytes(2**25)
    hub = Hub(lab.stack, {"a/new": {"m.gguf": weights(lab, 2**15, architecture="novel")}, "a/old": {"m.gguf": padded}})
    refused = lab.command("pull", "a/new", env=hub.env)
    assert "a/new was not downloaded. llama-server can't load it" in refused.stderr
    assert "unknown model architecture: 'novel'" in refused.stderr
    assert hub.sent_bytes["m.gguf"] < 2**20
    assert "Ask for it as old/m, or old/m:f32 for" in lab.command("pull", "a/old", env=hub.env).stdout


def test_pull_asks_mlx_lm_before_it_downloads_and_remembers_a_forced_one(lab):
    folder = mlx_copy(lab.folder / "m")
    change_config(folder, model_type="novel")
    (folder / "added_tokens.json").write_text("{,}")
    hub = Hub(lab.stack, {"a/m": repo_of(folder)})
    refused = lab.command("pull", "a/m", env=hub.env)
    assert "a/m was not downloaded. mlx-lm can't load it: Model type novel not supported." in refused.stderr
    assert "model.safetensors" not in hub.sent_bytes

    assert "can't be served now" in lab.command("pull", "--force", "a/m", env=hub.env).stdout
    assert re.search("m: mlx-lm can't load it.*added_tokens.json is not valid JSON", lab.command("models").stdout)


def test_a_configured_repo_that_the_engine_refuses_is_not_downloaded(lab):
    need_dry_run()
    hub = Hub(lab.stack, {"a/m": {"m.gguf": weights(lab, 2**15, architecture="novel")}})
    hostler = lab.hostler(models={"m": "a/m"}, env=hub.env)
    assert "unknown model architecture" in hostler.chat("m").text
    assert list(lab.home.rglob("models--*")) == []


def test_models_offers_images_only_where_the_engine_takes_them(lab):
    real.need("llama-server")
    real.need("mlx-lm")
    files.mlx(lab.home / "models/gemma-3-4b", model_type="gemma3", vision_config={})
    files.gguf(lab.home / "models/gguf/gemma-3-4b.gguf")
    files.gguf(lab.home / "models/gguf/mmproj-F16.gguf", "clip")
    (lab.folder / "c.yaml").write_text("discover: [~/models]")
    rows = lab.command("models", "--config", "c.yaml").stdout.splitlines()
    assert ["chat, images" in row for row in rows if ":llama-server" in row] == [True]
    assert ["images" in row for row in rows if ":mlx-lm" in row] == [False]
