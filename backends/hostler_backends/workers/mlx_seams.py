"""Adapts the generation thread of mlx-lm's server. Everything that touches mlx-lm's private names is in this file.

That server has two halves: an HTTP handler, which Hostler replaces, and a `ResponseGenerator`, which it keeps. The
`ResponseGenerator` has one thread, which loads the model, batches the requests and keeps the KV caches of past prompts.
It takes tuples of (response queue, request, arguments) from its queue `requests`. For each one it tokenizes the
prompt, adds it to the batch or serves it alone, and puts these on the response queue:

    a `GenerationContext`       once the request is accepted; its `stop()` cancels the request
    (tokens read, total)        after each step of the prefill
    a `Response`                for each token
    None                        at the end
    an exception                if the request has failed

mlx-lm 0.32 has no hooks, so Hostler overrides or replaces the names in `_SEAMS`:

    _tokenize                   to prepare a request with Hostler's code, while an error still fails only that request
    _make_sampler               to use the sampler that was prepared
    _make_logits_processors     to use the logits processors that were prepared
    _next_request               to hold requests back until the pool has room, and to save and restore KV caches
    _serve_single               to know which requests are served outside a batch
    BatchGenerator              to run the requests in one pool of tokens, as mlx_pool.py explains
    prompt_cache                to keep conversations in slots, with checkpoints, as mlx_slots.py explains
    speculative_generate_step   to keep a draft's guesses from the sampler, as mlx_drafts.py explains
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from queue import SimpleQueue
from threading import Event
from typing import Any

import mlx.core as mx
from mlx_lm import server
from mlx_lm.generate import generate_step
from mlx_lm.models.cache import make_prompt_cache

from .mlx_drafts import generate_with_draft, without_guesses
from .mlx_layers import Cache
from .mlx_pool import PoolLimits, TokenPool
from .mlx_sampling import LogitsProcessor
from .mlx_slots import Slots, Turn, note_checkpoint
from .model import PENALTY_WINDOW

_generate: Any = import_module("mlx_lm.generate")  # In the package, a function of the same name hides it.

_SEAMS = {
    _generate: ("speculative_generate_step",),
    server: ("_make_sampler", "_make_logits_processors", "BatchGenerator"),
    server.ResponseGenerator: ("_tokenize", "_serve_single", "_next_request"),
}

# This stands for the model on the command line. mlx-lm would load any other name, or even download it.
_LOADED_MODEL = server.ModelDescription("default_model", "default_model", None)

_BATCH_SECONDS = 0.1  # how long the thread runs its batch before it looks for new and cancelled requests


def missing_seams() -> list[str]:
    """The names in `_SEAMS` that the installed mlx-lm lacks. It can't tell whether the others have changed."""
    missing = []
    for owner, names in _SEAMS.items():
        missing += [name for name in names if not hasattr(owner, name)]
    return missing


class Submission:
    """One request to the generation thread. To mlx-lm it is both the request's arguments and its response queue.

    `prepare` runs on the generation thread in place of `_tokenize`, and must return what that returns. By then
    `turn`, `max_tokens`, `chat_template_kwargs`, `sampler` and `logits_processors` must be set.
    """

    def __init__(
        self, prepare: Callable[["Submission"], Any], is_cancelled: Callable[[], bool], top_logprobs: int
    ) -> None:
        self.prepare = prepare
        self.is_cancelled = is_cancelled
        self.responses: SimpleQueue[Any] = SimpleQueue()
        self.context: Any = None  # its `GenerationContext`, once it is accepted
        self.tokenized: Any = None  # what `prepare` returned
        self.turn = Turn()
        self.is_unbatched = False
        self.sampler: Any = None
        self.logits_processors: Any = None

        # The fields of `GenerationArguments` that mlx-lm reads, under its names.
        self.model = _LOADED_MODEL
        self.top_logprobs = top_logprobs
        self.max_tokens = 0
        self.chat_template_kwargs: Any = None
        self.num_draft_tokens = 0
        self.stop_words = ()  # reply.py looks for stop strings
        self.seed = None  # the sampler has the seed; with one here, mlx-lm would not batch the request

    def put(self, response: Any) -> None:
        """Takes a response from the generation thread, and stops the request if it has been cancelled.

        This is the place to check, because mlx-lm reads the stop flag right after it has put a response.
        """
        if isinstance(response, server.GenerationContext):
            self.context = response
        if self.context and self.is_cancelled():
            self.context.stop()
            # Outside a batch, a prefill never reads the flag, so only an exception can end it.
            if self.is_unbatched and is_prefill_progress(response):
                raise ConnectionAbortedError
        self.responses.put(response)


def is_prefill_progress(response: Any) -> bool:
    return isinstance(response, tuple)


def _after_tokens(earlier: mx.array, processor: LogitsProcessor, tokens: mx.array, logits: mx.array) -> Any:
    return processor(mx.concatenate([earlier, tokens]), logits)


@dataclass
class _CacheTask:
    """A save, a restore or an erase that waits in the queue of requests."""

    function: Callable[[], Any]
    result: Future[Any] = field(default_factory=Future)

    def run(self) -> None:
        try:
            self.result.set_result(self.function())
        except Exception as error:
            self.result.set_exception(error)


class _CacheHooks(server.LRUPromptCache):  # type: ignore[misc]
    """Stands in for mlx-lm's store of KV caches. It stays empty, and passes the two calls that matter on."""

    def __init__(self, fetch: Callable[[list[int]], Any], insert: Callable[[list[int], Cache], None]) -> None:
        super().__init__()
        self._fetch = fetch
        self._insert = insert

    def fetch_nearest_cache(self, model: Any, tokens: list[int]) -> Any:
        return self._fetch(tokens)

    def insert_cache(self, model: Any, tokens: list[int], cache: Cache, **options: Any) -> None:
        self._insert(tokens, cache)


class GenerationThread(server.ResponseGenerator):  # type: ignore[misc]
    """mlx-lm's `ResponseGenerator` with Hostler's changes. A process can have only one, since it patches mlx-lm."""

    _current: Submission  # The request that was last prepared. mlx-lm asks for its cache right afterwards.

    def __init__(self, provider: Any, limits: PoolLimits, cache_bytes: int) -> None:
        """Starts the thread, which begins by loading the model. `cache_bytes` is for all KV caches together."""
        self.loaded = Event()
        self.slots = Slots(cache_bytes)  # Other threads reach it only through `run_on_thread`.
        self._limits = limits
        self._pool: TokenPool | None = None
        self._waiting: deque[Any] = deque()  # The requests that the pool has had no room for, oldest first.
        server._make_sampler = lambda submission, tokenizer: submission.sampler
        server._make_logits_processors = lambda submission: submission.logits_processors
        server.BatchGenerator = self._new_pool
        _generate.speculative_generate_step = partial(generate_with_draft, on_progress=self._report_progress)
        super().__init__(provider, _CacheHooks(self._begin_turn, self._end_turn))
        self._time_budget = server.TimeBudget(_BATCH_SECONDS)

    # These are called from the HTTP server's threads.

    @property
    def concurrency(self) -> int:
        """How many requests it runs at once. mlx-lm can't batch some models, or any with a quantised KV cache."""
        can_batch = self.model_provider.is_batchable and self.cli_args.kv_bits is None
        return int(self.cli_args.decode_concurrency) if can_batch else 1

    def tokenize(self, tokenizer: Any, request: Any, submission: Submission) -> Any:
        """Has mlx-lm tokenize a `CompletionRequest`. One that has images needs the generation thread.

        It returns a tuple whose first item is the prompt's tokens, and whose last is the prompt's images or None.
        """
        return super()._tokenize(tokenizer, request, submission)

    def submit(self, submission: Submission, messages: list[Any]) -> None:
        """Queues a request. mlx-lm reads `messages` only to look for images, which it serves outside a batch."""
        submission.num_draft_tokens = self.cli_args.num_draft_tokens
        request = server.CompletionRequest("chat", "", messages, None, None)
        self.requests.put((submission, request, submission))

    def run_on_thread(self, function: Callable[[], Any]) -> Any:
        """Has the generation thread call a function, and waits for it. No other thread may touch the KV caches."""
        task = _CacheTask(function)
        self.requests.put(task)
        return task.result.result()

    # These run on the generation thread.

    def _new_pool(self, model: Any, **mlx_options: Any) -> TokenPool:
        self._pool = TokenPool(model, self._limits, self.slots)
        return self._pool

    def _next_request(self, timeout: float | None = None) -> Any:
        """Takes an item from the queue, and returns the oldest request if the pool has room for it, or else None."""
        self.loaded.set()  # mlx-lm first asks for a request when it has loaded the model
        item = super()._next_request(None if self._waiting else timeout)
        if isinstance(item, _CacheTask):
            item.run()
        elif item:
            self._waiting.append(item)
        while self._waiting:
            submission, request, _ = self._waiting[0]
            try:
                prompt, *_ = self._tokenize(self.model_provider.tokenizer, request, submission)
            except Exception as error:
                submission.put(error)
                self._waiting.popleft()
                continue
            has_room = self._pool is None or self._pool.has_room(len(prompt))
            return self._waiting.popleft() if has_room else None
        return None

    def _tokenize(self, tokenizer: Any, request: Any, submission: Submission) -> Any:
        """Prepares a request, once. Whatever can fail must be done here, because a later error kills the thread."""
        if submission.is_cancelled():
            raise ConnectionAbortedError
        self._current = submission
        if submission.tokenized is None:
            submission.tokenized = submission.prepare(submission)
        return submission.tokenized

    def _serve_single(self, request: Any, stream: Any) -> None:
        submission, _, _ = request
        submission.is_unbatched = True
        # Its cache grows unwatched, up to a whole context, which is half of the memory for caches.
        self.slots.make_room(self.slots.cache_bytes // 2)
        super()._serve_single(request, stream)

    def _begin_turn(self, prompt: list[int]) -> tuple[Any, list[int]]:
        """Returns the KV cache for the request that was last prepared, and the tokens that are left to read.

        For a batch, mlx-lm only hands the cache to the pool, so the pool gets the whole turn in its place.
        """
        turn = self._current.turn
        self.slots.begin(turn, prompt)
        if not self._current.is_unbatched:
            return turn, prompt[turn.cached_tokens :]
        cache = turn.take_cache()
        position = turn.cached_tokens
        # Outside a batch, mlx-lm reads a prompt without a stop. So all before the last fork is read here.
        for fork in turn.forks:
            if fork > position:
                cache = cache or make_prompt_cache(self.model_provider.model)
                self._read_alone(prompt[position:fork], cache)
                note_checkpoint(turn, fork, cache)
                position = fork
        # Here a processor is shown only the tokens that mlx-lm reads, so a penalty would depend on what was cached.
        earlier = mx.array(self._current.tokenized[0][:position][-PENALTY_WINDOW:], mx.uint32)
        processors = self._current.logits_processors
        processors[:] = [partial(_after_tokens, earlier, processor) for processor in processors]
        return cache, prompt[position:]

    def _read_alone(self, tokens: list[int], cache: Cache) -> None:
        options = self.cli_args
        steps = generate_step(
            mx.array(tokens),
            self.model_provider.model,
            max_tokens=0,
            prompt_cache=cache,
            prefill_step_size=options.prefill_step_size,
            kv_bits=options.kv_bits,
            kv_group_size=options.kv_group_size,
            quantized_kv_start=options.quantized_kv_start,
            prompt_progress_callback=self._report_progress,
        )
        next(steps, None)

    def _report_progress(self, tokens_read: int, total: int) -> None:
        self._current.put((tokens_read, total))

    def _end_turn(self, tokens: list[int], cache: Cache) -> None:
        """Keeps the cache of a request that was served outside a batch. The pool keeps those of its own requests."""
        if self._current.is_unbatched:
            if self.model_provider.draft_model:
                tokens = without_guesses(tokens, cache)
            self.slots.make_room(running_bytes=0)
            self.slots.keep(self._current.turn, tokens, cache)
