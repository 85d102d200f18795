"""Reaches the layers and the arrays inside one of mlx-lm's KV caches, which is a list with an item for each layer."""

import copy
from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models.cache import CacheList, KVCache, QuantizedKVCache, RotatingKVCache

Cache = list[Any]


def layers_of(cache: Sequence[Any]) -> list[Any]:
    """Lists a cache's layers. One that keeps several things, such as keys and a recurrent state, counts as several."""
    layers = []
    for layer in cache:
        layers += layers_of(layer.caches) if isinstance(layer, CacheList) else [layer]
    return layers


def arrays_in(tree: Any) -> list[mx.array]:
    return [leaf for _, leaf in tree_flatten(tree) if isinstance(leaf, mx.array)]


def counters_of(cache: Cache) -> list[mx.array]:
    """Lists the arrays in which a batch's cache keeps one number for each request, such as its offset or padding."""
    return [array for layer in layers_of(cache) for array in arrays_in(layer.state) if array.ndim == 1]


def needs_checkpoints(cache: Cache) -> bool:
    return not all(map(_keeps_every_token, layers_of(cache)))


def can_rewind(cache: Cache) -> bool:
    """Says whether a cache can be cut back to any token. A sliding window can, until it is full."""
    others = [layer for layer in layers_of(cache) if not _keeps_every_token(layer)]
    return all(isinstance(layer, RotatingKVCache) and layer.is_trimmable() for layer in others)


def checkpoint_of(cache: Cache) -> Cache:
    """Returns a copy of the layers that can't be rewound."""
    checkpoint = []
    for layer in layers_of(cache):
        if isinstance(layer, RotatingKVCache) and not layer.keep:
            # After a step of prefill it holds that whole step. A batch of it holds only the window.
            checkpoint.append(layer.merge([layer]).extract(0))
        elif not _keeps_every_token(layer):
            checkpoint.append(copy.deepcopy(layer))
    settle([checkpoint])
    return checkpoint


def rewound(cache: Cache, tokens: int, checkpoint: Cache | None) -> Cache:
    """Takes the last tokens out of a cache, and returns it. Unless `can_rewind`, it needs that place's checkpoint."""
    earlier_layers = iter(copy.deepcopy(checkpoint or []))
    for layer in layers_of(cache):
        if checkpoint and not _keeps_every_token(layer):
            layer.state = next(earlier_layers).state
        elif tokens:
            layer.trim(tokens)
    return cache


def _keeps_every_token(layer: Any) -> bool:
    return isinstance(layer, KVCache | QuantizedKVCache)


def settle(caches: Sequence[Cache]) -> None:
    """Makes the copies that MLX has put off, for caches that were just joined, split or cut from one another.

    It goes layer by layer, so that one layer's old arrays are freed before the next is copied. A slice is copied too,
    because it would keep alive all of the array that it was cut from.
    """
    for same_layer in zip(*(layers_of(cache) for cache in caches if cache), strict=True):
        for layer in same_layer:
            layer.state = tree_map(_own_copy, layer.state)
        mx.eval([layer.state for layer in same_layer])


def _own_copy(value: Any) -> Any:
    # MLX copies nothing for an array that already fills its buffer.
    return mx.contiguous(value) if isinstance(value, mx.array) else value
