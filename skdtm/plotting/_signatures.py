"""Displays of the two-sample tests."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from skdtm._utils.arrays import Array
from skdtm.drift._energy import EnergyTest
from skdtm.plotting._base import BLUE, GRAY, ORANGE, PLAIN_TEXT, Display, check_fitted_instance
from skdtm.signature._two_sample import DTMSignatureTest


@dataclass(eq=False)
class SignatureDisplay(Display):
    """Two signatures as distribution functions. The area between them is W1.

    Parameters
    ----------
    signatures : tuple of two ndarrays
        The DTM at the points of each sample.
    names : sequence of two str, default=("X", "Y")
        Labels of the samples.

    Examples
    --------
    >>> from skdtm import DTMSignatureTest
    >>> from skdtm.datasets import make_circle, make_spiral
    >>> from skdtm.plotting import SignatureDisplay
    >>> test = DTMSignatureTest().fit(make_circle(100), make_spiral(100))
    >>> SignatureDisplay.from_estimator(test, names=["circle", "spiral"]).ax_.get_xlabel()
    'distance to measure'
    """

    signatures: tuple[Array, ...]
    names: Sequence[str] = ("X", "Y")

    @classmethod
    def from_estimator(
        cls, estimator: DTMSignatureTest, *, names: Sequence[str] = ("X", "Y"), ax: Any = None
    ) -> Self:
        """Draw the signatures of a test.

        Parameters
        ----------
        estimator : DTMSignatureTest
            Fitted estimator.
        names : sequence of two str, default=("X", "Y")
            Labels of the samples.
        ax : matplotlib.axes.Axes, default=None
            Axes to draw on. If None, a new figure is created.

        Returns
        -------
        SignatureDisplay
            The display.
        """
        check_fitted_instance(estimator, DTMSignatureTest)
        return cls(estimator.signatures_, names).plot(ax)

    def _draw(self, ax: Any) -> None:
        quantile_levels = np.linspace(0, 1, 1001)
        x_quantiles, y_quantiles = (
            np.quantile(signature, quantile_levels, method="inverted_cdf")
            for signature in self.signatures
        )
        ax.fill_betweenx(
            quantile_levels, x_quantiles, y_quantiles, color=GRAY, alpha=0.25, linewidth=0
        )
        lines = ax.plot(x_quantiles, quantile_levels, BLUE, y_quantiles, quantile_levels, ORANGE)
        ax.set(xlabel="distance to measure", ylabel="cumulative fraction")
        for text, name in zip(ax.legend(lines, ["X", "Y"]).get_texts(), self.names, strict=True):
            text.set(text=name, **PLAIN_TEXT)


@dataclass(eq=False)
class NullDistributionDisplay(Display):
    """The null distribution of a test, with its statistic.

    Parameters
    ----------
    null_distribution : ndarray of shape (n_resamples,)
        Values of the statistic under the null hypothesis.
    statistic : float
        Observed value of the statistic.
    critical_value : float
        The test rejects if the statistic exceeds this value.
    pvalue : float
        The p-value.

    Examples
    --------
    >>> from skdtm import DTMSignatureTest
    >>> from skdtm.datasets import make_circle
    >>> from skdtm.plotting import NullDistributionDisplay
    >>> X = make_circle(100)
    >>> NullDistributionDisplay.from_estimator(DTMSignatureTest().fit(X, X)).pvalue
    1.0
    """

    null_distribution: Array
    statistic: float
    critical_value: float
    pvalue: float

    @classmethod
    def from_estimator(cls, estimator: DTMSignatureTest | EnergyTest, *, ax: Any = None) -> Self:
        """Draw the null distribution of a test.

        Parameters
        ----------
        estimator : DTMSignatureTest or EnergyTest
            Fitted estimator.
        ax : matplotlib.axes.Axes, default=None
            Axes to draw on. If None, a new figure is created.

        Returns
        -------
        NullDistributionDisplay
            The display.
        """
        check_fitted_instance(estimator, DTMSignatureTest, EnergyTest)
        results = estimator.statistic_, estimator.critical_value_, estimator.pvalue_
        return cls(estimator.null_distribution_, *results).plot(ax)

    def _draw(self, ax: Any) -> None:
        value_range = (0, self.null_distribution.max() or 1)
        ax.hist(
            self.null_distribution, 30, range=value_range, color=GRAY, label="null distribution"
        )
        if np.isfinite(self.critical_value):
            ax.axvline(self.critical_value, color="black", linestyle="--", label="critical value")
        ax.axvline(self.statistic, color=ORANGE, label=f"observed, p = {self.pvalue:.3g}")
        ax.set(xlabel="distance between the samples", ylabel="resamples")
        ax.margins(y=0.4)  # room for the legend
        ax.legend(loc="upper center", framealpha=1)
