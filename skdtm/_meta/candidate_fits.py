"""Fitting an estimator on candidate training sets, and selecting the fit by validation loss.

The effect of sample weights cannot be inferred from an estimator's signature. They restore the
meaning of an SVC's `C`, but multiply the step size of gradient descent until it diverges. A fit on
a few points is cheap, so each candidate is fitted.

Warnings from these fits are suppressed per thread. `warnings.catch_warnings` replaces state that
all threads share, so overlapping threads restore each other's. Instead, a filter ignores a category
that matches every warning, but only in the thread that requested it. joblib runs its tasks in that
thread meanwhile, so their warnings are suppressed too.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
from joblib import parallel_config
from sklearn import config_context, get_config
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.utils.metadata_routing import get_routing_for_object

from skdtm._meta.indexing import strip_step_prefix
from skdtm._meta.introspection import flatten_steps, list_nested_estimators, make_weight_params
from skdtm._utils.arrays import Array
from skdtm._utils.callbacks import UNREPORTED_TASK, FitTask

_suppressed_categories: ContextVar[list[type] | None] = ContextVar(
    "suppressed_categories", default=None
)


class _SuppressedWarningMeta(type):
    def __subclasscheck__(cls, category: type) -> bool:
        categories = _suppressed_categories.get()
        if categories is None:
            return False
        categories.append(category)
        return True


class _SuppressedWarning(Warning, metaclass=_SuppressedWarningMeta):
    """Every category is a subclass of this one while the current thread suppresses warnings."""


_SUPPRESSION_FILTER = ("ignore", None, _SuppressedWarning, None, 0)


@contextmanager
def suppress_warnings() -> Iterator[list[type]]:
    """Suppress warnings in this thread, and yield a list that collects their categories."""
    categories: list[type] = []
    token = _suppressed_categories.set(categories)
    filters: Any = warnings.filters
    filters.insert(0, _SUPPRESSION_FILTER)
    try:
        # Suppression fails in worker threads: scikit-learn resets the shared filters at each task.
        with parallel_config(backend="sequential"):
            yield categories
    finally:
        _suppressed_categories.reset(token)
        with suppress(ValueError):  # the filters were reset meanwhile
            filters.remove(_SUPPRESSION_FILTER)


_LOSS_ATOL = 2e-3  # a negligible loss: that of misclassifying 0.1% of the samples
# Ratios between losses. Closer to 1, sampling noise decides more often. See
# `bench_compressed_estimator_sweep`.
_MAX_TIED_LOSS_RATIO = 1.02
_MIN_WORSE_LOSS_RATIO = 1.2
# Automatic requests route the weights to the scorer of an estimator with internal tuning.
_ROUTING_CONFIG = {"enable_metadata_routing": True, "enable_metadata_auto_requests": True}
_NO_ROUTING_CONFIG = {"enable_metadata_routing": False}


def _clone_with_weight_requests(estimator: Any) -> Any:
    """Return a clone of `estimator` that requests `sample_weight` wherever it is accepted.

    Metadata routing must be enabled.
    """
    estimator = clone(estimator)
    for sub_estimator in list_nested_estimators(estimator):
        for method in ("fit", "score"):
            setter = getattr(sub_estimator, f"set_{method}_request", None)
            if setter is not None and "sample_weight" in signature(setter).parameters:
                setter(sample_weight=True)
    return estimator


def _can_route_weights(estimator: Any) -> bool:
    """Return whether routing passes `sample_weight` to the sub-estimators of `estimator`."""
    # scikit-learn raises NameError for a method that is annotated with an undefined type.
    routing_errors = NotImplementedError, ValueError, NameError
    with config_context(**_ROUTING_CONFIG), suppress(*routing_errors):
        final_step = _clone_with_weight_requests(flatten_steps(estimator)[-1])
        return bool(get_routing_for_object(final_step).consumes("fit", ["sample_weight"]))
    return False  # a sub-estimator does not support routing


def accepts_only_routed_weights(estimator: Any) -> bool:
    """Return whether `estimator` is a classifier or regressor that needs routing for weights."""
    is_predictor = is_classifier(estimator) or is_regressor(estimator)
    has_argument = make_weight_params(estimator, np.ones(1)) is not None
    return is_predictor and not has_argument and _can_route_weights(estimator)


def accepts_sample_weight(estimator: Any) -> bool:
    return make_weight_params(estimator, np.ones(1)) is not None or _can_route_weights(estimator)


class FitData(NamedTuple):
    X: Any
    y: Any
    weights: Array | None


class PreparedFit(NamedTuple):
    """An unfitted clone, with the arguments of its `fit` and the routing mode that they need."""

    model: Any
    training_set: FitData
    params: dict[str, Any]
    uses_routing: bool

    def run(self, method: Callable[..., Any] | None = None) -> Any:
        """Call `model.fit`, or else `method(model, X, y, params)`, and return its result."""
        with config_context(**(_ROUTING_CONFIG if self.uses_routing else _NO_ROUTING_CONFIG)):
            if method is None:
                return self.model.fit(self.training_set.X, self.training_set.y, **self.params)
            return method(self.model, self.training_set.X, self.training_set.y, self.params)


def prepare_fit(estimator: Any, training_set: FitData, params: dict[str, Any]) -> PreparedFit:
    """Clone `estimator` for a fit on `training_set` with the user's `params`.

    `estimator` need not request `training_set.weights`.
    """
    has_routed_params = bool(params) and get_config()["enable_metadata_routing"]
    if training_set.weights is None:
        return PreparedFit(clone(estimator), training_set, params, has_routed_params)
    weight_arguments = make_weight_params(estimator, training_set.weights)
    if weight_arguments is not None and not has_routed_params:
        return PreparedFit(
            clone(estimator), training_set, params | weight_arguments, uses_routing=False
        )
    with config_context(**_ROUTING_CONFIG):
        model = _clone_with_weight_requests(estimator)
    return PreparedFit(
        model, training_set, params | {"sample_weight": training_set.weights}, uses_routing=True
    )


def _predict_class_probabilities(model: Any, validation_set: FitData) -> tuple[Array, Array]:
    """Return the predicted probabilities, or else one-hot predictions, and the one-hot labels."""
    if hasattr(model, "predict_proba"):
        probabilities = np.asarray(model.predict_proba(validation_set.X))
        return probabilities, validation_set.y[:, None] == model.classes_
    classes = np.unique(validation_set.y)
    labels = np.asarray(model.predict(validation_set.X))
    return 1.0 * (labels[:, None] == classes), validation_set.y[:, None] == classes


def _compute_validation_loss(model: Any, validation_set: FitData) -> float:
    """Return the mean squared error of `model` on `validation_set`.

    The errors are those of class probabilities, multi-output labels or regression targets. For
    probabilities, half the L1 error in the class frequencies is added.
    """
    X, y, weights = validation_set
    bias = 0.0
    if is_classifier(model) and y.ndim == 1:
        errors = np.subtract(*_predict_class_probabilities(model, validation_set))
        if hasattr(model, "predict_proba"):  # squared errors barely reflect a wrong base rate
            bias = np.abs(np.average(errors, axis=0, weights=weights)).sum() / 2
    elif is_classifier(model):
        errors = 1.0 * (np.asarray(model.predict(X)).reshape(y.shape) != y)
    else:
        dispersion = np.abs(y - y.mean(axis=0)).mean(axis=0) + 1e-300
        errors = (np.asarray(model.predict(X)).reshape(y.shape) - y) / dispersion
    sample_losses = (errors**2).reshape(len(y), -1).sum(axis=1)
    return float(np.average(sample_losses, weights=weights) + bias)


class _CandidateFit(NamedTuple):
    model: Any  # or the exception if the fit failed
    loss: float  # inf if it cannot be computed
    has_warned: bool

    @classmethod
    def from_prepared_fit(
        cls, fit: PreparedFit, validation_set: FitData, task: FitTask = UNREPORTED_TASK
    ) -> _CandidateFit:
        with task.report(fit.model), suppress_warnings() as categories:
            try:
                fit.run()
            except Exception as error:
                return cls(error, np.inf, has_warned=False)
            has_warned = len(categories) > 0
            loss = np.inf
            with suppress(Exception):
                # `min` replaces NaN with inf.
                loss = min(np.inf, _compute_validation_loss(fit.model, validation_set))
        return cls(fit.model, loss, has_warned)


def select_best_fit(
    estimator: Any,
    candidates: Sequence[FitData],
    validation_set: FitData,
    params: dict[str, Any],
    task: FitTask,
) -> tuple[int, Any]:
    """Return the index and the model of the first of `candidates` with a near-minimal loss.

    Only the warnings of that fit are emitted. The last candidate should be the simplest: it is
    selected if no loss can be computed, and its exception, if any, is raised.
    """
    candidate_fits = []
    for candidate in candidates:
        fit = prepare_fit(estimator, candidate, params)
        candidate_fits.append(
            _CandidateFit.from_prepared_fit(
                fit, validation_set, task.create_subtask("fit-candidate")
            )
        )
    losses = np.array([candidate_fit.loss for candidate_fit in candidate_fits])
    best_index = -1
    if losses.min() < np.inf:
        is_tied_with_best = losses <= _MAX_TIED_LOSS_RATIO * losses.min() + _LOSS_ATOL
        best_index = int(is_tied_with_best.argmax())
    best_fit = candidate_fits[best_index]
    if isinstance(best_fit.model, Exception):
        raise best_fit.model
    if best_fit.has_warned:
        # Refit, so that the warnings come from the module and line that users' filters match.
        fit = prepare_fit(estimator, candidates[best_index], params)
        with task.create_subtask("refit").report(fit.model):
            fit.run()
    return best_index, best_fit.model


def _run_pilot_fit(estimator: Any, training_set: FitData, validation_set: FitData) -> _CandidateFit:
    """Fit on `training_set`, without the user's fit parameters, to test `estimator`'s behavior."""
    return _CandidateFit.from_prepared_fit(prepare_fit(estimator, training_set, {}), validation_set)


def _get_params_by_name(estimator: Any, name: str) -> dict[str, Any]:
    """Return the parameters called `name` in `estimator` and its sub-estimators."""
    return {
        key: value
        for key, value in estimator.get_params().items()
        if strip_step_prefix(key) == name
    }


def get_class_weights(estimator: Any) -> list[Any]:
    return list(filter(None, _get_params_by_name(estimator, "class_weight").values()))


def favors_rare_classes(estimator: Any, training_set: FitData, validation_set: FitData) -> bool:
    """Return whether `estimator` predicts the majority class at less than half its true odds.

    A fully grown tree does not.
    """
    model, loss, _ = _run_pilot_fit(estimator, training_set, validation_set)
    if loss == np.inf or validation_set.y.ndim > 1:
        return False
    predicted, actual = _predict_class_probabilities(model, validation_set)
    class_frequencies = np.average(actual, axis=0, weights=validation_set.weights)
    majority_class = class_frequencies.argmax()
    true_frequency = class_frequencies[majority_class]
    predicted_frequencies = np.average(predicted, axis=0, weights=validation_set.weights)
    predicted_frequency = predicted_frequencies[majority_class]
    # The odds, cross-multiplied.
    return bool(
        2 * predicted_frequency * (1 - true_frequency) < true_frequency * (1 - predicted_frequency)
    )


def is_worse_when_scaled(
    estimator: Any, unscaled: tuple[FitData, FitData], scaled: tuple[FitData, FitData]
) -> bool:
    """Return whether scaling the features clearly raises the validation loss of `estimator`.

    `unscaled` and `scaled` each hold a training set and a validation set.
    """
    seeds = dict.fromkeys(_get_params_by_name(estimator, "random_state"), 0)
    seeded_estimator = clone(estimator).set_params(**seeds)
    unscaled_loss = _run_pilot_fit(seeded_estimator, *unscaled).loss
    scaled_loss = _run_pilot_fit(seeded_estimator, *scaled).loss
    return _MIN_WORSE_LOSS_RATIO * unscaled_loss + _LOSS_ATOL < scaled_loss < np.inf
