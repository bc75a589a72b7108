"""Display of the DTM, or of an outlier score, over the plane."""

import copy
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from skdtm._utils.arrays import Array
from skdtm._utils.validation import check_count
from skdtm.neighbors._transformer import DTMTransformer
from skdtm.outliers._scorer import DTMOutlierScorer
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
class DTMFieldDisplay(Display):
    """The DTM over the plane, with a level set and the samples outside it.

    Parameters
    ----------
    axes : list of two ndarrays
        The grid's coordinates.
    values : ndarray of shape (len(axes[0]), len(axes[1]))
        The DTM on the grid.
    X : ndarray of shape (n_samples, 2)
        Samples to draw.
    flagged : ndarray of bool of shape (n_samples,)
        Whether the value at each sample exceeds `level`.
    level : float or None
        The level to outline.
    feature_names : list of str
        Labels of the axes.

    Examples
    --------
    >>> from skdtm import DTMOutlierScorer
    >>> from skdtm.datasets import make_circle
    >>> from skdtm.plotting import DTMFieldDisplay
    >>> X = make_circle(300, outliers=0.1, random_state=0)
    >>> DTMFieldDisplay.from_estimator(DTMOutlierScorer().fit(X), X).values.shape
    (150, 150)
    """

    axes: list[Array]
    values: Array
    X: Array
    flagged: Array
    level: float | None
    feature_names: list[str]

    @classmethod
    def from_estimator(
        cls,
        estimator: DTMTransformer | DTMOutlierScorer,
        X: ArrayLike,
        *,
        level: float | None = None,
        resolution: int = 150,
        ax: Any = None,
    ) -> Self:
        """Compute the field around `X` and draw it.

        Parameters
        ----------
        estimator : DTMTransformer or DTMOutlierScorer
            Estimator fitted on two features. A transformer must have a single `m`.
        X : array-like of shape (n_samples, 2)
            Samples to draw.
        level : float, default=None
            Level to outline. If None, the threshold of a scorer, and no level for a transformer.
        resolution : int, default=150
            Number of nodes along each side of the grid, at most 2,000.
        ax : matplotlib.axes.Axes, default=None
            Axes to draw on. If None, a new figure is created.

        Returns
        -------
        DTMFieldDisplay
            The display.
        """
        check_fitted_instance(estimator, DTMTransformer, DTMOutlierScorer)
        check_count(resolution, "resolution", 2, 2000)
        if estimator.n_features_in_ != 2 or len(estimator.get_feature_names_out()) != 1:
            raise ValueError(
                "estimator must be fitted on 2 features with a single m; got "
                f"n_features_in_={estimator.n_features_in_} and m={estimator.m!r}."
            )
        samples = np.asarray(check_optional_input(estimator, X))
        margins = 0.05 * np.where(np.ptp(samples, axis=0) > 0, np.ptp(samples, axis=0), 1)
        axes = list(
            np.linspace(samples.min(axis=0) - margins, samples.max(axis=0) + margins, resolution).T
        )
        nodes = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 2)
        unnamed_estimator = copy.copy(estimator)  # the grid nodes have no feature names
        unnamed_estimator.__dict__.pop("feature_names_in_", None)
        values = np.asarray(unnamed_estimator.transform(nodes)).reshape(resolution, resolution)
        if level is None and isinstance(estimator, DTMOutlierScorer):
            level = -estimator.offset_
        flagged = np.asarray(estimator.transform(X))[:, 0] > (np.inf if level is None else level)
        return cls(axes, values, samples, flagged, level, get_feature_names(estimator)).plot(ax)

    def _draw(self, ax: Any) -> None:
        contours = ax.contourf(*self.axes, self.values.T, levels=12, cmap="Blues", alpha=0.7)
        ax.figure.colorbar(contours, ax=ax, label="distance to the data")
        scatter_samples(ax, self.X[~self.flagged], color="#333333")
        if self.level is not None:
            scatter_samples(ax, self.X[self.flagged], color=ORANGE, s=12, label="flagged")
            if self.values.min() < self.level < self.values.max():
                ax.contour(*self.axes, self.values.T, [self.level], colors="black", linewidths=1)
            ax.plot([], [], color="black", linewidth=1, label=f"level {self.level:.3g}")
            add_legend_below(ax)
        label_axes(ax, self.feature_names)
