"""Runs an MLX worker's requests in one pool of tokens. It takes the place of mlx-lm's `BatchGenerator`.

mlx-lm pads every request in a batch to the length of the longest, so four slots could take four whole contexts. Here
they share one, by these rules:

1. A request is admitted when its prompt fits in the pool beside the tokens of those that run.
2. Each prompt is read by itself, so that no step is spent on padding. The prompts take turns, a step each.
3. Requests decode in one batch as long as it fits in the pool with its padding. Otherwise they decode apart.
4. If replies outgrow the pool, only the oldest request goes on, and the others wait for it to end.

Under the last rule, those that wait hold less than one pool, and the oldest holds at most another. So a worker has
memory for two. Whatever the running requests leave of that holds the slots of mlx_slots.py.
"""

import copy
from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import mlx.core as mx
from mlx_lm.generate import PromptProcessingBatch
from mlx_lm.models.cache import make_prompt_cache

from .mlx_layers import Cache, counters_of, settle
from .mlx_slots import Slots, Turn, bytes_of, note_checkpoint

Batch = Any  # mlx-lm's `PromptProcessingBatch` or `GenerationBatch`.
Progress = PromptProcessingBatch.Response


@dataclass(frozen=True)
class PoolLimits:
    tokens: int
    requests: int
    step_size: int  # The most tokens in a step of prefill.
    shared_step_size: int  # The same while other requests decode, because they wait for each step.


@dataclass(eq=False)
class _Prefill:
    """A request whose prompt is being read."""

    batch: Batch  # It holds only this request.
    prompt: list[int]

    @property
    def prompt_tokens(self) -> int:
        return len(self.prompt)

    @property
    def uid(self) -> int:
        return int(self.batch.uids[0])


class TokenPool:
    """The running requests. mlx-lm's server calls all its public methods but `has_room`, and decides their form."""

    def __init__(self, model: Any, limits: PoolLimits, slots: Slots) -> None:
        self._model = model
        self._limits = limits
        self._slots = slots
        self._turns: dict[int, Turn] = {}  # By uid.
        self._prefills: deque[_Prefill] = deque()  # In the order of their turns.
        self._decoding: list[Batch] = []
        self._next_uid = 0  # So the oldest request has the lowest uid.

    def has_room(self, prompt_tokens: int) -> bool:
        uids = self._uids()
        if not uids:
            return True
        return len(uids) < self._limits.requests and self._tokens_held() + prompt_tokens <= self._limits.tokens

    def insert_segments(
        self, segments: list[list[list[int]]], caches: list[Turn], all_tokens: list[list[int]], **options: Any
    ) -> list[int]:
        """Adds one request. Each argument is a list of one. `all_tokens` are cached, and `segments` are the rest."""
        uid = self._next_uid
        self._next_uid += 1
        (turn,) = caches
        prompt = [*all_tokens[0], *chain.from_iterable(segments[0])]
        cache = turn.take_cache() or make_prompt_cache(self._model)
        batch = PromptProcessingBatch(self._model, [uid], [cache], all_tokens, self._limits.step_size, **options)
        self._turns[uid] = turn
        self._prefills.append(_Prefill(batch, prompt))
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
        taken = self.extract_cache(uids)
        turns = {uid: self._turns.pop(uid) for uid in set(uids) if uid in self._turns}
        self._prefills = deque(each for each in self._prefills if each.uid not in uids)
        for batch in self._decoding:
            staying = [index for index, uid in enumerate(batch.uids) if uid not in uids]
            if len(staying) < len(batch):
                batch.filter(staying)
        self._decoding = [batch for batch in self._decoding if batch.uids]
        settle([cache for cache, _ in taken.values()] + [batch.prompt_cache for batch in self._decoding])
        self._make_room()
        for uid, (cache, tokens) in taken.items():
            self._slots.keep(turns[uid], tokens, cache)

    def close(self) -> None:
        """The server calls this once the pool is empty, so there is nothing to free."""

    @property
    def prompt_cache_nbytes(self) -> int:
        checkpoints = [each for turn in self._turns.values() for each in turn.checkpoints.values()]
        return bytes_of(*(batch.prompt_cache for batch in self._batches()), *checkpoints)

    def _read(self, prefill: _Prefill, step_size: int) -> Any:
        """Reads the next part of a prompt. At its end, the request begins to decode."""
        uid = prefill.uid
        self._prefills.remove(prefill)
        # Its cache may be a copy of a kept one, which must be made before the step's own arrays take memory.
        settle([prefill.batch.prompt_cache])
        start = len(prefill.batch.tokens[0])
        # Reading the last token gives the reply's first, so it is the first step of decoding.
        last = prefill.prompt_tokens - 1
        if start == last:
            self._decoding.append(prefill.batch.generate([prefill.prompt[last:]]))
            return Progress(uid, (prefill.prompt_tokens, prefill.prompt_tokens), False, True)

        turn = self._turns[uid]
        end = min(start + step_size, last, *(fork for fork in turn.forks if fork > start))
        prefill.batch.prompt([prefill.prompt[start:end]])
        self._prefills.append(prefill)
        if end in turn.forks:
            note_checkpoint(turn, end, prefill.batch.extract_cache(0))
        self._make_room()
        return Progress(uid, (end, prefill.prompt_tokens), False, False)

    def _decode(self, batch: Batch) -> list[Any]:
        tokens: list[Any] = batch.next()
        # mlx-lm adds to each layer's counters at every step, but a hybrid model reads only one layer's. The others
        # would grow into chains of unevaluated nodes, until Metal refused to allocate any more buffers.
        mx.async_eval(counters_of(batch.prompt_cache))
        finished = [(token, self._turns.pop(token.uid)) for token in tokens if token.finish_reason]
        if finished:
            settle([*(token.prompt_cache for token, _ in finished), batch.prompt_cache])
            self._make_room()
        for token, turn in finished:
            self._slots.keep(turn, token.all_tokens, token.prompt_cache)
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
        self._slots.make_room(self.prompt_cache_nbytes)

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
