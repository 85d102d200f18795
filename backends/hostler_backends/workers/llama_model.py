"""A model on llama-cpp-python. It serves one request at a time, and keeps the KV cache of the last one.

The library's own completion calls report no usage in a stream, and can't be stopped during prefill. So this uses its
lower level: it tokenizes the prompt, evaluates it batch by batch, and then samples token by token.
"""

import codecs
import ctypes
import os
from functools import cached_property
from pathlib import Path
from typing import Any

import llama_cpp
from llama_cpp import Llama, LogitsProcessorList
from llama_cpp.llama_chat_format import Jinja2ChatFormatter

from .chat import CHATML, Chat
from .constraint import constraint_for, requiring_llguidance
from .llama_sampling import LogitsProcessor, sampler_options
from .markup import ReplyStart, markup_of
from .model import Body, ChoiceRequest, Generation, RequestError, Step, Steps, check_token_ids, too_long

_SEQUENCE = 0  # the id of the only sequence in llama.cpp's KV cache
_MAX_TOKEN_BYTES = 1024


class LlamaModel:
    """Implements `LoadedModel`. It has one slot, so it ignores which slot is named."""

    concurrency = 1

    def __init__(self, chat_template: str | None = None, **options: Any) -> None:
        """Loads the model. `options` are the arguments of `llama_cpp.Llama`."""
        self._llama = Llama(**options)
        self._context: int = options["n_ctx"]  # not `Llama.n_ctx()`, which llama.cpp has rounded up
        self._vocabulary = self._llama._model.vocab
        self._token_buffer = ctypes.create_string_buffer(_MAX_TOKEN_BYTES)

        self._bos_text = self._special_token_text(self._llama.token_bos())
        eos_text = self._special_token_text(self._llama.token_eos())
        template = chat_template or self._llama.metadata.get("tokenizer.chat_template", CHATML)
        self._formatter = Jinja2ChatFormatter(template, eos_token=eos_text, bos_token=self._bos_text)

        self.markup = markup_of(template)
        self._markers = [marker.encode() for marker in self.markup.markers]

    @cached_property
    def llguidance_tokenizer(self) -> Any:
        with requiring_llguidance():
            from llguidance.llamacpp import lltokenizer_from_vocab

            end_tokens = [token for token in range(self._llama.n_vocab()) if self._is_end_token(token)]
            return lltokenizer_from_vocab(self._vocabulary, eos_token=end_tokens)

    def save(self, slot: int, file: Path) -> int:
        llama = self._llama
        tokens = (llama_cpp.llama_token * llama.n_tokens)(*llama._input_ids)  # a C array
        written = llama_cpp.llama_state_seq_save_file(llama.ctx, os.fsencode(file), _SEQUENCE, tokens, len(tokens))
        return len(tokens) if written else 0

    def restore(self, slot: int, file: Path) -> int:
        llama = self._llama
        tokens = (llama_cpp.llama_token * self._context)()  # a C array for llama.cpp to fill
        count = ctypes.c_size_t()
        llama.reset()
        bytes_read = llama_cpp.llama_state_seq_load_file(
            llama.ctx, os.fsencode(file), _SEQUENCE, tokens, len(tokens), ctypes.byref(count)
        )
        if not bytes_read:
            raise RequestError("The cache can't be read.")
        # `Llama` keeps its own list of the tokens in the KV cache, which has to agree.
        llama.n_tokens = count.value
        llama.input_ids[: count.value] = tokens[: count.value]
        return count.value

    def erase(self, slot: int) -> None:
        self._llama.reset()

    def render(self, body: Body) -> str:
        prompt, _ = self._chat_prompt(body)
        return prompt

    def tokenize(self, text: str, add_special: bool = False) -> list[int]:
        return list(self._llama.tokenize(text.encode(), add_bos=add_special, special=True))

    def detokenize(self, tokens: list[int]) -> bytes:
        check_token_ids(tokens, self._llama.n_vocab(), "tokens")
        return bytes(self._llama.detokenize(tokens, special=True))

    def embeddings(self, texts: list[Any]) -> tuple[list[list[float]], int]:
        if not all(isinstance(text, str) for text in texts):
            raise RequestError("llama-cpp-python takes `input` as text, not as token ids.")
        longest = max(len(self._llama.tokenize(text.encode())) for text in texts)
        if longest > self._context:
            raise too_long(longest, self._context)
        vectors, tokens = self._llama.embed(texts, normalize=True, truncate=False, return_count=True)
        return vectors, tokens

    def generate(self, request: ChoiceRequest) -> Generation:
        prompt, start = self._prompt_tokens(request)
        constraint = constraint_for(self, request.body, start)
        processor = LogitsProcessor(request, self._llama.n_vocab(), constraint)
        options = sampler_options(request.body)
        max_tokens = request.max_tokens(prompt, self._context)
        generation = Generation(len(prompt), start)

        def steps() -> Steps:
            # The prompt's last token is always evaluated again, because its logits are needed to sample from.
            generation.cached_tokens = self._keep_common_prefix(prompt[:-1])
            yield from self._prefill(prompt)
            self._llama.set_seed(request.seed())
            yield from self._decode(prompt, max_tokens, processor, options)

        generation.steps = steps()
        return generation

    def _prompt_tokens(self, request: ChoiceRequest) -> tuple[list[int], ReplyStart]:
        """A request's prompt as tokens, and where it leaves the reply."""
        if request.is_chat:
            text, start = self._chat_prompt(request.body)
            template_wrote_bos = bool(self._bos_text) and text.startswith(self._bos_text)
        else:
            text = request.body["prompt"]
            start = ReplyStart()
            template_wrote_bos = False
        # Even with `add_bos`, llama.cpp adds a BOS token only if the model's header asks for one.
        tokens = self._llama.tokenize(text.encode(), add_bos=not template_wrote_bos, special=True)
        return list(tokens), start

    def _chat_prompt(self, body: Body) -> tuple[str, ReplyStart]:
        """A chat's prompt as text, and where it leaves the reply."""
        chat = Chat(body, self.markup)
        if not chat.is_text_only:
            raise RequestError("llama-cpp-python takes only text parts in a message.")
        variables = {"enable_thinking": self.markup.reasoning is not None, **chat.variables}
        rendered = self._formatter(messages=chat.messages, tools=chat.tools, **variables)
        return chat.finish_prompt(rendered.prompt)

    def _keep_common_prefix(self, prompt: list[int]) -> int:
        """Cuts the KV cache back to the tokens that this prompt begins with, and returns how many are left."""
        llama = self._llama
        common = Llama.longest_token_prefix(llama._input_ids.tolist(), prompt)
        # This removes the positions from `common` to the end (-1) of every sequence (-1).
        # It fails for a model with recurrent layers, whose state can't be rewound.
        if common and self._holds_window_before(common) and llama._ctx.kv_cache_seq_rm(-1, common, -1):
            llama.n_tokens = common
        else:
            llama.reset()
        return int(llama.n_tokens)

    def _holds_window_before(self, position: int) -> bool:
        """Whether the cache holds all that a position attends to. Once restored, it has only its last window."""
        oldest = llama_cpp.llama_memory_seq_pos_min(llama_cpp.llama_get_memory(self._llama.ctx), _SEQUENCE)
        window = llama_cpp.llama_model_n_swa(self._llama.model)
        return bool(oldest <= max(position - window, 0))

    def _prefill(self, prompt: list[int]) -> Steps:
        """Evaluates all but the last batch of the prompt. It yields before each, so that it can be stopped there."""
        llama = self._llama
        while len(prompt) - llama.n_tokens > llama.n_batch:
            yield None
            llama.eval(prompt[llama.n_tokens : llama.n_tokens + llama.n_batch])
        yield None

    def _decode(self, prompt: list[int], max_tokens: int, processor: LogitsProcessor, options: Body) -> Steps:
        """Evaluates the last batch of the prompt, and then samples tokens until it is closed."""
        llama = self._llama
        utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")  # a character may span several tokens
        processors = LogitsProcessorList([processor.process]) if processor.is_needed else None
        tokens = llama.generate(prompt[llama.n_tokens :], reset=False, logits_processor=processors, **options)
        for count, token in enumerate(tokens, start=1):
            piece = b""
            finish_reason = None
            if self._is_end_token(token):
                finish_reason = "stop"
            else:
                piece = self._token_bytes(token)
                if count == max_tokens:
                    finish_reason = "length"
            logprob, top_logprobs = processor.accept(token)
            yield Step(token, utf8.decode(piece), finish_reason, logprob, top_logprobs)

    def _is_end_token(self, token: int) -> bool:
        """Whether a token ends the generation. A model may have several such tokens."""
        return bool(llama_cpp.llama_vocab_is_eog(self._vocabulary, token))

    def _special_token_text(self, token: int) -> str:
        """The text of the BOS or EOS token. A model that lacks one gives its id as -1."""
        return str(self._llama._model.token_get_text(token)) if token >= 0 else ""

    def _token_bytes(self, token: int) -> bytes:
        """What a token adds to the reply. A control token adds nothing, unless it is part of one of the markers.

        This calls llama.cpp itself, because `Llama.detokenize` loses tokens of more than 32 bytes.
        """
        buffer = self._token_buffer
        # The last two arguments say to strip no leading spaces, and to give the text of control tokens too.
        length = llama_cpp.llama_token_to_piece(self._vocabulary, token, buffer, len(buffer), 0, True)
        piece = buffer.raw[: max(length, 0)]
        is_control = llama_cpp.llama_vocab_is_control(self._vocabulary, token)
        if is_control and not any(piece in marker for marker in self._markers):
            return b""
        return piece
