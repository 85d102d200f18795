"""Runs an MLX worker's requests in one pool of tokens. It takes the place of mlx-lm's `BatchGenerator`.

mlx-lm pads every request in a batch to the length of the longest, so four slots could take four whole contexts. Here
they share one, by these rules:

1. A request is admitted when its prompt fits in the pool beside the tokens of those that run.
2. Each prompt is read by itself, so that no step is spent on padding. The prompts take turns, a step each.
3. Requests decode in one batch as long as it fits in the pool with its padding. Otherwise they decode apart.
4. If replies outgrow the pool, only the oldest request goes on, and the others wait for it to end.

Under the last rule, those that wait hold less than one pool, and the oldest holds at most another. So a worker has
memory for two. Whatever the running requests leave of that holds the caches of past prompts.
"""

import copy
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import mlx.core as mx
from mlx_lm.generate import PromptProcessingBatch
from mlx_lm.models.cache import make_prompt_cache

from .mlx_layers import Cache, counters_of, settle

Batch = Any  # mlx-lm's `PromptProcessingBatch` or `GenerationBatch`.
Progress = PromptProcessingBatch.Response


@dataclass(frozen=True)
class PoolLimits:
    tokens: int
    requests: int
    step_size: int  # The most tokens in a step of prefill.
    shared_step_size: int  # The same while other requests decode, because they wait for each step.


class KeptCaches(Protocol):
    """The caches of past prompts, which share their memory with the running requests."""

    def keep(self, tokens: list[int], cache: Cache) -> None: ...

    def make_room(self, running_bytes: int) -> None:
        """Drops caches until the rest fit beside so many bytes of running requests."""


@dataclass(eq=False)
class _Prefill:
    """A request whose prompt is being read."""

    batch: Batch  # It holds only this request.
    segments: deque[list[int]]  # What is left to read, but for the last token. mlx-lm keeps the cache after each.
    last_token: int  # Reading it gives the reply's first token, so it is the first step of decoding.
    prompt_tokens: int

    @property
    def uid(self) -> int:
        return int(self.batch.uids[0])


class TokenPool:
    """The running requests. mlx-lm's server calls all its public methods but `has_room`, and decides their form."""

    def __init__(self, model: Any, limits: PoolLimits, kept: KeptCaches) -> None:
        self._model = model
        self._limits = limits
        self._kept = kept
        self._prefills: deque[_Prefill] = deque()  # In the order of their turns.
        self._decoding: list[Batch] = []
        self._next_uid = 0  # So the oldest request has the lowest uid.

    def has_room(self, prompt_tokens: int) -> bool:
        uids = self._uids()
        if not uids:
            return True
        return len(uids) < self._limits.requests and self._tokens_held() + prompt_tokens <= self._limits.tokens

    def insert_segments(
        self, segments: list[list[list[int]]], caches: list[Cache | None], all_tokens: list[list[int]], **options: Any
    ) -> list[int]:
        """Adds one request. Each argument is a list of one, and `all_tokens` has those that its cache holds."""
        uid = self._next_uid
        self._next_uid += 1
        unread = [segment for segment in segments[0] if segment]
        prompt_tokens = len(all_tokens[0]) + sum(map(len, unread))
        *rest, last_token = unread.pop()
        if rest:
            unread.append(rest)
        cache = caches[0] or make_prompt_cache(self._model)
        batch = PromptProcessingBatch(self._model, [uid], [cache], all_tokens, self._limits.step_size, **options)
        self._prefills.append(_Prefill(batch, deque(unread), last_token, prompt_tokens))
        return [uid]

    def next(self) -> tuple[list[Any], list[Any]]:
        """Decodes one token for each request that may, and then does one step of prefill.

        It returns the progress of prompts, and the tokens.
        """
        self._regroup()
        self._make_room()
        uids = self._uids()
        active = uids if self._tokens_held() <= self._limits.tokens else {min(uids)}

        tokens = []
        for batch in self._decoding:
            if batch.uids[0] in active:
                tokens += self._decode(batch)
        self._decoding = [batch for batch in self._decoding if batch.uids]

        # A request that waits reports too, because that is when the server learns that it has been cancelled.
        progress = [Progress(uid, (0, 0), False, False) for uid in uids - active]
        prefill = next((each for each in self._prefills if each.uid in active), None)
        if prefill:
            step_size = self._limits.shared_step_size if tokens else self._limits.step_size
            progress.append(self._read(prefill, step_size))
        return progress, tokens

    def extract_cache(self, uids: Collection[int]) -> dict[int, tuple[Cache, list[int]]]:
        """Returns the cache of each of these requests that has one, and the tokens that it holds."""
        caches = {}
        for batch in self._batches():
            for index, uid in enumerate(batch.uids):
                if uid in uids and batch.tokens[index]:
                    caches[uid] = (batch.extract_cache(index), batch.tokens[index])
        return caches

    def remove(self, uids: Collection[int]) -> None:
        """Removes cancelled or stopped requests, but keeps their caches in case a client sends one again."""
        taken = list(self.extract_cache(uids).values())
        self._prefills = deque(each for each in self._prefills if each.uid not in uids)
        for batch in self._decoding:
            staying = [index for index, uid in enumerate(batch.uids) if uid not in uids]
            if len(staying) < len(batch):
                batch.filter(staying)
        self._decoding = [batch for batch in self._decoding if batch.uids]
        settle([cache for cache, _ in taken] + [batch.prompt_cache for batch in self._decoding])
        self._make_room()
        for cache, tokens in taken:
            self._kept.keep(tokens, cache)

    def close(self) -> None:
        """The server calls this once the pool is empty, so there is nothing to free."""

    @property
    def prompt_cache_nbytes(self) -> int:
        return sum(layer.nbytes for batch in self._batches() for layer in batch.prompt_cache)

    def _read(self, prefill: _Prefill, step_size: int) -> Any:
        """Reads the next part of a prompt. At its end, the request begins to decode."""
        uid = prefill.uid
        self._prefills.remove(prefill)
        # Its cache may be a copy of a kept one, which must be made before the step's own arrays take memory.
        settle([prefill.batch.prompt_cache])
        if not prefill.segments:
            self._decoding.append(prefill.batch.generate([[prefill.last_token]]))
            return Progress(uid, (prefill.prompt_tokens, prefill.prompt_tokens), True, True)

        segment = prefill.segments.popleft()
        ends_segment = len(segment) <= step_size
        if not ends_segment:
            prefill.segments.appendleft(segment[step_size:])
        prefill.batch.prompt([segment[:step_size]])
        self._prefills.append(prefill)
        self._make_room()
        return Progress(uid, (len(prefill.batch.tokens[0]), prefill.prompt_tokens), ends_segment, False)

    def _decode(self, batch: Batch) -> list[Any]:
        tokens: list[Any] = batch.next()
        # mlx-lm adds to each layer's counters at every step, but a hybrid model reads only one layer's. The others
        # would grow into chains of unevaluated nodes, until Metal refused to allocate any more buffers.
        mx.async_eval(counters_of(batch.prompt_cache))
        finished = [token.prompt_cache for token in tokens if token.finish_reason]
        if finished:
            settle([*finished, batch.prompt_cache])
            self._make_room()
        return tokens

    def _regroup(self) -> None:
        """Splits the decoding batches if their padding overfills the pool, and joins those that then fit in it."""
        room = self._limits.tokens - sum(prefill.prompt_tokens for prefill in self._prefills)
        if sum(_padded_tokens([batch]) for batch in self._decoding) > room:
            self._decoding = [single for batch in self._decoding for single in _split(batch)]

        spare = room - sum(_padded_tokens([batch]) for batch in self._decoding)
        # Neighbours in length need the least padding.
        self._decoding.sort(key=lambda batch: max(map(len, batch.tokens)))
        for shorter, longer in pairwise(list(self._decoding)):
            padding = _padded_tokens([shorter, longer]) - _padded_tokens([shorter]) - _padded_tokens([longer])
            if padding <= spare:
                spare -= padding
                self._join(longer, shorter)

    def _join(self, batch: Batch, other: Batch) -> None:
        """Moves the other batch's requests into this one."""
        batch.extend(other)
        other.filter([])
        self._decoding.remove(other)
        self._make_room()
        settle([batch.prompt_cache])

    def _make_room(self) -> None:
        self._kept.make_room(self.prompt_cache_nbytes)

    def _batches(self) -> list[Batch]:
        return [*self._decoding, *(prefill.batch for prefill in self._prefills)]

    def _uids(self) -> set[int]:
        return {uid for batch in self._batches() for uid in batch.uids}

    def _tokens_held(self) -> int:
        """Counts the running requests' tokens, without padding. A prompt counts in full from its first step."""
        decoding = sum(len(tokens) for batch in self._decoding for tokens in batch.tokens)
        return decoding + sum(prefill.prompt_tokens for prefill in self._prefills)


def _padded_tokens(batches: Sequence[Batch]) -> int:
    """Counts the tokens that these batches' requests would take as one batch."""
    lengths = [len(tokens) for batch in batches for tokens in batch.tokens]
    return len(lengths) * max(lengths)


def _split(batch: Batch) -> list[Batch]:
    """Returns a batch for each request of this one, which is left empty."""
    if len(batch) == 1:
        return [batch]
    singles = []
    for index in range(len(batch)):
        single = copy.copy(batch)
        single.prompt_cache = copy.deepcopy(batch.prompt_cache)  # The arrays are shared until they are changed.
        single.filter([index])
        singles.append(single)
    batch.filter([])
    settle([single.prompt_cache for single in singles])
    return singles
