"""Tests of which samples the automatic threshold flags, and of its stability."""

from unittest import mock

import numpy as np
import pytest
from helpers import reference
from helpers.data import make_noisy_blobs
from helpers.mocks import force_approximation
from numpy import c_, r_
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.cluster import KMeans
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score
from sklearn.neighbors import KNeighborsClassifier, KNeighborsTransformer, kneighbors_graph
from sklearn.preprocessing import scale

from skdtm import DTMDensity, DTMOutlierScorer, OutlierFilter
from skdtm._measure import ivf_index

parametrize_named_masses = pytest.mark.parametrize("m", ["auto", "local"])


def flag_outliers(X, m, sample_weight=None, **params):
    return DTMOutlierScorer(m, **params).fit_predict(X, sample_weight=sample_weight) < 0


@pytest.fixture
def force_subsampling(monkeypatch):
    force_approximation(400, monkeypatch)


@pytest.fixture
def draw_normal(rng):
    return lambda n, d: rng.normal(size=(n, d))


def test_auto_score_is_max_ratio_to_median_dtm(rng):
    X, X_test = rng.standard_t(4, (2, 201, 3))
    scorer = DTMOutlierScorer().fit(X)
    assert_allclose(scorer.masses_ * 200, [6, 12, 24, 48, 50])
    training_dtm, test_dtm = (
        np.array([reference.compute_dtm(X, Z, m, leave_out=True) for m in scorer.masses_]).T
        for Z in (X, X_test)
    )
    assert_allclose(scorer.dtm_, training_dtm)
    assert_allclose(
        -scorer.training_scores_, (training_dtm / np.median(training_dtm, axis=0)).max(axis=1)
    )
    assert_allclose(
        scorer.transform(X_test)[:, 0], (test_dtm / np.median(training_dtm, axis=0)).max(axis=1)
    )
    assert_allclose(
        DTMOutlierScorer(scorer.masses_[::-1]).fit(X).transform(X_test), scorer.transform(X_test)
    )


@pytest.mark.parametrize("m", ["auto", "local", 0.05])
@pytest.mark.parametrize(
    "X",
    [
        np.indices((30, 30)).reshape(2, -1).T,
        c_[1:1001],
        c_[np.repeat([2, 3], [5000, 222])],
        np.eye(3).repeat([60, 30, 910], axis=0),
        np.ones((9, 2)),
    ],
)
def test_lattices_and_frequent_values_are_not_flagged(X, m):
    assert not flag_outliers(X, m).any()


@parametrize_named_masses
@pytest.mark.parametrize("counts", [[5000, 222, 1], [5000, 0, 1]])
def test_singleton_among_frequent_values_is_flagged(m, counts):
    X = c_[np.repeat([2, 3, 40], counts)]
    assert_array_equal(X[flag_outliers(X, m)], [[40]])


@parametrize_named_masses
def test_outliers_above_surface_are_flagged(m, rng):
    xy = rng.uniform(0, 100, (30_150, 2))
    z = 2 * np.sin(xy[:, 0] / 9) + rng.normal(0, 0.02, len(xy))
    z[:150] = rng.uniform(3, 20, 150)
    assert f1_score(np.arange(len(xy)) < 150, flag_outliers(c_[xy, z], m)) >= 0.95


@parametrize_named_masses
def test_flag_count_is_stable_across_draws(m, rng):
    counts = [flag_outliers(rng.lognormal(0, 0.6, (2000, 4)).round(1), m).sum() for _ in range(10)]
    assert np.ptp(counts) <= 20  # 1% of the samples


@pytest.mark.parametrize("fraction", [0, 0.02, 0.05, 0.08])
def test_local_flagged_fraction_tracks_corrupted_fraction(fraction, rng):
    X_numeric, n_outliers = rng.normal(size=(2000, 5)), int(2000 * fraction)
    X_numeric[:n_outliers] += 6 * rng.normal(size=(n_outliers, 5))
    X = c_[X_numeric, np.eye(4)[rng.choice(4, 2000, p=[0.5, 0.3, 0.15, 0.05])]]
    assert flag_outliers(X, "local").mean() == pytest.approx(fraction, abs=0.025)
    assert flag_outliers(X, "auto")[:n_outliers].sum() >= 0.95 * min(n_outliers, 100)


@pytest.mark.parametrize("d", [1, 2, 10, 50])
@pytest.mark.parametrize("distribution", ["normal", "uniform", "lognormal", "student"])
def test_auto_flags_few_samples_of_clean_distributions(distribution, d, rng):
    for _ in range(8):
        X = (
            rng.standard_t(3, (500, d))
            if distribution == "student"
            else getattr(rng, distribution)(size=(500, d))
        )
        assert flag_outliers(X, "auto").mean() <= 0.06


@pytest.mark.parametrize("d", [2, 10])
def test_filter_keeps_small_clusters_that_auto_flags(d, rng):
    sizes, stds, centers = [2000, 100, 100, 30], [0.1, 1, 3, 0.1], [0, 20, -40, 60]
    y = np.repeat(range(4), sizes)
    X = rng.normal(size=(len(y), d)) * c_[stds][y] + c_[centers][y]
    inlier_mask = OutlierFilter(KMeans(4)).fit(X).inlier_mask_
    assert (np.bincount(y, inlier_mask) / sizes > 0.75).all()
    assert flag_outliers(X[np.isin(y, [0, 3])], "auto")[-30:].all()


def test_local_flags_abundant_noise(rng):
    X, y = make_noisy_blobs(rng, noise=0.25, n=25_000)
    assert f1_score(y < 0, flag_outliers(X, "local")) > 0.9


def test_filter_detects_outliers_within_rare_class(rng):
    X, y = (
        r_[rng.normal(size=(2000, 2)), 4 + rng.normal(size=(30, 2))],
        np.arange(2030) >= 2000,
    )
    X[0], X[-1] = [4, 4], [-9, 0]
    inlier_mask = OutlierFilter(LogisticRegression()).fit(X, y).inlier_mask_
    assert inlier_mask[y].sum() >= 26
    assert not inlier_mask[[0, -1]].any()


@parametrize_named_masses
@pytest.mark.parametrize("weight_range", [(1000, 1000), (200, 5000), (1e-4, 5e-4)])
def test_survey_weights_keep_false_positive_rate(m, weight_range, rng):
    X, X_test = np.split(rng.normal(size=(5000, 10)), [1000])
    scorer = DTMOutlierScorer(m, contamination=0.1).fit(
        X, sample_weight=rng.uniform(*weight_range, 1000)
    )
    assert 0.07 <= np.mean(scorer.predict(X_test) < 0) <= 0.13


@parametrize_named_masses
def test_labels_are_invariant_to_weight_scale(m, rng):
    X, weights = make_noisy_blobs(rng)[0], rng.uniform(1, 3, 600)
    assert_array_equal(
        flag_outliers(X, m, sample_weight=weights), flag_outliers(X, m, sample_weight=weights * 1e4)
    )


def test_duplicates_with_unit_total_weight_score_zero():
    assert not DTMOutlierScorer().fit([[0], [0]], sample_weight=[0.5, 0.5]).training_scores_.any()


@parametrize_named_masses
@pytest.mark.parametrize("d", [2, 12])
@pytest.mark.parametrize("n", [300, 2000])
def test_labels_are_invariant_to_sample_order_and_scale(m, d, n, force_subsampling, rng):
    X, y = make_noisy_blobs(rng, d=d, n=n)
    X, order, scorer = X.round(1), rng.permutation(n), DTMOutlierScorer(m)
    labels = scorer.fit_predict(X)
    assert f1_score(y < 0, labels < 0) > 0.85
    assert_array_equal(scorer.predict(X), labels)
    assert_allclose(scorer.score_samples(X), scorer.training_scores_)
    assert_array_equal(scorer.fit_predict(X[order] * 2.0**-200), labels[order])
    assert scorer._get_multiscale_dtm().neighbor_search.is_exact == (n == 300)


def test_approximate_local_keeps_small_cluster(force_subsampling, rng):
    X = r_[rng.normal(size=(6000, 8)), 15 + rng.normal(size=(30, 8)), [[-30] * 8]]
    is_flagged = flag_outliers(X, "local")
    assert is_flagged[-1]
    assert is_flagged[6000:-1].mean() < 0.5  # no cluster loses half
    assert is_flagged[:6000].mean() < 0.03


def test_max_samples_of_one_keeps_all_points(force_subsampling, rng):
    assert len(DTMOutlierScorer(max_samples=1.0).fit(rng.normal(size=(900, 8))).points_) == 900


def test_tail_threshold_is_tukey_fence_or_95th_percentile(rng):
    for X, uses_fence in (
        (rng.normal(size=(1000, 20)), True),
        (rng.lognormal(size=(1000, 4)), False),
    ):
        scorer = DTMOutlierScorer().fit(X)
        q25, q75, q95 = np.sort(-scorer.training_scores_)[[249, 749, 949]]
        expected_threshold = q75 + 1.5 * (q75 - q25) if uses_fence else q95
        assert_array_equal(scorer.predict(X) < 0, -scorer.training_scores_ > expected_threshold)
        assert -scorer.offset_ == pytest.approx(
            expected_threshold, rel=1e-6 if uses_fence else 0.03
        )


def make_circle(radius):
    """Return 200 evenly spaced points on a circle, and their DTM with 6 neighbors."""
    angles = 2 * np.pi * np.arange(200) / 200
    chords = 2 * radius * np.sin(np.pi * np.array([1, 2, 3]) / 200)
    return radius * c_[np.cos(angles), np.sin(angles)], np.sqrt(np.mean(chords**2))


def test_local_score_is_dtm_over_reference_dtm():
    (small_circle, small_dtm), (large_circle, large_dtm) = make_circle(1), make_circle(10)
    scorer = DTMOutlierScorer("local").fit(r_[small_circle + 100, large_circle])
    assert_allclose(scorer.dtm_, np.repeat([small_dtm, large_dtm], 200))
    assert_allclose(scorer.training_scores_[200:], -1)
    assert (scorer.training_scores_[:200] >= -1).all()
    query = np.array([[8.0, 0]])
    query_dtm = reference.compute_dtm(large_circle, query, 6 / 200 * 400 / 399)
    assert_allclose(scorer.transform(query)[0], query_dtm / large_dtm)


def test_local_outliers_do_not_mask_each_other():
    circle, circle_dtm = make_circle(1)
    outlier_group = c_[np.arange(5.0, 13), np.zeros(8)]
    X = r_[circle, outlier_group]
    expected = reference.compute_dtm(X, outlier_group, 6 / 207, leave_out=True) / circle_dtm
    assert_allclose(-DTMOutlierScorer("local").fit(X).training_scores_[200:], expected)


def test_samples_on_bounding_box_do_not_indicate_noise(rng):
    """In a small, clean dataset they are most of the samples in the low-density region."""
    datasets = rng.laplace(size=(30, 60, 5))
    rules = [DTMOutlierScorer("local").fit(X).threshold_rule_ for X in datasets]
    assert rules.count("background") <= 6


def test_threshold_rule_names_applied_rule(rng):
    X_clean, X_noisy = rng.normal(size=(900, 3)), make_noisy_blobs(rng, d=3, noise=0.2)[0]
    assert DTMOutlierScorer().fit(X_clean).threshold_rule_ == "tail"
    assert DTMOutlierScorer().fit(X_noisy).threshold_rule_ == "background"
    assert DTMOutlierScorer("local").fit(c_[:99]).threshold_rule_ == "strays"
    assert DTMOutlierScorer(contamination=0.1).fit(X_noisy).threshold_rule_ == "contamination"


def test_extreme_outliers_do_not_mask_moderate_outliers(rng):
    X = r_[rng.standard_t(4, (20_000, 2)), 1e4 + 1e3 * rng.normal(size=(9, 2))]
    X = r_[X, -X[-9:], X[-9:] * [1, -1]]
    scorer = DTMOutlierScorer("local").fit(X)
    assert (scorer.predict([[60, 60], *X[-27:]]) == -1).all()


def test_high_weight_sample_is_fully_excluded_from_subsample(rng):
    X, weights = r_[rng.normal(size=(999, 2)), [[50, 0]]], r_[np.full(999, 0.005), 0.7]
    scorer = DTMOutlierScorer(0.05, max_samples=100, random_state=0).fit(X, sample_weight=weights)
    assert -scorer.training_scores_[-1] > 45


def test_flag_count_grows_with_outliers_in_heavy_tail(rng):
    X_numeric = c_[rng.normal(size=4000), rng.lognormal(0, 0.5, 4000), rng.exponential(size=4000)]
    category_probabilities = ([0.6, 0.25, 0.1, 0.05], [0.5, 0.5], [0.4, 0.3, 0.2, 0.07, 0.03])
    one_hot_blocks = [np.eye(len(p))[rng.choice(len(p), 4000, p=p)] for p in category_probabilities]
    shifted_features, shifts = rng.integers(3, size=400), rng.uniform(5, 10, 400)
    n_detected = []
    for n_outliers in (80, 400):
        X_corrupted = scale(X_numeric)
        X_corrupted[np.arange(n_outliers), shifted_features[:n_outliers]] += shifts[:n_outliers]
        n_detected.append(
            flag_outliers(np.hstack([scale(X_corrupted), *one_hot_blocks]), "auto")[
                :n_outliers
            ].sum()
        )
    assert 40 < n_detected[0] < n_detected[1]


@parametrize_named_masses
@pytest.mark.parametrize("n_outliers", [2, 3, 10])
def test_only_outliers_are_flagged_among_frequent_values(m, n_outliers, rng):
    datasets = [
        c_[np.repeat([2, 3], [5000, 222])],
        np.eye(3).repeat([60, 30, 910], axis=0),
        rng.integers(1, 6, (2000, 1)),
        rng.integers(18, 80, (5000, 1)),
    ]
    for X in datasets:
        outliers = rng.uniform(500, 9999, (n_outliers, X.shape[1]))
        assert_array_equal(np.flatnonzero(flag_outliers(r_[outliers, X], m)), range(n_outliers))


def test_many_zeros_do_not_make_other_samples_outliers(rng):
    X = r_[np.zeros((9000, 2)), rng.normal(size=(1000, 2))]
    assert max(flag_outliers(X, m)[9000:].mean() for m in ("auto", "local")) < 0.1


@parametrize_named_masses
def test_precomputed_input_with_duplicates_flags_outlier(m, rng):
    X = r_[(2 * rng.normal(size=(1000, 2))).round(), [[40, 40]]]
    for matrix in (cdist(X, X), KNeighborsTransformer(n_neighbors=32).fit_transform(X)):
        is_flagged = DTMOutlierScorer(m, metric="precomputed").fit_predict(matrix) < 0
        assert is_flagged[-1]
        assert is_flagged.mean() < 0.02


def test_single_unit_weight_does_not_make_survey_weights_counts(rng):
    X, X_test = np.split(rng.normal(size=(5000, 10)), [1000])
    weights = r_[1, rng.integers(200, 5000, 999)]
    assert (
        np.mean(DTMOutlierScorer().fit(X, sample_weight=weights).p_values(X_test) <= 0.01) < 0.025
    )


def test_local_keeps_wide_cluster_adjacent_to_dense_cluster(draw_normal):
    datasets = (r_[0.2 * draw_normal(700, 2), 2 * draw_normal(500, 2) + [3, 0]] for _ in range(10))
    assert max(flag_outliers(X, "local").mean() for X in datasets) < 0.03


@pytest.mark.parametrize("d", [3, 8, 40])
def test_local_keeps_wide_cluster_around_dense_cluster(d, draw_normal):
    assert (
        flag_outliers(r_[draw_normal(1000, d), 10 * draw_normal(400, d)], "local")[1000:].mean()
        < 0.1
    )


@pytest.mark.parametrize("shape", [(1, 1), (2, 2), (1, 2)])
@pytest.mark.parametrize(("n", "d"), [(60, 2), (1500, 1), (1500, 3)])
def test_local_flags_under_ten_percent_of_bounded_distribution(shape, n, d, rng):
    assert max(flag_outliers(rng.beta(*shape, (n, d)), "local").mean() for _ in range(5)) < 0.1


def test_local_flags_noise_and_keeps_small_clusters_in_large_dataset(draw_normal, rng):
    X = draw_normal(60_000, 5)
    is_flagged = flag_outliers(r_[X, rng.uniform(-30, 30, (1800, 5))], "local")
    assert is_flagged[60_000:].mean() >= 0.99
    assert is_flagged[:60_000].mean() < 0.003
    centers = draw_normal(30, 5)
    centers *= 25 / np.linalg.norm(centers, axis=1, keepdims=True)
    is_flagged = flag_outliers(r_[X, centers.repeat(100, axis=0) + draw_normal(3000, 5)], "local")
    assert is_flagged[60_000:].reshape(30, 100).mean(axis=1).max() < 0.2


@parametrize_named_masses
@pytest.mark.parametrize("missing_fraction", [0.05, 0.35])
def test_fit_predict_flags_outliers_with_missing_values(m, missing_fraction, draw_normal, rng):
    X, columns = draw_normal(2000, 4), [0, 1, 2, 3, 0]
    X[rng.random(X.shape) < missing_fraction] = np.nan
    X[range(5), columns] = [1e3, 1e4, 1e5, 1e6, -3e3]
    scorer = DTMOutlierScorer(m, metric="nan_euclidean")
    is_flagged = scorer.fit_predict(X) < 0
    assert is_flagged[:5].all()
    assert is_flagged.mean() <= 0.05
    assert_array_equal(scorer.explain(X[:5]).argmax(axis=1), columns)


def test_missing_neighbor_features_contribute_expected_squared_difference(draw_normal, rng):
    X, X_test = (np.where(rng.random((n, 5)) < 0.15, np.nan, draw_normal(n, 5)) for n in (201, 30))
    scorer = DTMOutlierScorer(metric="nan_euclidean").fit(X)
    low, center, high = np.nanquantile(X, [0.16, 0.5, 0.84], axis=0, method="nearest")
    expected = (X_test[:, None] - center) ** 2 + ((high - low) / 2) ** 2
    squares = 5 * np.nanmean(np.where(np.isnan(X), expected, (X_test[:, None] - X) ** 2), axis=2)
    dtm = scorer._measure_.compute_dtm(X_test, np.array([6 / 201]), 2)[:, 0]
    assert_allclose(dtm**2, np.sort(squares)[:, :6].mean(axis=1))
    assert scorer.effective_metric_params_ == {}


@parametrize_named_masses
@pytest.mark.parametrize("n_outliers", [1, 11, 60, 100])
def test_sentinel_value_samples_are_flagged(m, n_outliers, draw_normal):
    assert flag_outliers(r_[draw_normal(2000, 4), np.full((n_outliers, 4), -9999)], m)[2000:].all()


@parametrize_named_masses
def test_frequent_distant_value_is_not_flagged(m, draw_normal):
    X = r_[np.zeros((600, 3)), 6 + draw_normal(1000, 3)]
    assert not flag_outliers(X, m)[:600].any()
    assert not flag_outliers(X[599:], m, r_[600, np.ones(1000)] / 1600)[0]


@pytest.mark.parametrize("n_outliers", [10, 49, 51, 100, 110, 240])
def test_auto_flags_entire_shifted_group(n_outliers, draw_normal):
    X = draw_normal(1000, 3)
    X[:n_outliers, 0] += 1000
    assert flag_outliers(X, "auto")[:n_outliers].all()


@pytest.mark.parametrize("m", ["auto", "local", 0.003])
@pytest.mark.parametrize("encode", [np.asarray, scale, sparse.csr_array])
@pytest.mark.parametrize("codes", [np.eye(3), np.arange(5)[:, None] / 2], ids=["one_hot", "rating"])
def test_background_noise_is_flagged_beside_discrete_features(m, encode, codes, draw_normal, rng):
    blobs = 0.1 * draw_normal(2000, 2) + rng.choice([-1, 1], (2000, 2))
    points = r_[blobs, rng.uniform(-2, 2, (400, 2))]
    X = encode(c_[points, rng.choice(codes, 2400)])
    is_flagged = flag_outliers(X, m)
    assert is_flagged[2000:].mean() >= 0.8
    assert is_flagged[:2000].mean() <= 0.01
    assert_array_equal(flag_outliers(X[::-1], m), is_flagged[::-1])


def test_rare_combinations_of_counts_are_not_background_noise(draw_normal, rng):
    for _ in range(5):
        X = scale(c_[draw_normal(3000, 2), rng.poisson(0.1, (3000, 15))])
        assert DTMOutlierScorer("local").fit(X).threshold_rule_ == "strays"


@parametrize_named_masses
def test_one_hot_and_mostly_zero_features_are_rarely_flagged(m, draw_normal, rng):
    for _ in range(5):
        categories, uniform_draws = (
            rng.choice(12, 2000, p=[0.5, 0.3] + [0.02] * 10),
            rng.random((2000, 3)),
        )
        for X in (
            c_[draw_normal(2000, 3), np.eye(12)[categories]],
            (uniform_draws > 0.8) * rng.lognormal(3, 0.4, (2000, 3)),
            (uniform_draws > 0.6)[:, :2] * rng.random((2000, 2)),
        ):
            assert flag_outliers(scale(X), m).mean() <= 0.06


@pytest.mark.parametrize("m", ["auto", "local", 0.01])
@pytest.mark.parametrize("n_ones", [0, 49, 50])
def test_p_values_are_calibrated_with_integer_importance_weights(m, n_ones, draw_normal, rng):
    weights = r_[np.ones(n_ones), rng.integers(2, 21, 1000 - n_ones)]
    scorers = (
        DTMOutlierScorer(m).fit(draw_normal(1000, 3), sample_weight=weights) for _ in range(5)
    )
    assert (
        0.005
        <= np.mean([scorer.p_values(draw_normal(1000, 3)) <= 0.01 for scorer in scorers])
        <= 0.017
    )


@pytest.mark.parametrize("m", ["auto", "local", 0.01])
def test_p_values_are_calibrated_with_oversampling(m, draw_normal):
    scorer = DTMOutlierScorer(m).fit(draw_normal(1000, 3).repeat(12, axis=0))
    assert np.mean(scorer.p_values(draw_normal(4000, 3)) <= 0.05) == pytest.approx(0.05, abs=0.023)


@pytest.mark.parametrize("m", ["auto", "local", 0.05])
def test_count_weights_match_repeated_samples(m, rng):
    X = r_[rng.binomial(4, 0.5, (20_000, 2)), [[9, 9]]]
    X_unique, counts = np.unique(X, axis=0, return_counts=True)
    weighted_scorer, repeated_scorer = (
        DTMOutlierScorer(m).fit(X_unique, sample_weight=counts),
        DTMOutlierScorer(m).fit(X),
    )
    assert weighted_scorer.p_values([[20, 20]]) == pytest.approx(1 / 20_002)
    assert_allclose(weighted_scorer.p_values(X_unique), repeated_scorer.p_values(X_unique))
    assert_array_equal(X_unique[weighted_scorer.predict(X_unique) < 0], [[9, 9]])


def test_weights_up_to_one_are_fully_excluded_from_training_dtm(draw_normal, rng):
    X, weights = draw_normal(1000, 10), rng.uniform(200, 5000, 1000)
    scorer = DTMOutlierScorer(0.005, contamination=0.1).fit(
        X, sample_weight=weights / weights.max()
    )
    assert 0.07 <= np.mean(scorer.predict(draw_normal(4000, 10)) < 0) <= 0.13


@pytest.mark.parametrize("estimator_class", [DTMDensity, DTMOutlierScorer])
def test_integer_and_fractional_weights_give_similar_scores(estimator_class, draw_normal):
    X = draw_normal(200, 2)
    integer_scores, fractional_scores = (
        estimator_class(0.05).fit(X, sample_weight=w).score_samples(X) for w in (1000, 1000.5)
    )
    assert_allclose(integer_scores, fractional_scores, rtol=1e-3)


def test_connectivity_graph_is_rejected(draw_normal):
    with pytest.raises(ValueError, match='mode="distance"'):
        DTMOutlierScorer(metric="precomputed").fit(kneighbors_graph(draw_normal(99, 2), 32))


@parametrize_named_masses
@pytest.mark.parametrize("k", [4, 24])
def test_query_graph_may_have_one_fewer_neighbor(m, k, draw_normal):
    X = draw_normal(300, 2)
    knn = KNeighborsTransformer(n_neighbors=k).fit(X)
    scorer = DTMOutlierScorer(m, metric="precomputed").fit(knn.transform(X))
    query_graph = knn.kneighbors_graph([[0, 0], [30, 30]], k - 1, mode="distance")
    assert_array_equal(scorer.predict(query_graph), [1, -1])


def test_filtered_graph_with_too_few_neighbors_raises(draw_normal):
    X = r_[draw_normal(200, 2), 30 + draw_normal(3, 2)]
    graph = KNeighborsTransformer(n_neighbors=5).fit_transform(X)
    model = OutlierFilter(KNeighborsClassifier(5, metric="precomputed"))
    with pytest.raises(ValueError, match="Build the graph with more neighbors"):
        model.fit(graph, np.arange(203) % 2).predict(graph)


@parametrize_named_masses
@pytest.mark.parametrize("d", [3, 8])
def test_approximate_labels_are_invariant_to_order_container_and_offset(m, d, rng, monkeypatch):
    force_approximation(400, monkeypatch)
    X, order = make_noisy_blobs(rng, d=d, n=3000)[0], rng.permutation(3000)
    is_flagged = flag_outliers(X, m)
    assert_array_equal(flag_outliers(X[order], m, n_jobs=2), is_flagged[order])
    assert_array_equal(flag_outliers(sparse.csr_array(X), m), is_flagged)
    assert_array_equal(flag_outliers(X + 1e6, m), is_flagged)


def compute_max_flag_count_change(datasets, m):
    return np.abs(np.diff([flag_outliers(X, m).sum() for X in datasets])).max()


@parametrize_named_masses
@pytest.mark.parametrize("d", [2, 20])
def test_flag_count_is_stable_as_noise_is_added(m, d, rng):
    X, noise = make_noisy_blobs(rng, d=d, noise=0, n=400)[0], rng.uniform(-25, 25, (440, d))
    assert compute_max_flag_count_change((r_[X, noise[:n]] for n in range(0, 440, 4)), m) <= 40


@parametrize_named_masses
def test_flag_count_is_stable_as_outliers_become_a_cluster(m, draw_normal):
    X, outliers = draw_normal(400, 30), 20 * draw_normal(100, 30)
    assert compute_max_flag_count_change((r_[X, outliers[:n]] for n in range(100)), m) <= 5


@parametrize_named_masses
@pytest.mark.parametrize("d", [3, 8])
def test_flag_count_is_stable_across_subsampling_size_limit(m, d, rng, monkeypatch):
    force_approximation(400, monkeypatch)
    if d == 3:  # in 3 dimensions the search is exact at any size
        monkeypatch.setattr(ivf_index, "_MAX_EXACT_OPERATIONS", np.inf)
    X = make_noisy_blobs(rng, d=d, n=1200)[0]
    for sizes in (range(380, 580, 4), range(690, 700), range(1190, 1200)):
        assert compute_max_flag_count_change((X[:n] for n in sizes), m) <= 8


@parametrize_named_masses
def test_labels_are_stable_as_one_weight_changes(m, rng):
    X, weights = make_noisy_blobs(rng)[0], rng.integers(1, 4, 600)
    is_flagged = [flag_outliers(X, m, r_[w, weights[1:]]) for w in (1e-9, 0.01, 0.5, 1, 1.5, 2, 20)]
    assert np.sum(np.diff(is_flagged, axis=0), axis=1).max() <= 2


@pytest.mark.parametrize("m", ["auto", "local", 0.05])
@pytest.mark.parametrize("extreme_value", [1e30, 1e155, 1e300, 1.7e308])
def test_extreme_value_with_missing_values_does_not_mask_outliers(m, extreme_value, draw_normal):
    X = draw_normal(300, 3)
    X[50:60, 1], X[0] = np.nan, 40
    scorer = DTMOutlierScorer(m, metric="nan_euclidean")
    assert scorer.fit(X).predict([[extreme_value, 0, 0]]) == -1
    X[1, 0] = extreme_value
    assert (scorer.fit_predict(X)[:2] == -1).all()


@parametrize_named_masses
def test_fractional_max_samples_is_invariant_to_weight_scale(m, draw_normal):
    X, params = draw_normal(500, 3), {"max_samples": 0.2, "random_state": 0}
    assert_array_equal(flag_outliers(X, m, 1000, **params), flag_outliers(X, m, **params))


def test_graph_without_diagonal_gives_same_labels_in_predict(draw_normal):
    graph = kneighbors_graph(r_[draw_normal(200, 3), [[9, 9, 9]]], 10, mode="distance")
    scorer = DTMOutlierScorer("local", metric="precomputed")
    assert_array_equal(scorer.fit_predict(graph), scorer.predict(graph))


def test_oversized_inverted_list_is_sharded(rng, monkeypatch):
    monkeypatch.setattr(ivf_index, "MAX_EXACT_PAIRS", 300**2)
    X = sparse.random_array((6000, 2000), density=0.005, format="csr", rng=rng)
    with mock.patch.object(
        ivf_index, "_find_kneighbors_among", side_effect=ivf_index._find_kneighbors_among
    ) as spy:
        scorer = DTMOutlierScorer("local").fit(X[:4000])
    assert max(map(len, scorer._get_multiscale_dtm().neighbor_search.ivf_index.members)) > 3000
    assert max(len(call.args[1]) for call in spy.call_args_list) < 3000
    assert np.mean(scorer.p_values(X[4000:]) <= 0.1) == pytest.approx(0.1, abs=0.03)


@pytest.mark.parametrize(("d", "max_samples"), [(3, None), (20, 1.0)])
def test_search_is_exact_in_low_dimension_or_with_all_samples(d, max_samples, draw_normal):
    X = draw_normal(12_001, d)
    scorer = DTMOutlierScorer("local", max_samples=max_samples).fit(X)
    assert_allclose(scorer.dtm_[:50], reference.compute_dtm(X, X[:50], 6 / 12_000, leave_out=True))


def make_noise_and_duplicates(n_noise, n_points, n_duplicates, rng):
    return np.vstack([rng.random((n_noise, 2)), rng.random((n_points, 2)).repeat(n_duplicates, 0)])


@pytest.mark.parametrize("m", ["auto", "local"])
@pytest.mark.parametrize("sizes", [(30, 1, 1000), (50, 1, 3000), (40, 3, 300)])
def test_duplicates_are_kept_when_they_are_the_majority(m, sizes, rng):
    for _ in range(4):
        X = make_noise_and_duplicates(*sizes, rng)
        scorer = DTMOutlierScorer(m).fit(X)
        assert np.isfinite(scorer.training_scores_).all()
        assert (scorer.predict(X[sizes[0] :]) == 1).all()


def test_noise_around_duplicate_clusters_is_flagged(rng):
    datasets = [make_noise_and_duplicates(100, 10, 100, rng) for _ in range(8)]
    is_flagged = np.array([DTMOutlierScorer("local").fit_predict(X) == -1 for X in datasets])
    assert is_flagged[:, :100].mean() > 0.8
    assert not is_flagged[:, 100:].any()
