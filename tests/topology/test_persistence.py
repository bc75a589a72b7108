import gudhi
import numpy as np
import pytest
from gudhi.dtm_rips_complex import DTMRipsComplex
from gudhi.representations import DiagramSelector, DimensionSelector, Landscape
from gudhi.weighted_rips_complex import WeightedRipsComplex
from helpers.data import make_cloud
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline

from skdtm import KPDTM, DTMPersistence
from skdtm.datasets import make_circle, make_sphere, make_torus
from skdtm.plotting import PersistenceDisplay
from skdtm.topology import _persistence


def assert_diagrams_match(rips_complex, diagrams):
    simplices = rips_complex.create_simplex_tree(max_dimension=len(diagrams))
    simplices.compute_persistence(persistence_dim_max=simplices.dimension() < len(diagrams))
    for k, bars in enumerate(diagrams):
        expected = simplices.persistence_intervals_in_dimension(k).reshape(-1, 2)
        assert gudhi.bottleneck_distance(bars, expected) < 1e-9


@pytest.mark.parametrize("kind", ["gaussian", "lattice", "duplicates", "collinear", "heavy tails"])
@pytest.mark.parametrize(("k", "q", "max_dimension"), [(1, 2, 1), (3, 2, 2), (4, 1, 1)])
def test_diagrams_match_gudhi(kind, k, q, max_dimension, rng):
    X = make_cloud(kind, 40, 3, rng)
    [actual] = DTMPersistence(k / 40, q=q, homology_dimensions=range(max_dimension + 1)).transform(
        [X]
    )
    assert_diagrams_match(DTMRipsComplex(X, k=k, q=q), actual)


def test_sphere_cavity_matches_gudhi():
    X = make_sphere(40, random_state=0)
    [actual] = DTMPersistence(homology_dimensions=[0, 1, 2]).transform([X])
    assert len(actual[2]) > 0
    assert_diagrams_match(DTMRipsComplex(X, k=2), actual)


def test_edge_collapses_preserve_diagrams(monkeypatch):
    X = make_circle(80, noise=0.1, outliers=0.3, random_state=0)
    monkeypatch.setattr(_persistence, "_MIN_COLLAPSE_POINTS", 0)
    assert_diagrams_match(DTMRipsComplex(X, k=4), DTMPersistence().transform([X])[0])


@pytest.mark.parametrize("n", [1, 2, 3, 4])
def test_diagrams_of_one_to_four_points_match_gudhi(n):
    X = np.array([[0, 0], [0, 1], [1, 1], [1, 0]])[:n]
    [actual] = DTMPersistence(homology_dimensions=[0, 1, 2]).transform([X])
    assert [bars.shape for bars in actual] == [(n, 2), (n // 4, 2), (0, 2)]
    assert_diagrams_match(DTMRipsComplex(X), actual)


@pytest.mark.parametrize("metric", ["cityblock", "cosine", "canberra"])
def test_non_euclidean_and_precomputed_metrics_match_gudhi(metric, rng):
    X = rng.normal(size=(40, 3))
    distances = cdist(X, X, metric)
    expected = DTMRipsComplex(distance_matrix=distances, k=4)
    assert_diagrams_match(expected, DTMPersistence(0.1, metric=metric).transform([X])[0])
    assert_diagrams_match(
        expected, DTMPersistence(0.1, metric="precomputed").transform([distances])[0]
    )


@pytest.mark.parametrize("n_clusters", [None, 20])
@pytest.mark.parametrize("scale", [1e-170, 1e160])
def test_diagrams_are_scale_equivariant(scale, n_clusters):
    X = make_circle(60, noise=0.1, random_state=0)
    model = DTMPersistence(n_clusters=n_clusters, random_state=0)
    for unscaled, scaled in zip(*model.transform([X, X * scale]), strict=True):
        assert_allclose(scaled / scale, unscaled)


def test_n_clusters_builds_complex_on_kpdtm_centers():
    X = make_circle(500, noise=0.1, outliers=0.1, random_state=0)
    params = {"n_clusters": 30, "m": 0.04, "trim": 0.1, "random_state": 1}
    kpdtm = KPDTM(**params).fit(X)
    distances = cdist(kpdtm.cluster_centers_, kpdtm.cluster_centers_)
    expected = WeightedRipsComplex(distances, np.sqrt(kpdtm.variances_))
    assert_diagrams_match(expected, DTMPersistence(**params).transform([X])[0])


@pytest.mark.parametrize(("make_shape", "n_loops"), [(make_circle, 1), (make_torus, 2)])
def test_true_loops_of_large_cloud_have_highest_persistence(make_shape, n_loops):
    model = DTMPersistence(0.01, homology_dimensions=1, n_clusters=300, random_state=0)
    [loops] = model.transform([make_shape(100_000, outliers=0.1, random_state=0)])
    lengths = np.append(np.diff(loops), 0)
    assert lengths[n_loops - 1] > 2 * lengths[n_loops]


@pytest.mark.parametrize(("dimensions", "steps"), [(1, []), ((0, 1), [DimensionSelector(1)])])
def test_diagrams_work_with_gudhi_representations_in_pipeline(dimensions, steps, rng):
    rings = [make_circle(50, outliers=0.1, random_state=seed) for seed in range(6)]
    blobs = list(rng.uniform(-1, 1, (6, 50, 2)))
    features = DiagramSelector(use=True), Landscape(1, 20)
    model = make_pipeline(
        DTMPersistence(homology_dimensions=dimensions),
        *steps,
        *features,
        LogisticRegression(alpha=0.01),
    )
    assert cross_val_score(model, rings + blobs, [0] * 6 + [1] * 6, cv=2).min() > 0.8


@pytest.mark.parametrize(
    ("params", "n", "message"),
    [
        ({}, 100_000, r"X\[1\] has 100,000 points.*Set n_clusters"),
        ({"homology_dimensions": 2}, 503, "limit of 502.*Set n_clusters"),
        ({"homology_dimensions": 3, "n_clusters": 152}, 9, "n_clusters=152 is past the limit"),
        ({"homology_dimensions": [1, -1]}, 9, "homology_dimensions"),
        ({"n_clusters": 3, "metric": "cosine"}, 9, "requires q=2"),
        ({"trim": 0.1}, 9, "requires n_clusters"),
        ({"metric": "precomputed"}, 9, "square"),
    ],
)
def test_invalid_input_raises_value_error(params, n, message, rng):
    for method in ("fit", "transform"):
        with pytest.raises(ValueError, match=message):
            getattr(DTMPersistence(**params), method)([np.eye(2), rng.random((n, 2))])


def test_duplicates_do_not_count_toward_size_limit():
    X = make_circle(40, random_state=0)
    original, repeated = DTMPersistence(homology_dimensions=1).transform([X, X.repeat(100, axis=0)])
    assert_allclose(repeated, original)


@pytest.mark.parametrize(
    ("dimensions", "names"), [(1, ["loops"]), ((3, 0), ["dimension 3", "components"])]
)
def test_display_plots_each_dimension(dimensions, names):
    X, model = make_circle(30, random_state=0), DTMPersistence(homology_dimensions=dimensions)
    display = PersistenceDisplay.from_estimator(model, X, ax=Figure().add_subplot())
    assert [collection.get_label() for collection in display.ax_.collections] == names
    bars = model.transform([X])[0] if dimensions == 1 else model.transform([X])[0][-1]
    assert_array_equal(display.ax_.collections[-1].get_offsets()[:, 0], bars[:, 0])
    with pytest.raises(ValueError, match="one cloud"):
        PersistenceDisplay.from_estimator(model)


def test_get_dimensions_ignores_set_params_after_fit():
    model = DTMPersistence(homology_dimensions=1)
    assert model.get_dimensions() == [1]
    model.fit([np.eye(3)]).set_params(homology_dimensions=[0, 2])
    assert model.get_dimensions() == [1]
