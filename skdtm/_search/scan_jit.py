"""The compiled kernel of `scan`.

A query's distances to all points become the keys of `reduction.select_k_smallest`. The keys are
split into interleaved *lanes*. The k-th smallest of the lanes' minima is at least the k-th smallest
key, and with 1.5 k lanes about 1.6 k keys are within that bound. Only those are ranked.
"""

from typing import Any, NamedTuple

import numpy as np

from skdtm._search.simd_jit import (
    BLOCK_SIZE,
    MAX_KEY,
    argsort_keys,
    compute_block_mask,
    find_lowest_set_bit,
    store_block_minima,
    store_block_rdists,
)
from skdtm._utils.arrays import Array
from skdtm._utils.jit import jit_inline, jit_kernel

_WORD_SIZE = 64


def _count_lanes(k: int) -> int:
    return -(-3 * k // (2 * BLOCK_SIZE)) * BLOCK_SIZE


def pad_columns(points: Array, k: int) -> Array:
    """Return `points.T`, padded with infinitely distant points so that all lanes are as long."""
    n_points, n_features = points.shape
    columns = np.full((n_features, n_points + -n_points % _count_lanes(k)), np.inf)
    columns[:, :n_points] = points.T
    return columns


class ScanBuffers(NamedTuple):
    """Work arrays for one query."""

    rdists: Array
    keys: Array
    selected_keys: Array  # the lanes' minima, then the keys within the bound
    sort_order: Array  # the argsort of `selected_keys`
    n_lanes: int

    @classmethod
    def allocate(cls, n_points: int, k: int) -> ScanBuffers:
        keys, selected_keys, sort_order = np.full((3, n_points + _WORD_SIZE), MAX_KEY)
        return cls(np.empty(n_points), keys, selected_keys, sort_order, _count_lanes(k))


@jit_inline
def _gather_keys(keys: Array, n_keys: int, max_key: int, selected_keys: Array) -> int:
    """Copy the `keys` up to `max_key` into `selected_keys`, and return their number."""
    count = 0
    for start in range(0, n_keys, _WORD_SIZE):
        mask = 0
        for offset in range(0, _WORD_SIZE, BLOCK_SIZE):
            mask |= compute_block_mask(keys, start + offset, max_key) << offset
        while mask:
            selected_keys[np.uint64(count)] = keys[np.uint64(start + find_lowest_set_bit(mask))]
            count += 1
            mask &= mask - 1  # clear the lowest set bit
    return count


@jit_kernel
def scan_points(
    columns: Array, queries: Array, self_positions: Array, norm: float, key_offset: int,
    key_mask: int, neighbor_rdists: Array, positions: Array, buffers: Any,
) -> None:  # fmt: skip
    """Fill `neighbor_rdists` and `positions` with the nearest neighbors of each query.

    A query skips the point at its entry of `self_positions`, unless that is -1.
    """
    rdists, keys, selected_keys, sort_order, n_lanes = buffers
    n_points = columns.shape[1]
    k = positions.shape[1]
    for row in range(len(queries)):
        for start in range(0, n_points, BLOCK_SIZE):
            store_block_rdists(queries, row, columns, start, norm, rdists, start)
        if self_positions[row] >= 0:
            rdists[self_positions[row]] = np.inf
        for i in range(n_points):
            keys[i] = (np.float64(rdists[i]).view(np.int64) + key_offset) & ~key_mask | i

        for start in range(0, n_lanes, BLOCK_SIZE):
            store_block_minima(keys, start, n_points, n_lanes, selected_keys)
        argsort_keys(selected_keys, n_lanes, sort_order)
        max_key = selected_keys[sort_order[k - 1]]

        count = _gather_keys(keys, n_points, max_key, selected_keys)
        argsort_keys(selected_keys, count, sort_order)
        for rank in range(k):
            position = selected_keys[np.uint64(sort_order[rank])] & key_mask
            positions[row, rank] = position
            neighbor_rdists[row, rank] = rdists[np.uint64(position)]
