import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from helpers import reference
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits, make_blobs
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import f1_score, log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier, kneighbors_graph
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skdtm import DTMClassifier, OutlierFilter
from skdtm._measure import row_matching
from skdtm.neighbors import _frequent_points, _label_noise


def make_three_blobs(rng, n_samples=300, n_features=4, separation=8):
    y = np.arange(n_samples) % 3
    return rng.normal(size=(n_samples, n_features)) + separation * np.eye(3, n_features)[y], y


def corrupt_labels(y, rng, shift=1, fraction=0.1):
    is_mislabeled = rng.random(len(y)) < fraction
    return np.where(is_mislabeled, (y + shift) % (y.max() + 1), y), is_mislabeled


@pytest.mark.parametrize("metric", ["euclidean", "cityblock", "cosine", "canberra"])
@pytest.mark.parametrize(("m", "q"), [(0.01, 2), (0.13, 1), (0.2, np.inf), (0.6, 3)])
def test_transform_matches_reference(metric, m, q, rng):
    X, y = make_three_blobs(rng, 60, separation=1)
    X[50:] = X[:10]  # duplicates with different labels
    weights = rng.lognormal(0, 1.5, 60)
    queries = np.vstack([X, rng.normal(size=(10, 4))])
    actual = DTMClassifier(m, q=q, metric=metric).fit(X, y, weights).transform(queries)
    for query, values in zip(queries, actual, strict=True):
        for label in range(3):
            mask = (y == label) & (query != X).any(axis=1)
            fraction = min(1, m * weights.sum() / weights[mask].sum())
            distances = cdist([query], X[mask], metric)
            expected = reference.compute_dtm(
                X[mask], [query], fraction, q, weights[mask], distances=distances
            )
            assert values[label] == pytest.approx(expected[0])


def test_precomputed_matches_euclidean(rng):
    X, y = make_three_blobs(rng, 90, separation=2)
    X, y, X_new = np.vstack([X, X[:9]]), np.append(y, y[:9]), rng.normal(size=(9, 4))
    baseline = DTMClassifier().fit(X, y)
    precomputed = DTMClassifier(metric="precomputed").fit(cdist(X, X), y)
    for queries in (X, X_new):
        assert_allclose(precomputed.transform(cdist(queries, X)), baseline.transform(queries))
        assert_allclose(
            precomputed.predict_proba(cdist(queries, X)), baseline.predict_proba(queries), atol=1e-3
        )


@pytest.mark.parametrize("kind", ["graph", "missing values", "wide sparse"])
def test_label_errors_supports_graph_nan_and_sparse_input(kind, rng):
    X, y = make_three_blobs(rng, n_features=8)
    metric = {"graph": "precomputed", "missing values": "nan_euclidean"}.get(kind, "euclidean")
    if kind == "graph":
        X = kneighbors_graph(X, 25, mode="distance")
    elif kind == "missing values":
        X[:, 3:][rng.random((300, 5)) < 0.2] = np.nan
    else:
        X = sparse.hstack([sparse.csr_array(X), sparse.csr_array((300, 2000))], "csr")
    y_noisy, is_mislabeled = corrupt_labels(y, rng)
    model = DTMClassifier(metric=metric).fit(X, y_noisy)
    assert f1_score(is_mislabeled, model.label_errors(X, y_noisy) > 0.5) > 0.95


def test_transform_does_not_leak_labels(rng):
    X, y = rng.normal(size=(200, 5)), rng.integers(2, size=200)
    X, y = np.tile(X, (2, 1)), np.tile(y, 2)
    model = DTMClassifier(0.005)
    features = model.fit_transform(X, y)
    assert_array_equal(features, model.transform(X))
    assert np.mean(features.argmin(axis=1) == y) < 0.6
    assert model.score(X, y) < 0.6


def test_transform_gives_accurate_random_forest_pipeline():
    X, y = load_digits(return_X_y=True)
    model = make_pipeline(DTMClassifier(0.001), RandomForestClassifier(30, random_state=0))
    assert model.fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.95


def test_training_samples_are_matched_after_randomized_pca():
    X, y = load_digits(return_X_y=True)
    pca = PCA(30, svd_solver="randomized", iterated_power=2, random_state=0)
    model = make_pipeline(pca, DTMClassifier())
    features = model.fit_transform(X[:600], y[:600])
    assert 1e-6 < np.abs(model.transform(X[:600]) / features - 1).max() < 0.1


@pytest.mark.parametrize("noise", [0, 1e-7])
@pytest.mark.parametrize("n_duplicates", [1, 30])
def test_label_errors_flags_duplicated_mislabeled_samples(n_duplicates, noise, rng):
    X, y = make_three_blobs(rng)
    X = np.vstack([X, X[0] + noise * rng.normal(size=(n_duplicates, 4))])
    y = np.append(y, [1] * n_duplicates)
    y[0] = 1
    errors = DTMClassifier().fit(X, y).label_errors(X, y)
    assert errors[[0, *range(300, len(y))]].min() > 0.5
    assert np.mean(errors[1:300] > 0.5) < 0.01


def test_fit_is_invariant_to_repeating_all_samples(rng):
    X, y = make_three_blobs(rng, separation=2)
    original = DTMClassifier().fit(X, y)
    repeated = DTMClassifier().fit(np.tile(X, (3, 1)), np.tile(y, 3))
    assert repeated.mass_ == pytest.approx(original.mass_)
    assert_allclose(repeated.predict_proba(X), original.predict_proba(X), atol=1e-4)


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
@pytest.mark.parametrize("n_features", [3, 40])
def test_expected_duplicates_count_as_evidence(n_features, container, rng):
    """Every neighbor of a sample is of the other class, so only its duplicates are informative."""
    X = np.pad(rng.integers(2, size=(800, 3)), [(0, 0), (0, n_features - 3)])
    y = X.sum(axis=1) % 2
    model = DTMClassifier().fit(container(X), y)
    assert model.score(container(X), y) == 1
    assert model.label_errors(container(X), y).max() < 0.1


def test_probabilities_are_calibrated(rng):
    X, y = make_three_blobs(rng, 3000, n_features=3, separation=1.5)
    bayes_proba = np.exp(1.5 * X[1500:])  # Bayes' rule for these Gaussians
    bayes_proba /= bayes_proba.sum(axis=1, keepdims=True)
    actual = DTMClassifier().fit(X[:1500], y[:1500]).predict_proba(X[1500:])
    assert log_loss(y[1500:], actual) < log_loss(y[1500:], bayes_proba) + 0.04
    confidence = actual.max(axis=1)
    is_correct = actual.argmax(axis=1) == y[1500:]
    for mask in (confidence < 0.7, confidence >= 0.7):
        assert is_correct[mask].mean() == pytest.approx(confidence[mask].mean(), abs=0.05)


def test_label_noise_is_recovered_from_subsample(rng, monkeypatch):
    monkeypatch.setattr(_label_noise, "_MAX_SAMPLE_SIZE", 1500)
    X, y = make_three_blobs(rng, 3000)
    y_noisy, is_mislabeled = corrupt_labels(y, rng, fraction=0.2)
    model = DTMClassifier().fit(X, y_noisy)
    assert_allclose(model.label_noise_, 0.8 * np.eye(3) + 0.2 * np.eye(3)[[1, 2, 0]], atol=0.05)
    assert_array_equal(model.label_errors(X, y_noisy) > 0.5, is_mislabeled)


@pytest.mark.parametrize("m", ["auto", 0.1])
@pytest.mark.parametrize("n_features", [2, 30])
@pytest.mark.parametrize("size", [1, 2, 6])
def test_separated_rare_class_is_predicted(size, n_features, m, rng):
    X, y = rng.normal(size=(600, n_features)), rng.integers(2, size=600)
    X[:, 0] += y
    X[:size] += 15
    y[:size] = 2
    model = DTMClassifier(m).fit(X, y)
    X_new = 15 + rng.normal(size=(20, n_features))
    assert_array_equal(model.predict(np.vstack([X[:size], X_new])), 2)
    assert model.label_errors(X, y)[:size].max() < 0.5
    assert np.mean(model.predict(X[size:]) == 2) == 0
    assert np.isfinite(model.transform(X)).all()


def test_memory_is_bounded_with_many_classes(monkeypatch):
    monkeypatch.setattr(_label_noise, "_MAX_SAMPLE_ENTRIES", 1 << 16)
    X, y = make_blobs(1500, 8, centers=250, random_state=0, shuffle=False)
    tracemalloc.start()
    model = DTMClassifier().fit(X[::2], y[::2])
    accuracy = model.score(X[1::2], y[1::2])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert accuracy > 0.99
    assert peak < 750 * 250 * 8 * 16


@pytest.mark.parametrize(
    "labels",
    [
        ["b", "a", "c"],
        [True, False, True],
        [7.0, -1.0, 2.0],
        pd.Categorical(list("zxy")),
        pd.cut([1, 5, 9], 3),
        np.array([3, 1, 2], object),
    ],
)
def test_classifier_supports_any_label_type(labels, rng):
    X, codes = make_three_blobs(rng, 60)
    y = pd.Series(labels).iloc[codes]
    model = pickle.loads(pickle.dumps(DTMClassifier().fit(X, y)))
    assert model.predict(X).tolist() == y.tolist()
    assert model.score(X, y) == 1
    assert model.label_errors(X, y).max() < 0.5
    assert model.get_feature_names_out().tolist() == [f"dtm_{c}" for c in sorted(set(y))]


def test_invalid_labels_raise(rng):
    X, y = make_three_blobs(rng, 6)
    with pytest.raises(ValueError, match="mixes the types int, str"):
        DTMClassifier().fit(X, np.array(["a", "b", 1] * 2, dtype=object))
    with pytest.raises(ValueError, match="missing labels"):
        DTMClassifier().fit(X, np.array([0, 1, np.nan] * 2, dtype=object))
    with pytest.raises(ValueError, match="not seen in fit, such as '0'"):
        DTMClassifier().fit(X, y).label_errors(X, y.astype(str))
    with pytest.raises(ValueError, match="must be a classifier"):
        OutlierFilter(Ridge(), detector=DTMClassifier()).fit(X, y)


def test_grid_search_selects_larger_mass_for_overlapping_classes(rng):
    X, y = make_three_blobs(rng, separation=1.5)
    search = GridSearchCV(DTMClassifier(), {"m": [0.003, 0.1]}, scoring="neg_log_loss", cv=3)
    assert search.fit(X, y).best_estimator_.mass_ == 0.1


@pytest.mark.parametrize("scaled", [False, True])
def test_outlier_filter_removes_mislabeled_samples(scaled, rng):
    X, y = make_three_blobs(rng)
    y_noisy, is_mislabeled = corrupt_labels(y, rng)
    detector = make_pipeline(StandardScaler(), DTMClassifier()) if scaled else DTMClassifier()
    model = OutlierFilter(KNeighborsClassifier(1), detector=detector).fit(X, y_noisy)
    assert_array_equal(model.inlier_mask_, ~is_mislabeled)
    assert model.score(X, y) == 1


def test_outlier_filter_never_removes_entire_class(rng):
    X, y = make_three_blobs(rng)
    y[[0, 1, 2]] = 3
    y[3] = 4
    weights = np.arange(300) != 3
    model = OutlierFilter(LogisticRegression(), detector=DTMClassifier())
    assert model.fit(X, y, sample_weight=weights).inlier_mask_.all()
    assert model.detector_.label_errors(X[:3], y[:3]).min() > 0.5


@pytest.mark.parametrize("n_values", [2, 3, 12])
@pytest.mark.parametrize("n_features", [1, 2])
def test_classifier_is_robust_to_label_noise_on_discrete_features(n_values, n_features, rng):
    values = rng.integers(n_values, size=600)
    X = np.column_stack([values, values // 4])[:, :n_features]
    y_noisy, is_mislabeled = corrupt_labels(values % 2, rng, fraction=0.05)
    model = DTMClassifier().fit(X, y_noisy)
    assert model.score(X, values % 2) == 1
    assert not (model.label_errors(X, y_noisy)[~is_mislabeled] > 0.5).any()


def test_singleton_class_does_not_override_duplicate_label(rng):
    X, y = make_three_blobs(rng)
    X, y = np.vstack([X, X[:1]]), np.append(y, 99)
    model = DTMClassifier().fit(X, y)
    assert model.label_errors(X, y)[[0, -1]].round().tolist() == [0, 1]
    assert model.predict(X[:1]) == 0


def test_accuracy_is_robust_to_one_extreme_weight():
    X, y = load_digits(return_X_y=True)
    weights = np.r_[1e6, np.ones(599)]
    baseline, weighted = (DTMClassifier().fit(X[:600], y[:600], w) for w in (None, weights))
    assert weighted.score(X[600:], y[600:]) > baseline.score(X[600:], y[600:]) - 0.01


def make_zero_inflated(rng, zero_fraction, positive_fraction, n_features=5, n_samples=1000):
    """Return samples whose all-zero rows lie in class 0, yet have `positive_fraction` of 1s."""
    X = rng.normal(size=(n_samples, n_features))
    y = (X[:, 0] > 0.8).astype(int)
    n_zeros = round(zero_fraction * n_samples)
    X[:n_zeros] = 0
    y[:n_zeros] = np.arange(n_zeros) < positive_fraction * n_zeros
    return X, y


@pytest.mark.parametrize("n_features", [1, 5])
@pytest.mark.parametrize(
    ("zero_fraction", "positive_fraction"), [(0.7, 0.9), (0.3, 0.6), (0.15, 1), (0.05, 0.9)]
)
def test_frequent_row_gets_its_label_frequencies(zero_fraction, positive_fraction, n_features, rng):
    X, y = make_zero_inflated(rng, zero_fraction, positive_fraction, n_features)
    model = DTMClassifier().fit(X, y)
    assert model.predict_proba(X[:1])[0, 1] == pytest.approx(positive_fraction, abs=0.03)
    assert model.label_errors(X[:1], [1]) < 0.1
    X_new, y_new = make_zero_inflated(rng, zero_fraction, positive_fraction, n_features)
    knn_accuracy = KNeighborsClassifier(15).fit(X, y).score(X_new, y_new)
    assert model.score(X_new, y_new) > knn_accuracy - 0.02


@pytest.mark.parametrize("kind", ["precomputed", "sparse", "counts", "small", "large"])
def test_frequent_row_probabilities_are_independent_of_representation(kind, rng):
    X, y = make_zero_inflated(rng, 0.7, 0.9, n_samples=400)
    queries = np.vstack([X[:1], rng.normal(size=(20, 5))])
    expected = DTMClassifier().fit(X, y).predict_proba(queries)
    model, weights = DTMClassifier(), {"small": 1 / 400, "large": 1000}.get(kind)
    if kind == "precomputed":
        X, queries, model = cdist(X, X), cdist(queries, X), DTMClassifier(metric=kind)
    elif kind == "sparse":
        X, queries = sparse.csr_array(X), sparse.csr_array(queries)
    elif kind == "counts":
        rows, weights = np.unique(np.column_stack([X, y]), axis=0, return_counts=True)
        X, y = rows[:, :-1], rows[:, -1]
    assert_allclose(model.fit(X, y, weights).predict_proba(queries), expected, atol=0.01)


def test_label_errors_at_frequent_row_follow_noise_rate(rng):
    X, y = make_zero_inflated(rng, 0.5, 1, n_features=2, n_samples=2000)
    y_noisy, is_mislabeled = corrupt_labels(y, rng)
    errors = DTMClassifier().fit(X, y_noisy).label_errors(X, y_noisy)
    assert_array_equal(errors[:1000] > 0.5, is_mislabeled[:1000])


def test_class_of_one_frequent_row_is_predicted(rng):
    X = np.r_[np.zeros(300), rng.lognormal(size=700)][:, None]
    y = np.arange(1000) >= 280
    assert_array_equal(DTMClassifier().fit(X, y).predict(X), X[:, 0] > 0)


def test_repeated_rows_with_independent_labels_count_as_evidence(rng):
    """The features are continuous, and a row's neighbors are uninformative."""
    prototypes = rng.normal(size=(30, 5))
    indices = np.arange(900) % 30
    y_noisy, _ = corrupt_labels(indices % 2, rng)
    model = DTMClassifier().fit(prototypes[indices], y_noisy)
    assert_array_equal(model.predict(prototypes), np.arange(30) % 2)


def test_prediction_reads_no_tuning_constant(rng, monkeypatch):
    X, y = make_zero_inflated(rng, 0.3, 0.9, n_features=20, n_samples=200)
    queries = X + 0.02 * rng.normal(size=X.shape) * X.any(axis=1, keepdims=True)
    model = DTMClassifier().fit(X, y)
    expected = model.predict_proba(queries)
    monkeypatch.setattr(row_matching, "_FALSE_MATCH_PROBABILITY", 1e-100)
    monkeypatch.setattr(_frequent_points, "_MIN_COUNT", 1000)
    assert_array_equal(pickle.loads(pickle.dumps(model)).predict_proba(queries), expected)
    assert not np.allclose(DTMClassifier().fit(X, y).predict_proba(queries), expected)


@pytest.mark.parametrize("metric", ["euclidean", "precomputed"])
@pytest.mark.parametrize(
    "zero_labels",
    [[0], [0, 1, 2] * 5, [1] * 15, [3] * 15, [0, 1] * 150],
    ids=["single", "mixed", "one class", "own class", "half of the rows"],
)
def test_all_zero_rows_do_not_affect_other_rows(metric, zero_labels, rng):
    X, y = make_three_blobs(rng, 600, n_features=200, separation=4)
    train = np.vstack([X[:300], np.zeros((len(zero_labels), 200))])
    queries = np.vstack([X[300:], train[-1]])
    if metric == "precomputed":
        train, queries = cdist(train, train), cdist(queries, train)
    model = DTMClassifier(metric=metric).fit(train, np.r_[y[:300], zero_labels])
    expected_accuracy = DTMClassifier().fit(X[:300], y[:300]).score(X[300:], y[300:])
    assert model.score(queries[:-1], y[300:]) >= expected_accuracy - 0.01
    if len(zero_labels) >= 10:
        assert model.predict(queries[-1:])[0] in zero_labels


def test_transform_excludes_hubs(rng):
    X, y = make_three_blobs(rng, 300, n_features=200, separation=4)
    train = np.vstack([X, np.zeros((20, 200))])
    model = DTMClassifier(m=8 / 320).fit(train, np.r_[y, np.zeros(20, int)])
    assert_allclose(model.transform(X), DTMClassifier(m=8 / 300).fit(X, y).transform(X))


def test_hubs_that_predict_labels_are_kept(rng):
    prototypes = rng.normal(size=(4, 100))
    y = np.arange(200) % 4
    X = np.vstack([prototypes[y] + 4 * rng.normal(size=(200, 100)), prototypes])
    model = DTMClassifier(m=1 / 204).fit(X, np.r_[y, :4])
    assert_allclose(model.transform(X[:200]), cdist(X[:200], prototypes))
