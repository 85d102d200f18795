"""The conversations that an MLX worker keeps between requests, one in each slot, as llama-server does.

Hostler chooses each request's slot, and saves and erases slots before the memory runs out. A request may begin from a
copy of any slot's conversation.

A model with recurrent layers or sliding windows can't be rewound, so a conversation also has checkpoints. One holds
only those layers, as they were at a place where later prompts are likely to differ.
"""

import copy
import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mlx_lm.models.cache import load_prompt_cache, save_prompt_cache

from .forks import shared_length
from .mlx_layers import Cache, can_rewind, checkpoint_of, rewound, settle

Checkpoints = dict[int, Cache]  # By the number of tokens that had been read.


@dataclass(eq=False)
class Turn:
    """One request's part in a conversation."""

    slot: int | None = None  # The requests that name none share a spare slot.
    forks: Sequence[int] = ()  # The positions in its prompt that are to have a checkpoint, in order.
    # `Slots.begin` sets the rest.
    cached_tokens: int = 0
    cache: Cache | None = None  # It holds the cached tokens, until whoever reads the prompt takes it.
    checkpoints: Checkpoints = field(default_factory=dict)

    def take_cache(self) -> Cache | None:
        cache = self.cache
        self.cache = None
        return cache


@dataclass(frozen=True)
class _Conversation:
    tokens: list[int]
    cache: Cache
    checkpoints: Checkpoints

    @property
    def nbytes(self) -> int:
        return bytes_of(self.cache, *self.checkpoints.values())

    def reusable_tokens(self, prompt: list[int]) -> int:
        # The prompt's last token is always read, because its logits are needed to sample from.
        shared = shared_length(self.tokens, prompt[:-1])
        if shared == len(self.tokens) or can_rewind(self.cache):
            return shared
        return _latest(self.checkpoints, shared)


class Slots:
    """The kept conversations. They share their memory with the running requests."""

    def __init__(self, cache_bytes: int) -> None:
        self.cache_bytes = cache_bytes
        self._conversations: dict[int | None, _Conversation] = {}  # The first is the first to be dropped.
        self._running_bytes = 0

    def begin(self, turn: Turn, prompt: list[int]) -> None:
        """Gives a turn a copy of the most that any conversation holds of its prompt, with the checkpoints in that."""
        reusable = [(each.reusable_tokens(prompt), each) for each in self._conversations.values()]
        cached_tokens, source = max(reusable, key=lambda pair: pair[0], default=(0, None))
        if source and cached_tokens:
            turn.cached_tokens = cached_tokens
            surplus = len(source.tokens) - cached_tokens
            turn.cache = rewound(copy.deepcopy(source.cache), surplus, source.checkpoints.get(cached_tokens))
            positions = {_latest(source.checkpoints, fork) for fork in turn.forks if fork <= cached_tokens}
            turn.checkpoints = {position: source.checkpoints[position] for position in positions if position}
        if turn.slot in self._conversations:
            # This one is about to be replaced. It stays while there is room, in case the request is sent again.
            self._conversations = {turn.slot: self._conversations[turn.slot], **self._conversations}

    def keep(self, turn: Turn, tokens: list[int], cache: Cache) -> None:
        """Puts what a request has left in its slot. Room is made for it at the cost of the others."""
        self.erase(turn.slot)
        conversation = _Conversation(list(tokens), cache, turn.checkpoints)
        self._drop_down_to(self.cache_bytes - self._running_bytes - conversation.nbytes)
        self._conversations[turn.slot] = conversation

    def make_room(self, running_bytes: int) -> None:
        """Drops conversations until the rest fit beside so many bytes of running requests."""
        self._running_bytes = running_bytes
        self._drop_down_to(self.cache_bytes - running_bytes)

    def erase(self, slot: int | None) -> None:
        self._conversations.pop(slot, None)

    def save(self, slot: int, file: Path) -> int:
        """Writes a slot's conversation to a file, and returns its count of tokens: 0 if the slot is empty."""
        conversation = self._conversations.get(slot)
        if conversation is None:
            return 0
        # mlx-lm saves any list of layers, so the checkpoints' layers follow the cache's own.
        layers = [*conversation.cache, *(layer for each in conversation.checkpoints.values() for layer in each)]
        contents = {
            "tokens": conversation.tokens,
            "layers": len(conversation.cache),
            "checkpoints": [(position, len(each)) for position, each in conversation.checkpoints.items()],
        }
        save_prompt_cache(str(file), layers, {"contents": json.dumps(contents)})
        return len(conversation.tokens)

    def restore(self, slot: int, file: Path) -> int:
        """Fills a slot from a file that `save` wrote, and returns its count of tokens."""
        layers, metadata = load_prompt_cache(str(file), return_metadata=True)
        contents = json.loads(metadata["contents"])
        turn = Turn(slot)
        start = contents["layers"]
        for position, count in contents["checkpoints"]:
            turn.checkpoints[position] = layers[start : start + count]
            start += count
        # MLX loads lazily, so the room is made before the memory is taken.
        self.keep(turn, contents["tokens"], layers[: contents["layers"]])
        try:
            settle([layers])
        except Exception:
            self.erase(slot)
            raise
        return len(contents["tokens"])

    def _drop_down_to(self, most_bytes: int) -> None:
        while self._conversations and sum(each.nbytes for each in self._conversations.values()) > most_bytes:
            self.erase(next(iter(self._conversations)))


def note_checkpoint(turn: Turn, position: int, cache: Cache) -> None:
    """Gives a turn a checkpoint of its cache, which holds so many tokens."""
    turn.checkpoints[position] = checkpoint_of(cache)


def bytes_of(*caches: Cache) -> int:
    return sum(layer.nbytes for cache in caches for layer in cache)


def _latest(checkpoints: Checkpoints, limit: int) -> int:
    """Returns the position of the last checkpoint up to a limit, or 0 if there is none."""
    return max((position for position in checkpoints if position <= limit), default=0)
