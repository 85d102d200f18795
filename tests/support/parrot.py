"""A real model, with weights set by hand, that reasons, counts and calls tools in the same way on every engine.

Its next token depends only on the last one. Where the chain forks it takes the first way, unless `take` biases it.
"""

import json
from itertools import pairwise
from pathlib import Path

END = "<|im_end|>"
THOUGHT = "Let me think."
ANSWER = "One two three four five."
SECOND_CALL = '\n<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'

_MAIN = ["\n", "<think>", "\nLet", " me", " think", ".\n", "</think>", "\n\n"]
_MAIN += ["One", " two", " three", " four", " five", ".", END]
_CALL = [
    "<tool_call>",
    '\n{"name": "',
    "weather",
    '", "arguments": {"',
    "city",
    '": "',
    "Paris",
    '"}}\n',
    "</tool_call>",
]
_FORKS = {
    "think forever": [" think", " and", " let", " me"],
    "count forever": [" five", ",", " one", " two"],
    "call": ["\n\n", *_CALL, END],
    "call twice": ["</tool_call>", SECOND_CALL, END],
}
_SPECIAL = ["<|im_start|>", END]
_WORDS = list(dict.fromkeys(word for way in (_SPECIAL, _MAIN, *_FORKS.values()) for word in way if len(word) > 1))
_MARKERS = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
WIDTH = 320

TEMPLATE = r"""
{%- if tools -%}
  {{- '<|im_start|>system\nTools:\n' -}}
  {%- for tool in tools -%}{{- tool | tojson -}}{{- '\n' -}}{%- endfor -%}
  {{- '<|im_end|>\n' -}}
{%- endif -%}
{%- for message in messages -%}
  {%- if message.role == 'system' and not loop.first -%}
    {{- raise_exception('A system message must come first.') -}}
  {%- elif message.role not in ['system', 'user', 'assistant', 'tool'] -%}
    {{- raise_exception('Unknown role.') -}}
  {%- endif -%}
  {{- '<|im_start|>' + message.role + '\n' -}}
  {%- if message.reasoning_content -%}
    {{- '<think>\n' + (message.reasoning_content | trim) + '\n</think>\n\n' -}}
  {%- endif -%}
  {{- message.content or '' -}}
  {%- for tool_call in message.tool_calls or [] -%}
    {%- set tool_call = tool_call.function -%}
    {%- if message.content or not loop.first -%}{{- '\n' -}}{%- endif -%}
    {{- '<tool_call>\n{"name": "' + tool_call.name + '", "arguments": ' -}}
    {{- tool_call.arguments | tojson -}}{{- '}\n</tool_call>' -}}
  {%- endfor -%}
  {{- '<|im_end|>\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}
  {{- '<|im_start|>assistant\n' -}}
  {%- if enable_thinking is defined and not enable_thinking -%}{{- '<think>\n\n</think>\n\n' -}}{%- endif -%}
{%- endif -%}
""".strip()


def take(*forks):
    """The `logit_bias` that makes it take these forks."""
    return {str(_id(_FORKS[fork][1])): 20 for fork in forks}


def _id(token):
    return ord(token) if len(token) == 1 else 256 + [*_WORDS, *_MARKERS].index(token)


def checkpoint(out: Path, fills_in=False) -> Path:
    """With `fills_in` it has the markers for filling in the middle, and gives its answer right after the last."""
    import numpy as np
    from safetensors.numpy import save_file

    table = np.zeros((WIDTH, WIDTH), "f4")  # the logit of each token after each other
    table[_id(END)] = 1
    for way in (_MAIN, *_FORKS.values()):
        for step, (last, token) in enumerate(pairwise(way)):
            table[_id(token), _id(last)] = 40 if way is not _MAIN and step == 0 else 50
    words = _WORDS
    if fills_in:
        words = [*_WORDS, *_MARKERS]
        table[_id("One"), _id(_MARKERS[-1])] = 50
    layer = {f"self_attn.{each}_proj": (64, WIDTH) for each in "qkv"} | {"self_attn.o_proj": (WIDTH, 64)}
    layer |= {"mlp.gate_proj": (32, WIDTH), "mlp.up_proj": (32, WIDTH), "mlp.down_proj": (WIDTH, 32)}
    layer |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    size = 256 + len(words)
    tensors = {f"model.layers.0.{name}.weight": np.zeros(shape, "f4") for name, shape in layer.items()}
    tensors["model.embed_tokens.weight"] = np.eye(size, WIDTH, dtype="f4")
    tensors["model.norm.weight"] = np.full(WIDTH, WIDTH**-0.5, "f4")
    tensors["lm_head.weight"] = table[:size]
    out.mkdir(exist_ok=True)
    save_file(tensors, out / "model.safetensors")
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": size, "hidden_size": WIDTH}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64}
    config |= {"intermediate_size": 32, "rms_norm_eps": 1e-9, "rope_theta": 1e4, "max_position_embeddings": 32768}
    config |= {"tie_word_embeddings": False, "eos_token_id": _id(END), "bos_token_id": _id(_SPECIAL[0])}
    (out / "config.json").write_text(json.dumps(config))
    _write_tokenizer(out, words)
    return out


def _write_tokenizer(out, words):
    from gguf.vocab import bytes_to_unicode
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

    letters = bytes_to_unicode()
    vocabulary = {letters[byte]: byte for byte in range(256)} | {word: _id(word) for word in words}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens([AddedToken(word, special=word in _SPECIAL + _MARKERS, normalized=False) for word in words])
    tokenizer.save(str(out / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "chat_template": TEMPLATE}
    (out / "tokenizer_config.json").write_text(json.dumps(config))
