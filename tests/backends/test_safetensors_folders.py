"""What a folder of safetensors is taken for, before an engine is asked."""

import json

import pytest

from hostler_backends.models import describe
from hostler_backends.models.info import ModelError, Task
from hostler_backends.models.quantization import explain
from support import files

NO_DIMENSIONS = dict.fromkeys(("num_hidden_layers", "hidden_size", "num_attention_heads", "vocab_size"))


@pytest.mark.parametrize(
    "config",
    [
        {"architectures": ["Gemma3ForConditionalGeneration"], "text_config": {"num_hidden_layers": 34}},
        {"architectures": ["NemotronHForCausalLM"], "layers_block_type": ["mamba", "attention"], "hidden_size": 64},
        {"architectures": "LlamaForCausalLM"},
        {"architectures": ["Newcomer"]},
        {"architectures": None},
    ],
)
def test_a_config_may_leave_out_what_the_engine_fills_in(tmp_path, config):
    assert describe(files.mlx(tmp_path / "m", **NO_DIMENSIONS | config)).task == "chat"


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"architectures": ["T5ForConditionalGeneration"], "is_encoder_decoder": True}, "T5ForConditionalGeneration"),
        ({"architectures": ["BertForMaskedLM"]}, "BertForMaskedLM"),
        ({"architectures": ["Dinov2Model"], "vocab_size": None}, "Dinov2Model"),
        ({"architectures": None, "model_type": None}, "names no model type"),
    ],
)
def test_what_is_plainly_no_language_model_is_refused(tmp_path, config, words):
    with pytest.raises(ModelError, match=f"is not a language model: .*{words}"):
        describe(files.mlx(tmp_path / "m", **config))


@pytest.mark.parametrize(
    ("folder", "extra_file", "task"),
    [
        ("Qwen3-Embedding-0.6B-4bit-DWQ", None, "embed"),
        ("Qwen3-Embedding-0.6B/8bit", None, "embed"),
        ("models--mlx-community--Qwen3-Embedding-0.6B-8bit/snapshots/abc", None, "embed"),
        ("Qwen3-Reranker-0.6B", None, "rerank"),
        ("Qwen3-Reranker-0.6B", "modules.json", "rerank"),
        ("gte-Qwen2-1.5B-instruct", "modules.json", "embed"),
        ("gte-Qwen2-1.5B-instruct", "config_sentence_transformers.json", "embed"),
        ("Embedded-C-Coder", None, "chat"),
        ("embeddings/Qwen3-8B", None, "chat"),
        ("models--embed--Qwen3-8B/snapshots/abc", None, "chat"),
    ],
)
def test_a_model_that_kept_its_chat_models_class(tmp_path, folder, extra_file, task):
    path = files.mlx(tmp_path / folder, architectures=["Qwen3ForCausalLM"])
    if extra_file:
        (path / extra_file).write_text("{}")
    assert describe(path).task == task
    assert describe(path, task=Task.CHAT).task == "chat"


# Each is a module of 8 by 128 weights, as its quantiser lays it out.
AWQ = {"a.qweight": ("I32", 128, 1), "a.qzeros": ("I32", 1, 1), "a.scales": ("F16", 1, 8)}
GPTQ = {"a.qweight": ("I32", 32, 8), "a.g_idx": ("I32", 128), "a.scales": ("F16", 1, 8)}
MXFP4 = {"a.up_proj_blocks": ("U8", 8, 4, 16), "a.up_proj_scales": ("U8", 8, 4)}
FP8 = {"a.weight": ("F8_E4M3", 8, 128), "a.weight_scale_inv": ("F32", 1, 1)}
COMPRESSED = {"a.weight_packed": ("I32", 8, 16), "a.weight_scale": ("BF16", 8, 4), "a.weight_shape": ("I32", 2)}
MODELOPT = {"a.weight": ("U8", 8, 64), "a.weight_scale": ("F8_E4M3", 8, 8), "a.weight_scale_2": ("F32", 1)}
BITNET = {"a.weight": ("U8", 2, 128), "a.weight_scale": ("BF16", 1)}


@pytest.mark.parametrize(
    ("scheme", "tensors", "name", "size", "words"),
    [
        ({"quant_method": "awq", "bits": 4}, AWQ, "awq", 532, "AWQ"),
        ({"quant_method": "gptq", "bits": 8}, GPTQ, "gptq", 1552, "GPTQ"),
        ({"quant_method": "mxfp4"}, MXFP4, "mxfp4", 544, "microscaling"),
        ({"quant_method": "fp8"}, FP8, "fp8", 1028, "8-bit floats, with a scale"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, MODELOPT, "nvfp4", 580, "each 16"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, MODELOPT, "nvfp4", 580, "each 16"),
        ({"quant_method": "compressed-tensors"}, COMPRESSED, "compressed-tensors", 584, "doesn't know"),
        ({"quant_method": "bitnet"}, BITNET, "bitnet", 258, "ternary"),
    ],
)
def test_another_quantisers_weights_are_counted(tmp_path, scheme, tensors, name, size, words):
    info = describe(files.mlx(tmp_path / "m", tensors, quantization_config=scheme))
    assert (info.quantization, info.parameters, info.weights_bytes) == (name, 1024, size)
    assert words in explain(info)


def test_another_quantisers_settings_are_found_where_mlx_lm_finds_them(tmp_path):
    nested = files.mlx(tmp_path / "a", MXFP4, text_config={"quantization_config": {"quant_method": "mxfp4"}})
    apart = files.mlx(tmp_path / "b", MODELOPT)
    (apart / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "NVFP4"}}))
    assert [describe(path).quantization for path in (nested, apart)] == ["mxfp4", "nvfp4"]


@pytest.mark.parametrize("content", [b'{"temperature": 0.6,}', b"", b"[]", b"<html>", b"\xff\x00\xfe"])
def test_a_damaged_generation_config_costs_a_notice(tmp_path, content):
    folder = files.mlx(tmp_path / "m")
    assert describe(folder).notices == ()
    (folder / "generation_config.json").write_bytes(content)
    info = describe(folder)
    (notice,) = info.notices
    assert notice.startswith(f"{folder}/generation_config.json is not ")
    assert info.sampling == {}


def test_an_unusable_sampling_value_costs_a_notice_and_spares_the_others(tmp_path):
    folder = files.mlx(tmp_path / "m")
    (folder / "generation_config.json").write_text('{"temperature": "0.6", "top_p": NaN, "top_k": 20, "min_p": null}')
    info = describe(folder)
    assert info.sampling == {"top_k": 20}
    assert "no usable number for temperature or top_p," in info.notices[0]


def test_a_whole_number_may_have_a_point(tmp_path):
    assert describe(files.mlx(tmp_path / "m", max_position_embeddings=4096.0)).context_length == 4096


@pytest.mark.parametrize(
    "name", ["tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"]
)
def test_a_damaged_file_of_the_tokenizer_is_named(tmp_path, name):
    folder = files.mlx(tmp_path / "m")
    (folder / name).write_bytes(b"\xff")
    (notice,) = describe(folder).notices
    assert notice.startswith(f"{folder / name} is not ")


def test_an_empty_template_is_named(tmp_path):
    template = files.mlx(tmp_path / "m") / "chat_template.jinja"
    template.touch()
    assert describe(template.parent).notices == (f"{template} is empty. Download it again.",)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("plain", "plain"),
        ([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}], "plain"),
        ([None, {"name": "rag", "template": "documents"}], ""),
    ],
)
def test_of_several_named_templates_the_default_one_is_read(tmp_path, template, expected):
    folder = files.mlx(tmp_path / "m")
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": template}))
    assert describe(folder).template == expected
