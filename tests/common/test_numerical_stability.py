"""Inputs that cause silent numerical errors in distance computations."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import reference
from helpers.estimators import ESTIMATORS, TABULAR_CASES, compute_outputs
from helpers.mocks import ALGORITHMS, force_algorithm
from numpy import c_, r_
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import adjusted_rand_score, pairwise_distances
from sklearn.pipeline import make_pipeline

from skdtm import (
    DTMOutlierScorer,
    DTMSignatureTest,
    DTMTransformer,
    MeasureCompressor,
    OutlierFilter,
    energy_distance,
    signature_distance,
)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_dtm_is_accurate_with_large_offset(algorithm):
    with force_algorithm(algorithm):
        assert_allclose(
            DTMTransformer(m=1).fit_transform(1.7e9 + c_[[0.0, 1]]), np.sqrt(0.5), 1e-12
        )


@pytest.mark.parametrize("offset", [1.7e9 * np.eye(50)[7], 1e9 * c_[np.arange(500) % 2]])
@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_results_are_accurate_with_offset_in_high_dimension(offset, container, rng):
    X = rng.normal(size=(500, 50)) + offset
    model = DTMTransformer().fit(container(X))
    assert_allclose(model.transform(container(X))[:, 0], reference.compute_dtm(X, X, 0.05), 1e-9)
    expected_barycenters = [
        reference.compute_mass_fractions(row, np.ones(500), 0.05) @ (X - x) + x
        for row, x in zip(cdist(X[:9], X), X, strict=False)
    ]
    assert_allclose(model.barycenters(X[:9]), expected_barycenters, rtol=0, atol=1e-6)
    leave_one_out_dtm = DTMOutlierScorer(0.05).fit_transform(container(X))
    assert_allclose(
        leave_one_out_dtm[:, 0], reference.compute_dtm(X, X, 0.05, leave_out=True), 1e-9
    )
    distance = energy_distance(container(X[:250]), X[250:], squared=True)
    assert distance == pytest.approx(reference.compute_squared_energy(X[:250], X[250:]), rel=1e-4)


def test_compressor_recovers_float32_clusters_with_offset():
    X, y = make_blobs(300, 50, centers=4, random_state=0)
    X = (X + 1e4).astype(np.float32)
    model = MeasureCompressor(4, random_state=0).fit(X)
    assert_array_equal(model.predict(X), model.labels_)
    assert adjusted_rand_score(y, model.labels_) == 1


@pytest.mark.parametrize("scale", [1e-170, 1e160])
@pytest.mark.parametrize("name", [name for name in ESTIMATORS if name != "filter"])
def test_estimators_are_scale_equivariant(name, scale, rng):
    X = rng.normal(size=(80, 2))
    output_scale = 1 if name in ("default scorer", "auditor", "clustering") else scale
    assert_allclose(
        compute_outputs(name, X * scale) / output_scale,
        compute_outputs(name, X),
        rtol=1e-5,
        atol=1e-9,
    )


@pytest.mark.parametrize("scale", [1e-170, 1e160])
def test_functions_are_scale_equivariant_or_invariant(scale, rng):
    X, Y = rng.normal(size=(2, 60, 40))
    for function in (
        signature_distance,
        lambda X, Y: energy_distance(X, Y, squared=True),
        lambda X, Y: energy_distance(X, Y, kernel="rational", squared=True),
        lambda X, Y: DTMTransformer().fit(X).barycenters(Y),
        lambda X, Y: (
            DTMTransformer(q=7, metric="minkowski", metric_params={"p": 3}).fit(X).transform(Y)
        ),
        lambda X, Y: (
            MeasureCompressor(3, kernel="gaussian", random_state=0).fit(X).cluster_centers_
        ),
    ):
        assert_allclose(function(X * scale, Y * scale) / scale, function(X, Y), rtol=1e-6)
    for function in (
        lambda X: DTMTransformer(metric="cosine").fit_transform(X),
        lambda X: DTMTransformer().fit(X).gradient(X),
        lambda X: DTMSignatureTest(random_state=0).fit(X[:30], 1.02 * X[30:]).pvalue_,
        lambda X: OutlierFilter(MeasureCompressor(2, random_state=0)).fit_predict(X),
    ):
        assert_allclose(function(X * scale), function(X), rtol=1e-6)


def test_dtm_is_accurate_with_mixed_extreme_magnitudes():
    X = c_[[0, 1e-170, 3e-170, 1e160]] * [1, 0]
    assert_allclose(DTMOutlierScorer(1 / 3).fit_transform(X), c_[[1e-170, 1e-170, 2e-170, 1e160]])


def test_uint8_input_does_not_overflow():
    X, Y = np.uint8(c_[[0, 10]]), np.uint8(c_[[200, 250]])
    assert energy_distance(X, Y, squared=True) == pytest.approx(410)
    matrix = np.uint8([[0, 200, 250], [200, 0, 50], [250, 50, 0]])
    model = DTMTransformer(1, metric="precomputed")
    assert_allclose(
        model.fit_transform(matrix)[:, 0], np.sqrt(np.mean(matrix**2.0, axis=1, dtype=float)), 1e-3
    )
    assert_array_equal(model.fit_transform(matrix), model.fit_transform(matrix.astype(float)))


@pytest.mark.parametrize("n_features", [1, 4])
def test_energy_distance_is_exact_for_constant_samples(n_features):
    assert energy_distance(
        np.zeros((5, n_features)), np.full((5, n_features), 3.0), squared=True
    ) == pytest.approx(6 * n_features**0.5)


@pytest.mark.parametrize("method", ["split", "subsample"])
def test_signature_pvalue_attains_both_bounds(method, rng):
    test = DTMSignatureTest(method=method, n_resamples=99, random_state=0)
    assert test.fit(np.ones((50, 2)), np.ones((50, 2))).pvalue_ == 1
    assert test.fit(rng.random((500, 2)), 100 * rng.random((500, 2))).pvalue_ == 0.01


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_scorer_excludes_training_sample_from_its_neighbors(algorithm):
    X, scorer = c_[[0.0, 1, 3]], DTMOutlierScorer(m=0.5)
    with force_algorithm(algorithm):
        assert_allclose(scorer.fit_transform(X), c_[[1, 1, 2]])
        assert_allclose(scorer.fit(X).transform(X[::-1].copy()), c_[[2, 1, 1]])
        assert_allclose(scorer.score_samples(sparse.csr_array(X[2:])), [-2])
    assert_allclose(
        scorer.set_params(metric="precomputed").fit_transform(cdist(X, X)), c_[[1, 1, 2]]
    )


def test_precomputed_scorer_tolerates_round_off_on_diagonal(rng):
    X = rng.normal(size=(100, 30))
    scorer = DTMOutlierScorer(0.05, metric="precomputed").fit(pairwise_distances(X))
    expected = reference.compute_dtm(X, X, 0.05, leave_out=True)
    assert_allclose(scorer.transform(pairwise_distances(X.copy(), X))[:, 0], expected)


def test_cosine_dtm_is_zero_for_parallel_rows():
    actual = DTMOutlierScorer(m=0.5, metric="cosine").fit_transform([[1, 0], [5, 0], [0, 1]])
    assert_allclose(actual, c_[[0, 0, 1]])


def test_tied_scores_at_threshold_get_same_label():
    scorer = DTMOutlierScorer(m=0.25, contamination=0.1)
    assert_array_equal(scorer.fit_predict(c_[r_[[0.0] * 16, 9, 9, -9, -9]]), [1] * 16 + [-1] * 4)
    assert (scorer.set_params(contamination=0.5).fit_predict(np.eye(6)) == 1).all()


def test_duplicates_are_merged_and_have_zero_dtm():
    X, scorer = c_[np.arange(200_000) % 2.0], DTMOutlierScorer()
    assert not DTMTransformer().fit_transform(X).any()
    assert (scorer.fit_predict(X) == 1).all()
    assert len(scorer.points_) == 2
    assert not scorer.transform(X).any()


@pytest.mark.parametrize("params", [{}, {"support": "rows"}, {"kernel": "gaussian"}])
def test_compressor_warns_with_fewer_unique_rows_than_clusters(params):
    X = np.eye(4).repeat([1, 2, 3, 4], axis=0)
    with pytest.warns(ConvergenceWarning, match="distinct rows"):
        model = MeasureCompressor(8, **params).fit(X)
    assert model.cluster_centers_.shape == (8, 4)
    assert model.score(X) == 0


def test_filter_in_pipeline_labels_dropped_rows():
    model = make_pipeline(OutlierFilter(KMeans(2, random_state=0)))
    labels = model.fit_predict(c_[r_[0:1:9j, 10:11:9j, 1e3]])
    assert_allclose(np.sort(model[0].estimator_.cluster_centers_, axis=0), c_[[0.5, 10.5]])
    assert (len(labels), labels[-1]) == (19, -1)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("params", [{}, {"m": 0.01, "contamination": 0.2}])
def test_pipeline_fit_predict_matches_predict_despite_round_off(dtype, params, rng):
    X = (rng.standard_t(4, (400, 12)) + 3).astype(dtype)
    model = make_pipeline(PCA(5, svd_solver="full"), DTMOutlierScorer(**params))
    assert_array_equal(model.fit_predict(X), model.fit(X).predict(X))


def to_memmap(X, directory):
    np.save(directory / "X.npy", X)
    return np.load(directory / "X.npy", mmap_mode="r")


CONTAINERS = {
    "list": lambda X, _: X.tolist(),
    "fortran": lambda X, _: np.asfortranarray(X),
    "read-only map": to_memmap,
    "uint8": lambda X, _: X.astype(np.uint8),
    "float32": lambda X, _: X.astype(np.float32),
    "big-endian": lambda X, _: X.astype(">f8"),
    "sparse": lambda X, _: sparse.csr_matrix(X),
    "pandas": lambda X, _: pd.DataFrame(X, columns=["a", "b"]),
    "nullable": lambda X, _: pd.DataFrame(X, columns=["a", "b"]).astype(
        {"a": "Int64", "b": "Float32"}
    ),
    "polars": lambda X, _: pl.DataFrame(X, schema=["a", "b"]),
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("name", ESTIMATORS)
def test_outputs_are_independent_of_container(name, container, tmp_path, rng):
    X = rng.integers(256, size=(60, 2)).astype(float)
    actual = compute_outputs(name, CONTAINERS[container](X, tmp_path))
    if (name, container) == ("compressed", "nullable"):  # mixed dtypes select support="rows"
        make, fit, read = ESTIMATORS[name]
        expected = read(fit(make().set_params(compressor__support="rows"), X), X)
    else:
        expected = compute_outputs(name, X)
    assert_allclose(actual, expected, rtol=1e-9)


@pytest.mark.parametrize("name", [name for name in ESTIMATORS if name not in TABULAR_CASES])
def test_boolean_input_matches_float(name, rng):
    X = rng.random((60, 3)) < 0.4
    assert_allclose(compute_outputs(name, X), compute_outputs(name, X.astype(float)), rtol=1e-9)
