import numpy as np
import pytest
from helpers import reference
from helpers.data import apply_random_isometry
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from sklearn.utils.estimator_checks import parametrize_with_checks

from skdtm import DTMOffset, DTMTransformer
from skdtm._utils.arrays import to_dense
from skdtm._utils.validation import check_input
from skdtm.datasets import make_circle, make_machined_part, make_sphere, make_torus
from skdtm.topology._sublevel_sets import (
    compute_betti_numbers,
    compute_cubical_persistence,
    extract_boundary,
)


def compute_euler_characteristic(vertices, faces):
    """Return V - E + F, after asserting that the mesh is closed and consistently oriented."""
    edges = np.vstack([faces[:, pair] for pair in ([0, 1], [1, 2], [2, 0])])
    assert len(np.unique(edges, axis=0)) == len(edges)
    assert_array_equal(np.unique(edges, axis=0), np.unique(edges[:, ::-1], axis=0))
    return len(vertices) - len(edges) // 2 + len(faces)


@pytest.mark.parametrize("seed", range(3))
def test_betti_numbers_of_circles_are_recovered(seed, rng):
    X = make_circle(outliers=0.1, random_state=seed)
    assert DTMOffset().fit(apply_random_isometry(X, rng) * 1e3).betti_numbers_ == (1, 1)
    X[::2] += 3
    assert DTMOffset().fit(apply_random_isometry(X, rng) * 1e-3).betti_numbers_ == (2, 2)


@pytest.mark.parametrize(
    ("make_shape", "betti"),
    [(make_sphere, (1, 0, 1)), (make_torus, (1, 2, 1)), (make_machined_part, (1, 4, 1))],
)
def test_surface_has_expected_betti_numbers_and_oriented_mesh(make_shape, betti, rng):
    offset = DTMOffset().fit(apply_random_isometry(make_shape(outliers=0.1, random_state=0), rng))
    assert offset.betti_numbers_ == betti
    vertices, faces = offset.mesh()
    assert compute_euler_characteristic(vertices, faces) == 2 * np.dot(betti, [1, -1, 1])
    assert np.abs(offset.decision_function(vertices[::50])).max() < 0.1 * offset.level_
    # Positive volume: the faces are oriented outward.
    assert np.linalg.det(vertices[faces]).sum() > 0


def test_single_neighbor_mass_turns_outliers_into_components():
    X = make_circle(outliers=0.1, random_state=0)
    level = DTMOffset().fit(X).level_
    assert DTMOffset(1 / len(X), level=level).fit(X).betti_numbers_[0] > 50


@pytest.mark.parametrize("level", ["auto", 0.3, 5])
def test_contours_are_closed_and_lie_on_level_set(level):
    X = make_circle(random_state=0) * [3, 1] + [1e9, 0]
    offset = DTMOffset(level=level).fit(X)
    vertices, segments = offset.mesh()
    assert_array_equal(np.sort(segments, axis=0), np.c_[: len(vertices), : len(vertices)])
    assert_allclose(DTMTransformer(0.005).fit(X).transform(vertices), offset.level_, rtol=0.1)
    assert len(offset.grid_axes_[0]) > len(offset.grid_axes_[1])


def test_distant_outliers_do_not_extend_grid():
    X = make_circle(random_state=0)
    offset = DTMOffset().fit(np.vstack([X, [[1e6, 0], [0, -1e12], [50, 50]]]))
    assert offset.betti_numbers_ == (1, 1)
    assert np.abs(offset.grid_axes_[0]).max() < 1.3


def test_filled_square_has_no_holes(rng):
    assert DTMOffset().fit(rng.random((3000, 2))).betti_numbers_ == (1, 0)


def test_predict_matches_reference_with_sample_weight(rng):
    X, queries, weights = *rng.normal(size=(2, 200, 2)), rng.integers(3, size=200)
    offset = DTMOffset(0.05, level=0.4, resolution=20).fit(X, sample_weight=weights)
    assert_array_equal(
        offset.predict(queries) == 1, reference.compute_dtm(X, queries, 0.05, 2, weights) <= 0.4
    )


def test_empty_offset_has_zero_betti_numbers_and_empty_mesh():
    offset = DTMOffset(0.5, level=1e-3).fit(make_circle(100, random_state=0))
    assert offset.betti_numbers_ == (0, 0)
    assert [array.shape for array in offset.mesh()] == [(0, 2), (0, 2)]


def count_mesh_components(faces):
    edges = np.vstack([faces[:, :2], faces[:, -2:]])
    shape = (faces.max() + 1,) * 2
    return connected_components(sparse.coo_array((np.ones(len(edges)), edges.T), shape))[0]


def test_mesh_matches_betti_numbers_at_single_cell_scale(rng):
    cubes = [np.unpackbits(np.uint8(i)).reshape(2, 2, 2) for i in range(255)]
    volumes = [rng.random((6, 6, 6)) < fraction for fraction in np.linspace(0.05, 0.7, 30)]
    for outside in cubes + volumes:
        values = np.exp(np.where(outside, 1, -1) * rng.exponential(size=outside.shape))
        betti, (vertices, faces) = (
            compute_betti_numbers(compute_cubical_persistence(values), 1),
            extract_boundary(values, 1),
        )
        assert compute_euler_characteristic(vertices, faces) == 2 * np.dot(betti, [1, -1, 1])
        assert count_mesh_components(faces) == betti[0] + betti[2]


def test_contours_match_betti_numbers_at_single_cell_scale(rng):
    for values in rng.exponential(size=(30, 9, 9)):
        assert count_mesh_components(extract_boundary(values, 1)[1]) == sum(
            compute_betti_numbers(compute_cubical_persistence(values), 1)
        )


@pytest.mark.parametrize("n", [150, 400, 1000])
def test_auto_mass_recovers_circle_from_few_samples(n):
    for seed in range(2):
        offset = DTMOffset().fit(make_circle(n, outliers=0.1, random_state=seed))
        assert (offset.betti_numbers_, offset.m_) == ((1, 1), 10 / n)


@pytest.mark.parametrize(("n_groups", "distance"), [(2, 1e3), (3, 1e7)])
def test_distant_clusters_preserve_their_loops(n_groups, distance, rng):
    X, centers = make_circle(1500, random_state=0), distance * rng.normal(size=(n_groups, 2))
    offset = DTMOffset().fit(X + centers[np.arange(len(X)) % n_groups])
    assert offset.betti_numbers_ == (n_groups, n_groups)
    assert np.abs(offset.decision_function(offset.mesh()[0])).max() < 0.1 * offset.level_
    # The clusters merge at a high level.
    assert offset.diagram_[0][n_groups - 1, 1] > distance / 100


def test_majority_sentinel_value_preserves_topology():
    X = np.vstack([make_circle(1000, random_state=0), np.zeros((1500, 2))])
    assert DTMOffset().fit(X).betti_numbers_ == (2, 1)


def test_auto_resolution_resolves_thin_shape():
    angles = np.linspace(0, 2 * np.pi, 4000, endpoint=False)
    ring = np.c_[np.cos(angles), np.sin(angles)]
    # At the default node count, the two rings are less than two grid spacings apart.
    offset = DTMOffset(0.0005, level=0.004).fit(np.vstack([ring, 1.014 * ring]))
    assert offset.betti_numbers_ == (2, 2)


def test_score_samples_is_negative_dtm_with_fitted_mass(rng):
    X, queries, weights = *rng.normal(size=(2, 200, 3)), rng.integers(3, size=200)
    offset = DTMOffset(0.05, level=0.7, resolution=5).fit(X, sample_weight=weights)
    expected = -reference.compute_dtm(X, queries, 0.05, 2, weights)
    assert_allclose(offset.score_samples(queries), expected)
    assert_allclose(offset.decision_function(queries), expected + 0.7)
    assert_allclose(offset.set_params(m=0.5).score_samples(queries), expected)


@pytest.mark.parametrize("level", [1e308, np.inf, np.nan, 0, -1, "high"])
def test_invalid_level_raises_value_error(level):
    with pytest.raises(ValueError, match=r"^level .*must be"):
        DTMOffset(level=level).fit(make_circle(50, random_state=0))


@pytest.mark.parametrize(("level", "betti"), [(1e300, (1, 0)), (5e-324, (0, 0))])
def test_extreme_level_gives_finite_mesh(level, betti):
    offset = DTMOffset(level=level, resolution=9).fit(make_circle(50, random_state=0))
    assert offset.betti_numbers_ == betti
    assert np.isfinite(offset.mesh()[0]).all()


@pytest.mark.parametrize("scale", [1e-170, 1e160])
def test_mesh_is_scale_equivariant(scale):
    X = make_circle(300, random_state=0)
    unscaled, scaled = (DTMOffset(resolution=40).fit(X * factor) for factor in (1, scale))
    assert_allclose(scaled.mesh()[0] / scale, unscaled.mesh()[0], atol=1e-6)


class TwoFeatureOffset(DTMOffset):
    """Sums the 1 to 10 features of scikit-learn's checks into 2, after input validation."""

    def _check_cloud(self, X, *, reset):
        X_dense = to_dense(check_input(self, X, reset=reset))
        return np.column_stack([X_dense[:, 0::2].sum(axis=1), X_dense[:, 1::2].sum(axis=1)])


@parametrize_with_checks([TwoFeatureOffset(resolution=16)])
def test_offset_passes_estimator_check(estimator, check):
    pytest.importorskip("gudhi")  # some checks would catch a later skip
    check(estimator)
