"""Displays of an offset and of persistence diagrams."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from skdtm._utils.arrays import Array
from skdtm.plotting._base import (
    BLUE,
    GRAY,
    ORANGE,
    Display,
    check_fitted_instance,
    check_optional_input,
    get_feature_names,
    label_axes,
    scatter_samples,
)
from skdtm.topology._offset import DTMOffset
from skdtm.topology._persistence import DTMPersistence

_HOMOLOGY_NAMES = {0: "components", 1: "loops", 2: "cavities"}
_STYLES = (BLUE, "o"), (ORANGE, "^"), ("#009e73", "s"), ("#cc79a7", "D"), ("#000000", "v")


@dataclass(eq=False)
class OffsetDisplay(Display):
    """The boundary of an offset: curves in 2-D, and a surface on 3-D axes.

    Parameters
    ----------
    vertices, faces : ndarray
        The mesh, as returned by :meth:`skdtm.DTMOffset.mesh`.
    betti_numbers : tuple of int
        Betti numbers, shown in the title.
    X : ndarray or None
        Samples to draw with the boundary.
    feature_names : list of str
        Labels of the axes.

    Examples
    --------
    >>> from skdtm import DTMOffset
    >>> from skdtm.datasets import make_circle
    >>> from skdtm.plotting import OffsetDisplay
    >>> X = make_circle(random_state=0)
    >>> OffsetDisplay.from_estimator(DTMOffset().fit(X), X).ax_.get_title()
    'Betti numbers (1, 1)'
    """

    vertices: Array
    faces: Array
    betti_numbers: tuple[int, ...]
    X: Array | None
    feature_names: list[str]

    @classmethod
    def from_estimator(
        cls, estimator: DTMOffset, X: ArrayLike | None = None, *, ax: Any = None
    ) -> Self:
        """Draw an offset.

        Parameters
        ----------
        estimator : DTMOffset
            Fitted estimator.
        X : array-like of shape (n_samples, n_features), default=None
            Samples to draw with the boundary.
        ax : matplotlib.axes.Axes, default=None
            Axes to draw on. For a 3-D cloud, they must be created with ``projection="3d"``.

        Returns
        -------
        OffsetDisplay
            The display.
        """
        check_fitted_instance(estimator, DTMOffset)
        samples = check_optional_input(estimator, X)
        names = get_feature_names(estimator)
        return cls(*estimator.mesh(), estimator.betti_numbers_, samples, names).plot(ax)

    def _get_projection(self) -> str | None:
        return "3d" if self.vertices.shape[1] == 3 else None

    def _draw(self, ax: Any) -> None:
        if self.X is not None:
            scatter_samples(ax, self.X, s=2)
        if not self._get_projection():
            # NaN splits the line into segments.
            separators = np.full((len(self.faces), 1, 2), np.nan)
            ax.plot(
                *np.hstack([self.vertices[self.faces], separators]).reshape(-1, 2).T, color=BLUE
            )
        elif len(self.faces):
            ax.plot_trisurf(
                *self.vertices.T, triangles=self.faces, color="#56b4e9", antialiased=False
            )
        ax.set(aspect="equal", title=f"Betti numbers {self.betti_numbers}")
        ax.locator_params(nbins=4)
        label_axes(ax, self.feature_names)


@dataclass(eq=False)
class PersistenceDisplay(Display):
    """A persistence diagram. Features near the diagonal are noise; the others belong to the shape.

    Parameters
    ----------
    diagram : list of ndarray of shape (n_bars, 2)
        Births and deaths, for each dimension.
    level : float, default=None
        Level of an offset. The features that are alive at this level are in the shaded region.
    dimensions : sequence of int, default=None
        The dimension of each array in `diagram`. If None, 0, 1, and so on.

    Examples
    --------
    >>> from skdtm import DTMOffset
    >>> from skdtm.datasets import make_circle
    >>> from skdtm.plotting import PersistenceDisplay
    >>> offset = DTMOffset(resolution=50).fit(make_circle(random_state=0))
    >>> len(PersistenceDisplay.from_estimator(offset).diagram)
    2
    """

    diagram: list[Array]
    level: float | None = None
    dimensions: Sequence[int] | None = None

    @classmethod
    def from_estimator(
        cls, estimator: DTMOffset | DTMPersistence, X: ArrayLike | None = None, *, ax: Any = None
    ) -> Self:
        """Draw the diagram of an offset, or of one cloud.

        Parameters
        ----------
        estimator : DTMOffset or DTMPersistence
            An offset must be fitted.
        X : array-like of shape (n_points, n_features), default=None
            The cloud, for a `DTMPersistence` only.
        ax : matplotlib.axes.Axes, default=None
            Axes to draw on. If None, a new figure is created.

        Returns
        -------
        PersistenceDisplay
            The display.
        """
        check_fitted_instance(estimator, DTMOffset, DTMPersistence)
        if isinstance(estimator, DTMOffset):
            if X is not None:
                raise ValueError(
                    "X must be None for a DTMOffset, whose diagram is that of its training data."
                )
            return cls(estimator.diagram_, estimator.level_).plot(ax)
        if X is None or np.ndim(X) != 2:
            raise ValueError(
                "For a DTMPersistence, X must be one cloud of shape (n_points, n_features)."
            )
        [diagram] = estimator.transform([X])
        diagram = diagram if isinstance(diagram, list) else [diagram]
        return cls(diagram, dimensions=estimator.get_dimensions()).plot(ax)

    def _draw(self, ax: Any) -> None:
        endpoints = np.vstack(self.diagram)
        max_level = 1.1 * endpoints[np.isfinite(endpoints)].max(initial=self.level or 0) or 1
        if self.level is not None:
            ax.fill_between(
                [0, self.level], self.level, max_level, color=GRAY, alpha=0.2, label="in the offset"
            )
        ax.plot([0, max_level], [0, max_level], color=GRAY, linewidth=1)
        ax.axhline(max_level, color=GRAY, linewidth=1, linestyle=":", label="never dies")
        dimensions = range(len(self.diagram)) if self.dimensions is None else self.dimensions
        for bars, dimension in zip(self.diagram, dimensions, strict=True):
            color, marker = _STYLES[dimension % len(_STYLES)]
            name = _HOMOLOGY_NAMES.get(dimension, f"dimension {dimension}")
            ax.scatter(*bars.clip(max=max_level).T, 24, color, marker=marker, alpha=0.7, label=name)
        ax.set(xlabel="level at birth", ylabel="level at death", aspect="equal")
        ax.legend(loc="lower right")
