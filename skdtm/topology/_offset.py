"""Shape reconstruction from a noisy point cloud, as a sublevel set of the DTM."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import OutlierMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from skdtm._base import atomic
from skdtm._measure.base import MeasureEstimator
from skdtm._measure.measure import EmpiricalMeasure
from skdtm._utils.arrays import Array, to_dense
from skdtm._utils.optional_dependencies import import_extra
from skdtm._utils.validation import (
    check_count,
    check_input,
    check_mass,
    check_number,
    check_option,
    check_weights,
)
from skdtm.topology._grid import (
    MAX_NODES,
    Grid,
    build_grid,
    compute_border_minimum,
    compute_extent,
    compute_grid_dtm,
    draw_pilot_sample,
    select_core_samples,
)
from skdtm.topology._sublevel_sets import (
    compute_betti_numbers,
    compute_cubical_persistence,
    extract_boundary,
    select_stable_level,
)

# With fewer neighbors, random gaps in the sample become holes. See `bench_betti_numbers`.
_MIN_AUTO_MASS = 0.005
_AUTO_NEIGHBORS = 10
_MAX_AUTO_MASS = 0.2


class DTMOffset(OutlierMixin, MeasureEstimator):
    """Recover a shape from points with outliers, as the set ``{DTM <= level}``.

    The DTM is computed on a grid, so `X` must have 2 or 3 features. Requires the
    ``geometry`` extra.

    Parameters
    ----------
    m : "auto" or float, default="auto"
        Fraction of the mass, in (0, 1]. Larger values tolerate more outliers and smooth more
        detail. ``"auto"`` is the fraction of 10 unique samples, clipped to [0.005, 0.2].
    level : "auto" or float, default="auto"
        Threshold on the DTM, which is the thickness of the offset in the units of `X`. ``"auto"``
        selects it from the first long interval of levels over which the topology is constant.
    resolution : "auto" or int, default="auto"
        Number of nodes along the longest side of the grid. ``"auto"`` gives a total of about
        65,000 nodes in 2-D and 260,000 in 3-D, and up to a million for a thin shape. The total is
        limited to 4,194,304.
    n_jobs : int, default=None
        Number of joblib workers.
    verbose : int, default=0
        1 shows a progress bar.

    Attributes
    ----------
    m_ : float
        The value of `m` used.
    level_ : float
        The value of `level` used.
    betti_numbers_ : tuple of int
        The numbers of connected components, loops and, in 3-D, cavities.
    diagram_ : list of ndarray of shape (n_bars, 2)
        For each homology dimension, the birth and death levels, by decreasing persistence.
    grid_axes_ : list of ndarray
        The node coordinates along each feature. The spacing is larger between distant clusters.
    grid_values_ : ndarray
        The DTM at the grid nodes.
    points_ : ndarray of shape (n_points, n_features)
        The unique training samples with positive weight.
    weights_ : ndarray of shape (n_points,)
        The total weight of each of `points_`.
    n_features_in_ : int
        Number of features seen in `fit`.
    feature_names_in_ : ndarray of str
        Names of the features seen in `fit`, if `X` had any.

    References
    ----------
    F. Chazal, D. Cohen-Steiner and Q. Mérigot, "Geometric inference for probability measures",
    Foundations of Computational Mathematics 11, 2011.

    Examples
    --------
    >>> from skdtm import DTMOffset
    >>> from skdtm.datasets import make_circle
    >>> offset = DTMOffset().fit(make_circle(outliers=0.1, random_state=0))
    >>> offset.betti_numbers_
    (1, 1)
    >>> offset.predict([[1, 0], [0, 0]])
    array([ 1, -1])
    """

    def __init__(
        self,
        m: str | float = "auto",
        *,
        level: str | float = "auto",
        resolution: str | int = "auto",
        n_jobs: int | None = None,
        verbose: int = 0,
    ) -> None:
        self.m = m
        self.level = level
        self.resolution = resolution
        self.n_jobs = n_jobs
        self.verbose = verbose

    def _check_params(self) -> None:
        if isinstance(self.m, str):
            check_option(self.m, "m", ["auto"])
        else:
            check_mass(self.m)
        if isinstance(self.level, str):
            check_option(self.level, "level", ["auto"])
        else:
            check_number(self.level, "level", 0, 1e300, include_boundaries="right")
        if isinstance(self.resolution, str):
            check_option(self.resolution, "resolution", ["auto"])
        else:
            check_count(self.resolution, "resolution", 3, MAX_NODES)

    def _check_cloud(self, X: ArrayLike, *, reset: bool) -> Array:
        cloud = check_input(self, X, reset=reset)
        if cloud.shape[1] not in (2, 3):
            raise ValueError(
                f"DTMOffset builds a grid, so X must have 2 or 3 features; got {cloud.shape[1]} "
                "feature(s). Reduce X with PCA, or use DTMPersistence, which computes the "
                "diagrams of GUDHI's WeightedRipsComplex in any dimension."
            )
        return to_dense(cloud)

    @atomic
    def fit(self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Compute the DTM on a grid, its persistence and the level.

        Parameters
        ----------
        X : array-like of shape (n_samples, 2) or (n_samples, 3)
            The point cloud.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            Weight of each sample, interpreted as a repeat count.

        Returns
        -------
        DTMOffset
            This estimator.
        """
        self._check_params()
        cloud = self._check_cloud(X, reset=True)
        weights = check_weights(sample_weight, len(cloud))
        import_extra("gudhi", "geometry")
        self._store_measure(EmpiricalMeasure.from_samples(cloud, weights)[0], cloud)
        auto_mass = np.clip(_AUTO_NEIGHBORS / len(self.weights_), _MIN_AUTO_MASS, _MAX_AUTO_MASS)
        self.m_ = float(auto_mass if self.m == "auto" else self.m)
        samples, dtm_values = draw_pilot_sample(self._measure_, self.m_, self._get_workers())
        if self.level == "auto":
            self._fit_auto_level(samples, dtm_values)
        else:
            self.level_ = float(self.level)
            self._fit_grid(samples, dtm_values, self.level_, self.level_ / 2)
        self.betti_numbers_ = compute_betti_numbers(self.diagram_, self.level_)
        return self

    def _fit_auto_level(self, samples: Array, dtm_values: Array) -> None:
        median_dtm = np.median(dtm_values)
        core_samples = select_core_samples(samples, dtm_values, 0)
        # Most samples are duplicates, such as a sentinel value: the others set the scale.
        if median_dtm == 0 and (core_samples == core_samples[0]).all():
            if not dtm_values.any():
                raise ValueError(
                    "Cannot estimate level='auto': X has no scale, since the DTM is 0 at every "
                    f"sampled point (m={self.m_:g}), as for one sample or its duplicates. "
                    "Set level to a positive float."
                )
            median_dtm = np.median(dtm_values[dtm_values > 0])
        extent = compute_extent(samples[dtm_values <= median_dtm], 6 * median_dtm or np.inf)
        grid = self._fit_grid(
            samples, dtm_values, max(3 * median_dtm, extent / 20), median_dtm or np.inf
        )
        # Below about one grid spacing, discretization would disconnect a thin shape.
        self.level_ = select_stable_level(
            self.diagram_, max(median_dtm, grid.spacing), grid.spacing
        )
        if compute_border_minimum(grid, self.grid_values_) <= self.level_:
            self._fit_grid(samples, dtm_values, self.level_, self.level_ / 2)

    def _fit_grid(
        self, samples: Array, dtm_values: Array, level: float, target_spacing: float
    ) -> Grid:
        resolution = None if self.resolution == "auto" else int(self.resolution)
        grid = build_grid(
            select_core_samples(samples, dtm_values, level), level, resolution, target_spacing
        )
        self.grid_axes_ = grid.axes
        self.grid_values_ = compute_grid_dtm(
            self._measure_, grid.axes, self.m_, self._get_workers()
        )
        self.diagram_ = compute_cubical_persistence(self.grid_values_)
        return grid

    def score_samples(self, X: ArrayLike) -> Array:
        """Compute the negative of the exact DTM.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            Queries.

        Returns
        -------
        ndarray of shape (n_queries,)
            Lower for samples farther from the shape.
        """
        check_is_fitted(self)
        queries = self._check_cloud(X, reset=False)
        dtm = self._measure_.compute_dtm(queries, np.array([self.m_]), 2, self._get_workers())
        return -dtm[:, 0]

    @property
    def offset_(self) -> float:
        """The negative of `level_`. Samples whose `score_samples` is below it are outside."""
        return -self.level_

    def decision_function(self, X: ArrayLike) -> Array:
        """Compute `level_` minus the exact DTM.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            Queries.

        Returns
        -------
        ndarray of shape (n_queries,)
            Negative outside the offset.
        """
        return self.score_samples(X) - self.offset_

    def predict(self, X: ArrayLike) -> Array:
        """Predict whether each sample lies in the offset.

        Parameters
        ----------
        X : array-like of shape (n_queries, n_features)
            Queries.

        Returns
        -------
        ndarray of shape (n_queries,)
            1 inside and -1 outside.
        """
        return np.where(self.decision_function(X) < 0, -1, 1)

    def mesh(self) -> tuple[Array, Array]:
        """Compute the offset's boundary, which is closed.

        The offset of a surface is a shell, so its boundary has an outer and an inner sheet.

        Returns
        -------
        vertices : ndarray of shape (n_vertices, n_features)
            Vertex positions, in the coordinates of `X`.
        faces : ndarray of int of shape (n_faces, n_features)
            Indices into `vertices`: segments in 2-D, and outward-oriented triangles in 3-D.
        """
        check_is_fitted(self)
        grid_positions, faces = extract_boundary(self.grid_values_, self.level_)
        vertices = np.empty(grid_positions.shape)
        for feature, axis in enumerate(self.grid_axes_):
            # The boundary may close up to one step outside the grid.
            padded_axis = np.pad(axis, 1, "reflect", reflect_type="odd")
            node_positions = np.arange(-1, len(axis) + 1)
            vertices[:, feature] = np.interp(
                grid_positions[:, feature], node_positions, padded_axis
            )
        return vertices, faces

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
