"""Clusters of noisy data, from the sublevel sets of the distance to measure."""

import warnings
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClusterMixin
from sklearn.utils.validation import check_is_fitted

from skdtm._base import atomic
from skdtm._measure.base import MetricEstimator
from skdtm._measure.imputation import enable_imputation
from skdtm._measure.ivf_index import EMPTY_IVF_INDEX, IVFIndex
from skdtm._measure.measure import EmpiricalMeasure
from skdtm._measure.metric_space import Metric
from skdtm._measure.mode_seeking import build_dtm_merge_tree, select_graph_points, select_n_clusters
from skdtm._utils.arrays import Array, Matrix, to_float
from skdtm._utils.validation import check_count, check_mass, check_number, check_option
from skdtm.outliers import DTMOutlierScorer
from skdtm.outliers._robust_stats import compute_effective_size


def _check_not_similarities(X: Matrix) -> None:
    if X.shape[0] > 1 and X.diagonal().sum() / X.shape[0] > X.sum() / X.size:
        raise ValueError(
            "With metric='precomputed', X must hold distances, but its diagonal exceeds its mean, "
            "as in a similarity matrix. Convert it, for example to 1 - X."
        )


class DTMClustering(ClusterMixin, MetricEstimator):
    """Find clusters of any shape in noisy data, with no number of clusters to choose.

    Outliers are dropped as by :class:`OutlierFilter`. The clusters are the connected components of
    the sublevel sets of the distance to measure (DTM) that persist over a significant range of
    levels. Data with one mode gets one cluster.

    Parameters
    ----------
    n_clusters : int, default=None
        Number of clusters. None selects it from the persistences. A warning says why if the number
        cannot be reached.
    m : "auto" or float, default="auto"
        Mass of the DTM, in (0, 1]. A larger one merges more. ``"auto"`` is ``1 / sqrt(n)`` for n
        clustered points, where duplicates count less than distinct samples.
    min_cluster_size : "auto" or int, default="auto"
        A smaller group, by weight, joins a neighboring cluster, unless `n_clusters` needs it.
        ``"auto"`` is ``sqrt(n) / 2``.
    contamination : "auto" or float, default="auto"
        Fraction of the samples to label -1, in [0, 0.5]. ``"auto"`` detects the outliers, and 0
        assigns them to the nearest cluster.
    metric : str or callable, default="euclidean"
        As in :class:`DTMOutlierScorer`, including ``"nan_euclidean"`` and ``"precomputed"``.
    metric_params : dict, default=None
        Arguments of the metric.
    n_jobs : int, default=None
        Number of joblib workers.
    verbose : int, default=0
        1 shows a progress bar.

    Attributes
    ----------
    labels_ : ndarray of shape (n_samples,)
        The cluster of each sample, by descending persistence, or -1 for an outlier.
    n_clusters_ : int
        Number of clusters.
    mode_indices_ : ndarray of shape (n_clusters,)
        For each cluster, the index of the training sample at its density peak.
    persistences_ : ndarray of shape (n_modes,)
        The descending persistences of all candidate clusters, in units of the sampling noise. The
        first is infinite, and the first `n_clusters_` are in use. Noise rarely exceeds 4.
    detector_ : DTMOutlierScorer or None
        The fitted outlier detector. None if `contamination` is 0.
    points_ : ndarray or sparse array of shape (n_points, n_features), or None
        The distinct inliers that were clustered. None if the metric is precomputed.
    weights_ : ndarray of shape (n_points,)
        Their total weights.
    effective_metric_params_ : dict
        `metric_params`, with whatever the metric estimates from the inliers.
    n_features_in_ : int
        Number of features seen in `fit`.
    feature_names_in_ : ndarray of str
        Their names, if `X` had any.

    See Also
    --------
    OutlierFilter : Run another clusterer without the outliers.

    References
    ----------
    F. Chazal, D. Cohen-Steiner and Q. Mérigot, "Geometric inference for probability measures",
    Foundations of Computational Mathematics 11, 2011.

    F. Chazal, L. Guibas, S. Oudot and P. Skraba, "Persistence-based clustering in Riemannian
    manifolds", Journal of the ACM 60, 2013.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.datasets import make_moons
    >>> from skdtm import DTMClustering
    >>> moons, _ = make_moons(1000, noise=0.06, random_state=0)
    >>> model = DTMClustering().fit(np.vstack([moons, [[5, 5]]]))
    >>> model.n_clusters_, int(model.labels_[-1])
    (2, -1)
    """

    def __init__(
        self,
        n_clusters: int | None = None,
        *,
        m: str | float = "auto",
        min_cluster_size: str | int = "auto",
        contamination: str | float = "auto",
        metric: Metric = "euclidean",
        metric_params: dict[str, Any] | None = None,
        n_jobs: int | None = None,
        verbose: int = 0,
    ) -> None:
        self.n_clusters = n_clusters
        self.m = m
        self.min_cluster_size = min_cluster_size
        self.contamination = contamination
        self.metric = metric
        self.metric_params = metric_params
        self.n_jobs = n_jobs
        self.verbose = verbose

    def _check_params(self) -> None:
        if self.n_clusters is not None:
            check_count(self.n_clusters, "n_clusters")
        for name in "m", "min_cluster_size", "contamination":
            if isinstance(getattr(self, name), str):
                check_option(getattr(self, name), name, ["auto"])
        if self.m != "auto":
            check_mass(self.m)
        if self.min_cluster_size != "auto":
            check_count(self.min_cluster_size, "min_cluster_size")
        if self.contamination != "auto":
            check_number(self.contamination, "contamination", 0, 0.5, include_boundaries="both")

    def _fit_detector(self, X: Matrix, weights: Array) -> Array:
        """Set `detector_`, and return the mask of the samples that define the clusters."""
        self.detector_ = None
        if self.contamination == 0 and self.metric == "precomputed":
            return np.ones(len(weights), bool)  # an outlier may have no distance to any inlier
        names = "metric", "metric_params", "n_jobs", "verbose"
        detector = DTMOutlierScorer(
            "local",
            contamination=self.contamination or "auto",
            **{name: getattr(self, name) for name in names},
        )
        if self.contamination != 0:
            self.detector_ = detector
        return detector.fit_predict(X, sample_weight=weights) == 1

    def _fit_tree(self, X: Matrix, inlier_weights: Array) -> None:
        workers = self._get_workers()
        measure, _ = EmpiricalMeasure.from_samples(
            X, inlier_weights, self.metric, self.metric_params
        )
        measure = enable_imputation(measure)
        graph_measure = select_graph_points(measure)

        mass = None if self.m == "auto" else float(self.m)
        min_fraction = None
        if self.min_cluster_size != "auto":
            min_fraction = int(self.min_cluster_size) / inlier_weights.sum()
        effective_size = compute_effective_size(graph_measure)
        self._tree_ = build_dtm_merge_tree(
            graph_measure, effective_size, mass, min_fraction, workers
        )
        self.persistences_ = self._tree_.persistences[self._tree_.persistences > 0]

        self._store_measure(graph_measure, X)
        self._ivf_index_ = EMPTY_IVF_INDEX
        if len(graph_measure.weights) < len(measure.weights):
            self._ivf_index_ = IVFIndex.build(graph_measure, 1, workers)

    def _find_nodes(self, X: Matrix, is_inlier: Array) -> Array:
        """Return the tree's nearest node to each row of `X`, or -1 for an outlier."""
        measure = self._measure_
        workers = self._get_workers()
        nodes = np.full(len(is_inlier), -1)
        if not is_inlier.any():
            return nodes
        inliers = X if is_inlier.all() else X[is_inlier]
        if measure.points is None or len(self._ivf_index_.centroids):
            distances, points = self._ivf_index_.kneighbors(measure, inliers, 1, workers)
            inlier_nodes = np.searchsorted(np.flatnonzero(measure.weights), points[:, 0])
            nodes[is_inlier] = np.where(distances[:, 0] < np.inf, inlier_nodes, -1)
        else:
            nodes[is_inlier] = measure.find_nearest_point(inliers, workers)
        return nodes

    def _find_mode_indices(self, X: Matrix) -> Array:
        """Return the index in `X` of each cluster's mode."""
        mode_nodes = self._tree_.nodes[: self.n_clusters_]
        if self._measure_.points is None:
            return np.flatnonzero(self.weights_)[mode_nodes]
        rows = np.flatnonzero(np.isin(self._training_nodes_, mode_nodes))
        candidates = EmpiricalMeasure(to_float(X[rows]), np.ones(len(rows)), self._measure_.space)
        return rows[candidates.find_nearest_point(self.points_[mode_nodes])]

    def _limit_n_clusters(self, n_clusters: int, stacklevel: int) -> int:
        """Return the nearest number of clusters that the tree has, with a warning if it differs."""
        n_roots = self._tree_.n_roots
        n_nodes = len(self._tree_.nodes)
        if n_roots <= n_clusters <= n_nodes:
            return n_clusters
        if n_clusters < n_roots:
            reason = f"no finite distance joins the {n_roots} components of the graph"
        else:
            reason = f"there are only {n_nodes} distinct inliers to cluster"
        warnings.warn(f"Cannot find n_clusters={n_clusters}: {reason}.", stacklevel=stacklevel)
        return int(np.clip(n_clusters, n_roots, n_nodes))

    def _label_nodes(self, n_clusters: int) -> Array:
        """Return the label of each node, and a last -1 for the node -1."""
        return np.append(self._tree_.cut(n_clusters), -1)

    @atomic
    def fit(self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Drop the outliers, and cluster the other samples.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Training samples, or their square distance matrix or neighbor graph.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            Weight of each sample, as a repeat count.

        Returns
        -------
        DTMClustering
            This estimator.
        """
        self._check_params()
        X, weights = self._check_training(X, sample_weight)
        if self.metric == "precomputed":
            _check_not_similarities(X)
        is_inlier = self._fit_detector(X, weights)
        self._fit_tree(X, weights * is_inlier)
        if self.n_clusters is None:
            self.n_clusters_ = select_n_clusters(self._tree_)
        else:
            self.n_clusters_ = self._limit_n_clusters(self.n_clusters, stacklevel=4)
        self._node_labels_ = self._label_nodes(self.n_clusters_)
        self._training_nodes_ = self._find_nodes(X, is_inlier | (self.detector_ is None))
        self.labels_ = self._node_labels_[self._training_nodes_]
        self.mode_indices_ = self._find_mode_indices(X)
        return self

    def predict(self, X: ArrayLike) -> Array:
        """Give each inlier the label of its nearest training inlier.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            Queries, or their distances to the training samples.

        Returns
        -------
        ndarray of shape (n_queries,)
            Cluster labels, -1 for outliers. The training samples get `labels_`.
        """
        X = self._check_queries(X)
        is_inlier = np.ones(X.shape[0], bool)
        if self.detector_ is not None:
            is_inlier = self.detector_.predict(X) == 1
        return self._node_labels_[self._find_nodes(X, is_inlier)]

    def get_labels(self, n_clusters: int) -> Array:
        """Label the training samples with another number of clusters, without a refit.

        Parameters
        ----------
        n_clusters : int
            Number of clusters.

        Returns
        -------
        ndarray of shape (n_samples,)
            The `labels_` that a fit with this `n_clusters` gives.
        """
        check_is_fitted(self)
        n_clusters = self._limit_n_clusters(check_count(n_clusters, "n_clusters"), stacklevel=3)
        return self._label_nodes(n_clusters)[self._training_nodes_]
