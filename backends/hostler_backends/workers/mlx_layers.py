"""Reaches the layers and the arrays inside one of mlx-lm's KV caches, which is a list with an item for each layer."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map
from mlx_lm.models.cache import CacheList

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
