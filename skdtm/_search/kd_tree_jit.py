"""A compiled k-d tree. Each node bisects the longest side of its points' bounding box.

Every four levels are then collapsed into one *wide node*, so that a query computes its distances to
the boxes of up to 16 children in one vectorized step.

Queries arrive in tree order, so the radius of one is a good estimate for the next. A query gathers
the points within the estimated radius and ranks them by counting, which vectorizes and is
branchless. With too few points it retries with a larger radius; with too many it keeps the nearest
and continues. Points are ranked by the keys of `reduction.select_k_smallest`, so that all
algorithms break ties identically.

As in scikit-learn, `rdist` is the reduced distance: the squared distance for the Euclidean norm,
and the distance otherwise. Radii are reduced distances too.
"""

from typing import Any, NamedTuple

import numpy as np

from skdtm._search.simd_jit import (
    BLOCK_SIZE,
    argsort_keys,
    compute_block_mask,
    find_lowest_set_bit,
    store_block_rdists,
    store_box_rdists,
)
from skdtm._utils.arrays import Array, generate_row_chunks
from skdtm._utils.jit import jit_inline, jit_kernel
from skdtm._utils.parallel import map_chunks, run_chunks

_LEAF_SIZE = 64  # one bit per point fits in a 64-bit word
# Above this, radii vary so much between queries that starting from an infinite one is faster.
_MAX_ESTIMATE_FEATURES = 6
_MIN_SUBTREE_SIZE = 1 << 15  # a node of up to this many points is split by one thread

# Column indices of the binary tree's `nodes`, and of the wide tree's `children`.
_START = 0
_STOP = 1
_CHILD = 2  # 0 for a leaf; else the first of two adjacent nodes, or the wide node

# Indices along the last axis of `boxes`.
_LOW = 0
_HIGH = 1


class KDTreeBuffers(NamedTuple):
    """Work arrays for one query. Allocating them in Python shortens compilation."""

    positions: Array  # the indices of the gathered points, in tree order
    rdists: Array
    keys: Array
    sort_order: Array  # the argsort of `keys`
    block_rdists: Array  # to the points of one leaf, or to the children of one wide node
    stack: Array  # the children left to visit
    stack_rdists: Array  # to their boxes

    @classmethod
    def allocate(cls, k: int, n_children: int) -> KDTreeBuffers:
        size = 2 * (k + _LEAF_SIZE) + BLOCK_SIZE
        return cls(
            positions=np.empty(size, np.int64),
            rdists=np.empty(size),
            keys=np.empty(size, np.int64),
            sort_order=np.empty(size, np.int64),
            block_rdists=np.empty(_LEAF_SIZE),
            stack=np.empty(n_children, np.uint64),
            stack_rdists=np.empty(n_children),
        )


@jit_kernel
def split_nodes(
    columns: Array, order: Array, max_size: int, nodes: Array, boxes: Array, node: int, n_nodes: int
) -> tuple[int, int]:
    """Split the nodes of over `max_size` points from index `node` on, while `nodes` has capacity.

    Return the index of the next node to process, and the new `n_nodes`.
    """
    while node < n_nodes and n_nodes + 2 <= len(nodes):
        start = nodes[node, _START]
        stop = nodes[node, _STOP]

        # Compute the bounding box and its longest side.
        axis = 0
        max_extent = 0.0
        for j in range(len(columns)):
            low = np.inf
            high = -np.inf
            for i in range(start, stop):
                low = min(low, columns[j, i])
                high = max(high, columns[j, i])
            boxes[node, j, _LOW] = low
            boxes[node, j, _HIGH] = high
            if high - low > max_extent:
                axis = j
                max_extent = high - low

        if stop - start > max_size:
            # Partition the points by `split_value`. Swapping every point avoids a branch.
            split_value = boxes[node, axis, _LOW] + max_extent / 2
            middle = start
            for i in range(start, stop):
                is_below = columns[axis, i] < split_value
                order[i], order[middle] = order[middle], order[i]
                for j in range(len(columns)):
                    columns[j, i], columns[j, middle] = columns[j, middle], columns[j, i]
                middle += np.uint64(is_below)
            if middle == start:  # the points are equal up to round-off
                middle = (start + stop) >> np.uint64(1)

            nodes[node, _CHILD] = n_nodes
            nodes[n_nodes, _START] = start
            nodes[n_nodes, _STOP] = middle
            nodes[n_nodes + 1, _START] = middle
            nodes[n_nodes + 1, _STOP] = stop
            n_nodes += 2
        node += 1
    return node, n_nodes


def _split_range(
    columns: Array, order: Array, start: int, stop: int, max_size: int
) -> tuple[Array, Array]:
    """Return the nodes and boxes of a binary tree on a range of the points, which it permutes."""
    nodes = np.array([[start, stop, 0]], np.uint64)
    boxes = np.empty((1, len(columns), 2))
    n_processed = 0
    n_nodes = 1
    while n_processed < n_nodes:  # unbalanced splits can exceed the allocated capacity
        n_extra_nodes = 4 * (stop - start) // max_size + len(nodes) + 1
        nodes = np.concatenate([nodes, np.zeros((n_extra_nodes, 3), np.uint64)])
        boxes = np.concatenate([boxes, np.empty((n_extra_nodes, *boxes.shape[1:]))])
        n_processed, n_nodes = split_nodes(
            columns, order, max_size, nodes, boxes, n_processed, n_nodes
        )
    return nodes[:n_nodes].astype(np.intp), boxes[:n_nodes].copy()


def _build_binary_tree(columns: Array, order: Array) -> tuple[Array, Array]:
    """Return the nodes and their boxes, followed by an empty leaf. Subtrees build in parallel."""
    max_subtree_size = max(len(order) // 4, _MIN_SUBTREE_SIZE)
    top_nodes, top_boxes = _split_range(columns, order, 0, len(order), max_subtree_size)
    roots = np.flatnonzero(top_nodes[:, _CHILD] == 0)
    subtrees = map_chunks(
        lambda node: _split_range(columns, order, node[_START], node[_STOP], _LEAF_SIZE),
        top_nodes[roots],
    )
    all_nodes = [top_nodes]
    all_boxes = [top_boxes]
    n_nodes = len(top_nodes)
    for root, (nodes, boxes) in zip(roots, subtrees, strict=True):
        nodes[nodes[:, _CHILD] > 0, _CHILD] += n_nodes
        top_nodes[root] = nodes[0]
        all_nodes.append(nodes)
        all_boxes.append(boxes)
        n_nodes += len(nodes)
    all_nodes.append(np.zeros((1, 3), np.intp))
    all_boxes.append(np.full((1, len(columns), 2), np.nan))
    return np.concatenate(all_nodes), np.concatenate(all_boxes)


def _collapse_levels(nodes: Array, boxes: Array) -> tuple[Array, Array]:
    """Return the wide tree: `BLOCK_SIZE` rows of `children` for each wide node, and their boxes.

    The last of `nodes` is an empty leaf, which fills the unused rows.
    """
    first_children = nodes[:, _CHILD]
    roots = np.zeros(1, np.intp)
    levels = []
    while len(roots):
        descendants = roots[:, None]
        while descendants.shape[1] < BLOCK_SIZE:
            left = first_children[descendants]
            right = np.where(left > 0, left + 1, -1)
            descendants = np.hstack([np.where(left > 0, left, descendants), right])
        levels.append(descendants)
        roots = descendants[first_children[descendants] > 0]

    # The wide nodes are numbered in the order in which they occur as children.
    descendants = np.vstack(levels)
    children = nodes[descendants.ravel()]
    is_inner = children[:, _CHILD] > 0
    children[is_inner, _CHILD] = np.arange(1, len(descendants))
    wide_boxes = np.empty((len(descendants), *boxes.shape[1:], BLOCK_SIZE))
    for slot in range(BLOCK_SIZE):
        wide_boxes[..., slot] = boxes[descendants[:, slot]]
    return children, wide_boxes


def build_tree(points: Array) -> tuple[Array, Array, Array, Array]:
    """Return the tree order of `points`, their columns in that order, and the wide tree."""
    n_points, n_features = points.shape
    order = np.arange(n_points)
    columns = np.zeros((n_features, n_points + BLOCK_SIZE))
    run_chunks(
        lambda rows: np.copyto(columns[:, rows], points[rows].T),
        generate_row_chunks(n_points, n_features),
    )
    return order, columns, *_collapse_levels(*_build_binary_tree(columns, order))


@jit_inline
def _push_children(
    node: int, block_rdists: Array, search_radius: float, stack: Array, stack_rdists: Array,
    stack_size: int,
) -> int:  # fmt: skip
    """Push the children of `node` within `search_radius`, nearest last. Return the stack's size."""
    first_position = stack_size
    in_range_mask = compute_block_mask(block_rdists, 0, search_radius)
    while in_range_mask:
        offset = find_lowest_set_bit(in_range_mask)
        rdist = block_rdists[np.uint64(offset)]
        position = stack_size
        while position > first_position and stack_rdists[position - 1] < rdist:
            stack[position] = stack[position - 1]
            stack_rdists[position] = stack_rdists[position - 1]
            position -= 1
        stack[position] = node * BLOCK_SIZE + offset
        stack_rdists[position] = rdist
        stack_size += 1
        in_range_mask &= in_range_mask - 1  # clear the lowest set bit
    return stack_size


@jit_inline
def _gather_leaf(
    queries: Array, row: int, columns: Array, start: Any, size: Any, norm: float,
    search_radius: float, leaf_rdists: Array, positions: Array, rdists: Array, count: int,
) -> int:  # fmt: skip
    """Append the leaf's points within `search_radius`, and return the updated `count`."""
    # Set one bit per point in range, so that the other points cost no branch.
    in_range_mask: Any = 0
    for offset in range(0, size, BLOCK_SIZE):
        store_block_rdists(queries, row, columns, start + offset, norm, leaf_rdists, offset)
        in_range_mask |= compute_block_mask(leaf_rdists, offset, search_radius) << offset
    in_range_mask &= (2 << (size - 1)) - 1  # mask out the padding
    while in_range_mask:
        offset = find_lowest_set_bit(in_range_mask)
        rdists[np.uint64(count)] = leaf_rdists[np.uint64(offset)]
        positions[np.uint64(count)] = start + offset
        count += 1
        in_range_mask &= in_range_mask - 1  # clear the lowest set bit
    return count


@jit_kernel
def query_kneighbors(
    order: Array, columns: Array, children: Array, boxes: Array, queries: Array, norm: float,
    key_offset: int, key_mask: int, neighbor_rdists: Array, indices: Array, buffers: Any,
) -> None:  # fmt: skip
    """Fill `neighbor_rdists` and `indices` with the nearest neighbors of each query."""
    positions, rdists, keys, sort_order, block_rdists, stack, stack_rdists = buffers
    k = neighbor_rdists.shape[1]
    degree = 2 if norm == 2 else 1
    # Increases the expected point count by 2.5 standard errors.
    growth_factor = (1 + 2.5 / k**0.5) ** (degree / len(columns))
    tie_factor = 1 + key_mask * 2.0**-51  # reduced distances within this factor can tie

    radius_estimate = np.inf
    n_failures = 0
    row = 0
    while row < len(queries):
        search_radius = np.inf
        if n_failures < 2 and len(columns) <= _MAX_ESTIMATE_FEATURES:
            search_radius = radius_estimate * growth_factor ** (n_failures + 1)

        count = 0
        stack_size = 0
        node = 0  # the wide node to expand, or -1
        while node >= 0 or stack_size:
            if node >= 0:
                store_box_rdists(queries, row, boxes, node, norm, block_rdists)
                stack_size = _push_children(
                    node, block_rdists, search_radius, stack, stack_rdists, stack_size
                )
                node = -1
            if stack_size:
                stack_size -= 1
                child = stack[stack_size]
                if stack_rdists[stack_size] <= search_radius:
                    if children[child, _CHILD]:
                        node = children[child, _CHILD]
                        continue
                    start = children[child, _START]
                    count = _gather_leaf(
                        queries, row, columns, start, children[child, _STOP] - start, norm,
                        search_radius, block_rdists, positions, rdists, count,
                    )  # fmt: skip

            # Rank the points at the end, or earlier to shrink the radius and free buffer space.
            must_rank = stack_size == 0 or count > 2 * k or search_radius == np.inf
            if count < k or not must_rank:
                continue
            for i in range(count):
                bits = np.float64(rdists[i]).view(np.int64) + key_offset
                keys[i] = (bits & ~key_mask) | order[np.uint64(positions[i])]
            argsort_keys(keys, count, sort_order)
            for i in range(k):
                selected = np.uint64(sort_order[i])
                neighbor_rdists[row, i] = rdists[selected]
                indices[row, i] = keys[selected] & key_mask
                sort_order[i] = positions[selected]

            # Continue the search with only those k points.
            if stack_size:
                for i in range(k):
                    rdists[i] = neighbor_rdists[row, i]
                    positions[i] = sort_order[i]
            count = k
            search_radius = neighbor_rdists[row, k - 1] * tie_factor

        if count < k:
            n_failures += 1
        else:
            radius_estimate = min(2 * search_radius, (radius_estimate + search_radius) / 2)
            n_failures = 0
            row += 1
