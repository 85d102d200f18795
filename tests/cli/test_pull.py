"""Downloads, from a stand-in for the hub."""

import subprocess

import pytest

from hostler_backends.models.info import ModelError
from hostler_backends.models.source import Repo
from support import files
from support.harness import HOSTLER, stop, wait_until
from support.hub import Hub, repo_of, weights


@pytest.mark.parametrize(
    ("quantization", "chosen"),
    [
        (None, ["m-Q4_K_M.gguf"]),
        ("q4_k", ["m.Q4_K.gguf"]),
        ("F16", ["m-f16.gguf"]),
        ("UD-Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("Q8_0", ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]),
    ],
)
def test_a_quantisation_names_exactly_its_files(quantization, chosen):
    names = "m-Q4_K_M.gguf m.Q4_K.gguf m-BF16.gguf m-f16.gguf mmproj-F16.gguf m-UD-Q4_K_XL.gguf README.md"
    names += " Q8_0/m-Q8_0-00002-of-00002.gguf Q8_0/m-Q8_0-00001-of-00002.gguf"
    assert Repo("a/m", quantization).choose_gguf(names.split()) == chosen
    with pytest.raises(ModelError, match="one of BF16, F16, Q4_K, Q4_K_M, Q4_K_XL, Q8_0"):
        Repo("a/m", "Q2_K").choose_gguf(names.split())


@pytest.mark.parametrize(
    ("quantization", "names"),
    [
        ("Q8_0", "Q8_0/Big-Q8_0.gguf mtp-Big-Q8_0.gguf"),
        (None, "Big-MXFP4.gguf eagle3-Big-Q4_0.gguf"),
        (None, "m-imatrix-IQ4_XS.gguf imatrix.gguf"),
        (None, "Foo-7B-imatrix.gguf README.md"),
        ("Q8_0", "MTP-Llama-Q8_0.gguf MTP-Llama-Q4_0.gguf"),
        (None, "m.gguf ._m.gguf"),
        (None, "m-Q4_K_M.gguf lora/adapter_model.safetensors"),
        ("UD-Q4_K_M", "m-UD-Q4_K_M.gguf m-Q4_K_M.gguf"),
        ("Q4_K_M", "m-Q4_K_M.gguf m-UD-Q4_K_M.gguf"),
    ],
)
def test_a_file_that_only_looks_like_the_model_is_passed_over(quantization, names):
    assert Repo("a/m", quantization).choose_gguf(names.split()) == names.split()[:1]


def test_without_symlinks_the_weights_are_stored_once(lab):
    data = weights(lab)
    hub = Hub(lab.stack, {"a/m": {"m-Q8_0.gguf": data}})
    assert lab.command("pull", "a/m", env=hub.env | {"HF_HUB_DISABLE_SYMLINKS": "1"}).returncode == 0
    assert [file.name for file in lab.home.rglob("*") if file.stat().st_size == len(data)] == ["m-Q8_0.gguf"]


def test_pull_takes_only_the_chosen_files_and_shows_progress(lab):
    repo = {"M-Q8_0.gguf": weights(lab), "M-Q4_0.gguf": weights(lab, 32), "README.md": b"hello"}
    hub = Hub(lab.stack, {"a/M-GGUF": repo | {"mmproj-F16.gguf": weights(lab, architecture="clip")}})
    result = lab.command("pull", "a/M-GGUF:q8_0", env=hub.env)
    assert "M-Q8_0.gguf: 100%" in result.stderr
    assert " m" in result.stdout.splitlines()[-1]
    assert lab.command("pull", "a/M-GGUF:q8_0", env=hub.env).returncode == 0
    assert hub.sent == [("mmproj-F16.gguf", 0), ("M-Q8_0.gguf", 0)]


def test_an_interrupted_pull_resumes(lab):
    data = weights(lab, 2**14)
    hub = Hub(lab.stack, {"a/m": {"m-Q8_0.gguf": data}})
    hub.stall_at = 12 * 2**20
    first = subprocess.Popen([*HOSTLER, "pull", "a/m"], env=lab.env | hub.env)
    lab.stack.callback(stop, first)
    wait_until(lambda: any(path.stat().st_size for path in lab.home.rglob("*.incomplete")))
    first.kill()
    hub.stall_at = None
    assert lab.command("pull", "a/m", env=hub.env).returncode == 0
    assert hub.sent[1][1] > 0
    assert next(lab.home.rglob("m-Q8_0.gguf")).read_bytes() == data


def test_what_goes_wrong_is_said_and_leaves_no_model(lab):
    hub = Hub(lab.stack, {"a/m": {"m-Q8_0.gguf": weights(lab)}})
    assert "Check its spelling" in lab.command("pull", "a/typo", env=hub.env).stderr
    hub.claimed_size = 2**60
    assert "of disk" in lab.command("pull", "a/m", env=hub.env).stderr
    assert hub.sent == []
    hub.claimed_size = None
    hub.damages = True
    assert "arrived damaged" in lab.command("pull", "a/m", env=hub.env).stderr
    assert list(lab.home.rglob("blobs/*")) == []


def test_a_request_never_downloads_what_is_not_in_the_config(lab):
    hub = Hub(lab.stack, {"a/m": {"m-Q8_0.gguf": weights(lab)}})
    hostler = lab.hostler(env=hub.env)
    assert (
        hostler.chat("a/m:Q8_0").status_code
        == hostler.http.post("/hostler/load", json={"model": "a/m"}).status_code
        == 404
    )
    assert hub.asked == []


def test_what_no_engine_runs_is_refused_by_its_config(lab):
    model = files.mlx(lab.folder / "m", architectures=["T5Model"], is_encoder_decoder=True)
    hub = Hub(lab.stack, {"a/t5": repo_of(model)})
    result = lab.command("pull", "a/t5", env=hub.env)
    assert (result.returncode, "model.safetensors" in hub.sent_bytes) == (1, False)
    assert "a/t5 was not downloaded. It is not a language model" in result.stderr
    assert list(lab.home.rglob("models--*")) == []


def test_force_or_a_task_in_the_config_has_it_downloaded_anyway(lab):
    repo = repo_of(files.mlx(lab.folder / "m", architectures=["BertModel"]))
    hub = Hub(lab.stack, {"a/forced": repo, "a/configured": repo})
    forced = lab.command("pull", "--force", "a/forced", env=hub.env)
    assert "can't be served now. mlx-vlm " in forced.stdout

    (lab.folder / "c.yaml").write_text("models: {m: {source: a/configured, task: embed}}")
    assert lab.command("pull", "a/configured", "--config", "c.yaml", env=hub.env).returncode == 0
    assert len(list(lab.home.rglob("model.safetensors"))) == 2


@pytest.mark.parametrize("honours_ranges_end", [True, False])
def test_a_large_gguf_is_refused_by_its_header(lab, honours_ranges_end):
    # The header is longer than the first part that is fetched, and ends with what gives the file away.
    general = {"tokenizer.ggml.tokens": [f"token{n}" for n in range(30_000)], "general.type": "adapter"}
    hub = Hub(lab.stack, {"a/m": {"m-Q8_0.gguf": weights(lab, 2**15, general=general)}})
    hub.honours_ranges_end = honours_ranges_end
    hub.stall_at = 5 * 2**20  # A client that waits for the whole file gets no further.
    result = lab.command("pull", "a/m", env=hub.env)
    assert "a/m was not downloaded. m-Q8_0.gguf is not a model: its type is 'adapter'." in result.stderr


def test_an_encoder_that_states_no_pooling_is_not_advised(lab):
    hub = Hub(lab.stack, {"a/m": {"m-Q8_0.gguf": weights(lab, 2**15, architecture="bert", attention__causal=False)}})
    assert "a/m was not downloaded. It is an encoder whose" in lab.command("pull", "a/m", env=hub.env).stderr
    assert "It can't be served now. It is an encoder" in lab.command("pull", "--force", "a/m", env=hub.env).stdout
