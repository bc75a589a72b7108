"""PCA projections whose pairwise distances are lower bounds on the original distances.

A sample x, relative to an origin, has coordinates c(x) along the first h principal axes, and a
residual r(x) orthogonal to them. Its *projection* is s(x) = (c(x), |r(x)|). By the reverse triangle
inequality on the residuals,

    |s(x) - s(p)| <= |x - p|

for any orthonormal axes. The principal axes only make the bound tight.

**Round-off.** With d features and the float64 epsilon e, the error of |r|^2 = |x|^2 - |c|^2 is less
than 2 d (h + 1) e |x|^2, which covers the sums and imperfectly orthonormal axes. So the error of
|r| is at most the square root of that, and the error of c is much smaller. A computed projection is
thus within `relative_error` |x| of the exact one, for relative_error = 2 sqrt(d (h + 1) e).
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from sklearn.utils.extmath import randomized_svd

from skdtm._utils.arrays import Array, Matrix, compute_squared_norms, generate_slices, to_dense
from skdtm._utils.pairwise import SquaredDistances

INITIAL_COMPONENTS = 16  # present in every projection, and used to partition the points into tiles
_COMPONENT_GRID = (16, 24, 32, 48, 64, 96, 128, 160, 192, 224, 256)
_SAMPLE_SIZE = 2048  # the number of samples that fit the axes, and of others that validate them
_MEDIAN_SAMPLE_SIZE = 256
_N_PILOT_QUERIES = 64
_CHUNK_SIZE = 256
_N_NEIGHBORS = 10  # the k for which the number of components is selected
# The cost of a pair that the final radius does not prune, relative to one pair in a product over
# all features. It includes its exact distance, and those of other pairs refined while the radius is
# larger.
_CANDIDATE_COST = 40


@dataclass(frozen=True)
class PCAProjector:
    origin: Array
    axes: Array  # orthonormal columns

    @property
    def relative_error(self) -> float:
        n_features, n_components = self.axes.shape
        return 2 * math.sqrt(n_features * (n_components + 1) * np.finfo(np.float64).eps)

    def truncate(self, n_components: int) -> PCAProjector:
        return replace(self, axes=self.axes[:, :n_components].copy())

    def __call__(self, X: Matrix) -> Array:
        projections = np.empty((X.shape[0], self.axes.shape[1] + 1))
        for chunk in generate_slices(X.shape[0], _CHUNK_SIZE):
            centered = to_dense(X[chunk]) - self.origin
            coordinates = centered @ self.axes
            squared_residuals = compute_squared_norms(centered) - compute_squared_norms(coordinates)
            projections[chunk, :-1] = coordinates
            projections[chunk, -1] = np.sqrt(squared_residuals.clip(0))
        return projections


def fit_pca_projector(sample: Array, n_components: int) -> PCAProjector:
    """Fit a projector to `sample`. Permuting the features only permutes the rows of `axes`."""
    origin = np.median(sample[:: len(sample) // _MEDIAN_SAMPLE_SIZE + 1], axis=0)
    centered = sample - origin
    # Clip large norms, so that one extreme outlier does not dominate the other rows numerically.
    norms = np.sqrt(compute_squared_norms(centered))
    min_divisor = max(float(np.quantile(norms, 0.9)), 1e-300)
    centered /= np.maximum(norms, min_divisor)[:, None]
    if n_components > max(INITIAL_COMPONENTS, sample.shape[1] // 3):  # then this is faster
        _, eigenvectors = np.linalg.eigh(centered.T @ centered)
        return PCAProjector(origin, eigenvectors[:, ::-1][:, :n_components].copy())
    # With transpose=True the SVD starts from random combinations of rows, which do not depend on
    # the feature order.
    *_, axes = randomized_svd(
        centered, n_components, n_iter=1, transpose=True, flip_sign=False, random_state=0
    )
    return PCAProjector(origin, axes.T.copy())


def _select_n_components(projector: PCAProjector, sample: Array, n_points: int) -> int | None:
    """Return the number of components that minimizes the search cost.

    Return None if a product over all features is cheaper.
    """
    n_features, max_components = projector.axes.shape
    pilot_queries = sample[:_N_PILOT_QUERIES]
    pilot_points = sample[_N_PILOT_QUERIES:]
    rank = min(math.ceil(_N_NEIGHBORS * len(pilot_points) / n_points), len(pilot_points)) - 1
    squared_radii = np.partition(SquaredDistances(pilot_points)(pilot_queries), rank)[:, [rank]]

    projections = projector(sample)
    costs: dict[int | None, float] = {None: n_features}
    for n_components in _COMPONENT_GRID:
        if n_components > max_components:
            break
        residual_norms = np.sqrt(compute_squared_norms(projections[:, n_components:]))
        truncated = np.column_stack([projections[:, :n_components], residual_norms])
        bounds = SquaredDistances(truncated[_N_PILOT_QUERIES:])(truncated[:_N_PILOT_QUERIES])
        n_false_positives = (bounds < squared_radii).sum(axis=1) - (rank + 1)
        false_positive_rates = n_false_positives.clip(0) / len(pilot_points)
        # A query with too many candidates falls back to all features.
        costs[n_components] = (
            n_components + n_features * np.minimum(_CANDIDATE_COST * false_positive_rates, 1).mean()
        )
    return min(costs, key=costs.__getitem__)


def select_projector(points: Array) -> tuple[PCAProjector, bool]:
    """Return a projector for `points`, and whether its bounds prune enough pairs to be useful."""
    n_points, n_features = points.shape
    rows = np.random.default_rng(0).choice(n_points, min(n_points, 2 * _SAMPLE_SIZE), replace=False)
    training_sample = points[rows[::2]]
    validation_sample = points[rows[1::2]]
    max_components = np.clip(2 * n_features // 3, INITIAL_COMPONENTS, _COMPONENT_GRID[-1])
    projector = fit_pca_projector(training_sample, min(max_components, *training_sample.shape))
    n_components = None
    if len(validation_sample) > _N_PILOT_QUERIES:
        n_components = _select_n_components(projector, validation_sample, n_points)
    return projector.truncate(n_components or INITIAL_COMPONENTS), n_components is not None
