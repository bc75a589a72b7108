import numpy as np
import pytest
from helpers import reference
from helpers.data import apply_random_isometry
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from scipy.stats import binom, wasserstein_distance

from skdtm import DTMSignatureTest, signature_distance
from skdtm.datasets import make_circle, make_spiral

METHODS = ["split", "subsample"]
MASSES = [0.01, 0.05, 0.25]
DISTRIBUTIONS = {
    "spiral": lambda n, rng: make_spiral(n, random_state=rng.integers(2**31)),
    "gaussian": lambda n, rng: rng.normal(size=(n, 10)),
    "lattice": lambda n, rng: rng.integers(5, size=(n, 2)),
    "heavy tails": lambda n, rng: rng.standard_t(3, (n, 2)),
    "distant cluster": lambda n, rng: rng.normal(size=(n, 2)) + 50 * (rng.random((n, 1)) < 0.05),
}


def run_test(X, Y, **params):
    return DTMSignatureTest(**{"n_resamples": 99, "random_state": 0} | params).fit(X, Y)


@pytest.mark.parametrize(
    ("distribution", "params"),
    [
        *((distribution, {}) for distribution in DISTRIBUTIONS),
        ("gaussian", {"m": MASSES}),
        ("spiral", {"method": "subsample"}),
        ("spiral", {"method": "subsample", "m": MASSES}),
    ],
)
def test_rejection_rate_does_not_exceed_alpha(distribution, params, rng):
    pairs = (
        (
            DISTRIBUTIONS[distribution](200, rng),
            apply_random_isometry(DISTRIBUTIONS[distribution](300, rng), rng),
        )
        for _ in range(100)
    )
    tests = (
        run_test(*pair, n_resamples=19, random_state=i, **params) for i, pair in enumerate(pairs)
    )
    assert sum(test.reject_ for test in tests) <= binom.ppf(0.99, 100, 0.05)


@pytest.mark.parametrize("m", [0.05, MASSES])
@pytest.mark.parametrize("distribution", ["sentinel", "cauchy"])
def test_level_holds_for_small_batch_against_reference_with_outliers(distribution, m, rng):
    def compute_pvalue(seed):
        rows = (rng.standard_cauchy if distribution == "cauchy" else rng.normal)(size=(1230, 2))
        rows[-1, 0] = -999
        return run_test(rows[30:], rows[:30], m=m, n_resamples=59, random_state=seed).pvalue_

    pvalues = np.array([compute_pvalue(seed) for seed in range(60)])
    low, high = binom.interval(0.998, 60, 0.2)
    assert low <= np.sum(pvalues <= 0.2) <= high


def test_change_is_detected_despite_sentinel_in_reference(rng):
    X, Y = rng.normal(size=(5000, 2)), 2 * rng.normal(size=(100, 2))
    X[0, 0] = -999
    assert run_test(X, Y, n_resamples=399).reject_


@pytest.mark.parametrize(
    ("method", "v", "min_rejections"), [("split", 12, 9), ("subsample", 30, 8)]
)
def test_different_spirals_are_rejected(method, v, min_rejections):
    pairs = (
        [make_spiral(2000, frequency, random_state=frequency + 100 * i) for frequency in (10, v)]
        for i in range(10)
    )
    assert (
        sum(run_test(*pair, method=method, random_state=i).reject_ for i, pair in enumerate(pairs))
        >= min_rejections
    )


def test_statistic_is_w1_between_leave_one_out_signatures(rng):
    X, Y = rng.normal(size=(80, 2)), rng.normal(size=(80, 3))
    signatures = [reference.compute_dtm(Z, Z, 0.05, leave_out=True) for Z in (X, Y)]
    test = run_test(X, Y)
    assert_allclose(test.signatures_, signatures)
    assert test.statistic_ == pytest.approx(wasserstein_distance(*signatures))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("scale", [1, 1.3, 3])
@pytest.mark.parametrize("m", [0.05, MASSES])
def test_fitted_attributes_are_consistent(method, scale, m, rng):
    test = run_test(rng.normal(size=(300, 1)), scale * rng.normal(size=200), method=method, m=m)
    assert test.null_distribution_.shape == (99,)
    assert test.pvalue_ == (1 + np.sum(test.null_distribution_ >= test.statistic_)) / 100
    assert test.reject_ == (test.pvalue_ <= 0.05) == (test.statistic_ > test.critical_value_)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("metric", ["euclidean", "cityblock", "cosine", "canberra"])
def test_precomputed_distances_match_coordinates(method, metric, rng):
    X, Y = rng.normal(size=(90, 3)), rng.normal(size=(120, 4))
    from_coordinates = run_test(X, Y, method=method, metric=metric)
    from_distances = run_test(
        cdist(X, X, metric), cdist(Y, Y, metric), method=method, metric="precomputed"
    )
    assert from_distances.statistic_ == pytest.approx(from_coordinates.statistic_)
    assert_allclose(
        from_distances.null_distribution_, from_coordinates.null_distribution_, rtol=1e-4
    )


def test_pvalue_varies_across_seeds_within_monte_carlo_error(rng):
    X, Y = rng.normal(size=(5000, 3)), rng.normal(size=(150, 3))
    Y *= 1.05 / Y.std()
    pvalues = [run_test(X, Y, n_resamples=399, random_state=seed).pvalue_ for seed in range(6)]
    p = np.mean(pvalues)
    assert 0.02 < p < 0.8  # the range in which the p-value is sensitive to the seed
    assert np.std(pvalues) < 2 * np.sqrt(p * (1 - p) / 399)


def test_signature_of_larger_sample_is_mean_over_subsets(rng):
    X, Y = rng.normal(size=(400, 2)), rng.normal(size=(20, 2))
    subsets = (rng.choice(X, 20, replace=False) for _ in range(300))
    expected = np.mean(
        [np.sort(reference.compute_dtm(Z, Z, 0.2, leave_out=True)) for Z in subsets], axis=0
    )
    assert_allclose(run_test(X, Y, m=0.2, n_resamples=599).signatures_[0], expected, rtol=0.06)


def test_multiple_masses_select_scale_of_change(rng):
    X, Y = (make_circle(400, noise=noise, random_state=i) for i, noise in enumerate([0.01, 0.03]))
    fine = run_test(X, Y, m=MASSES[::-1])
    assert (fine.reject_, fine.mass_, run_test(X, Y, m=0.25).reject_) == (True, 0.01, False)
    single_mass = run_test(X, Y, m=0.01)
    assert_allclose(fine.signatures_, single_mass.signatures_)
    assert fine.statistic_ == pytest.approx(single_mass.statistic_)

    X, Y = rng.normal(size=(2, 400, 2))
    X[:60] += 20
    Y[:60] += 40
    coarse = run_test(X, Y, m=[0.01, 0.05, 0.5])
    assert (coarse.reject_, coarse.mass_, run_test(X, Y).reject_) == (True, 0.5, False)


def test_redundant_masses_do_not_change_pvalue(rng):
    X, Y = rng.normal(size=(2, 100, 2))
    two_masses, twenty_masses = (
        run_test(X, 1.2 * Y, m=np.linspace(0.1, 0.1001, n)) for n in (2, 20)
    )
    assert twenty_masses.pvalue_ == two_masses.pvalue_ < 0.5


@pytest.mark.parametrize("method", METHODS)
def test_multiple_masses_handle_edge_cases(method, rng):
    X, Y = rng.normal(size=(2, 60, 2))
    for sample in (np.ones((60, 2)), X.round().clip(0, 1)):
        assert run_test(sample, sample, m=MASSES, method=method).pvalue_ > 0.2
    expected = run_test(X, Y[:40], m=MASSES, method=method).null_distribution_
    for scale in (1e-170, 1e160):
        actual = run_test(scale * X, scale * Y[:40], m=MASSES, method=method).null_distribution_
        assert_allclose(actual / scale, expected, rtol=1e-4)
    assert run_test(X, Y[:40], m=MASSES, method=method, n_resamples=1).null_distribution_.shape == (
        1,
    )
    with pytest.raises(ValueError, match="past the limit of 32"):
        run_test(X, Y, m=np.linspace(0.1, 1, 33), method=method)


@pytest.mark.parametrize("m", [1e-310, 5e-324])
def test_subnormal_mass_uses_nearest_neighbor(m, rng):
    X, Y = rng.normal(size=(2, 50, 2))
    tiny_mass, one_neighbor = run_test(X, Y, m=m), run_test(X, Y, m=0.01)
    assert_allclose(tiny_mass.signatures_[0], np.sort(cdist(X, X))[:, 1])
    assert_allclose(tiny_mass.null_distribution_, one_neighbor.null_distribution_)


def test_infinite_distances_beyond_mass_do_not_change_result(rng):
    clouds = rng.normal(size=(2, 90, 2)) + 1000 * (np.arange(90)[:, None] % 3)
    connected = [cdist(Z, Z) for Z in clouds]
    disconnected = [np.where(matrix > 100, np.inf, matrix) for matrix in connected]
    actual, expected = (run_test(*pair, metric="precomputed") for pair in (disconnected, connected))
    assert_allclose(actual.null_distribution_, expected.null_distribution_, rtol=1e-4)
    assert signature_distance(*disconnected, metric="precomputed") == pytest.approx(
        expected.statistic_
    )


def test_nan_euclidean_supports_missing_values(rng):
    X, Y = rng.normal(size=(2, 120, 5))
    X[::7, 0] = Y[::7, 1] = np.nan
    assert not run_test(X, Y[:80], metric="nan_euclidean").reject_
    test = run_test(X, 2 * Y, metric="nan_euclidean")
    assert test.reject_
    assert signature_distance(X, 2 * Y, metric="nan_euclidean") == pytest.approx(test.statistic_)


def test_null_distribution_is_independent_of_n_jobs(rng):
    X, Y = rng.normal(size=(200, 2)), rng.normal(size=(50, 2))
    assert_array_equal(*(run_test(X, Y, m=MASSES, n_jobs=n).null_distribution_ for n in (1, 2)))


def test_large_samples_detect_small_scale_change(rng):
    X, Y = rng.normal(size=(2, 12_000, 2))
    assert run_test(X, Y).pvalue_ > 0.01
    assert run_test(X, 1.08 * Y).pvalue_ == 0.01


def test_too_few_resamples_cannot_reject(rng):
    test = run_test(rng.normal(size=(50, 2)), 100 * rng.normal(size=(50, 2)), n_resamples=9)
    assert (test.pvalue_, test.reject_, test.critical_value_) == (0.1, False, np.inf)
