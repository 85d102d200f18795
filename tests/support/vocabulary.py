"""A made-up tokenizer of any size, in both formats. Each ASCII character is one token, whose id is its code."""

import json
from dataclasses import dataclass
from itertools import chain, islice, product

import gguf
from gguf.vocab import bytes_to_unicode

START = "<|im_start|>"
END = "<|im_end|>"
_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]

# As reasoning models' templates do, this drops the think block of the turns before the last user message. So a new
# turn does not merely extend the last one, and an engine must go back in its cache. The empty block is four tokens,
# as Qwen's is, which is as far as llama-server's last checkpoint reaches.
TEMPLATE = (
    "{% set ns = namespace(last=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index0 %}{% endif %}{% endfor %}"
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.index0 > ns.last %}<think>\n</think>\n{% endif %}{{ m.content or '' }}"
    "{% for c in m.tool_calls or [] %}{% set tool_call = c.function %}<tool_call>\n"
    '{"name": "{{ tool_call.name }}", "arguments": {{ tool_call.arguments | tojson }}}\n</tool_call>'
    "{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n<think>\n</think>\n{% endif %}"
)
_BYTES = [bytes_to_unicode()[byte] for byte in range(256)]


@dataclass(frozen=True)
class Vocabulary:
    """The 256 bytes, the chat markers and `words`, and then merged tokens up to `size`."""

    size: int
    words: tuple[str, ...] = ()
    template: str = TEMPLATE

    @property
    def added(self):
        return [START, END, *_MARKERS, *self.words]

    def id(self, token):
        return ord(token) if len(token) == 1 else len(_BYTES) + self.added.index(token)

    def merges(self):
        """One merge for each token that fills the vocabulary, since a real tokenizer's merges take memory too."""
        high = _BYTES[128:]
        pairs = map("".join, product(high, high))
        merges = chain(product(high, high), product(pairs, high))
        return list(islice(merges, self.size - len(_BYTES) - len(self.added)))

    def add_to_gguf(self, writer):
        merges = self.merges()
        kind = gguf.TokenType
        added = [kind.CONTROL if token in (START, END) else kind.USER_DEFINED for token in self.added]
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list([*_BYTES, *self.added, *map("".join, merges)])
        writer.add_token_types([kind.NORMAL] * len(_BYTES) + added + [kind.NORMAL] * len(merges))
        writer.add_token_merges([" ".join(merge) for merge in merges])
        writer.add_bos_token_id(self.id(START))
        writer.add_eos_token_id(self.id(END))
        writer.add_add_bos_token(False)
        writer.add_chat_template(self.template)

    def save(self, folder):
        """Writes the tokenizer's files into an MLX model's folder."""
        from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

        merges = self.merges()
        tokens = [*_BYTES, *self.added, *map("".join, merges)]
        tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        tokenizer.add_tokens([AddedToken(each, special=each in (START, END), normalized=False) for each in self.added])
        tokenizer.save(str(folder / "tokenizer.json"))
        about = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "chat_template": self.template}
        (folder / "tokenizer_config.json").write_text(json.dumps(about))
