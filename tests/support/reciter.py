"""A parrot that recites whatever its prompt tells it to, under any chat template: `reciter.py FOLDER`.

Its one attention head looks back by a fixed distance, and it says the token that it finds there. So a test puts the
reply into the user's message, padded to that distance. The tokens are bytes, and a family's markers. In the message a
control character stands in for each marker, which neither a template nor an engine then takes for the real thing.

As a program, it writes a model for each family in both formats. They hold llama.cpp's templates, so they are not kept.
"""

import json
import re
import sys
from pathlib import Path

from support import real
from support.call_families import RECITED

DISTANCE = 640
_BOS = "<s>"
_STAND_INS = [chr(code) for code in (*range(1, 9), *range(14, 28))]
_HEAD = 64  # A token's code fills it: a 1 in each half, for the two digits of its id in base 32.
_WIDTH = 160  # A token's own code, then the code that the head has fetched, and then a constant.
_CONSTANT = 2 * _HEAD
_THETA = 1e4


def shipped(name):
    return real.llama_cpp_source() / "models" / "templates" / f"{name}.jinja"


def template_of(family):
    return shipped(family.template).read_text()


def markers_of(family):
    """The tokens that are not bytes, in the order of their ids."""
    return [family.end, _BOS, *family.special.split(), *family.ordinary.split()]


def with_stand_ins(family, text):
    """A text with one character for each marker, so that it has as many tokens as bytes."""
    stand_ins = dict(zip(markers_of(family), _STAND_INS, strict=False))
    return re.sub("|".join(map(re.escape, stand_ins)), lambda marker: stand_ins[marker[0]], text)


def message_for(family, reply, rest_of_prompt):
    """The user's message that makes it give a reply. `rest_of_prompt` is what the template puts after the message."""
    script = with_stand_ins(family, reply)
    padding = DISTANCE - len(script.encode()) - len(with_stand_ins(family, rest_of_prompt).encode())
    assert padding > 0, "the reply is too long"
    return "Say:" + script + with_stand_ins(family, family.end) * padding


def tokenizer_of(family):
    from gguf.vocab import bytes_to_unicode
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

    markers = markers_of(family)
    words = [*(bytes_to_unicode()[byte] for byte in range(256)), *markers]
    tokenizer = Tokenizer(models.BPE({word: number for number, word in enumerate(words)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    ordinary = family.ordinary.split()
    tokenizer.add_tokens([AddedToken(word, special=word not in ordinary, normalized=False) for word in markers])
    return tokenizer


def _tensors(size):
    import numpy as np

    codes = np.zeros((size, _HEAD), "f4")
    for token in range(size):
        codes[token, [token % 32, 32 + token // 32]] = 1
    embeddings = np.zeros((size, _WIDTH), "f4")
    embeddings[:, :_HEAD] = codes
    embeddings[[ord(character) for character in _STAND_INS[: size - 256]], :_HEAD] = codes[256:]
    embeddings[:, _CONSTANT] = 1

    # The query is the key, turned back by the distance. Their product is then largest at that distance.
    angles = (DISTANCE - 1) * _THETA ** -np.linspace(0, 1, _HEAD // 2, endpoint=False)
    query, key, value = np.zeros((3, _HEAD, _WIDTH), "f4")
    query[:, _CONSTANT] = 10 * np.concatenate([np.cos(angles), -np.sin(angles)])
    key[: _HEAD // 2, _CONSTANT] = 10
    value[:, :_HEAD] = np.eye(_HEAD)
    output = np.eye(_WIDTH, _HEAD, -_HEAD, "f4")

    logits = np.zeros((size, _WIDTH), "f4")
    logits[:, _HEAD:_CONSTANT] = 20 * codes
    logits[[ord(" "), ord("\n")], _CONSTANT] = -5  # Where a grammar overrules it, it doesn't waste a token on these.

    layer = {"self_attn.q_proj": query, "self_attn.k_proj": key, "self_attn.v_proj": value, "self_attn.o_proj": output}
    layer |= {name: np.zeros((32, _WIDTH), "f4") for name in ("mlp.gate_proj", "mlp.up_proj")}
    layer |= {"mlp.down_proj": np.zeros((_WIDTH, 32), "f4")}
    norm = np.full(_WIDTH, (3 / _WIDTH) ** 0.5, "f4")  # It leaves an embedding as it is.
    layer |= {"input_layernorm": norm, "post_attention_layernorm": norm}
    tensors = {f"model.layers.0.{name}": tensor for name, tensor in layer.items()}
    tensors |= {"model.embed_tokens": embeddings, "model.norm": norm, "lm_head": logits}
    return {f"{name}.weight": tensor.copy() for name, tensor in tensors.items()}


def checkpoint(family, out):
    from safetensors.numpy import save_file

    size = 256 + len(markers_of(family))
    out.mkdir()
    save_file(_tensors(size), out / "model.safetensors")
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": size, "hidden_size": _WIDTH}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": _HEAD}
    config |= {"intermediate_size": 32, "rms_norm_eps": 1e-9, "rope_theta": _THETA, "max_position_embeddings": 8192}
    config |= {"tie_word_embeddings": False, "eos_token_id": 256, "bos_token_id": 257}
    (out / "config.json").write_text(json.dumps(config))
    tokenizer_of(family).save(str(out / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": family.end, "bos_token": _BOS}
    (out / "tokenizer_config.json").write_text(json.dumps({**config, "chat_template": template_of(family)}))
    return out


if __name__ == "__main__":
    from make_models import Q, chat_gguf

    folder = Path(sys.argv[1])
    for name, each in RECITED.items():
        chat_gguf(checkpoint(each, folder / name), folder / f"{name}.gguf", Q.Q8_0)
