"""mlx-lm's generation thread, bent to our needs. Everything that touches its private names is in this file."""

from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from threading import Event
from typing import Any

from mlx_lm import server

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
    def __init__(self, provider: Any, kept_bytes: int) -> None:
        self.loaded = Event()
        server._make_sampler = lambda order, tokenizer: order.sampler
        server._make_logits_processors = lambda order: order.processors
        server.BatchGenerator = _batches_of(self)
        super().__init__(provider, PromptCache(provider.cli_args.prompt_cache_size, kept_bytes))
        self._time_budget = server.TimeBudget(_TURN_SECONDS)

    def submit(self, order: Order, messages: list[Any]) -> None:
        """mlx-lm looks in the messages for images, which it serves outside a batch."""
        order.num_draft_tokens = self.cli_args.num_draft_tokens
        self.requests.put((order, server.CompletionRequest("chat", "", messages, None, None), order))

    def _next_request(self, timeout: float | None = None) -> Any:
        self.loaded.set()
        return super()._next_request(timeout)

    def _tokenize(self, tokenizer: Any, request: Any, order: Order) -> Any:
        """The last step whose errors cost only this request; after it they kill the generation thread."""
        if order.abandoned():
            raise ConnectionAbortedError
        tokenize = super()._tokenize
        return order.prepare(order, lambda tokenizer, request: tokenize(tokenizer, request, order))

    def _serve_single(self, request: Any, stream: Any) -> None:
        request[0].alone = True
        super()._serve_single(request, stream)


def _batches_of(generator: Generator) -> type:
    class Batches(server.BatchGenerator):  # type: ignore[misc]
        def remove(self, uids: list[int]) -> None:
            """What a cancelled or stopped request has read stays cached, for the client that sends it again."""
            for cache, tokens in super().remove(uids, return_prompt_caches=True).values():
                if tokens:
                    generator.prompt_cache.insert_cache(generator.model_provider.model_key, list(tokens), cache)

    return Batches
