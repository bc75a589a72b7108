"""Display of clusters, and of the persistences that select their number."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.decomposition import PCA
from sklearn.impute import SimpleImputer

from skdtm._meta.base import predicts_as_clusterer
from skdtm._meta.cluster_assignment import transform_to_coordinates
from skdtm._utils.arrays import Array, Matrix, to_dense
from skdtm._utils.optional_dependencies import import_extra
from skdtm._utils.validation import NonNumericError, check_sample
from skdtm.cluster import DTMClustering
from skdtm.outliers import OutlierFilter
from skdtm.plotting._base import (
    BLUE,
    GRAY,
    ORANGE,
    Display,
    add_legend_below,
    get_feature_names,
    label_axes,
    scatter_samples,
)
from skdtm.plotting._unwrap import UnwrappedEstimator, unwrap_estimator

_MIN_SHOWN_MODES = 12  # modes after the cut, which show the level of the noise


def _project_samples(X: Matrix, is_inlier: Array) -> Array:
    """Return the first two principal components of `X`. Outliers would dominate their fit."""
    if X.shape[1] <= 2:
        return np.column_stack([to_dense(X), np.zeros(X.shape[0])])[:, :2]
    if X.shape[0] < 2:
        raise ValueError("X must have at least 2 samples to be projected; got 1.")
    if not sparse.issparse(X):
        X = SimpleImputer(keep_empty_features=True).fit_transform(X)
    training_rows = X[is_inlier] if is_inlier.sum() > 2 else X
    return PCA(2, random_state=0).fit(training_rows).transform(X)


def _compute_labels(model: DTMClustering | OutlierFilter, X: Any) -> Array:
    if isinstance(model, OutlierFilter) and not predicts_as_clusterer(model):
        raise TypeError(
            f"The OutlierFilter must wrap a clusterer; got {type(model.estimator_).__name__}."
        )
    if hasattr(model, "predict"):
        return model.predict(X)
    if np.shape(X)[0] != len(model.labels_):
        raise ValueError(
            f"The clusterer cannot predict, so X must be its {len(model.labels_)} training "
            f"samples; got {np.shape(X)[0]}."
        )
    return model.labels_


def _compute_coordinates(
    unwrapped: UnwrappedEstimator, X: Any, is_inlier: Array
) -> tuple[Array, list[str]]:
    """Return two coordinates for each row of `X`, and their names."""
    steps = [*unwrapped.preceding_steps, unwrapped.estimator]
    if steps[0].n_features_in_ <= 2:
        with suppress(NonNumericError):
            points = to_dense(check_sample(X, "X", "nan_euclidean"))
            points = np.column_stack([points, np.arange(len(points))])
            return points[:, :2], [*get_feature_names(steps[0]), "sample index"][:2]
    clusterer = getattr(unwrapped.estimator, "estimator_", unwrapped.estimator)
    coordinates = transform_to_coordinates(clusterer, unwrapped.transform(X))
    return _project_samples(coordinates, is_inlier), ["component 1", "component 2"]


def _get_cluster_colors(cluster_indices: Array) -> Array:
    """Return an RGB color for each index. None is gray, the color of the dropped samples."""
    palette = np.array(import_extra("matplotlib", "plot").colormaps["tab20"].colors)
    palette = np.delete(palette, [14, 15], axis=0)
    dark_then_light = np.vstack([palette[::2], palette[1::2]])
    return dark_then_light[cluster_indices % len(palette)]


def _clip_to_view(points: Array, is_inlier: Array) -> Array:
    """Move distant outliers to the border of a view in which the clusters remain visible."""
    inliers = points[is_inlier & np.isfinite(points).all(axis=1)]
    if len(inliers) < 2:
        return points
    margin = np.ptp(inliers, axis=0)
    margin[margin == 0] = np.inf
    return points.clip(inliers.min(axis=0) - margin, inliers.max(axis=0) + margin)


@dataclass(eq=False, repr=False)
class ClusteringDisplay(Display):
    """Clusters with the dropped samples, beside the persistences that select their number.

    Parameters
    ----------
    points : ndarray of shape (n_samples, 2)
        Coordinates of the samples in the plot.
    labels : ndarray of shape (n_samples,)
        The cluster of each sample, -1 if it was dropped.
    axis_names : list of str
        Names of the two axes.
    persistences : ndarray of shape (n_modes,), default=None
        The `persistences_` of a :class:`~skdtm.DTMClustering`. None omits their panel.
    n_clusters : int, default=None
        The number of modes before the cut.

    Attributes
    ----------
    cluster_ax_, persistence_ax_ : matplotlib.axes.Axes
        The two panels. The second is None without `persistences`.

    Examples
    --------
    >>> from sklearn.datasets import make_moons
    >>> from skdtm import DTMClustering
    >>> from skdtm.plotting import ClusteringDisplay
    >>> X, _ = make_moons(500, noise=0.06, random_state=0)
    >>> ClusteringDisplay.from_estimator(DTMClustering().fit(X), X).n_clusters
    2
    """

    points: Array
    labels: Array
    axis_names: list[str]
    persistences: Array | None = None
    n_clusters: int | None = None

    @classmethod
    def from_estimator(
        cls, estimator: Any, X: ArrayLike, *, show_persistences: bool = True, ax: Any = None
    ) -> Self:
        """Label `X` and draw its clusters.

        Two features are drawn as given. More are projected on the first two principal components
        of the inliers, after any preceding steps. So are the rows of a precomputed matrix. Very
        distant outliers are drawn at the border.

        Parameters
        ----------
        estimator : DTMClustering or OutlierFilter
            Fitted estimator, or a Pipeline or search that ends with one. A filter must wrap a
            clusterer.
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Samples to draw. Around a clusterer that cannot predict, the training samples.
        show_persistences : bool, default=True
            Whether to draw the persistences of a :class:`~skdtm.DTMClustering`.
        ax : matplotlib.axes.Axes, default=None
            Axes to draw on. If None, a new figure is created.

        Returns
        -------
        ClusteringDisplay
            The display.
        """
        unwrapped = unwrap_estimator(estimator, DTMClustering, OutlierFilter)
        model = unwrapped.estimator
        labels = _compute_labels(model, unwrapped.transform(X))
        points, axis_names = _compute_coordinates(unwrapped, X, labels >= 0)
        display = cls(points, labels, axis_names)
        if show_persistences and isinstance(model, DTMClustering):
            display.persistences = model.persistences_
            display.n_clusters = model.n_clusters_
        return display.plot(ax)

    def _get_figure_size(self) -> tuple[float, float] | None:
        return None if self.persistences is None else (9.5, 4.8)

    def _draw(self, ax: Any) -> None:
        self.cluster_ax_ = ax
        self.persistence_ax_ = None
        if self.persistences is not None:
            ax.set_axis_off()
            self.cluster_ax_ = ax.inset_axes([0, 0, 0.58, 1])
            self.persistence_ax_ = ax.inset_axes([0.69, 0, 0.31, 1])
            self._draw_persistences(self.persistence_ax_, self.persistences)
        self._draw_clusters(self.cluster_ax_)

    def _draw_clusters(self, ax: Any) -> None:
        is_dropped = self.labels < 0
        clusters, cluster_indices = np.unique(self.labels[~is_dropped], return_inverse=True)
        if is_dropped.any():
            label = f"dropped ({is_dropped.mean():.1%})"
            scatter_samples(
                ax,
                _clip_to_view(self.points, ~is_dropped)[is_dropped],
                s=9,
                marker="x",
                linewidths=0.6,
                label=label,
            )
        label = f"{len(clusters)} cluster{'s' * (len(clusters) != 1)}"
        colors = _get_cluster_colors(cluster_indices)
        scatter_samples(ax, self.points[~is_dropped], colors, s=7, label=label)
        label_axes(ax, self.axis_names)
        add_legend_below(ax)

    def _draw_persistences(self, ax: Any, persistences: Array) -> None:
        n_clusters = self.n_clusters or 1
        shown = persistences[: n_clusters + max(n_clusters, _MIN_SHOWN_MODES)]
        ranks = np.arange(1, len(shown) + 1)
        # An infinite persistence is drawn above the others, as an arrow.
        is_finite = shown < np.inf
        heights = np.where(is_finite, shown, 2 * shown.max(where=is_finite, initial=4))
        colors = np.where(ranks <= n_clusters, BLUE, GRAY)
        for rows, marker in (is_finite, "o"), (~is_finite, "^"):
            ax.scatter(ranks[rows], heights[rows], c=colors[rows], marker=marker)
        ax.annotate("∞", (ranks[~is_finite][-1], heights[0]), (7, -3), textcoords="offset points")
        ax.axvline(n_clusters + 0.5, color=ORANGE, linestyle="--", label=f"K = {n_clusters}")
        ax.set(xlabel="mode", ylabel="persistence, in units of the noise")
        ax.set_yscale("symlog", linthresh=4, base=2)
        ax.set_ylim(0, 1.3 * heights.max())
        ax.yaxis.set_major_formatter("{x:g}")
        ax.xaxis.get_major_locator().set_params(integer=True)
        ax.legend()
