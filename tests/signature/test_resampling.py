import numpy as np
import pytest
from helpers import reference
from helpers.data import make_cloud
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from scipy.stats import wasserstein_distance

from skdtm import DTMSignatureTest
from skdtm._measure.metric_space import MetricSpace
from skdtm.signature import _null_distribution
from skdtm.signature._resampling import draw_balanced_subsets


@pytest.mark.parametrize("kind", ["gaussian", "lattice"])
@pytest.mark.parametrize(("m", "q"), [(0.05, 2), (0.31, 1), (0.1, 9), (0.1, np.inf), (1, 2)])
def test_half_sample_dtm_matches_leave_one_out_reference(kind, m, q, rng):
    X = make_cloud(kind, 200, 2, rng)
    half_dtm = _null_distribution.HalfSampleDTM.build(
        X, MetricSpace(), reference.compute_dtm(X, X, m, q, leave_out=True), m, q, rng
    )
    half_mask = rng.permutation(200) < 100
    expected = reference.compute_dtm(X[half_mask], X[half_mask], m, q, leave_out=True)
    assert_allclose(
        half_dtm.compute_dtm(half_mask[None].astype(int))[0, half_mask], expected, rtol=1e-5
    )


def test_stratified_null_matches_exact_null(monkeypatch, rng):
    X = rng.normal(size=(2000, 2))
    signature = reference.compute_dtm(X, X, 0.05, leave_out=True)
    exact = _null_distribution.HalfSampleDTM.build(X, MetricSpace(), signature, 0.05, 2, rng)
    monkeypatch.setattr(_null_distribution, "_KNEIGHBORS_ENTRIES", 1)
    stratified = _null_distribution.HalfSampleDTM.build(X, MetricSpace(), signature, 0.05, 2, rng)
    assert len(stratified.neighbor_indices.T) < len(exact.neighbor_indices.T) / 2
    single_null = _null_distribution.HalfSampler([stratified]).draw_null(
        np.zeros((1, 1, 2000)), 1, 400, rng
    )[:, 0]
    joint_null = (
        _null_distribution.HalfSampler([stratified, exact])
        .draw_null(np.zeros((1, 2, 2000)), 1, 400, rng)
        .T
    )
    quantiles = np.quantile([single_null, *joint_null], [0.5, 0.9], axis=1).T
    assert_allclose(quantiles[:2], quantiles[[2, 2]], rtol=0.2)
    assert np.corrcoef(joint_null)[0, 1] > 0.8  # both masses use the same half-samples


@pytest.mark.parametrize("n_bins", [1, 4, 12, 36])
def test_quantile_means_match_repeated_values(n_bins, rng):
    values, counts = rng.normal(size=(3, 5)), rng.multinomial(12, [0.2] * 5, 3)
    repeated = np.sort([np.repeat(v, 3 * c) for v, c in zip(values, counts, strict=True)])
    expected = repeated.reshape(3, n_bins, -1).mean(axis=2)
    assert_allclose(
        _null_distribution.compute_quantile_means(values, counts, n_bins), expected, atol=1e-12
    )


@pytest.mark.parametrize(("sentinel", "q"), [(1e30, 2), (1e12, 4)])
def test_signature_test_keeps_level_with_sentinel_values(sentinel, q, rng):
    samples = rng.normal(size=(20, 2, 30, 2))
    samples[:, :, :12] = sentinel
    assert sum(DTMSignatureTest(q=q, random_state=0).fit(*pair).reject_ for pair in samples) <= 3


@pytest.mark.parametrize(
    ("n_samples", "size", "n_subsets"), [(100, 7, 40), (100, 99, 5), (100, 10, 3)]
)
def test_balanced_subsets_use_samples_equally_often(n_samples, size, n_subsets, rng):
    subsets = draw_balanced_subsets(n_samples, size, n_subsets, rng)
    assert [len(set(indices)) for indices in subsets] == [size] * n_subsets
    assert np.ptp(np.bincount(np.concatenate(subsets), minlength=n_samples)) <= 1


@pytest.mark.parametrize(("n_a", "n_b"), [(1, 7), (12, 18), (50, 49)])
def test_wasserstein_of_unequal_sizes_matches_scipy(n_a, n_b, rng):
    a, b = rng.normal(size=(2, n_a)), rng.normal(size=(2, n_b))
    expected = list(map(wasserstein_distance, a, b, strict=True))
    assert_allclose(_null_distribution.compute_wasserstein(a, b), expected)


@pytest.mark.parametrize("m", [0.01, 0.05, 0.13])
def test_rank_weights_match_random_halves(m, rng):
    is_in_half = rng.random((20_000, 40)) < 0.5
    nearer_counts = is_in_half.cumsum(axis=1) - is_in_half
    expected = (is_in_half * np.clip(m * 49 - nearer_counts, 0, 1)).mean(axis=0) / (m * 49)
    assert_allclose(_null_distribution._compute_rank_weights(40, 100, m)[1], expected, atol=0.01)


def test_noise_scale_shrinks_only_for_few_distinct_neighbors(rng):
    def compute_scale(X, m):
        return _null_distribution.compute_noise_scale(np.sort(cdist(X, X), axis=0)[1:], m)

    X = rng.random((400, 2))
    # In the plane, distance grows as sqrt(rank). A half's first neighbor has a geometric rank.
    ranks = np.arange(1, 40)
    variability_ratio = 1 - _null_distribution._MAX_EXCESS_VARIABILITY / np.sqrt(2)
    expected = variability_ratio / (np.sqrt(ranks) @ 0.5**ranks)
    assert compute_scale(X, 1 / 400) == pytest.approx(expected, rel=0.05)
    assert compute_scale(X, 0.25) == pytest.approx(1, abs=0.02)
    assert compute_scale(rng.integers(9, size=(400, 2)) + 1e-3 * X, 0.01) == 1
