"""Neighbor queries whose k is not known in advance, since it depends on the neighbors' weights."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from skdtm._utils.arrays import Array, generate_slices

_GROWTH_FACTOR = 3
_CHUNK_ENTRIES = 1 << 20


def query_until_covered[T](
    query_neighbors: Callable[[Array, int], tuple[T, Array]],
    n_queries: int,
    initial_k: float,
    n_points: int,
    *,
    max_k: float = np.inf,
    chunk_entries: int = _CHUNK_ENTRIES,
) -> Iterator[tuple[Array, T, Array]]:
    """Repeat each query with a growing k, until its neighbors cover its mass.

    `query_neighbors(rows, k)` returns a result for the query indices `rows`, and the mask of those
    that are covered. Each call has at most `chunk_entries` neighbors in total.

    Yield `rows`, the result and the mask of each call. All the `n_points` cover any query, so each
    query is covered exactly once, unless it needs a k above `max_k`.
    """
    pending = np.arange(n_queries)
    k = initial_k
    while len(pending) and k <= max_k:
        k = min(math.ceil(k), n_points)
        is_covered = np.empty(len(pending), dtype=bool)
        for chunk in generate_slices(len(pending), chunk_entries // k):
            result, is_covered[chunk] = query_neighbors(pending[chunk], k)
            is_covered[chunk] |= k == n_points
            yield pending[chunk], result, is_covered[chunk]
        pending = pending[~is_covered]
        k *= _GROWTH_FACTOR
