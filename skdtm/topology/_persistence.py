"""Persistence diagrams of point clouds, from the DTM-weighted Rips filtration.

Filtration values follow GUDHI: a point of weight w enters at 2 w, and an edge at its length plus
both weights, but never before its endpoints. Only dimension 0 depends on the values of the points,
so the higher dimensions are those of a plain Rips complex on the edge values.
"""

import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.distance import squareform
from sklearn import config_context
from sklearn.utils import check_random_state

from skdtm._base import CloudTransformer
from skdtm._measure.measure import EmpiricalMeasure
from skdtm._measure.metric_space import Metric, check_metric
from skdtm._utils.arrays import Array, Matrix, to_float
from skdtm._utils.deduplication import find_unique_rows
from skdtm._utils.optional_dependencies import import_extra
from skdtm._utils.pairwise import compute_euclidean_distances
from skdtm._utils.parallel import Workers
from skdtm._utils.validation import (
    Seed,
    check_count,
    check_distance_matrix,
    check_mass,
    check_number,
    check_order,
    check_sample,
)
from skdtm.neighbors._kpdtm import KPDTM
from skdtm.signature._signature import check_cloud_list

_MAX_POINTS = 3000  # collapsing edges takes cubic time: minutes at this size
_MAX_SIMPLICES = 21_000_000  # per dimension; all are held in memory if no edge collapses
# Below this size, dimension 1 is faster without edge collapses. See `bench_rips_cost`.
_MIN_COLLAPSE_POINTS = 400


def compute_max_points(dimension: int) -> int:
    """Return the maximum number of points for homology up to `dimension`."""
    n = 1
    while n < _MAX_POINTS and math.comb(n + 1, min(dimension + 1, n // 2)) <= _MAX_SIMPLICES:
        n += 1
    return n


def _compute_h0_diagram(births: Array, edges: Array) -> Array:
    # Edges after the last single-linkage merge do not change the connected components.
    from scipy.cluster.hierarchy import linkage  # slow to import

    last_merge = linkage(squareform(edges), "single")[-1, 2] if len(births) > 1 else births[0]
    gudhi = import_extra("gudhi", "geometry")
    graph = gudhi.SimplexTree.create_from_array(edges + np.diag(births), max_filtration=last_merge)
    graph.compute_persistence(persistence_dim_max=graph.dimension() == 0)
    return graph.persistence_intervals_in_dimension(0)


def compute_weighted_rips_persistence(
    distances: Array, weights: Array, dimensions: Sequence[int]
) -> list[Array]:
    """Return the (birth, death) pairs for each of `dimensions`, by decreasing persistence."""
    values = distances + np.add.outer(weights, weights)
    edges = np.tril(np.maximum(values, 2 * np.maximum.outer(weights, weights)), -1)
    edges += edges.T  # GUDHI requires exact symmetry
    bars_by_dimension = {0: _compute_h0_diagram(2 * weights, edges)} if 0 in dimensions else {}
    # A cycle of dimension k requires at least 2 k + 2 points.
    higher_dimensions = sorted({k for k in dimensions if 0 < k <= len(weights) / 2 - 1})
    if higher_dimensions:
        rips = import_extra("gudhi.sklearn.rips_persistence", "geometry").RipsPersistence(
            higher_dimensions,
            input_type="full distance matrix",
            num_collapses=int(higher_dimensions[-1] > 1 or len(weights) >= _MIN_COLLAPSE_POINTS),
            n_jobs=1,
        )
        with config_context(transform_output="default"):
            bars_by_dimension.update(
                zip(higher_dimensions, rips.fit_transform([edges])[0], strict=True)
            )
    diagram = [np.reshape(bars_by_dimension.get(k, []), (-1, 2)) for k in dimensions]
    return [bars[np.argsort(bars[:, 0] - bars[:, 1], kind="stable")] for bars in diagram]


def _compute_distances_and_dtm(model: DTMPersistence, cloud: Matrix) -> tuple[Array, Array]:
    """Return the pairwise distances of the unique samples of `cloud`, and their DTM."""
    measure = EmpiricalMeasure.from_samples(
        cloud, np.ones(cloud.shape[0]), model.metric, model.metric_params
    )[0]
    samples = to_float(measure.rows)
    sorted_distances, indices = measure.kneighbors(samples, samples.shape[0])
    distances = np.empty_like(sorted_distances)
    np.put_along_axis(distances, indices, sorted_distances, axis=1)
    return distances, measure.compute_dtm(samples, np.array([float(model.m)]), model.q)[:, 0]


def _compute_diagrams(model: DTMPersistence, cloud: Matrix, seed: Seed) -> Array | list[Array]:
    if model.n_clusters is None:
        distances, weights = _compute_distances_and_dtm(model, cloud)
    else:
        kpdtm = KPDTM(model.n_clusters, model.m, trim=model.trim, n_jobs=1, random_state=seed)
        components = np.unique(kpdtm.fit(cloud)._components_, axis=0)
        distances = compute_euclidean_distances(components[:, :-1], components[:, :-1])
        weights = components[:, -1]
    diagram = compute_weighted_rips_persistence(distances, weights, model._check_dimensions())
    return diagram if np.ndim(model.homology_dimensions) else diagram[0]


class DTMPersistence(CloudTransformer):
    """Describe each point cloud by persistence diagrams that are robust to outliers.

    The diagrams are those of GUDHI's ``DTMRipsComplex``: a point enters at twice its DTM, and an
    edge at its length plus the DTM of both endpoints. The classes of ``gudhi.representations``
    convert them to features. `fit` learns nothing from the data. Requires the ``geometry`` extra.

    Parameters
    ----------
    m : float, default=0.05
        Fraction of the mass, in (0, 1]. Larger values tolerate more outliers and smooth more
        detail.
    homology_dimensions : int or sequence of int, default=(0, 1)
        0 for connected components, 1 for loops, 2 for cavities, and so on.
    n_clusters : int, default=None
        Build the complex on this many centers of a :class:`~skdtm.KPDTM`, weighted by the square
        roots of their variances, so that a cloud may have any size. Requires the default `q` and
        `metric`. None uses every sample. A complex has at most 3,000 points, or 502 for dimension
        2, and 151 for dimension 3.
    trim : float, default=0
        With `n_clusters`, the fraction of samples trimmed as outliers by the k-PDTM, in [0, 1).
    q : float, default=2
        Order of the DTM's power mean, at least 1.
    metric : str or callable, default="euclidean"
        A metric of :func:`sklearn.metrics.pairwise_distances`. With ``"precomputed"``, each
        cloud is a square matrix of distances.
    metric_params : dict, default=None
        Keyword arguments of the metric.
    n_jobs : int, default=None
        Number of joblib workers, among which the clouds are distributed.
    random_state : int, RandomState or None, default=None
        Seeds the k-PDTM.
    verbose : int, default=0
        1 shows a progress bar.

    References
    ----------
    H. Anai and others, "DTM-based filtrations", Symposium on Computational Geometry, 2019.
    doi:10.4230/LIPIcs.SoCG.2019.58

    C. Brécheteau and C. Levrard, "A k-points-based distance for robust geometric inference",
    Bernoulli 26, 2020.

    Examples
    --------
    >>> from skdtm.datasets import make_circle
    >>> from skdtm import DTMPersistence
    >>> cloud = make_circle(200, outliers=0.1, random_state=0)
    >>> [loops] = DTMPersistence(homology_dimensions=1).fit_transform([cloud])
    >>> int(sum(death - birth > 0.5 for birth, death in loops))
    1
    """

    def __init__(
        self,
        m: float = 0.05,
        *,
        homology_dimensions: int | Sequence[int] = (0, 1),
        n_clusters: int | None = None,
        trim: float = 0,
        q: float = 2,
        metric: Metric = "euclidean",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        random_state: Seed = None,
        verbose: int = 0,
    ) -> None:
        self.m = m
        self.homology_dimensions = homology_dimensions
        self.n_clusters = n_clusters
        self.trim = trim
        self.q = q
        self.metric = metric
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def _check_dimensions(self) -> list[int]:
        dimensions = np.atleast_1d(self.homology_dimensions)
        if dimensions.dtype.kind not in "iu" or dimensions.ndim != 1 or dimensions.size == 0:
            raise TypeError(
                "homology_dimensions must be an integer or a sequence of integers; "
                f"got {self.homology_dimensions!r}."
            )
        return [check_count(k, "homology_dimensions", 0) for k in dimensions.tolist()]

    def _check_params(self) -> None:
        check_mass(self.m)
        check_order(self.q)
        check_metric(self.metric, self.metric_params)
        check_number(self.trim, "trim", 0, 1)
        if self.n_clusters is None:
            if self.trim:
                raise ValueError(
                    f"trim={self.trim!r} applies to the k-PDTM, so it requires n_clusters; "
                    "got n_clusters=None."
                )
            return
        check_count(
            self.n_clusters, "n_clusters", limit=compute_max_points(max(self._check_dimensions()))
        )
        if self.q != 2 or self.metric != "euclidean" or self.metric_params:
            raise ValueError(
                "n_clusters uses the k-PDTM, which requires q=2, metric='euclidean' and no "
                f"metric_params; got q={self.q!r}, metric={self.metric!r} and "
                f"metric_params={self.metric_params!r}."
            )

    def _check_clouds(self, X: Any) -> list[Matrix]:
        self._check_params()
        dimension = max(self._check_dimensions())
        max_points = compute_max_points(dimension)
        clouds = [
            check_sample(cloud, f"X[{i}]") for i, cloud in enumerate(check_cloud_list(X, "X"))
        ]
        for i, cloud in enumerate(clouds):
            n_points = cloud.shape[0]
            if self.metric == "precomputed":
                check_distance_matrix(cloud, f"X[{i}]", square=True)
            elif self.n_clusters is None and n_points > max_points:
                n_points = len(find_unique_rows(cloud)[0])
            if self.n_clusters is None and n_points > max_points:
                raise ValueError(
                    f"X[{i}] has {n_points:,} points, past the limit of {max_points:,} for "
                    f"homology in dimension {dimension}. Set n_clusters, for example to "
                    f"{min(max_points, 200)}, to build the complex on that many k-PDTM centers."
                )
        import_extra("gudhi", "geometry")
        return clouds

    def fit(self, X: Sequence[ArrayLike], y: Any = None) -> Self:
        """Check the parameters and the clouds.

        Parameters
        ----------
        X : sequence of array-like of shape (n_points, n_features)
            Clouds, of any sizes and dimensions.
        y : None
            Ignored.

        Returns
        -------
        DTMPersistence
            This estimator.
        """
        self._check_clouds(X)
        return self._store_params()

    def get_dimensions(self) -> list[int]:
        """Return the homology dimension of each diagram that `transform` computes for a cloud.

        Returns
        -------
        list of int
            `homology_dimensions`, as it was at `fit`.
        """
        return self._copy_with_stored_params()._check_dimensions()

    def transform(self, X: Sequence[ArrayLike]) -> list[Any]:
        """Compute the diagrams.

        Parameters
        ----------
        X : sequence of array-like of shape (n_points, n_features)
            Clouds, of any sizes and dimensions.

        Returns
        -------
        list
            For each cloud a list with a diagram for each of `homology_dimensions`, or just the
            diagram if that is an integer. A diagram is an array of shape (n_bars, 2) of births
            and deaths, by decreasing persistence. One component dies at ``inf``.
        """
        model = self._copy_with_stored_params()
        clouds = model._check_clouds(X)
        seed = model.random_state
        if model.n_clusters is not None and not isinstance(seed, int | np.integer):
            seed = check_random_state(seed).randint(2**31 - 1)  # workers cannot share a RandomState
        tasks = [(cloud, seed) for cloud in clouds]
        workers = Workers(self.n_jobs, self.verbose)
        return workers.map(_compute_diagrams, model, tasks, "Diagrams", threads=False)
