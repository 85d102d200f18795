"""One model under the names that its publishers give it."""

import os

import pytest

from hostler.budget import Budget
from hostler.config import load_settings
from hostler.inventory.assembly import Assembly
from hostler_backends.discovery import discover
from support import files
from support.stores import FOUR_BIT, Q4, found, ollama, snapshot


def gguf_repo(home, repo, finetune=None, quantization="Q4_K_M"):
    stem = repo.partition("/")[2].removesuffix("-GGUF")
    general = {"general.finetune": finetune, **(Q4 if quantization == "Q4_K_M" else {})}
    return files.gguf(snapshot(home, repo) / f"{stem}-{quantization}.gguf", general=general)


def mlx_repo(home, repo, chats=True, **config):
    folder = files.mlx(snapshot(home, repo), **FOUR_BIT, **config)
    if chats:
        (folder / "chat_template.jinja").write_text("{{ messages }}")
    return folder


def ollama_model(home, tag, title=None, finetune=None):
    ollama(home, tag, model={"general": {**Q4, "general.name": title, "general.finetune": finetune}})


def names():
    """Each model's name, followed by its aliases."""
    return [(name, *group.aliases) for name, group in discover([])[0].items()]


@pytest.mark.parametrize(
    ("gguf", "mlx", "expected"),
    [
        ("unsloth/Qwen3.5-35B-A3B-GGUF", "Qwen3.5-35B-A3B-4bit", "qwen3.5-35b-a3b"),
        ("ggml-org/gpt-oss-20b-GGUF", "gpt-oss-20b-MXFP4-Q8", "gpt-oss-20b"),
        ("bartowski/google_gemma-4-26B-A4B-it-GGUF", "gemma-4-26b-a4b-it-4bit", "gemma-4-26b-a4b-it"),
        ("bartowski/zai-org_GLM-4.7-Flash-GGUF", "GLM-4.7-Flash-4bit", "glm-4.7-flash zai-org_glm-4.7-flash"),
        ("bartowski/LiquidAI_LFM2-8B-A1B-GGUF", "LFM2-8B-A1B-4bit", "lfm2-8b-a1b liquidai_lfm2-8b-a1b"),
        ("unsloth/Qwen3.6-35B-A3B-MTP-GGUF", "Qwen3.6-35B-A3B-4bit", "qwen3.6-35b-a3b qwen3.6-35b-a3b-mtp"),
        ("lmstudio-community/Qwen3.5-9B-GGUF", "Qwen3.5-9B-OptiQ-4bit", "qwen3.5-9b qwen3.5-9b-optiq"),
        ("ggml-org/Qwen3-8B-GGUF", "Qwen3-8B-4bit-AWQ", "qwen3-8b qwen3-8b-4bit-awq"),
        ("ggml-org/Qwen3-8B-GGUF", "Qwen3-8B-4bit-DWQ-053125", "qwen3-8b qwen3-8b-4bit-dwq-053125"),
        ("ggml-org/Qwen3-8B-GGUF", "Qwen3-8B-GPTQ-Int4", "qwen3-8b qwen3-8b-gptq-int4"),
        (
            "unsloth/Llama-3.1-8B-Instruct-GGUF",
            "Meta-Llama-3.1-8B-Instruct-4bit",
            "llama-3.1-8b-instruct meta-llama-3.1-8b-instruct",
        ),
        (
            "ggml-org/Nemotron-3-Super-120B-GGUF",
            "NVIDIA-Nemotron-3-Super-120B-A12B-MLX-4bit",
            "nemotron-3-super-120b nvidia-nemotron-3-super-120b-a12b",
        ),
    ],
)
def test_two_formats_are_one_model_and_keep_both_names(home, gguf, mlx, expected):
    gguf_repo(home, gguf)
    mlx_repo(home, f"mlx-community/{mlx}")
    assert names() == [tuple(expected.split())]
    assert list(found().values()) == [["4bit", "Q4_K_M"]]


@pytest.mark.parametrize(
    ("gguf", "mlx"),
    [
        ("unsloth/Qwen3-1.7B-GGUF", "Qwen3-17B-4bit"),
        ("unsloth/Qwen2.5-7B-GGUF", "Qwen2-57B-4bit"),
        ("unsloth/gemma-4-E4B-it-GGUF", "gemma-4-e4b-4bit"),
        ("unsloth/gemma-3-4b-it-GGUF", "gemma-3-4b-it-qat-4bit"),
        ("unsloth/Qwen3-4B-Instruct-2507-GGUF", "Qwen3-4B-Thinking-2507-4bit"),
        ("bartowski/someone_Qwen3-14B-abliterated-GGUF", "Qwen3-14B-abliterated-4bit"),
    ],
)
def test_like_names_of_different_models_stay_apart(home, gguf, mlx):
    gguf_repo(home, gguf)
    mlx_repo(home, f"mlx-community/{mlx}")
    assert len(names()) == 2


@pytest.mark.parametrize(
    ("tag", "title", "finetune", "same", "different"),
    [
        ("llama3.2:3b", "Llama 3.2 3B Instruct", "Instruct", "Llama-3.2-3B-Instruct", "Llama-3.2-3B"),
        ("llama3.2:latest", "Llama 3.2 3B Instruct", "Instruct", "Llama-3.2-3B-Instruct", "Llama-3.2-1B-Instruct"),
        ("llama3.1:8b", "Meta Llama 3.1 8B Instruct", "Instruct", "Llama-3.1-8B-Instruct", "Llama-3.1-8B"),
        ("qwen2.5:7b", None, "Instruct", "Qwen2.5-7B-Instruct", "Qwen2.5-7B"),
        ("qwen3:4b", "Qwen3 4B Thinking 2507", "Thinking", "Qwen3-4B-Thinking-2507", "Qwen3-4B"),
        ("gemma4:26b", None, None, "gemma-4-26b-a4b-it", "gemma-4-26b-a4b"),
        ("qwen3.5:35b", None, None, "Qwen3.5-35B-A3B", "Qwen3.5-35B-A3B-Base"),
    ],
)
def test_an_ollama_tag_joins_the_model_that_it_is(home, tag, title, finetune, same, different):
    os.utime(mlx_repo(home, f"mlx-community/{different}-4bit", chats=not different.startswith("gemma")), (1, 1))
    mlx_repo(home, f"mlx-community/{same}-4bit")
    ollama_model(home, tag, title, finetune)
    assert found() == {same.lower(): ["4bit", "Q4_K_M"], different.lower(): ["4bit"]}
    assert tag in discover([])[0][same.lower()].aliases


def test_a_model_that_someone_made_in_ollama_stays_apart(home):
    mlx_repo(home, "mlx-community/Llama-3.2-3B-Instruct-4bit")
    ollama_model(home, "my-lawyer:latest", "Llama 3.2 3B Instruct", "Instruct")
    assert found() == {"llama-3.2-3b-instruct": ["4bit"], "my-lawyer": ["Q4_K_M"]}


def test_a_header_may_leave_out_a_fine_tune_that_the_name_shows(home):
    os.utime(gguf_repo(home, "bartowski/google_gemma-4-E4B-it-GGUF", finetune="it"), (1, 1))
    gguf_repo(home, "unsloth/gemma-4-E4B-it-GGUF", quantization="Q8_0")
    assert names() == [("gemma-4-e4b-it", "unsloth/gemma-4-e4b-it")]


def test_a_config_may_leave_out_the_dimensions(home):
    os.utime(mlx_repo(home, "mlx-community/gemma-3-4b-it-4bit", hidden_size=None, num_hidden_layers=None), (1, 1))
    gguf_repo(home, "ggml-org/gemma-3-4b-it-GGUF")
    assert found() == {"gemma-3-4b-it": ["4bit", "Q4_K_M"]}


def test_builds_that_no_selector_tells_apart_keep_their_own_names(home):
    gguf_repo(home, "bartowski/zai-org_GLM-4.7-Flash-GGUF")
    gguf_repo(home, "unsloth/GLM-4.7-Flash-GGUF")
    assert names() == [("glm-4.7-flash",), ("zai-org_glm-4.7-flash",)]


def test_a_build_for_another_engine_leaves_the_plain_name_to_mlxs_own(home):
    os.utime(files.mlx(snapshot(home, "openai/gpt-oss-20b"), quantization_config={"quant_method": "mxfp4"}), (1, 1))
    own = files.mlx(snapshot(home, "mlx-community/gpt-oss-20b-MXFP4-Q8"), quantization={"mode": "mxfp4"})
    assert names() == [("gpt-oss-20b",), ("openai/gpt-oss-20b",)]
    assert discover([])[0]["gpt-oss-20b"].builds[0].path == own


@pytest.mark.parametrize(("finetune", "winner"), [(None, "new"), ("Law", "old")])
def test_a_refused_build_leaves_the_plain_name_to_one_that_runs_but_not_to_a_fine_tune(home, finetune, winner):
    paths = {"old": gguf_repo(home, "old/Qwen3-8B-GGUF"), "new": gguf_repo(home, "new/Qwen3-8B-GGUF", finetune)}
    os.utime(paths["old"], (1, 1))
    assert discover([])[0]["qwen3-8b"].builds[0].path == paths["old"]

    groups, _ = discover([], refusal_of=lambda info: "wrong shape" if info.path == paths["old"] else None)
    assert [info.path for info in groups["qwen3-8b"].builds] == [paths[winner]]
    assert len(groups) == 2


def catalog(home, config):
    (home / "config.yaml").write_text(config)
    settings = load_settings(home / "config.yaml")
    return Assembly(settings, Budget.of(settings.memory)).catalog()


def test_each_name_of_a_merged_model_takes_a_selector(home):
    path = gguf_repo(home, "bartowski/zai-org_GLM-4.7-Flash-GGUF")
    mlx_repo(home, "mlx-community/GLM-4.7-Flash-4bit")
    models = catalog(home, "discover: true")
    for name in ("glm-4.7-flash", "zai-org_glm-4.7-flash", "bartowski/zai-org_GLM-4.7-Flash"):
        assert [variant.info.path for variant in models.select(f"{name}:q4_k_m").variants] == [path]


def test_a_configured_name_hides_no_other_spelling(home):
    gguf_repo(home, "bartowski/zai-org_GLM-4.7-Flash-GGUF")
    mlx_repo(home, "mlx-community/GLM-4.7-Flash-4bit")
    models = catalog(home, "discover: true\nmodels: {glm-4.7-flash: {command: sh}}")
    assert list(models.models) == ["glm-4.7-flash", "zai-org_glm-4.7-flash"]


def test_a_name_with_its_owner_outlives_the_rival_that_caused_it(home):
    folder = mlx_repo(home, "mlx-community/Qwen3-Embedding-0.6B-4bit")
    os.utime(folder, (1, 1))
    path = files.gguf(snapshot(home, "Qwen/Qwen3-Embedding-0.6B-GGUF") / "Qwen3-Embedding-0.6B.gguf", pooling_type=3)
    models = catalog(home, "discover: true")
    for name in ("qwen3-embedding-0.6b", "qwen/qwen3-embedding-0.6b"):
        assert {variant.info.path for variant in models.select(name).variants} == {path, folder}
