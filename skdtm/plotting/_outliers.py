"""Displays of outlier scores and of their feature contributions."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from skdtm._utils.arrays import Array, to_dense
from skdtm._utils.dataframe import take_rows
from skdtm._utils.validation import check_count, check_input
from skdtm.outliers._scorer import DTMOutlierScorer
from skdtm.plotting._base import (
    BLUE,
    GRAY,
    ORANGE,
    PLAIN_TEXT,
    Display,
)
from skdtm.plotting._unwrap import unwrap_estimator

_THRESHOLD_LABELS = {
    "tail": "tail threshold",
    "strays": "local outlier threshold",
    "background": "background noise threshold",
    "contamination": "contamination threshold",
}


@dataclass(eq=False)
class OutlierScoreDisplay(Display):
    """A histogram of outlier scores, with the threshold and the rule that set it.

    Parameters
    ----------
    scores : ndarray of shape (n_samples,)
        The score of each sample; larger is more outlying.
    threshold : float
        Samples with a higher score are flagged.
    rule : str, default=None
        The scorer's `threshold_rule_`.
    background : ndarray of shape (n_points,), default=None
        The scores of uniform noise, drawn as an outline if background noise set the threshold.

    Examples
    --------
    >>> from skdtm import DTMOutlierScorer
    >>> from skdtm.plotting import OutlierScoreDisplay
    >>> X = [[0], [1], [2], [3], [50]]
    >>> OutlierScoreDisplay.from_estimator(DTMOutlierScorer().fit(X), X).scores
    array([ 1.,  1.,  1.,  1., 47.])
    """

    scores: Array
    threshold: float
    rule: str | None = None
    background: Array | None = None

    @classmethod
    def from_estimator(cls, estimator: Any, X: ArrayLike, *, ax: Any = None) -> Self:
        """Score `X` and draw the histogram.

        Parameters
        ----------
        estimator : estimator
            A fitted :class:`~skdtm.DTMOutlierScorer`, or a Pipeline, search, filter or clustering
            that contains one.
        X : array-like of shape (n_samples, n_features)
            Samples to score.
        ax : matplotlib.axes.Axes, default=None
            Axes to draw on. If None, a new figure is created.

        Returns
        -------
        OutlierScoreDisplay
            The display.
        """
        unwrapped = unwrap_estimator(estimator, DTMOutlierScorer)
        scorer = unwrapped.estimator
        scores = -scorer.score_samples(unwrapped.transform(X))
        rule = scorer.threshold_rule_
        background = -scorer.noise_scores() if rule == "background" else None
        return cls(scores, -scorer.offset_, rule, background).plot(ax)

    def _draw(self, ax: Any) -> None:
        # Frequently duplicated samples score zero. They are clipped into the first bin.
        positive = np.append(self.scores[self.scores > 0], self.threshold or 1)
        edges = np.geomspace(0.99 * positive.min(), 1.01 * positive.max(), 51)
        scores = self.scores.clip(positive.min())
        flagged = self.scores > self.threshold
        ax.hist(
            [scores[~flagged], scores[flagged]],
            edges,
            stacked=True,
            color=[BLUE, ORANGE],
            label=["kept", f"flagged ({flagged.mean():.1%})"],
        )
        ax.axvline(
            self.threshold,
            color="black",
            linestyle="--",
            label=_THRESHOLD_LABELS.get(self.rule or "", "threshold"),
        )
        if self.background is None:
            quartiles = np.quantile(scores, [0.25, 0.75])
            ax.axvspan(*quartiles, color=GRAY, alpha=0.3, zorder=0, label="interquartile range")
        else:  # scale the noise histogram to the number of flagged samples
            noise_scale = flagged.sum() / max(1, int(np.sum(self.background > self.threshold)))
            counts = noise_scale * np.histogram(self.background, edges)[0]
            ax.stairs(counts, edges, color="black", label="uniform noise")
        ax.set(xscale="log", xlabel="outlier score", ylabel="samples")
        ax.xaxis.set_major_formatter("{x:g}")
        ax.xaxis.get_minor_locator().set_params(subs=(1.5, 2, 3, 5, 7))
        ax.xaxis.set_minor_formatter("{x:g}" if edges[-1] < 30 * edges[0] else "")
        ax.legend()


@dataclass(eq=False)
class ExplanationDisplay(Display):
    """The feature contributions to one sample's distance, with its values and its neighbors'.

    Parameters
    ----------
    shares : ndarray of shape (n_shown,)
        Fraction of the sample's distance that each feature contributes, in descending order.
    values : ndarray of shape (n_shown,)
        Feature values of the sample.
    typical : ndarray of shape (n_shown,)
        Mean feature values of the neighbors that it was compared with.
    feature_names : list of str
        Names of the features.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from skdtm import DTMOutlierScorer
    >>> from skdtm.plotting import ExplanationDisplay
    >>> scorer = DTMOutlierScorer().fit(load_iris().data)
    >>> ExplanationDisplay.from_estimator(scorer, [[5, 9, 1.4, 0.2]]).feature_names[0]
    'x1'
    """

    shares: Array
    values: Array
    typical: Array
    feature_names: list[str]

    @classmethod
    def from_estimator(
        cls,
        estimator: Any,
        X: ArrayLike,
        *,
        row: int = 0,
        n_features: int = 6,
        ax: Any = None,
    ) -> Self:
        """Explain one sample of `X` and draw the features that contribute most.

        Values are shown in their original units, as far back as the preceding steps scale each
        feature separately.

        Parameters
        ----------
        estimator : estimator
            A fitted :class:`~skdtm.DTMOutlierScorer`, or a Pipeline, search, filter or clustering
            that contains one.
        X : array-like of shape (n_samples, n_features)
            Input data.
        row : int, default=0
            Position in `X` of the sample to explain.
        n_features : int, default=6
            Number of features to show.
        ax : matplotlib.axes.Axes, default=None
            Axes to draw on. If None, a new figure is created.

        Returns
        -------
        ExplanationDisplay
            The display.
        """
        n_features = check_count(n_features, "n_features")
        unwrapped = unwrap_estimator(estimator, DTMOutlierScorer)
        scorer = unwrapped.estimator
        position = np.arange(np.shape(X)[0])[[row]]  # some containers reject negative indices
        sample = unwrapped.transform(take_rows(X, position))
        values = to_dense(check_input(scorer, sample, reset=False, metric="nan_euclidean"))
        (contributions,) = np.asarray(scorer.explain(sample))
        (values, barycenter), names = unwrapped.restore_units(
            np.vstack([values, scorer.barycenters(sample)])
        )
        top_features = np.argsort(-contributions, kind="stable")[:n_features]
        top_names = [names[column] for column in top_features]
        return cls(
            contributions[top_features], values[top_features], barycenter[top_features], top_names
        ).plot(ax)

    def _draw(self, ax: Any) -> None:
        positions = np.arange(len(self.shares))
        bars = ax.barh(positions, 100 * self.shares, color=ORANGE)
        pairs = zip(self.values, self.typical, strict=True)
        annotations = [
            f"{value:.3g} (neighbors: {barycenter:.3g})".replace("nan", "missing")
            for value, barycenter in pairs
        ]
        ax.bar_label(bars, annotations, padding=4)
        ax.set_yticks(positions, self.feature_names, **PLAIN_TEXT)
        ax.set(xlabel="contribution to the distance, %", xlim=(0, 210 * self.shares.max()))
        ax.set_xticks([tick for tick in ax.get_xticks() if tick <= min(100, ax.get_xlim()[1])])
        ax.invert_yaxis()
