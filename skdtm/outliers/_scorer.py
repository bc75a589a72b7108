"""Outlier scores from the leave-one-out distance to measure."""

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import OutlierMixin, TransformerMixin
from sklearn.preprocessing import FunctionTransformer
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from skdtm._base import atomic
from skdtm._measure.approximate_neighbors import EXACT_SEARCH
from skdtm._measure.base import MetricEstimator, check_leave_one_out_size, make_mass_feature_names
from skdtm._measure.imputation import enable_imputation
from skdtm._measure.measure import EmpiricalMeasure
from skdtm._measure.metric_space import Metric
from skdtm._measure.near_duplicates import (
    match_near_duplicates,
    merge_near_duplicates,
    snap_to_points,
)
from skdtm._measure.subsampling import Subsample, subsample_for_leave_one_out
from skdtm._utils.arrays import Array, Matrix, sample_uniform_box
from skdtm._utils.dataframe import take_rows
from skdtm._utils.parallel import use_threads
from skdtm._utils.validation import (
    Seed,
    check_masses,
    check_option,
    check_order,
    check_output_size,
    check_sample_size,
    check_weights,
)
from skdtm.outliers._attribution import (
    FeatureAttribution,
    check_additive_metric,
    compute_feature_contributions,
)
from skdtm.outliers._fit import FittedScores, fit_multiscale_scores
from skdtm.outliers._fit_local import fit_local_scores
from skdtm.outliers._multiscale import MultiscaleDTM, combine_dtm_ratios, compute_ratios
from skdtm.outliers._robust_stats import compute_duplicate_match_rtol
from skdtm.outliers._threshold import (
    center_threshold,
    check_contamination,
    compute_calibration,
    compute_p_values,
    compute_threshold_for_fraction,
)
from skdtm.outliers._unsupervised_scores import compute_roc_auc, compute_shrinkage_factors


class DTMOutlierScorer(OutlierMixin, TransformerMixin, MetricEstimator):
    """Detect outliers by their distance to the nearest fraction of the data.

    A training sample is excluded from its neighbors. Training samples and new samples are therefore
    scored alike, and there is no ``novelty`` switch.

    In a Pipeline it passes its scores to the next step. To drop the outliers before a model, use
    :class:`OutlierFilter`, as in ``OutlierFilter(KMeans(3))``.

    Parameters
    ----------
    m : {"auto", "local"}, float or sequence of float, default="auto"
        Mass: the fraction of the data that each sample is compared with.

        - ``"auto"`` uses 6, 12, 24, ... neighbors, up to a quarter of the samples. The score is the
          largest ratio of a sample's DTM to the median DTM. Small distant groups are flagged.
        - ``"local"`` uses 6 neighbors, and compares a sample's DTM with that of its neighbors.
          Sparse and small clusters are kept, which suits filtering before clustering. Isolated
          samples, extreme samples and repeated sentinel values such as -9999 are flagged too.
        - A number in (0, 1] is a fraction of the samples, and the score is the leave-one-out DTM.
        - Several numbers are combined as by ``"auto"``.
    q : float, default=2
        Order of the mean of the distances, at least 1. ``inf`` gives the largest one.
    contamination : "auto" or float, default="auto"
        Fraction to flag of samples from the training distribution, in (0, 0.5]. Samples with tied
        scores get the same label. ``"auto"`` puts the threshold in the tail of the scores, or lower
        if noise fills the bounding box.
    metric : str or callable, default="euclidean"
        A metric of :func:`sklearn.metrics.pairwise_distances`. ``"nan_euclidean"`` accepts missing
        values. With ``"precomputed"``, `X` holds the distances to the training samples, as a matrix
        or as a sparse graph of nearest neighbors.
    metric_params : dict, default=None
        Arguments of the metric.
    max_samples : int or float, default=None
        Compare queries with a stratified subsample of this number, or this fraction, of the
        distinct samples; 1.0 uses all. None uses all for a numeric `m`. With None and a large
        data set, ``"auto"`` and ``"local"`` search exactly only where an approximate search proves
        inaccurate or a sample looks anomalous, and ``"auto"`` evaluates its larger masses on a
        subsample.
    n_jobs : int, default=None
        Number of joblib workers.
    random_state : int, RandomState or None, default=None
        Seed of the subsample that `max_samples` draws. Nothing else is random.
    verbose : int, default=0
        1 shows a progress bar.

    Attributes
    ----------
    offset_ : float
        Samples whose `score_samples` is below this are outliers.
    threshold_rule_ : {"tail", "strays", "background", "contamination"}
        ``"background"`` where uniform noise was found, and is flagged too. Otherwise
        ``"strays"`` for the other rules of ``m="local"``, and ``"tail"`` for any other `m`. Models
        of earlier releases may also have ``"gap"`` or ``"stored"``.
    masses_ : ndarray of shape (n_masses,)
        The masses in use, in ascending order.
    training_scores_ : ndarray of shape (n_samples,)
        `score_samples` of the training samples.
    points_ : ndarray or sparse array of shape (n_points, n_features), or None
        The distinct samples that queries are compared with. None if the metric is precomputed.
    weights_ : ndarray of shape (n_points,)
        Their total weights.
    dtm_ : ndarray of shape (n_points,) or (n_points, n_masses)
        Their leave-one-out DTM, with a column for each mass if there are several.
    bounds_ : ndarray of shape (2, n_features), or None
        The bounding box of the samples, without extreme outliers, in which background noise is
        detected.
    effective_metric_params_ : dict
        `metric_params`, with the parameters that the metric estimates from the training samples.
    n_features_in_ : int
        Number of features seen in `fit`.
    feature_names_in_ : ndarray of str
        Their names, if `X` had any.

    See Also
    --------
    OutlierFilter : Fit another estimator without the outliers.

    References
    ----------
    F. Chazal, D. Cohen-Steiner and Q. Mérigot, "Geometric inference for probability measures",
    Foundations of Computational Mathematics 11, 2011.

    X. Gu, L. Akoglu and A. Rinaldo, "Statistical analysis of nearest neighbor methods for anomaly
    detection", NeurIPS, 2019.

    S. Bates, E. Candès, L. Lei, Y. Romano and M. Sesia, "Testing for outliers with conformal
    p-values", Annals of Statistics 51, 2023.

    Examples
    --------
    >>> from skdtm import DTMOutlierScorer
    >>> X = [[0], [1], [2], [3], [50]]
    >>> scorer = DTMOutlierScorer(m=0.25).fit(X)
    >>> scorer.transform(X).ravel()
    array([ 1.,  1.,  1.,  1., 47.])
    >>> scorer.predict([[1.5], [40]])
    array([ 1, -1])
    >>> X = [[0, 0], [0, 1], [1, 0], [1, 1], [0.5, 9]]
    >>> DTMOutlierScorer().fit(X).explain([[0.5, 20]]).round(2)
    array([[0., 1.]])
    """

    def __init__(
        self,
        m: str | float | ArrayLike = "auto",
        *,
        q: float = 2,
        contamination: str | float = "auto",
        metric: Metric = "euclidean",
        metric_params: dict[str, Any] | None = None,
        max_samples: float | None = None,
        n_jobs: int | None = None,
        random_state: Seed = None,
        verbose: int = 0,
    ) -> None:
        self.m = m
        self.q = q
        self.contamination = contamination
        self.metric = metric
        self.metric_params = metric_params
        self.max_samples = max_samples
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    @atomic
    def fit(self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None) -> Self:
        """Score the training samples and set the threshold.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Training samples, or their square distance matrix.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            Weight of each sample, as a repeat count. ``"auto"`` and ``"local"`` are invariant to
            the scale of the weights.

        Returns
        -------
        DTMOutlierScorer
            This estimator.
        """
        self._check_params()
        X, weights = self._check_training(X, sample_weight)
        with use_threads(self.n_jobs):
            self._fit_samples(X, weights)
        return self

    def _merge_samples(self, X: Matrix, weights: Array) -> tuple[EmpiricalMeasure, Array]:
        """Return the measure on the distinct samples, and each sample's point in it, or -1."""
        training, inverse = EmpiricalMeasure.from_samples(
            X, weights, self.metric, self.metric_params
        )
        check_leave_one_out_size(training, weights)
        if not isinstance(self.m, str):
            return training, inverse
        training, merge_inverse = merge_near_duplicates(training, self._get_workers())
        return training, np.where(inverse < 0, -1, merge_inverse[inverse])

    def _fit_samples(self, X: Matrix, weights: Array) -> None:
        training, inverse = self._merge_samples(X, weights)
        fitted = self._score_training(training)
        self._store_fitted_scores(fitted, X)

        # The threshold and the p-values apply to new samples, which have no duplicates in the
        # training set.
        weighted_points = np.flatnonzero(training.weights)
        deduplicated_scores = fitted.deduplicated_scores[weighted_points]
        point_weights = training.weights[weighted_points]
        self._calibration_ = compute_calibration(deduplicated_scores, point_weights, weights)
        if self.contamination == "auto":
            self.offset_ = -center_threshold(fitted.threshold, fitted.scores)
            self.threshold_rule_ = fitted.rule
        else:
            self.offset_ = -compute_threshold_for_fraction(
                deduplicated_scores, point_weights, float(self.contamination)
            )
            self.threshold_rule_ = "contamination"

        self.training_scores_ = -fitted.scores[inverse]
        zero_weight_rows = np.flatnonzero(inverse < 0)
        if len(zero_weight_rows):
            self.training_scores_[zero_weight_rows] = -self._compute_scores(X[zero_weight_rows])

    def fit_predict(
        self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None
    ) -> Array:
        """Fit, and label the training samples from the same search.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_samples, n_features)
            Training samples, or their square distance matrix.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_samples,), default=None
            Weight of each sample, as a repeat count.

        Returns
        -------
        ndarray of shape (n_samples,)
            1 for an inlier and -1 for an outlier.
        """
        self.fit(X, y, sample_weight)
        return np.where(self.training_scores_ < self.offset_, -1, 1)

    def _check_params(self) -> None:
        if isinstance(self.m, str):
            check_option(self.m, "m", ["auto", "local"])
        else:
            check_masses(self.m)
        check_order(self.q)
        check_contamination(self.contamination)

    def _draw_subsample(self, measure: EmpiricalMeasure) -> Subsample | None:
        if self.max_samples is None:
            return None
        size = check_sample_size(self.max_samples, np.count_nonzero(measure.weights), min_size=2)
        return subsample_for_leave_one_out(measure, size, check_random_state(self.random_state))

    def _score_training(self, training: EmpiricalMeasure) -> FittedScores:
        if isinstance(self.m, str):
            masses = None
            training = enable_imputation(training)
        else:
            masses = np.unique(check_masses(self.m))
            check_output_size(len(training.weights), len(masses), "Use fewer values of m.")

        subsample = self._draw_subsample(training)
        if masses is None and self.m == "local":
            return fit_local_scores(training, subsample, float(self.q), self._get_workers())
        needs_threshold = self.contamination == "auto"
        return fit_multiscale_scores(
            training, subsample, masses, float(self.q), needs_threshold, self._get_workers()
        )

    def _store_fitted_scores(self, fitted: FittedScores, X: Matrix) -> None:
        multiscale = fitted.multiscale
        self._store_measure(multiscale.measure, X)
        self.masses_ = multiscale.masses
        self._q_ = multiscale.q
        self._sampled_measure_ = multiscale.sampled_measure
        self._n_sampled_masses_ = multiscale.n_sampled_masses
        self._neighbor_search_ = multiscale.neighbor_search
        self._n_neighbors_ = multiscale.n_neighbors
        self._match_rtol_ = 0.0  # a numeric `m` gives the exact DTM of the unmodified query
        if isinstance(self.m, str):
            self._match_rtol_ = compute_duplicate_match_rtol(
                multiscale.measure, fitted.min_distance_ratio
            )
        self.dtm_ = fitted.support_dtm[:, 0] if len(self.masses_) == 1 else fitted.support_dtm
        self._median_dtm_: Any = fitted.median_dtm
        self.bounds_ = fitted.bounds
        self._local_model_ = fitted.local_model

    def _get_multiscale_dtm(self) -> MultiscaleDTM:
        return MultiscaleDTM(
            measure=self._measure_,
            masses=self.masses_,
            q=self._q_,
            sampled_measure=self._sampled_measure_,
            n_sampled_masses=self._n_sampled_masses_,
            neighbor_search=self._neighbor_search_,
            n_neighbors=self._n_neighbors_,
        )

    def _get_support_dtm(self) -> Array:
        return self.dtm_.reshape(len(self.dtm_), -1)

    def _match_points(self, X: Matrix) -> Array:
        ivf_index = self._neighbor_search_.ivf_index
        min_mass_dtm = self._get_support_dtm()[:, 0]
        return match_near_duplicates(
            self._measure_, ivf_index, X, min_mass_dtm, self._match_rtol_, self._get_workers()
        )

    def _compute_scores(self, X: Matrix) -> Array:
        matches = self._match_points(X)
        multiscale = self._get_multiscale_dtm()
        workers = self._get_workers()
        if self._local_model_ is None:
            dtm = multiscale.compute_leave_one_out_dtm(X, matches, self._get_support_dtm(), workers)
            return combine_dtm_ratios(dtm, self._median_dtm_)
        scores = self._local_model_.support_scores[matches]
        unmatched = np.flatnonzero(matches < 0)
        if len(unmatched):
            scores[unmatched] = self._local_model_.compute_scores(multiscale, X[unmatched], workers)
        return scores

    def _draw_uniform_points(self) -> Array:
        if self.bounds_ is None:
            raise ValueError(
                "score and noise_scores draw uniform points, which is not possible with "
                "metric='precomputed'. Search with labels and scoring='roc_auc' instead."
            )
        return sample_uniform_box(self.bounds_, self._measure_.space.is_binary)

    def _score_simulated_points(self, points: Array, factors: Array) -> Array:
        """Score `points` as new samples, with their DTM multiplied by `factors`."""
        multiscale = self._get_multiscale_dtm()
        workers = self._get_workers()
        if self._local_model_ is not None:
            return self._local_model_.compute_scores(multiscale, points, workers) * factors[:, 0]
        dtm = multiscale.compute_dtm(points, workers)
        return combine_dtm_ratios(dtm * factors, self._median_dtm_)

    def transform(self, X: ArrayLike) -> Array:
        """Compute the outlier score, as a column.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            Queries, or their distances to the training samples.

        Returns
        -------
        ndarray of shape (n_queries, 1)
            Larger for more outlying samples.
        """
        return -self.score_samples(X)[:, None]

    def score_samples(self, X: ArrayLike) -> Array:
        """Compute the negative of the outlier score.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            Queries, or their distances to the training samples.

        Returns
        -------
        ndarray of shape (n_queries,)
            Lower for more outlying samples.
        """
        return -self._compute_scores(self._check_queries(X))

    def decision_function(self, X: ArrayLike) -> Array:
        """Compute `score_samples` minus `offset_`.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            Queries, or their distances to the training samples.

        Returns
        -------
        ndarray of shape (n_queries,)
            Negative for outliers.
        """
        return self.score_samples(X) - self.offset_

    def predict(self, X: ArrayLike) -> Array:
        """Label samples, whether seen in training or new.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            Queries, or their distances to the training samples.

        Returns
        -------
        ndarray of shape (n_queries,)
            1 for an inlier and -1 for an outlier.
        """
        return np.where(self.decision_function(X) < 0, -1, 1)

    def p_values(self, X: ArrayLike) -> Array:
        """Compute the probability that a new inlier scores at least as high.

        This is the conformal p-value: one plus the number of training samples that are at least as
        outlying, divided by one plus the number of training samples. ``p <= 0.01`` flags 1% of new
        samples from the training distribution. Outliers in the training set make it conservative.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            Queries, or their distances to the training samples.

        Returns
        -------
        ndarray of shape (n_queries,)
            Values in (0, 1]; small for outliers.
        """
        return compute_p_values(-self.score_samples(X), self._calibration_)

    def noise_scores(self) -> Array:
        """Compute `score_samples` of uniform noise in the box `bounds_`, as a baseline.

        Returns
        -------
        ndarray of shape (n_points,)
            Lower for more outlying points. The points are the same at every call.
        """
        check_is_fitted(self)
        return -self._score_simulated_points(self._draw_uniform_points(), factors=np.ones((1, 1)))

    def _find_scoring_mass_indices(self, X: Matrix, matches: Array) -> Array:
        """Return, for each row of `X`, the index in `masses_` of the mass that sets its score."""
        if len(self.masses_) == 1:
            return np.zeros(X.shape[0], np.intp)
        dtm = self._get_multiscale_dtm().compute_leave_one_out_dtm(
            X, matches, self._get_support_dtm(), self._get_workers()
        )
        return compute_ratios(dtm, self._median_dtm_).argmax(axis=1)

    def _compute_attribution(self, X: Matrix) -> FeatureAttribution:
        check_additive_metric(self._measure_.space)
        check_output_size(X.shape[0], X.shape[1], "Pass X in smaller batches.")
        point_matches = self._match_points(X)
        if self._match_rtol_ > 0:
            X = snap_to_points(self._measure_, X, point_matches)
        multiscale = self._get_multiscale_dtm()
        mass_indices = self._find_scoring_mass_indices(X, point_matches)

        contributions, barycenters = np.empty((2, *X.shape))
        for mass_index in np.unique(mass_indices):
            if multiscale.sampled_measure is not None and multiscale.is_sampled(mass_index):
                measure = multiscale.sampled_measure
                neighbor_search = EXACT_SEARCH
                support_dtm = np.zeros(len(measure.weights))  # only exact duplicates match
            else:
                measure = multiscale.measure
                neighbor_search = multiscale.neighbor_search
                support_dtm = self._get_support_dtm()[:, 0]
            rows = np.flatnonzero(mass_indices == mass_index)
            matches = measure.match_points(X[rows], support_dtm)
            m = float(self.masses_[mass_index])
            contributions[rows], barycenters[rows] = compute_feature_contributions(
                measure, neighbor_search, X[rows], matches, m, self._q_, self._get_workers()
            )
        return FeatureAttribution(contributions, barycenters)

    def barycenters(self, X: ArrayLike) -> Array:
        """Compute the mean of the neighbors that `explain` compares each sample with.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            Queries.

        Returns
        -------
        ndarray of shape (n_queries, n_features)
            Mass-weighted means. NaN where the feature is missing in every neighbor.
        """
        return self._compute_attribution(self._check_queries(X)).barycenters

    def explain(self, X: ArrayLike) -> Any:
        """Compute each feature's exact contribution to the DTM, at the mass that sets the score.

        The metric must be a sum over features, as the Euclidean and Manhattan ones are.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            Queries.

        Returns
        -------
        ndarray of shape (n_queries, n_features)
            Fractions that sum to 1 for each sample, all equal for a sample at distance 0. After
            ``set_output``, a DataFrame with the feature names.
        """
        contributions = self._compute_attribution(self._check_queries(X)).contributions

        # scikit-learn has no public API for the `set_output` container, so transform one row.
        first_row = self.transform(take_rows(X, np.array([0])))
        if isinstance(first_row, np.ndarray):
            return contributions
        library = type(first_row).__module__.split(".")[0]
        names = self._check_input_features(None)
        frame_builder = FunctionTransformer(
            lambda _: contributions, feature_names_out=lambda *_: names
        )
        return frame_builder.set_output(transform=library).fit_transform(X)

    def score(self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None) -> float:
        """Measure, without labels, how well the scores separate `X` from simulated outliers.

        This is the ROC AUC between `X` and uniform points in the box `bounds_`, of which one in
        twenty belongs to a group of 2% of the mass. It suits a search over `m`, and ignores the
        threshold.

        Parameters
        ----------
        X : array-like or sparse matrix of shape (n_queries, n_features)
            Held-out samples.
        y : None
            Ignored.
        sample_weight : array-like of shape (n_queries,), default=None
            Weight of each sample, as a repeat count.

        Returns
        -------
        float
            Between 0 and 1; larger is better.
        """
        scores = -self.score_samples(X)
        points = self._draw_uniform_points()
        weights = check_weights(sample_weight, len(scores))
        factors = compute_shrinkage_factors(len(points), self.masses_, self._q_)
        return compute_roc_auc(scores, weights, self._score_simulated_points(points, factors))

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> Array:
        """Return the output feature name: ``dtm_ratio``, or as in ``dtm_m0.05`` for one mass.

        Parameters
        ----------
        input_features : array-like of str, default=None
            Only checked against the names seen in `fit`.

        Returns
        -------
        ndarray of str
            One name.
        """
        self._check_input_features(input_features)
        if self._median_dtm_ is None:
            return np.array(make_mass_feature_names(self.masses_), object)
        return np.array(["dtm_ratio"], object)
