"""Base classes of the estimators, and the decorators that make their fits atomic."""

import copy
import functools
from collections.abc import Callable
from typing import Any, Self

from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.metadata_routing import AutoRequestMixin

from skdtm._utils import migrations
from skdtm._utils.migrations.base import State
from skdtm._utils.parallel import verbosity_context
from skdtm._utils.serialization import deserialize, serialize


def _add_rollback[**P, R](fit: Callable[P, R], keeps_fitted_state: bool) -> Callable[P, R]:
    @functools.wraps(fit)
    def atomic_fit(*args: P.args, **kwargs: P.kwargs) -> R:
        estimator: Any = args[0]
        previous_state = vars(estimator)
        try:
            estimator.__dict__ = {
                name: value
                for name, value in previous_state.items()
                if keeps_fitted_state or not name.endswith("_")
            }
            with verbosity_context(getattr(estimator, "verbose", 0)):
                return fit(*args, **kwargs)
        except BaseException:
            estimator.__dict__ = previous_state
            raise

    return atomic_fit


def atomic[**P, R](fit: Callable[P, R]) -> Callable[P, R]:
    """Clear the fitted attributes before `fit`, and restore them if it raises."""
    return _add_rollback(fit, keeps_fitted_state=False)


def atomic_update[**P, R](fit: Callable[P, R]) -> Callable[P, R]:
    """Restore the fitted attributes if `fit` raises. It must replace arrays, not modify them."""
    return _add_rollback(fit, keeps_fitted_state=True)


def _convert_fitted_attributes(state: State, convert: Callable[[Any], Any]) -> State:
    return {name: convert(value) if name.endswith("_") else value for name, value in state.items()}


class VersionedEstimator(AutoRequestMixin, BaseEstimator):
    """An estimator whose pickles carry a format number and load in every later release."""

    def __getstate__(self) -> State:
        state = _convert_fitted_attributes(super().__getstate__(), serialize)
        return state | {migrations.FORMAT_KEY: migrations.FORMAT}

    def __setstate__(self, state: State) -> None:
        state = migrations.migrate_state(state, type(self))
        super().__setstate__(_convert_fitted_attributes(state, deserialize))


class CloudTransformer(TransformerMixin, VersionedEstimator):
    """A stateless transformer of point clouds: `fit` is optional, and freezes the parameters."""

    _settings_: dict[str, Any]

    def _store_params(self) -> Self:
        """Store the parameters that affect the result."""
        params = self.get_params(deep=False)
        self._settings_ = {k: v for k, v in params.items() if k not in ("n_jobs", "verbose")}
        return self

    def _copy_with_stored_params(self) -> Self:
        """Return a shallow copy with the parameters that `fit` stored, if it was called."""
        model = copy.copy(self)
        model.__dict__.update(getattr(self, "_settings_", {}))
        return model

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.requires_fit = tags.input_tags.two_d_array = False
        tags.input_tags.three_d_array = True
        return tags
