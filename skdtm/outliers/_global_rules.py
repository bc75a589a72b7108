"""The rules of `m="local"` that compare a sample with the whole data set.

Outliers that are each other's neighbors have an ordinary local ratio. These rules detect them. Let
d be a sample's DTM at the smallest mass, D(m) its DTM at mass m, and R the *bulk radius*: the upper
quartile of D(1/4). Each rule gives a *threshold ratio*, which is above 1 where the rule applies.

Isolated:   d > fence   and   d > D(1/4) / 2   and   d > D(1/4) - R

    In high dimensions, noise has only about twice the inliers' d. But its nearest neighbors are
    hardly nearer than a quarter of the data, unlike those of a small cluster. The last condition
    holds for a sample whose nearest neighbors are in the bulk, by the triangle inequality. It
    keeps a wide, distant cluster, and is omitted if too few samples fail it to form one.

Extreme:    (D(1/4) > 20 R   or   d > 5 * the 98th percentile of d)   and   D(1/100) > D(1/4) / 3

    The sample is far from the bulk or from its neighbors, and is not in a compact cluster of a
    hundredth of the data.

The third rule is in `_sentinels`.
"""

from typing import NamedTuple

import numpy as np

from skdtm._measure.measure import EmpiricalMeasure
from skdtm._measure.subsampling import subsample_by_cell, subsample_measure
from skdtm._utils.arrays import Array, Matrix
from skdtm._utils.parallel import Workers
from skdtm._utils.serialization import serializable
from skdtm._utils.stats import compute_upper_quantile
from skdtm.outliers._multiscale import compute_ratios
from skdtm.outliers._robust_stats import (
    EXTREME_DTM_RATIO,
    MAX_MASS,
    MAX_NEIGHBORS,
    MIN_CLUSTER_FRACTION,
    MIN_CLUSTER_MASS,
    MIN_DENSITY_RATIO,
    RARE_FRACTION,
    compute_effective_size,
    compute_sqrt_weights,
)
from skdtm.outliers._sentinels import SentinelValues
from skdtm.outliers._threshold import compute_fence

# A smaller factor detects more samples with shuffled features, and flags more of clean tails.
_ISOLATION_FENCE_FACTOR = 1.75
# A smaller value flags the boundaries of small clusters; a larger one keeps some uniform noise.
_ISOLATION_CONTRAST = 1 / 2
# Fewer sparse samples that are each other's neighbors are noise, and more are a wide cluster.
_MIN_SPARSE_CLUSTER_FRACTION = 0.015
# A smaller value flags the tails of distant clusters; a larger one keeps some wide noise.
_EXTREME_CONTRAST = 1 / 3
# A smaller ratio detects groups nearer to a surface, and flags small, sparse clusters.
_EXTREME_GAP_RATIO = 5


@serializable
class SubsampledDTM(NamedTuple):
    measure: EmpiricalMeasure
    mass: float

    def compute_dtm(self, X: Matrix, q: float, workers: Workers) -> Array:
        return self.measure.compute_dtm(X, np.array([self.mass]), q, workers)[:, 0]


@serializable
class IsolationRule(NamedTuple):
    fence: float = np.inf
    contrast: float = 0.0
    bulk_radius: float = np.inf

    def compute_threshold_ratios(self, dtm: Array, bulk_dtm: Array) -> Array:
        """Return the ratios from d and D(1/4). They are 0 below the fence."""
        min_dtm = np.maximum(self.contrast * bulk_dtm, bulk_dtm - self.bulk_radius)
        ratios = compute_ratios(dtm, np.maximum(self.fence, min_dtm))
        return np.where(dtm > self.fence, ratios, 0)


@serializable
class ExtremeRule(NamedTuple):
    max_dtm: float
    max_bulk_dtm: float
    contrast: float
    cluster: SubsampledDTM  # gives D(1/100)

    def compute_threshold_ratios(
        self, X: Matrix, dtm: Array, bulk_dtm: Array, q: float, workers: Workers
    ) -> Array:
        """Return the ratios of `X` from d and D(1/4). They are 0 unless one of these is large."""
        distance_ratios = np.maximum(
            compute_ratios(dtm, self.max_dtm), compute_ratios(bulk_dtm, self.max_bulk_dtm)
        )
        ratios = np.zeros(len(dtm))
        rows = np.flatnonzero(distance_ratios > 1)
        if len(rows):
            # A cluster has at least the mass of d, which also excludes the sample itself.
            cluster_dtm = np.maximum(self.cluster.compute_dtm(X[rows], q, workers), dtm[rows])
            dispersion_ratios = compute_ratios(cluster_dtm, self.contrast * bulk_dtm[rows] + 1e-300)
            ratios[rows] = np.minimum(distance_ratios[rows], dispersion_ratios)
        return ratios


class RuleRatios(NamedTuple):
    isolation: Array
    gross_error: Array  # the larger ratio of the extreme and sentinel rules


@serializable
class GlobalRules(NamedTuple):
    """The fitted rules. The score of each is its ratio times its `*_scale`."""

    bulk: SubsampledDTM | None = None  # gives D(1/4)
    isolation: IsolationRule = IsolationRule()
    extreme: ExtremeRule | None = None
    sentinels: SentinelValues = SentinelValues()
    isolation_scale: float = 0.0
    gross_error_scale: float = 0.0

    def compute_threshold_ratios(
        self, X: Matrix, dtm: Array, bulk_dtm: Array, q: float, workers: Workers
    ) -> RuleRatios:
        gross_error_ratios = self.sentinels.compute_threshold_ratios(X)
        if self.extreme is not None:
            extreme_ratios = self.extreme.compute_threshold_ratios(X, dtm, bulk_dtm, q, workers)
            gross_error_ratios = np.maximum(gross_error_ratios, extreme_ratios)
        return RuleRatios(
            self.isolation.compute_threshold_ratios(dtm, bulk_dtm), gross_error_ratios
        )

    def convert_to_scores(self, rule_ratios: RuleRatios) -> Array:
        isolation_scores = self.isolation_scale * rule_ratios.isolation
        return np.maximum(isolation_scores, self.gross_error_scale * rule_ratios.gross_error)

    def compute_scores(self, X: Matrix, dtm: Array, q: float, workers: Workers) -> Array:
        """Return the scores of the samples `X`, whose DTM at the smallest mass is `dtm`."""
        if self.bulk is None:
            return np.zeros(len(dtm))
        bulk_dtm = self.bulk.compute_dtm(X, q, workers)
        return self.convert_to_scores(self.compute_threshold_ratios(X, dtm, bulk_dtm, q, workers))


def _draw_subsamples(
    training: EmpiricalMeasure, workers: Workers
) -> tuple[SubsampledDTM, SubsampledDTM]:
    """Return D(1/4) and D(1/100), each from a subsample with `MAX_NEIGHBORS` points in its mass."""
    bulk = subsample_measure(training, round(MAX_NEIGHBORS / MAX_MASS), np.random.RandomState(0))
    cluster = subsample_by_cell(training, round(MAX_NEIGHBORS / MIN_CLUSTER_MASS), bulk, workers)
    return (
        SubsampledDTM(bulk.detach(training.rows), MAX_MASS),
        SubsampledDTM(cluster.detach(training.rows), MIN_CLUSTER_MASS),
    )


def fit_global_rules(
    training: EmpiricalMeasure,
    dtm: Array,
    clipped_dtm: Array,
    min_ratio: float,
    q: float,
    workers: Workers,
) -> tuple[GlobalRules, RuleRatios]:
    """Return the rules, and their ratios at the training points.

    `clipped_dtm` is from `clip_duplicate_dtm`, and `min_ratio` from `estimate_min_distance_ratio`.
    """
    sqrt_weights = compute_sqrt_weights(training)
    graph_mass = training.space.imputation.n_graph_neighbors / compute_effective_size(training)
    is_sparse_graph = graph_mass < MAX_MASS
    if is_sparse_graph:
        bulk = cluster = SubsampledDTM(training.detach(training.rows), graph_mass)
    else:
        bulk, cluster = _draw_subsamples(training, workers)

    # Frequent values have a DTM of 0 at every mass, which `clipped_dtm` corrects. A sparse graph
    # gives only a smaller mass, from which the radius is extrapolated in the intrinsic dimension.
    bulk_dtm = bulk.compute_dtm(training.rows, q, workers)
    bulk_radius = compute_upper_quantile(np.maximum(bulk_dtm, clipped_dtm), sqrt_weights, MAX_MASS)
    bulk_radius *= min_ratio ** np.emath.logn(MIN_DENSITY_RATIO, MAX_MASS / bulk.mass)

    upper_dtm = compute_upper_quantile(clipped_dtm, sqrt_weights, 2 * MIN_CLUSTER_MASS)
    extreme = ExtremeRule(
        max_dtm=_EXTREME_GAP_RATIO * float(upper_dtm),
        max_bulk_dtm=EXTREME_DTM_RATIO * float(bulk_radius),
        contrast=_EXTREME_CONTRAST,
        cluster=cluster,
    )
    rules = GlobalRules(
        bulk, extreme=extreme, sentinels=SentinelValues.from_measure(training, bulk.measure)
    )
    if not is_sparse_graph:
        fence = compute_fence(
            clipped_dtm, sqrt_weights, MIN_CLUSTER_FRACTION, _ISOLATION_FENCE_FACTOR, min_ratio
        )
        is_sparse_group = (clipped_dtm > fence) & (dtm < bulk_dtm - bulk_radius)
        group_fraction = np.average(is_sparse_group, weights=sqrt_weights)
        radius = float(bulk_radius) if group_fraction > _MIN_SPARSE_CLUSTER_FRACTION else np.inf
        rules = rules._replace(isolation=IsolationRule(fence, _ISOLATION_CONTRAST, radius))
    rule_ratios = rules.compute_threshold_ratios(training.rows, dtm, bulk_dtm, q, workers)

    # A sparse graph does not show whether distant samples are compact, so many count as a cluster.
    if (
        is_sparse_graph
        and np.average(rule_ratios.gross_error > 1, weights=sqrt_weights) > RARE_FRACTION
    ):
        return GlobalRules(), RuleRatios(rule_ratios.isolation, np.zeros(len(dtm)))
    return rules, rule_ratios
