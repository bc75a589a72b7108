"""The fast array routines agree with their definitions."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skdtm._utils.arrays import (
    argsort_labels,
    argsort_stably,
    compute_bounding_box,
    take_matrix_rows,
)
from skdtm._utils.stats import sample_systematic
from skdtm._utils.validation import check_sample


@pytest.mark.parametrize("n_distinct", [1, 200, 70_000, 2**40])
def test_argsorts_are_stable(n_distinct, rng):
    labels = rng.integers(n_distinct, size=3000) - 1
    expected = np.argsort(labels, kind="stable")
    assert_array_equal(argsort_labels(labels), expected)
    assert_array_equal(argsort_stably(labels / 3), expected)


def test_bounding_box_of_selected_rows_ignores_nan(rng):
    X = rng.normal(size=(100_000, 3))
    X[:60_000, 1] = np.nan
    rows = np.flatnonzero(X[:, 0] < 1)
    expected = np.nanmin(X[rows], axis=0), np.nanmax(X[rows], axis=0)
    assert_array_equal(compute_bounding_box(X, rows), expected)


@pytest.mark.parametrize("size", [1, 7, 60, 99])
def test_systematic_sample_keeps_high_weights_and_total(size, rng):
    weights = rng.choice([0.1, 0.3, 7], 100, p=[0.6, 0.35, 0.05])
    indices, sample_weights = sample_systematic(weights, size)
    assert len(indices) == size
    assert_allclose(sample_weights.sum(), weights.sum())
    is_high = weights > sample_weights.min()
    assert_array_equal(sample_weights[is_high[indices]], weights[is_high])


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_finite_check_is_exact_when_the_sum_is_not_finite(dtype):
    X = np.full((9, 2), np.finfo(dtype).max)
    assert_array_equal(check_sample(X, "X"), X)
    X[0] = np.inf, -np.inf
    with pytest.raises(ValueError, match="contains infinity"):
        check_sample(X, "X")


@pytest.mark.parametrize(("order", "byte_offset"), [("C", 0), ("F", 0), ("C", 1)])
def test_taking_rows_does_not_copy_the_matrix(order, byte_offset, rng):
    X = np.ndarray((10_000, 10), buffer=bytearray(800_008), offset=byte_offset, order=order)
    X[:] = rng.random(X.shape)
    tracemalloc.start()
    selected = take_matrix_rows(X, np.array([7, 3]))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert_array_equal(selected, X[[7, 3]])
    assert peak_bytes < X.nbytes / 10
