"""mlx-lm's generation thread, bent to our needs. Everything that touches its private names is in this file."""

import json
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from threading import Event
from typing import Any

import mlx.core as mx
from mlx_lm import server
from mlx_lm.models.cache import can_trim_prompt_cache, load_prompt_cache, save_prompt_cache

_SEAMS = {
    server: ("_make_sampler", "_make_logits_processors", "BatchGenerator"),
    server.ResponseGenerator: ("_tokenize", "_serve_single", "_next_request"),
}
_MODEL = server.ModelDescription("default_model", "default_model", None)  # any other would be loaded, or downloaded
_TURN_SECONDS = 0.1  # how long it decodes before it looks for new and cancelled requests

Tokenize = Callable[[Any, Any], Any]
"""mlx-lm's own, from a tokenizer and a request to a tuple that begins with the prompt's tokens."""


def missing_seams() -> list[str]:
    return [name for owner, names in _SEAMS.items() for name in names if not hasattr(owner, name)]


@dataclass
class Order:
    """In the place of mlx-lm's arguments, and of the queue that it answers on."""

    prepare: Callable[["Order", Tokenize], Any]  # runs on the generation thread, and fills in the rest
    abandoned: Callable[[], bool]
    top_logprobs: int
    max_tokens: int = 0
    sampler: Any = None
    processors: Any = None
    chat_template_kwargs: Any = None
    context: Any = None
    alone: bool = False
    model, stop_words, seed = _MODEL, (), None

    def __post_init__(self) -> None:
        self.answers: SimpleQueue[Any] = SimpleQueue()
        self.num_draft_tokens = 0

    def put(self, answer: Any) -> None:
        """mlx-lm looks at the stop flag right after this, so a cancelled request costs no further slice."""
        if isinstance(answer, server.GenerationContext):
            self.context = answer
        if self.context and self.abandoned():
            self.context.stop()
            if self.alone and isinstance(answer, tuple):  # outside a batch, a prefill never looks at the flag
                raise ConnectionAbortedError
        self.answers.put(answer)


class PromptCache(server.LRUPromptCache):  # type: ignore[misc]
    def fetch_nearest_cache(self, model: Any, tokens: list[int]) -> tuple[Any, list[int]]:
        cache, rest = super().fetch_nearest_cache(model, tokens)
        if rest:
            return cache, rest
        # A prompt with nothing left to read kills the generation thread.
        cache, rest = super().fetch_nearest_cache(model, tokens[:-1])
        return cache, rest + tokens[-1:]


class Generator(server.ResponseGenerator):  # type: ignore[misc]
    def __init__(self, provider: Any, kept_bytes: int, shared_step: int) -> None:
        self.loaded = Event()
        server._make_sampler = lambda order, tokenizer: order.sampler
        server._make_logits_processors = lambda order: order.processors
        server.BatchGenerator = _batches_of(self, shared_step)
        super().__init__(provider, PromptCache(provider.cli_args.prompt_cache_size, kept_bytes))
        self._time_budget = server.TimeBudget(_TURN_SECONDS)

    def submit(self, order: Order, messages: list[Any]) -> None:
        """mlx-lm looks in the messages for images, which it serves outside a batch."""
        order.num_draft_tokens = self.cli_args.num_draft_tokens
        self.requests.put((order, server.CompletionRequest("chat", "", messages, None, None), order))

    @property
    def batch(self) -> int:
        batches = self.model_provider.is_batchable and self.cli_args.kv_bits is None
        return int(self.cli_args.decode_concurrency) if batches else 1

    def run(self, chore: Callable[[], int]) -> int:
        """Has the generation thread do it, which alone may touch the caches."""
        outcome: Future[int] = Future()
        self.requests.put((outcome, chore, None))
        return outcome.result()

    def save(self, prompt: list[int], file: Path) -> int:
        model, trie = self.model_provider.model_key, self.prompt_cache._trie
        found = trie.search(model, prompt)
        longer = found.exact or (found.longer if found.common_prefix > len(prompt) // 2 else None)
        # A cache that can't be rewound is more useful from before the reply, which a template may rewrite.
        if longer and found.shorter and not can_trim_prompt_cache(trie.get(model, longer).prompt_cache):
            longer = None
        if tokens := longer or found.shorter or []:
            save_prompt_cache(str(file), trie.get(model, tokens).prompt_cache, {"tokens": json.dumps(tokens)})
        return len(tokens)

    def restore(self, file: Path) -> int:
        cache, metadata = load_prompt_cache(str(file), return_metadata=True)
        mx.eval([layer.state for layer in cache])  # loading is lazy, and the file may go
        self.prompt_cache.insert_cache(self.model_provider.model_key, tokens := json.loads(metadata["tokens"]), cache)
        return len(tokens)

    def _next_request(self, timeout: float | None = None) -> Any:
        self.loaded.set()
        request = super()._next_request(timeout)
        if not (request and isinstance(request[0], Future)):
            return request
        try:
            request[0].set_result(request[1]())
        except Exception as error:
            request[0].set_exception(error)
        return None

    def _tokenize(self, tokenizer: Any, request: Any, order: Order) -> Any:
        """The last step whose errors cost only this request; after it they kill the generation thread."""
        if order.abandoned():
            raise ConnectionAbortedError
        tokenize = super()._tokenize
        return order.prepare(order, lambda tokenizer, request: tokenize(tokenizer, request, order))

    def _serve_single(self, request: Any, stream: Any) -> None:
        request[0].alone = True
        super()._serve_single(request, stream)


def _batches_of(generator: Generator, shared_step: int) -> type:
    class Batches(server.BatchGenerator):  # type: ignore[misc]
        def next(self) -> Any:
            """Those who are decoding get a token between slices, so smaller slices hold them up less."""
            lone_step = generator.cli_args.prefill_step_size
            self.prefill_step_size = min(shared_step, lone_step) if len(self._generation_batch) else lone_step
            return super().next()

        def remove(self, uids: list[int]) -> None:
            """What a cancelled or stopped request has read stays cached, for the client that sends it again."""
            for cache, tokens in super().remove(uids, return_prompt_caches=True).values():
                if tokens:
                    generator.prompt_cache.insert_cache(generator.model_provider.model_key, list(tokens), cache)

    return Batches
