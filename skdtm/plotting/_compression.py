"""Display of a compressed measure."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

from numpy.typing import ArrayLike

from skdtm._utils.arrays import Array
from skdtm.compression._compressor import MeasureCompressor
from skdtm.plotting._base import (
    ORANGE,
    Display,
    add_legend_below,
    check_fitted_instance,
    check_optional_input,
    get_feature_names,
    label_axes,
    scatter_samples,
)


@dataclass(eq=False)
class CompressionDisplay(Display):
    """The points of a compression, with areas in proportion to their weights.

    Parameters
    ----------
    centers : ndarray of shape (n_clusters, 1) or (n_clusters, 2)
        Coordinates of the points. In one dimension, the weights are drawn as stems.
    weights : ndarray of shape (n_clusters,)
        Weights of the points.
    X : ndarray or None
        Samples to draw behind the points.
    feature_names : list of str
        Labels of the axes.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skdtm import MeasureCompressor
    >>> from skdtm.plotting import CompressionDisplay
    >>> X = load_iris().data
    >>> compressor = MeasureCompressor(6).fit(X)
    >>> CompressionDisplay.from_estimator(compressor, X, features=[2, 3]).ax_.get_xlabel()
    'x2'
    """

    centers: Array
    weights: Array
    X: Array | None
    feature_names: list[str]

    @classmethod
    def from_estimator(
        cls,
        estimator: MeasureCompressor,
        X: ArrayLike | None = None,
        *,
        features: Sequence[int | str] | None = None,
        ax: Any = None,
    ) -> Self:
        """Draw a compression in one or two of its features.

        Parameters
        ----------
        estimator : MeasureCompressor
            Fitted estimator.
        X : array-like of shape (n_samples, n_features), default=None
            Samples to draw behind the points.
        features : sequence of int or str, default=None
            Indices or names of the features to draw. If None, the first two.
        ax : matplotlib.axes.Axes, default=None
            Axes to draw on. If None, a new figure is created.

        Returns
        -------
        CompressionDisplay
            The display.
        """
        check_fitted_instance(estimator, MeasureCompressor)
        names = get_feature_names(estimator)
        samples = check_optional_input(estimator, X)
        index_by_feature: dict[Any, int] = {
            key: i for i, name in enumerate(names) for key in (i, name)
        }
        features = names[:2] if features is None else features
        if len(features) not in (1, 2) or not all(
            feature in index_by_feature for feature in features
        ):
            raise ValueError(
                f"features must be 1 or 2 indices or names of fitted features; got {features!r}."
            )
        feature_indices = [index_by_feature[feature] for feature in features]
        return cls(
            estimator.cluster_centers_[:, feature_indices],
            estimator.weights_,
            None if samples is None else samples[:, feature_indices],
            [names[index] for index in feature_indices],
        ).plot(ax)

    def _draw(self, ax: Any) -> None:
        coordinates = list(self.centers.T)
        if len(coordinates) == 1:
            coordinates.append(self.weights)
            ax.vlines(coordinates[0], 0, self.weights, color=ORANGE)
            ax.set_ylabel("weight")
        if self.X is not None:
            scatter_samples(ax, self.X if self.X.shape[1] == 2 else self.X * [1, 0], alpha=0.5)
        areas = self.weights * min(3000, 300 / self.weights.max())
        ax.scatter(*coordinates, areas, ORANGE, edgecolors="white", label="points, sized by weight")
        label_axes(ax, self.feature_names)
        add_legend_below(ax)
