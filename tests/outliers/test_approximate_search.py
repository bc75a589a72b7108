"""Tests on embeddings and large datasets, where approximations must not change the labels."""

import numpy as np
import pytest
from helpers import reference
from helpers.data import make_noisy_blobs
from helpers.mocks import force_approximation, spy_on
from numpy import r_
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.metrics import f1_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import normalize

from skdtm import DTMOutlierScorer
from skdtm._measure import approximate_neighbors, ivf_index
from skdtm._measure.approximate_neighbors import NeighborSearch
from skdtm._measure.kneighbors import compute_dtm_from_kneighbors
from skdtm._measure.measure import EmpiricalMeasure
from skdtm._utils.parallel import SERIAL

parametrize_named_masses = pytest.mark.parametrize("m", ["auto", "local"])


def flag_outliers(X, m="local", **params):
    return DTMOutlierScorer(m, **params).fit_predict(X) < 0


@pytest.mark.parametrize("n_outliers", [3, 40])
def test_local_flags_uniform_noise_among_images(n_outliers, rng):
    digits = load_digits().data
    noise_images = rng.uniform(0, 16, (n_outliers + 20, 64))
    scorer = DTMOutlierScorer("local")
    is_flagged = scorer.fit_predict(r_[noise_images[:n_outliers], digits]) < 0
    assert is_flagged[:n_outliers].all()
    assert is_flagged[n_outliers:].mean() < 0.01
    assert (scorer.predict(noise_images[n_outliers:]) < 0).all()


@pytest.mark.parametrize("d", [8, 30])
def test_local_keeps_small_distant_cluster(d, rng):
    X = r_[rng.normal(size=(2000, d)), 15 + 1.5 * rng.normal(size=(25, d))]
    assert flag_outliers(X)[2000:].mean() < 0.1


def make_topic_embeddings(rng, n_noise=0):
    """Return 4 large clusters, 40 clusters of 12 samples, 10 outliers and `n_noise` noise rows."""
    sizes = [800] * 4 + [12] * 40
    centers = rng.normal(size=(len(sizes), 200)).repeat(sizes, axis=0)
    X = normalize(r_[rng.normal(centers, 0.6), rng.normal(size=(10, 200))])
    return r_[X, rng.normal(size=(n_noise, 200))]


@pytest.fixture
def force_ivf_search(monkeypatch):
    force_approximation(400, monkeypatch)
    monkeypatch.setattr(approximate_neighbors, "_LARGE_N_POINTS", 0)


@pytest.mark.usefixtures("force_ivf_search")
@pytest.mark.parametrize("n_noise", [0, 150], ids=["highest scores", "below true outliers"])
def test_inaccurate_neighbors_are_corrected_without_full_search(n_noise, rng):
    X = make_topic_embeddings(rng, n_noise)
    measure = EmpiricalMeasure(X, np.ones(len(X)))
    exact_means = np.sort(measure.kneighbors(X, 7)[0])[:, 1:].mean(axis=1)
    approximate_distances = ivf_index.IVFIndex.build(measure, 20, SERIAL).kneighbors(
        measure, None, 20
    )[0]
    assert np.sum(approximate_distances[:, :6].mean(axis=1) > 1.25 * exact_means) > 100

    with spy_on(approximate_neighbors, "find_training_kneighbors") as search:
        distances = approximate_neighbors.NeighborSearch.fit(measure, 20, False, SERIAL)[1]
    assert_allclose(distances[:, :6].mean(axis=1), exact_means, rtol=0.2)
    assert sum(len(call.args[3]) for call in search.call_args_list) < 0.35 * len(X)


@pytest.mark.usefixtures("force_ivf_search")
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_local_keeps_small_topics_and_their_held_out_samples(metric, rng):
    X = make_topic_embeddings(rng)
    held_out = np.arange(len(X)) % 12 == 0
    scorer = DTMOutlierScorer("local", metric=metric).fit(X[~held_out])
    assert not scorer._get_multiscale_dtm().neighbor_search.is_exact
    is_flagged = scorer.predict(X) < 0
    assert is_flagged[-10:].all()
    assert is_flagged[:-10].mean() < 0.005
    assert is_flagged[3200:-10][held_out[3200:-10]].mean() < 0.1


@pytest.mark.usefixtures("force_ivf_search")
def test_auto_computes_smallest_mass_from_all_samples(rng):
    X = make_topic_embeddings(rng)
    scorer = DTMOutlierScorer().fit(X)
    expected = reference.compute_dtm(X, X[-10:], 6 / (len(X) - 1), leave_out=True)
    assert_allclose(scorer.dtm_[-10:, 0], expected)
    assert set(np.argsort(scorer.dtm_[:, 0])[-10:]) == set(range(len(X) - 10, len(X)))


@parametrize_named_masses
@pytest.mark.usefixtures("force_ivf_search")
def test_query_score_is_independent_of_batch(m, rng):
    X, X_test = rng.standard_t(4, (2, 2000, 10))
    scorer = DTMOutlierScorer(m).fit(X)
    single_query_scores = [scorer.score_samples(X_test[[row]])[0] for row in range(30)]
    assert_allclose(single_query_scores, scorer.score_samples(X_test)[:30])
    assert np.mean(scorer.p_values(X_test) <= 0.05) == pytest.approx(0.05, abs=0.02)


@pytest.mark.usefixtures("force_ivf_search")
@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "chebyshev", "cosine", "seuclidean"])
@pytest.mark.parametrize("scale", [1, 1e-200])
def test_compiled_scan_of_lists_matches_generic_search(metric, scale, rng, monkeypatch):
    X, queries = (np.asfortranarray(scale * rng.normal(size=(n, 7))) for n in (900, 50))
    measure, _ = EmpiricalMeasure.from_samples(X, np.ones(900), metric)

    def search_lists():
        index = ivf_index.IVFIndex.build(measure, 20, SERIAL)
        return [index.kneighbors(measure, rows, 20) for rows in (None, sparse.csr_array(queries))]

    with spy_on(ivf_index, "scan_kneighbors") as scan:
        actual = search_lists()
    assert scan.called
    monkeypatch.setattr(ivf_index, "can_scan", lambda *_: False)
    for (distances, indices), expected in zip(actual, search_lists(), strict=True):
        assert_allclose(distances, expected[0], 1e-9)
        assert_array_equal(indices, expected[1])


@pytest.mark.usefixtures("force_ivf_search")
def test_query_whose_square_overflows_gets_a_finite_score(rng):
    scorer = DTMOutlierScorer().fit(rng.normal(size=(900, 7)))
    assert 1e190 < scorer.transform(np.full((1, 7), 1e200)).item() < 1e210


@pytest.mark.usefixtures("force_ivf_search")
@pytest.mark.parametrize("max_weight", [1, 3])
def test_dtm_from_shortened_lists_matches_full_lists(max_weight, rng):
    X = rng.standard_t(4, (2000, 8))
    measure = EmpiricalMeasure(X, np.where(rng.random(2000) < 0.1, max_weight, 1.0))
    masses = np.array([6, 12]) / 1999
    search, actual = NeighborSearch.fit_dtm(measure, 20, masses, 2, SERIAL)
    expected_search, *neighbors = NeighborSearch.fit(measure, 20, False, SERIAL)
    assert search.correction_factor == expected_search.correction_factor < 1
    expected = compute_dtm_from_kneighbors(measure, *neighbors, masses, 2, leave_one_out=True)
    assert_allclose(actual, expected, 1e-12)


def test_ivf_index_assigns_samples_through_coarse_centroids(rng, monkeypatch):
    force_approximation(100, monkeypatch)
    monkeypatch.setattr(ivf_index, "_POINTS_PER_LIST", 30)
    monkeypatch.setattr(ivf_index, "_MAX_COARSE_CENTROIDS", 10)
    X = rng.normal(size=(4000, 4))
    measure = EmpiricalMeasure(X, np.ones(4000))
    index = ivf_index.IVFIndex.build(measure, 5, SERIAL)
    assert 0 < len(index.coarse_centroids) <= 10
    assert_array_equal(np.sort(np.concatenate(index.members)), np.arange(4000))
    assert_array_equal(index.kneighbors(measure, X, 1)[1][:, 0], np.arange(4000))


@parametrize_named_masses
@pytest.mark.parametrize("is_approximate", [False, True])
@pytest.mark.parametrize("d", [2, 8, 60])
def test_labels_are_invariant_to_feature_order(m, is_approximate, d, rng, monkeypatch):
    if is_approximate:
        force_approximation(400, monkeypatch)
    X = r_[rng.standard_t(5, (1400, d)), rng.uniform(-9, 9, (100, d))]
    assert_array_equal(flag_outliers(X[:, ::-1], m), flag_outliers(X, m))


@parametrize_named_masses
@pytest.mark.parametrize("fraction", [0.3, 0.8])
@pytest.mark.parametrize("noise", [1e-7, 1e-5])
def test_near_duplicates_are_labeled_as_duplicates(m, fraction, noise, rng):
    X = normalize(rng.normal(rng.normal(size=(8, 96)).repeat(100, axis=0), 0.5))
    X[:5] = normalize(rng.normal(size=(5, 96)))
    duplicates = np.tile(X[-1], (int(800 * fraction / (1 - fraction)), 1))
    X_noisy = r_[X, rng.normal(duplicates, noise)]
    scorer = DTMOutlierScorer(m)
    is_flagged = scorer.fit_predict(X_noisy) < 0
    assert is_flagged[:5].all()
    assert_array_equal(is_flagged, flag_outliers(r_[X, duplicates], m))
    assert_array_equal(scorer.predict(X_noisy) < 0, is_flagged)


@parametrize_named_masses
@pytest.mark.parametrize("corruption", ["offset", "wrong unit"])
def test_relatively_close_samples_are_not_merged(m, corruption, rng):
    X = rng.normal(size=(500, 5))
    if corruption == "offset":
        X = r_[np.zeros((1, 5)), X + 1e7]
    else:
        X[:40] *= 1e7
    scorer = DTMOutlierScorer(m).fit(X)
    assert len(scorer.points_) == len(X)
    assert scorer.predict(X[:1]) == -1


@parametrize_named_masses
def test_randomized_pca_preserves_training_labels(m):
    X = load_digits().data
    pca = PCA(20, svd_solver="randomized", iterated_power=3, random_state=0)
    model = make_pipeline(pca, DTMOutlierScorer(m, contamination=0.05))
    labels = model.fit_predict(X)
    assert np.abs(pca.fit_transform(X) - pca.transform(X)).max() > 0.1
    assert np.sum(model.predict(X) != labels) <= 2


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array])
def test_near_duplicate_gets_training_score_and_contributions(container, rng):
    X = rng.normal(size=(300, 40))
    scorer = DTMOutlierScorer().fit(container(X))
    X_perturbed = container(rng.normal(X[:9], 0.01))
    assert_allclose(scorer.score_samples(X_perturbed), scorer.training_scores_[:9])
    assert_allclose(scorer.explain(X_perturbed), scorer.explain(container(X[:9])))


@pytest.mark.parametrize("contamination", [0.05, "auto"])
def test_numeric_mass_keeps_false_positive_rate_with_large_weights(contamination, rng):
    X, X_test = np.split(rng.normal(size=(5000, 5)), [1000])
    scorer = DTMOutlierScorer(0.004, contamination=contamination)
    scorer.fit(X, sample_weight=rng.uniform(40, 900, 1000))
    assert 0.02 <= np.mean(scorer.predict(X_test) < 0) <= 0.07


def test_numeric_mass_detects_background_noise_like_local(rng):
    X, y = make_noisy_blobs(rng, n=3000, noise=0.15)
    X[y >= 0] = X[y >= 0] + 1.5 * rng.normal(size=(np.sum(y >= 0), 2))
    scorer = DTMOutlierScorer(0.005)
    is_flagged = scorer.fit_predict(X) < 0
    assert scorer.threshold_rule_ == "background"
    assert f1_score(y < 0, is_flagged) > f1_score(y < 0, flag_outliers(X)) - 0.05
