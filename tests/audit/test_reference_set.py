"""Neighbor selection and the DTM, against their definitions."""

import numpy as np
import pytest
from helpers import reference
from numpy.testing import assert_allclose

from skdtm.audit._reference_set import ReferenceSet, _compute_dtm


def test_compute_dtm_matches_reference(rng):
    values, neighbor_values = rng.normal(size=6), np.float32(rng.normal(size=(6, 20)))
    expected = [
        reference.compute_dtm(row[:, None], np.c_[value], 0.3)[0]
        for value, row in zip(values, neighbor_values.astype(float), strict=True)
    ]
    assert_allclose(_compute_dtm(values, neighbor_values, 0.3)[0], expected, rtol=1e-5)


def test_neighbors_are_nearest_in_other_columns(rng):
    codes = np.float32(np.c_[rng.normal(size=(60, 3)).clip(-2, 2), rng.integers(3, size=60)])
    reference_set = ReferenceSet.fit(codes, np.ones(60), [3])
    neighbors = reference_set.compute_statistics(
        codes, reference_set.find_candidates(codes)
    ).neighbors
    contributions = (codes[:, None] - codes) ** 2
    contributions[..., 3] = 0.98 * (contributions[..., 3] > 0)
    for column in range(4):
        squared_distances = np.delete(contributions, column, axis=2).sum(axis=2) + 1e9 * np.eye(60)
        neighbor_distances = np.take_along_axis(squared_distances, neighbors[:, column], axis=1)
        assert_allclose(neighbor_distances, np.sort(squared_distances)[:, :20], atol=1e-3)


@pytest.mark.parametrize("is_new", [False, True])
def test_mask_cells_excludes_only_the_self_match(is_new, rng):
    codes = rng.uniform(-2, 2, (60, 5)).astype(np.float32)
    reference_set = ReferenceSet.fit(codes[:40], np.ones(40), [])
    rows = codes[40:] if is_new else codes[:20]
    candidates = reference_set.find_candidates(rows)
    for column in range(3):
        rows, candidates = reference_set.mask_cells(np.full(20, column), rows, candidates)
        excluded = candidates.rows[candidates.squared_distances > 1e20]
        assert excluded.tolist() == ([] if is_new else list(range(20)))
