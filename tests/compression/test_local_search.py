"""Incremental updates for additions, removals and swaps, compared with direct solutions."""

import numpy as np
from helpers.data import rng_strategy
from hypothesis import given, settings
from numpy.testing import assert_array_equal
from scipy.spatial.distance import cdist

from skdtm._energy.kernel_sums import ProductBlock
from skdtm._energy.kernels import Kernel
from skdtm.compression._local_search import (
    CandidatePool,
    _AnnealingState,
    prune_centers,
    select_additions,
)

KERNEL = Kernel("energy", 0.5, 0.0)


def make_test_problem(rng):
    """Return points, their potentials, and a function that computes F for a set of indices.

    The dimension is high enough that no weight is negative.
    """
    points = rng.normal(size=(24, 30))
    potentials = cdist(points, points).mean(axis=1)
    gram = potentials + potentials[:, None] - cdist(points, points)
    return points, potentials, lambda indices: np.linalg.inv(gram[np.ix_(indices, indices)]).sum()


@settings(max_examples=10)
@given(rng_strategy)
def test_additions_and_removals_match_greedy_brute_force(rng):
    points, potentials, compute_f = make_test_problem(rng)
    grown, kept = [0, 1, 2], list(range(8))
    for _ in range(4):
        grown.append(max(set(range(24)) - set(grown), key=lambda i: compute_f([*grown, i])))
        kept.remove(max(kept, key=lambda i: compute_f([k for k in kept if k != i])))
    candidates = CandidatePool(points, potentials, KERNEL, ProductBlock, True)
    assert_array_equal(select_additions(candidates, np.arange(3), 4), grown[3:])
    assert_array_equal(prune_centers(candidates.take(np.arange(8)), 4), kept)


@settings(max_examples=10)
@given(rng_strategy)
def test_swap_center_selects_best_candidate(rng):
    points, potentials, compute_f = make_test_problem(rng)
    state = _AnnealingState(
        CandidatePool(points, potentials, KERNEL, ProductBlock, True), np.arange(5)
    )
    selected = list(range(5))
    for k in [*range(5)] * 2:
        others = selected[:k] + selected[k + 1 :]
        selected[k] = max(set(range(24)) - set(others), key=lambda i: compute_f([*others, i]))
        with np.errstate(all="ignore"):  # the other centers have zero residual variance
            state.swap_center(k, np.zeros(24))
        assert_array_equal(state.shortlist[state.selected], selected)
