"""Finding and naming the models on a disk."""

import json
import os
import re
import sys

import pytest

from hostler_backends.discovery import discover
from hostler_backends.models.names import short_name
from support import files
from support.stores import FOUR_BIT, Q4, found, ollama, snapshot


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("mlx-community/Qwen3-8B-4bit", "qwen3-8b"),
        ("Qwen3-8B-Q4_K_M.gguf", "qwen3-8b"),
        ("lmstudio-community/Qwen3-8B-MLX-8bit", "qwen3-8b"),
        ("Qwen3-8B-UD-Q4_K_XL-00001-of-00003.gguf", "qwen3-8b"),
        ("Qwen_Qwen3-8B-IQ4_XS.gguf", "qwen3-8b"),
        ("Qwen3-8B.i1-Q4_K_M.gguf", "qwen3-8b"),
        ("unsloth_Qwen3-8B-GGUF_Qwen3-8B-BF16.gguf", "qwen3-8b"),
        ("Qwen3-8B-4bit-DWQ", "qwen3-8b"),
        ("Qwen3-8B-Base-4bit", "qwen3-8b-base"),
        ("Qwen3-8B-4bit-medical", "qwen3-8b-4bit-medical"),
        ("gpt-oss-20b-MXFP4_MOE.gguf", "gpt-oss-20b"),
        ("My Model 7B.Q8_0.gguf", "my-model-7b"),
    ],
)
def test_short_names(name, short):
    assert short_name(name) == short


def test_a_draft_is_skipped_only_beside_its_model(home):
    for name in ("Big-Q8_0", "mtp-Big-Q8_0", "MTP-Llama-Q8_0", "Foo-imatrix"):
        files.gguf(home / f"models/{name}.gguf")
    files.gguf(home / "models/Big-imatrix.gguf", general={"general.architecture": None, "general.type": "imatrix"})
    files.gguf(home / "models/MTP/mtp-Big-F16.gguf")
    groups, skipped = discover([home / "models"])
    assert sorted(groups) == ["big", "foo", "mtp-llama"]
    assert sorted(each.path.name for each in skipped) == ["Big-imatrix.gguf", "mtp-Big-F16.gguf", "mtp-Big-Q8_0.gguf"]


def test_an_encoder_that_states_no_pooling_is_skipped_with_the_fix(home):
    files.gguf(home / "m/bare.gguf", "bert", attention__causal=False)
    files.gguf(home / "m/embedder.gguf", "bert", attention__causal=False, pooling_type=1)
    files.gguf(home / "m/reranker.gguf", "bert", {"cls.output.weight": ("F32", 64)}, attention__causal=False)
    groups, (skipped,) = discover([home / "m"])
    assert (list(groups), skipped.names) == (["embedder", "reranker"], ("bare",))
    assert "`args: [--pooling, mean]`" in skipped.reason


def test_every_store_is_searched_and_the_builds_of_a_model_share_its_name(home):
    files.mlx(snapshot(home, "mlx-community/Qwen3-8B-4bit"), **FOUR_BIT)
    blob = files.gguf(snapshot(home, "a/Hub-1B-GGUF").parents[1] / "blobs/123")
    (snapshot(home, "a/Hub-1B-GGUF") / "ggml-model-Q8_0.gguf").symlink_to(blob)
    files.gguf(home / ".lmstudio/models/someone/Qwen3-8B-GGUF/Qwen3-8B-Q4_K_M.gguf", general=Q4)
    files.gguf(home / ".cache/llama.cpp/ggml-org_eye-4b-GGUF_eye-4b-Q8_0.gguf")
    files.gguf(home / ".cache/llama.cpp/ggml-org_eye-4b-GGUF_mmproj-model-f16.gguf", "clip")
    files.gguf(home / ".cache/llama.cpp/ggml-org_ear-4b-GGUF_ear-4b-Q8_0.gguf")
    ollama(home, "qwen3:8b", model={})
    ollama(home, "llava:latest", model={}, projector={"architecture": "clip"})
    files.gguf(home / "disk/deep/Own-Q8_0.gguf")
    (home / "mine").mkdir()
    (home / "mine/link").symlink_to(home / "disk")
    (home / "disk/deep/loop").symlink_to(home / "mine")
    groups, _ = discover([home / "mine", home / "disk"])
    assert found(home / "mine", home / "disk") == {
        "qwen3-8b": ["4bit", "Q4_K_M", "Q8_0"],
        **{name: ["Q8_0"] for name in ("hub-1b", "eye-4b", "ear-4b", "llava", "own")},
    }
    assert {name for name, group in groups.items() if group.builds[0].vision} == {"eye-4b", "llava"}
    assert groups["qwen3-8b"].aliases == ("qwen3:8b",)


def test_different_models_never_merge(home):
    files.mlx(snapshot(home, "mlx-community/Qwen3-8B-4bit"), **FOUR_BIT)
    files.gguf(snapshot(home, "Qwen/Qwen3-8B-GGUF") / "Qwen3-8B-Q8_0.gguf")
    files.gguf(snapshot(home, "Qwen/Qwen3-8B-Base-GGUF") / "Qwen3-8B-Base-Q8_0.gguf")
    files.gguf(snapshot(home, "ann/Qwen3-8B-Law-GGUF") / "Qwen3-8B-Q4_K_M.gguf", general=Q4)  # named after its base
    files.gguf(snapshot(home, "bob/doctor-GGUF") / "Qwen3-8B-Q4_K_M.gguf", general=Q4)
    files.gguf(snapshot(home, "cy/Qwen3-8B-GGUF") / "Qwen3-8B-Q4_K_M.gguf", general={**Q4, "general.finetune": "poet"})
    files.gguf(home / ".lmstudio/models/fay/Qwen3-8B-Tax/Qwen3-8B-Q4_K_M.gguf", general=Q4)
    files.gguf(snapshot(home, "gus/Qwen3-8B-Art-GGUF") / "second-try/Qwen3-8B-Q4_K_M.gguf", general=Q4)
    files.mlx(snapshot(home, "dee/Qwen3-8B"), hidden_size=128)
    files.mlx(snapshot(home, "eve/Qwen3-8B-4bit"), **FOUR_BIT)
    os.utime(snapshot(home, "mlx-community/Qwen3-8B-4bit"), (1, 1))
    ollama(home, "qwen3:8b", model={"general": {**Q4, "general.finetune": "Instruct"}})
    assert found() == {
        "qwen3-8b": ["4bit", "Q8_0"],
        "qwen3-8b-base": ["Q8_0"],
        **{f"qwen3-8b-{trade}": ["Q4_K_M"] for trade in ("law", "tax", "art")},
        "doctor/qwen3-8b": ["Q4_K_M"],
        "cy/qwen3-8b": ["Q4_K_M"],
        "dee/qwen3-8b": ["bf16"],
        "eve/qwen3-8b": ["4bit"],
        "ollama/qwen3-8b": ["Q4_K_M"],
    }


def test_an_older_snapshot_adds_only_what_the_current_one_lacks(home):
    files.gguf(snapshot(home, "a/M-GGUF", "old") / "M-Q8_0.gguf")
    files.gguf(snapshot(home, "a/M-GGUF", "old") / "M-Q4_K_M.gguf", general=Q4)
    current = files.gguf(snapshot(home, "a/M-GGUF", "young") / "M-Q8_0.gguf")
    assert found() == {"m": ["Q4_K_M", "Q8_0"]}
    assert current in [info.path for info in discover([])[0]["m"].builds]


def test_models_says_what_is_served_whether_it_fits_and_what_was_skipped(lab, home):
    mine = home / "mine"
    for number in (1, 2):
        files.gguf(mine / f"split-0000{number}-of-00002.gguf", general={"split.count": 2})
    files.gguf(mine / "half-00001-of-00002.gguf", general={"split.count": 2})
    os.truncate(files.gguf(mine / "cut.gguf"), 1000)
    files.gguf(mine / "downloading_x.gguf.part")
    files.gguf(mine / "mmproj-F16.gguf", "clip")
    files.gguf(mine / "lora.gguf", general={"general.type": "adapter"})
    files.gguf(mine / "flux.gguf", "flux", block_count=None)
    files.gguf(mine / "Taken-Q8_0.gguf")
    files.gguf(mine / "huge.gguf", tensors={"a": ("Q8_0", 2**16, 2**16)})
    files.mlx(mine / "whisper", architectures=["WhisperForConditionalGeneration"], is_encoder_decoder=True)
    (snapshot(home, "a/begun").parents[1] / "blobs/1.incomplete").touch()
    ollama(home, "pulling:1b", model=None)
    (lab.folder / "c.yaml").write_text(
        f"memory: 2GiB\ndiscover: [{mine}, /no/such]\nmodels: {{taken: {{command: sh}}}}"
    )
    engine = files.gguf(lab.folder / "bin/llama-server")  # found, and never run
    engine.chmod(0o755)
    env = {"PATH": f"{engine.parent}:/bin", "OLLAMA_MODELS": os.environ["OLLAMA_MODELS"]}

    report = json.loads(lab.command("models", "--config", "c.yaml", "--json", env=env).stdout)
    assert {m["name"]: m["variants"][0]["fits"] for m in report["models"]} == {
        "taken": True,
        "huge": False,
        "split": True,
    }
    reasons = {each["path"].rpartition("/")[2]: each["reason"] for each in report["skipped"]}
    expected = {
        "split-00002-of-00002.gguf": "later part",
        "half-00001-of-00002.gguf": "is missing",
        "cut.gguf": "cut short",
        "downloading_x.gguf.part": "not finished",
        "1.incomplete": "not finished",
        "1b": "not finished",
        "mmproj-F16.gguf": "projector",
        "lora.gguf": "adapter",
        "flux.gguf": "not a language model",
        "whisper": "not a language model",
        "Taken-Q8_0.gguf": "configured model",
        "such": "can't be read",
    }
    assert reasons.keys() == expected.keys()
    assert [name for name, words in expected.items() if words not in reasons[name]] == []
    shown = lab.command("models", "--config", "c.yaml", env=env).stdout
    assert re.search(r"huge .* no .*Skipped:.*~/mine/cut.gguf is cut short", shown, re.DOTALL)


@pytest.mark.skipif(sys.platform == "darwin", reason="its file names are always text")
def test_a_file_name_that_is_no_text_breaks_no_listing(lab):
    files.gguf(lab.home / os.fsdecode(b"odd/caf\xe9\nlatte-Q8_0.gguf"))
    hostler = lab.hostler(discover=[str(lab.home / "odd")])
    assert "caf-latte" in [model["name"] for model in hostler.status()["models"]]
    assert hostler.http.get("/v1/models/caf-latte").status_code == 200
