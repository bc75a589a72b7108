"""Base class and helper functions of the displays."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from sklearn.utils.validation import check_is_fitted

from skdtm._utils.arrays import Array, to_dense
from skdtm._utils.optional_dependencies import import_extra
from skdtm._utils.validation import check_input

# Colorblind-safe palette.
BLUE = "#0072b2"
ORANGE = "#d55e00"
GRAY = "#8c8c8c"
# A feature name such as "cost in $ per $" must not be parsed as mathtext.
PLAIN_TEXT = {"parse_math": False, "usetex": False}


class Display:
    def _draw(self, ax: Any) -> None:
        raise NotImplementedError

    def _get_projection(self) -> str | None:
        return None

    def _get_figure_size(self) -> tuple[float, float] | None:
        return None

    def plot(self, ax: Any = None) -> Self:
        """Draw the display, and set `ax_` and `figure_`.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, default=None
            Axes to draw on. If None, a new figure is created.

        Returns
        -------
        object
            This display.
        """
        pyplot = import_extra("matplotlib.pyplot", "plot")
        projection = self._get_projection()
        if ax is None:
            figure = pyplot.figure(figsize=self._get_figure_size(), layout="constrained")
            ax = figure.add_subplot(projection=projection)
        elif not isinstance(ax, pyplot.Axes):
            raise TypeError(f"ax must be a single Axes; got {type(ax).__name__}.")
        elif (ax.name == "3d") != (projection == "3d"):
            raise ValueError(f"ax must be created with projection={projection!r}; got {ax.name!r}.")
        self._draw(ax)
        self.ax_ = ax
        self.figure_ = ax.figure
        return self


def check_fitted_instance(estimator: Any, *classes: type) -> None:
    if not isinstance(estimator, classes):
        raise TypeError(
            f"estimator must be a {' or '.join(cls.__name__ for cls in classes)}; got "
            f"{type(estimator).__name__}. For a pipeline, pass its last step and the transformed X."
        )
    check_is_fitted(estimator)


def check_optional_input(estimator: Any, X: Any) -> Array | None:
    return None if X is None else to_dense(check_input(estimator, X, reset=False))


def get_feature_names(estimator: Any) -> list[str]:
    default = [f"x{i}" for i in range(estimator.n_features_in_)]
    return list(getattr(estimator, "feature_names_in_", default))


def label_axes(ax: Any, names: Sequence[str]) -> None:
    for axis, name in zip("xyz", names, strict=False):
        getattr(ax, f"set_{axis}label")(name, **PLAIN_TEXT)


def scatter_samples(ax: Any, X: Array, colors: Array | None = None, **style: Any) -> None:
    """Draw a scatter plot of at most 20,000 random samples of `X`, gray or in their `colors`."""
    rows = np.random.default_rng(0).permutation(len(X))[:20_000]
    color = GRAY if colors is None else colors[rows]
    ax.scatter(*X[rows].T, **{"s": 4, "color": color, "linewidths": 0, "label": "data"} | style)


def add_legend_below(ax: Any) -> None:
    """Add a legend below `ax`, where it does not cover the point cloud."""
    ax.legend(loc="upper center", bbox_to_anchor=(0.5, -0.14), ncols=3, frameon=False)


def make_panels(ax: Any, n_panels: int, n_columns: int, height_fraction: float) -> list[Any]:
    """Return `n_panels` inset axes of `ax`, in a grid with `n_columns` columns.

    Each takes `height_fraction` of the height of its grid row. The rest is left for text.
    """
    ax.set_axis_off()
    n_rows = -(-n_panels // n_columns)
    boxes = (
        [
            (column + 0.2) / n_columns,
            1 - (row + 0.14 + height_fraction) / n_rows,
            0.76 / n_columns,
            height_fraction / n_rows,
        ]
        for row, column in np.ndindex(n_rows, n_columns)
    )
    return [ax.inset_axes(box) for _, box in zip(range(n_panels), boxes, strict=False)]
