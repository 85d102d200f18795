"""Knowing a model from its header."""

import json
import re
import struct
import tracemalloc

import gguf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hostler_backends.models import describe
from hostler_backends.models.gguf import describe_gguf
from hostler_backends.models.gguf_header import TENSOR_TYPES
from hostler_backends.models.info import ModelError, Task
from hostler_backends.models.memory import kv_cache_bytes
from hostler_backends.models.mlx import describe_mlx
from hostler_backends.models.quantization import explain
from support import files


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize(("kind", "bits"), [("Q4_0", 4.5), ("Q8_0", 8.5), ("F16", 16), ("F8_E4M3", 8)])
def test_bits_per_weight_of_a_pure_gguf(tmp_path, version, kind, bits):
    info = describe(files.gguf(tmp_path / "m", tensors={"a": (kind, 64, 8), "b": (kind, 32)}, version=version))
    assert (info.parameters, info.bits_per_weight, info.quantization) == (544, bits, kind)
    assert (info.format, info.architecture, info.context_length, info.task) == ("gguf", "llama", 4096, "chat")


def test_the_table_of_tensor_types_agrees_with_the_gguf_package():
    theirs = {kind.value: (kind.name, *gguf.GGML_QUANT_SIZES[kind]) for kind in gguf.GGMLQuantizationType}
    # The released package is older than llama.cpp itself, so it may lack the newest types.
    assert theirs.items() <= TENSOR_TYPES.items()


@pytest.mark.parametrize(
    ("kind", "name", "bits", "words"),
    [
        ("Q2_0", "Q2_0", 2.25, "blocks of 64"),
        ("F8_E4M3", "F8_E4M3", 8, "8-bit floats"),
        ("unknown", "TYPE99", 3, "doesn't know"),
    ],
)
def test_a_new_tensor_type_is_sized_and_not_refused(tmp_path, kind, name, bits, words):
    info = describe(files.gguf(tmp_path / "m", tensors={"a": (kind, 64, 64), "b": (kind, 64, 8)}))
    assert (info.quantization, info.bits_per_weight) == (name, bits)
    assert words in explain(info)


@pytest.mark.parametrize(
    ("scheme", "tensors", "name", "bits", "words"),
    [
        ({"bits": 4, "group_size": 64}, files.quantized("a", 8, 128), "4bit", 4.5, "4-bit, group 64"),
        ({"bits": 3, "group_size": 32}, files.quantized("a", 8, 128, 3, 32), "3bit", 4, "3-bit, group 32"),
        (
            {"bits": 4, "group_size": 64, "b": {"bits": 8, "group_size": 64}, "c": False},
            files.quantized("a", 6, 128) | files.quantized("b", 2, 128, 8),
            "4bit",
            5.5,
            "mixed: 4-bit, group 64 and 8-bit, group 64",
        ),
        (
            {"bits": 4, "group_size": 32, "mode": "mxfp4"},
            files.quantized("a", 8, 128, 4, 32, "U8", False),
            "mxfp4",
            4.25,
            "microscaling",
        ),
        (
            {"bits": 4, "group_size": 16, "mode": "nvfp4"},
            files.quantized("a", 8, 128, 4, 16, "U8", False),
            "nvfp4",
            4.5,
            "each 16",
        ),
        (None, {"a.weight": ("BF16", 8, 128)}, "bf16", 16, "not quantised"),
    ],
)
def test_mlx_quantisations(tmp_path, scheme, tensors, name, bits, words):
    info = describe(files.mlx(tmp_path, tensors, quantization=scheme))
    assert (info.parameters, info.quantization, info.bits_per_weight) == (1024, name, bits)
    assert words in explain(info)


@pytest.mark.parametrize(
    ("file", "number", "name", "words"),
    [
        ("a-Q8_0.gguf", 15, "Q4_K_M", "k-quant: 4-bit.*medium mix"),
        ("a-UD-Q4_K_XL.gguf", 15, "Q4_K_XL", "extra large"),
        ("a.gguf", 30, "IQ4_XS", "i-quant"),
        ("a.gguf", 3, "Q4_1", "blocks of 32.*offset"),
    ],
)
def test_gguf_quantisation_names(tmp_path, file, number, name, words):
    info = describe(files.gguf(tmp_path / file, general={"general.file_type": number}))
    assert info.quantization == name
    assert re.search(words, explain(info))


def test_what_a_model_is_for(tmp_path):
    assert describe(files.gguf(tmp_path / "a", "qwen3", pooling_type=3)).task == "embed"
    assert describe(files.gguf(tmp_path / "b", "bert", attention__causal=False)).task == "embed"
    assert describe(files.gguf(tmp_path / "c", "bert", {"cls.output.weight": ("F32", 64)})).task == "rerank"
    assert describe(files.mlx(tmp_path / "d", architectures=["BertModel"])).task == "embed"
    assert (
        describe(files.mlx(tmp_path / "e", architectures=["XForSequenceClassification"], id2label={0: ""})).task
        == "rerank"
    )
    assert describe(files.mlx(tmp_path / "f", vision_config={}, text_config={"max_position_embeddings": 9})).vision
    assert describe(tmp_path / "f").context_length == 9


@pytest.mark.parametrize(
    ("architecture", "keys"),
    [("eagle3", {"target_layers": [2, 16, 29]}), ("gemma4-assistant", {"nextn_predict_layers": 2})],
)
def test_a_draft_is_known_by_its_header(tmp_path, architecture, keys):
    with pytest.raises(ModelError, match="is a draft for speculative decoding"):
        describe(files.gguf(tmp_path / "a", architecture, **keys))
    assert describe(files.gguf(tmp_path / "b", "qwen35", nextn_predict_layers=1)).task == "chat"


def test_a_task_overrides_the_header(tmp_path):
    decoder = files.gguf(tmp_path / "a")
    assert [describe(decoder, task=task).task for task in (None, Task.EMBED, None)] == ["chat", "embed", "chat"]
    odd = files.mlx(tmp_path / "b", architectures=["LlamaForTokenClassification"])
    with pytest.raises(ModelError, match="LlamaForTokenClassification"):
        describe(odd)
    assert describe(odd, task=Task.CHAT).task == "chat"


def test_recommended_sampling_values(tmp_path):
    (files.mlx(tmp_path / "a") / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20, "top_p": "x"}')
    files.gguf(tmp_path / "b", general={"general.sampling.temp": 0.6, "general.sampling.top_k": 20})
    assert describe(tmp_path / "a").sampling == describe(tmp_path / "b").sampling == {"temperature": 0.6, "top_k": 20}


def test_a_split_model_is_the_sum_of_its_parts(tmp_path):
    first = files.gguf(tmp_path / "m-00001-of-00002.gguf", general={"split.count": 2})
    with pytest.raises(ModelError, match=r"m-00002-of-00002\.gguf is missing"):
        describe(first)
    second = files.gguf(tmp_path / "m-00002-of-00002.gguf", tensors={"output.weight": ("Q8_0", 64)})
    assert (describe(second).path, describe(second).parameters) == (first, 64 * 64 + 64)


HYBRID = {"blk.0.ssm_a": ("F32", 32), "blk.1.attn_k.weight": ("F32", 32)}
SSM = {"ssm__inner_size": 100, "ssm__state_size": 10, "ssm__conv_kernel": 4}
LINEAR = {"linear_num_value_heads": 2, "linear_value_head_dim": 8, "linear_key_head_dim": 8}


@pytest.mark.parametrize(
    ("gguf_keys", "config", "values", "states"),
    [  # two layers, four heads of 16, and 1,000 tokens
        ({}, {}, 2 * 128 * 1000, (0, 0)),
        ({"attention__head_count_kv": 1}, {"num_key_value_heads": 1}, 2 * 32 * 1000, (0, 0)),
        (
            {"architecture": "gemma2", "attention__sliding_window": 100},
            {"sliding_window": 100, "layer_types": ["sliding_attention", "full_attention"]},
            128 * 100 + 128 * 1000,
            (0, 0),
        ),
        ({"attention__sliding_window": 100}, {"sliding_window": 100}, 2 * 128 * 1000, (0, 0)),  # stated, but unused
        (
            {"attention__key_length": 40, "attention__key_length_mla": 24, "attention__head_count_kv": 1},
            {"kv_lora_rank": 32, "qk_rope_head_dim": 8},
            2 * 40 * 1000,
            (0, 0),
        ),
        ({"tensors": HYBRID, **SSM}, {"full_attention_interval": 2, **LINEAR}, 128 * 1000, (1300, 256)),
        ({"attention__head_count_kv": [0, 4]}, {"num_hidden_layers": 1}, 128 * 1000, (0, 0)),
    ],
    ids=["full", "grouped-query", "sliding", "no pattern", "latent", "hybrid", "per layer"],
)
def test_kv_cache_by_kind_of_attention(tmp_path, gguf_keys, config, values, states):
    shapes = [
        describe(path).shape for path in (files.gguf(tmp_path / "a", **gguf_keys), files.mlx(tmp_path / "b", **config))
    ]
    assert [kv_cache_bytes(shape, 1000) for shape in shapes] == [2 * values + 4 * state for state in states]
    assert kv_cache_bytes(shapes[0], 1000, 8) == int(values * 8.5 / 8) + 4 * states[0]


def test_a_large_vocabulary_is_stepped_over(tmp_path):
    path = files.gguf(tmp_path / "m", general={"tokenizer.ggml.tokens": [f"token{n}" for n in range(150_000)]})
    info, peak = traced(describe_gguf, path)
    assert (info.shape.vocabulary, info.parameters) == (150_000, 4096)
    assert peak < 2**20


def test_vocabularies_that_begin_alike_are_told_apart(tmp_path):
    words = [f"token{n}" for n in range(20_000)]
    for number, middle in enumerate(("a", "a", "a longer one", "a")):
        general = {"tokenizer.ggml.tokens": [*words, middle, *words]}
        assert (
            describe(files.gguf(tmp_path / str(number), general=general, context_length=number + 1)).context_length
            == number + 1
        )


def traced(read, path):
    """What reading gives, or its error, and the most memory that it took."""
    tracemalloc.start()
    try:
        return read(path), tracemalloc.get_traced_memory()[1]
    except ModelError as error:
        return error, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def sample(folder):
    general = {"tokenizer.ggml.tokens": ["a", "b"], "general.file_type": 7, "general.alignment": 32}
    tensors = {"blk.0.attn_k.weight": ("Q8_0", 32, 1), "blk.1.ssm_a": ("F32", 2)}
    return files.gguf(folder / "m.gguf", tensors=tensors, general=general, attention__head_count_kv=[1, 2], **SSM)


def test_a_gguf_cut_anywhere_is_refused(tmp_path):
    path = sample(tmp_path)
    data = path.read_bytes()
    for length in range(len(data)):
        path.write_bytes(data[:length])
        with pytest.raises(ModelError, match=r"cut short|not a GGUF"):
            describe_gguf(path)


def test_an_absurd_count_is_named(tmp_path):
    (tmp_path / "m").write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0))
    with pytest.raises(ModelError, match="claims 1,152,921,504,606,846,976 tensors"):
        describe(tmp_path / "m")


NASTY = st.one_of(
    st.binary(min_size=1, max_size=8), st.sampled_from([2**60, 2**64 - 1, 2**32 - 1, 0]).map(struct.Struct("<Q").pack)
)


def is_clear(outcome, path):
    if isinstance(outcome, ModelError):
        return str(outcome).startswith(str(path))
    return outcome.bits_per_weight >= 0 and kv_cache_bytes(outcome.shape, 4096) >= 0 and explain(outcome)


@settings(max_examples=400)
@given(st.booleans(), st.lists(st.tuples(st.floats(0, 1), NASTY), min_size=1, max_size=3))
def test_a_corrupt_header_is_read_or_explained_in_bounded_memory(tmp_path, is_gguf, damage):
    path = sample(tmp_path) if is_gguf else files.mlx(tmp_path, {"a.weight": ("F16", 2, 2)}) / "model.safetensors"
    data = bytearray(path.read_bytes())
    for share, junk in damage:
        at = int(share * (len(data) - 8))
        data[at : at + len(junk)] = junk
    path.write_bytes(data)
    outcome, peak = traced(describe_gguf, path) if is_gguf else traced(describe_mlx, tmp_path)
    assert is_clear(outcome, tmp_path)
    assert peak < 2**21


CONFIG_KEYS = "num_hidden_layers hidden_size num_attention_heads layer_types quantization text_config architectures"
CONFIG_KEYS += " sliding_window_pattern head_dim vocab_size bits group_size mode a id2label model_type"
ANYTHING = st.recursive(
    st.sampled_from([None, True, 0, -1, 2, 2**60, 0.5, float("inf"), "", "x"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(CONFIG_KEYS.split()), inner, max_size=2)
    ),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from(CONFIG_KEYS.split()), ANYTHING, max_size=3))
def test_an_absurd_config_is_read_or_explained(tmp_path, config):
    outcome, peak = traced(describe_mlx, files.mlx(tmp_path, files.quantized("a", 2, 64), **config))
    assert is_clear(outcome, tmp_path)
    assert peak < 2**21


def test_inspect_explains_a_model_against_the_budget(lab):
    tensors = {"a": ("Q4_0", 2**15, 2**15), "b": ("Q6_K", 2**15, 2**13)}
    files.gguf(lab.folder / "big.gguf", tensors=tensors, block_count=32, embedding_length=1024, context_length=32768)
    (lab.folder / "c.yaml").write_text("memory: 2GiB")
    shown = lab.command("inspect", "big.gguf", "--config", "c.yaml").stdout
    assert re.search(r"Q4_0 \(4-bit integers.*\n.* 4.91 bits per weight", shown)
    assert re.search(r"Q4_0 +80.0% +576 MiB +4.50", shown)
    assert re.search(r"32,768 .*\(KV 4.0 GiB\) ! .*\(KV 2.1 GiB\) ! .*\(KV 1.1 GiB\)", shown)
    report = json.loads(lab.command("inspect", "big.gguf", "--json", "--context", 1024, "--kv-bits", 4).stdout)
    assert report["kv_cache_bytes"] == 36 * 2**20
    assert "hostler pull a/b" in lab.command("inspect", "a/b").stderr
