"""Display of the anomalous cells of one row."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from skdtm._utils.validation import check_count
from skdtm.audit._auditor import TableAuditor
from skdtm.plotting._base import (
    BLUE,
    GRAY,
    ORANGE,
    PLAIN_TEXT,
    Display,
    check_fitted_instance,
    make_panels,
)


@dataclass(eq=False)
class AuditDisplay(Display):
    """The most anomalous cells of one row, compared with the values of similar rows.

    Parameters
    ----------
    cells : list of dict
        Cell records, as returned by :meth:`skdtm.TableAuditor.row_report`.

    Attributes
    ----------
    axes_ : list of matplotlib.axes.Axes
        One for each cell, inside `ax_`.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> from skdtm import TableAuditor
    >>> from skdtm.plotting import AuditDisplay
    >>> patients = load_diabetes(as_frame=True, scaled=False).data
    >>> patients.loc[7, "bmi"] *= 10
    >>> auditor = TableAuditor().fit(patients)
    >>> AuditDisplay.from_estimator(auditor, patients, row=7).cells[0]["column"]
    'bmi'
    """

    cells: list[dict[str, Any]]

    @classmethod
    def from_estimator(
        cls, estimator: TableAuditor, X: Any, *, row: Any, n_features: int = 3, ax: Any = None
    ) -> Self:
        """Audit one row of `X` and draw its most anomalous cells.

        Parameters
        ----------
        estimator : TableAuditor
            Fitted estimator.
        X : data frame or array-like of shape (n_samples, n_features)
            Input data.
        row : label
            Row to draw, identified as in the report: by index label for pandas, else by position.
        n_features : int, default=3
            Number of cells to show.
        ax : matplotlib.axes.Axes, default=None
            Axes to draw on. If None, a new figure is created.

        Returns
        -------
        AuditDisplay
            The display.
        """
        check_fitted_instance(estimator, TableAuditor)
        n_cells = check_count(n_features, "n_features")
        return cls(estimator.row_report(X, row)[:n_cells]).plot(ax)

    def _draw(self, ax: Any) -> None:
        self.axes_ = make_panels(ax, len(self.cells), n_columns=1, height_fraction=0.5)
        for panel, cell in zip(self.axes_, self.cells, strict=True):
            draw = _draw_categorical_cell if np.isnan(cell["low"]) else _draw_numeric_cell
            draw(panel, cell)
            value = _format_value(cell["value"])
            expected = _format_value(cell["expected"])
            title = f"{cell['column']}: {value}, expected {expected} (score {cell['score']:.1f})"
            panel.set_title(title, fontsize="medium", **PLAIN_TEXT)


def _format_value(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _draw_numeric_cell(ax: Any, cell: dict[str, Any]) -> None:
    ax.axvspan(cell["low"], cell["high"], color=BLUE, alpha=0.15, label="plausible")
    jitter = np.linspace(-0.6, 0.6, len(cell["similar"]))
    ax.scatter(cell["similar"], jitter, s=12, color=GRAY, label="similar rows")
    if not isinstance(cell["value"], str):  # unparsed text has no position on a numeric axis
        ax.scatter([cell["value"]], [0], s=60, color=ORANGE, label="this row")
    ax.set(yticks=[], ylim=(-1, 1))
    ax.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False, fontsize="small")


def _draw_categorical_cell(ax: Any, cell: dict[str, Any]) -> None:
    counts = Counter(cell["similar"])
    categories = list(
        dict.fromkeys([cell["value"], *(value for value, _ in counts.most_common(3))])
    )
    positions = np.arange(len(categories))
    ax.barh(positions, [counts[category] for category in categories], color=GRAY)
    ax.scatter([0], [0], s=60, color=ORANGE, clip_on=False)
    ax.set_yticks(positions, [str(category)[:24] for category in categories], **PLAIN_TEXT)
    ax.set_xlabel("similar rows")
    ax.invert_yaxis()
