"""Generation and embeddings on llama-cpp-python.

Its own completion calls report no usage in a stream and can't be stopped during prefill, so this drives
`Llama.generate` instead.
"""

import json
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import llama_cpp
from llama_cpp import Llama, LlamaGrammar, LogitsProcessorList
from llama_cpp.llama_chat_format import CHATML_CHAT_TEMPLATE, Jinja2ChatFormatter

from .serving import Refusal, room_for_reply, too_long
from .stops import StopFilter

Body = dict[str, Any]

_SAMPLING = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "typical_p": ("typical_p", float),
    "repeat_penalty": ("repeat_penalty", float),
    "presence_penalty": ("presence_penalty", float),
    "frequency_penalty": ("frequency_penalty", float),
}


class Model(Llama):  # type: ignore[misc]
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.context: int = options["n_ctx"]  # llama.cpp rounds its own up
        self.on_prefill: Callable[[int], None] = lambda tokens: None
        eos, bos = (self._model.token_get_text(id_) if id_ >= 0 else "" for id_ in (self.token_eos(), self.token_bos()))
        template = self.metadata.get("tokenizer.chat_template", CHATML_CHAT_TEMPLATE)
        self._template = Jinja2ChatFormatter(template, eos_token=eos, bos_token=bos)

    def eval(self, tokens: Sequence[int]) -> None:
        for start in range(0, len(tokens), self.n_batch):
            batch = tokens[start : start + self.n_batch]
            self.on_prefill(len(batch))
            super().eval(batch)

    def chat_prompt(self, body: Body) -> list[int]:
        messages = [{**message, "content": _text(message.get("content"))} for message in body["messages"]]
        text = self._template(messages=messages, **body.get("chat_template_kwargs", {})).prompt
        return list(self.tokenize(text.encode(), add_bos=False, special=True))

    def text_prompt(self, body: Body) -> list[int]:
        if not isinstance(body["prompt"], str):
            raise Refusal("llama-cpp-python takes `prompt` as one string.")
        return list(self.tokenize(body["prompt"].encode(), add_bos=True, special=True))

    def embeddings(self, texts: list[Any]) -> tuple[list[list[float]], int]:
        if not all(isinstance(text, str) for text in texts):
            raise Refusal("llama-cpp-python takes `input` as text, not as token ids.")
        if (longest := max(len(self.tokenize(text.encode())) for text in texts)) > self.context:
            raise too_long(longest, self.context)
        vectors, tokens = self.embed(texts, normalize=True, truncate=False, return_count=True)
        return vectors, tokens


class Generation:
    """One reply. The constructor raises for a bad request, before anything has been computed."""

    def __init__(self, model: Model, prompt: list[int], body: Body) -> None:
        self.finish_reason = "length"
        self._model, self._prompt = model, prompt
        self._limit = min(body["max_tokens"], room_for_reply(len(prompt), model.context))
        self._filter = StopFilter(body.get("stop", []))
        self._seed = body.get("seed", secrets.randbits(31))
        self._options = {name: kind(body[field]) for field, (name, kind) in _SAMPLING.items() if field in body}
        self._options["grammar"] = _grammar(model, body.get("response_format", {}))
        self._options["logits_processor"] = _bias(body.get("logit_bias", {}), model.n_vocab())
        self._read = self._written = 0

    def texts(self, keep_alive: Callable[[], None]) -> Iterator[str]:
        """`keep_alive` is called before each slice of the prompt, and cancels the reply by raising."""

        def on_prefill(tokens: int) -> None:
            if not self._written:
                self._read += tokens
                keep_alive()

        model = self._model
        model.on_prefill = on_prefill
        model.set_seed(self._seed)
        for token in model.generate(self._prompt, **self._options):
            self._written += 1
            ended = llama_cpp.llama_vocab_is_eog(model._model.vocab, token)
            if not ended:
                yield self._filter.feed(model.detokenize([token]))
            if ended or self._filter.stopped:
                self.finish_reason = "stop"
            if self.finish_reason == "stop" or self._written == self._limit:
                break
        yield self._filter.flush()

    @property
    def usage(self) -> Body:
        return {
            "prompt_tokens": len(self._prompt),
            "completion_tokens": self._written,
            "total_tokens": len(self._prompt) + self._written,
            "prompt_tokens_details": {"cached_tokens": len(self._prompt) - self._read},
        }


def _text(content: Any) -> str:
    if not isinstance(content, list):
        return content or ""
    if any(part.get("type") != "text" for part in content):
        raise Refusal("llama-cpp-python takes only text parts in a message.")
    return "".join(part["text"] for part in content)


def _grammar(model: Model, response_format: Body) -> Any:
    if response_format.get("type", "text") == "text":
        return None
    schema = (response_format.get("json_schema") or response_format).get("schema") or {"type": "object"}
    grammar = LlamaGrammar.from_json_schema(json.dumps(schema), verbose=False)
    trial = llama_cpp.llama_sampler_init_grammar(model._model.vocab, grammar._grammar.encode(), b"root")
    if not trial:  # sampling with it would crash the process
        raise Refusal("llama.cpp can't follow this JSON schema. In a `pattern`, write [0-9] for \\d, and the like.")
    llama_cpp.llama_sampler_free(trial)
    return grammar


def _bias(given: Body, vocabulary: int) -> Any:
    bias = {int(token): float(value) for token, value in given.items()}
    if not all(0 <= token < vocabulary for token in bias):
        raise Refusal(f"`logit_bias` takes token ids from 0 to {vocabulary - 1}.")

    def apply(tokens: Any, scores: Any) -> Any:
        scores[list(bias)] += list(bias.values())
        return scores

    return LogitsProcessorList([apply]) if bias else None
