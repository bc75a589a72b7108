"""Display of the drifted columns of a table."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from skdtm._utils.arrays import Array
from skdtm._utils.validation import check_count
from skdtm.drift._report import format_bin_label
from skdtm.drift._table_drift import DriftTest
from skdtm.plotting._base import (
    BLUE,
    ORANGE,
    PLAIN_TEXT,
    Display,
    check_fitted_instance,
    make_panels,
)

_SAMPLE_STYLES = ("before", BLUE), ("after", ORANGE)


@dataclass(eq=False)
class DriftDisplay(Display):
    """The distributions of the top columns of a drift report, before and after.

    A numeric column is drawn as a cumulative distribution function, so a stuck value is a step, and
    missing values keep the curve below 100%. For other columns, bars show the frequencies that
    changed most.

    Parameters
    ----------
    titles : list of str
        One for each column.
    marks : list of list
        For each column, its categories, or the minimum and maximum of each of its bins.
    shares : list of ndarray of shape (2, n_marks + 1)
        For each column, the frequency of each bin and then of missing values, before and after.

    Attributes
    ----------
    axes_ : list of matplotlib.axes.Axes
        One for each column, inside `ax_`.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from skdtm import DriftTest
    >>> from skdtm.plotting import DriftDisplay
    >>> patients = load_diabetes(as_frame=True, scaled=False).data
    >>> old, new = patients[::2], patients[1::2]
    >>> test = DriftTest(random_state=0).fit(old, new.assign(bp=new["bp"] + 15))
    >>> DriftDisplay.from_estimator(test).titles[0]
    'bp: centre, p = 0.001'
    """

    titles: list[str]
    marks: list[list]
    shares: list[Array]

    @classmethod
    def from_estimator(cls, estimator: DriftTest, *, n_features: int = 4, ax: Any = None) -> Self:
        """Draw the columns with the most significant drift.

        Parameters
        ----------
        estimator : DriftTest
            Fitted estimator.
        n_features : int, default=4
            Number of columns to show.
        ax : matplotlib.axes.Axes, default=None
            Axes to draw on. If None, a new figure is created.

        Returns
        -------
        DriftDisplay
            The display.
        """
        check_fitted_instance(estimator, DriftTest)
        records = estimator.histograms()[: check_count(n_features, "n_features")]
        titles = ["{column}: {change}, p = {pvalue:.3g}".format(**record) for record in records]
        bin_labels = [record["marks"] for record in records]
        frequencies = [record["shares"] for record in records]
        return cls(titles, bin_labels, frequencies).plot(ax)

    def _draw(self, ax: Any) -> None:
        n_panels = len(self.titles)
        self.axes_ = make_panels(
            ax, n_panels, int(np.ceil(np.sqrt(n_panels))), height_fraction=0.72
        )
        for panel, title, bin_labels, frequencies in zip(
            self.axes_, self.titles, self.marks, self.shares, strict=True
        ):
            is_numeric = sum(isinstance(bin_label, list) for bin_label in bin_labels) > 1
            draw = _draw_numeric_column if is_numeric else _draw_categorical_column
            draw(panel, bin_labels, 100 * frequencies)
            panel.set_title(title, fontsize="medium", **PLAIN_TEXT)
        self.axes_[0].legend(frameon=False)


def _draw_numeric_column(ax: Any, bin_labels: list, frequencies: Array) -> None:
    bin_labels = [bin_label for bin_label in bin_labels if isinstance(bin_label, list)]
    frequencies = frequencies[:, : len(bin_labels)]
    # Omit the outer 0.5% of each tail, so that an extreme value does not stretch the x axis.
    pooled = frequencies.mean(axis=0)
    is_tail = np.minimum(pooled.cumsum(), pooled[::-1].cumsum()[::-1]) < pooled.sum() / 200
    for percentages, (label, color) in zip(frequencies, _SAMPLE_STYLES, strict=True):
        cumulative = np.column_stack([percentages.cumsum() - percentages, percentages.cumsum()])
        ax.plot(
            np.array(bin_labels)[~is_tail].ravel(),
            cumulative[~is_tail].ravel(),
            color=color,
            label=label,
        )
    ax.set(ylabel="% of rows up to", ylim=(0, 102))


def _draw_categorical_column(ax: Any, bin_labels: list, frequencies: Array) -> None:
    names = [
        "a value" if isinstance(bin_label, list) else format_bin_label(bin_label)
        for bin_label in bin_labels
    ]
    top_bins = np.argsort(-np.abs(frequencies[1] - frequencies[0]), kind="stable")
    top_bins = top_bins[frequencies[:, top_bins].any(axis=0)][:6]
    positions = np.arange(len(top_bins))
    for percentages, (label, color), offset in zip(
        frequencies, _SAMPLE_STYLES, (-0.2, 0.2), strict=True
    ):
        ax.barh(positions + offset, percentages[top_bins], 0.4, color=color, label=label)
    ax.set_yticks(positions, [[*names, "missing"][index][:24] for index in top_bins], **PLAIN_TEXT)
    ax.set_xlabel("% of rows")
    ax.invert_yaxis()
