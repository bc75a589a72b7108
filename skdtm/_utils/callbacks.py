"""Reporting of a fit, as a tree of tasks, to the callbacks of :mod:`sklearn.callback`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

from sklearn import get_config
from sklearn.callback import CallbackContext
from sklearn.utils.metadata_routing import MetadataRouter

# Returns the fitted attributes at the end of a task, or None if there is no model yet.
type AttributeGetter = Callable[[], dict[str, Any] | None]


@dataclass(frozen=True)
class FitTask:
    """One task of a fit, with the arguments of its hooks. Without a `context` it calls no hook."""

    context: CallbackContext | None = None
    estimator: Any = None
    X: Any = None
    y: Any = None
    metadata_by_hook: Any = None

    def create_subtask(self, name: str, max_subtasks: int | None = 0) -> FitTask:
        """Return the next subtask. `max_subtasks` is 0 for a leaf, and None if it is unknown."""
        if self.context is None:
            return self
        context = self.context.subcontext(task_name=name, max_subtasks=max_subtasks)
        return replace(self, context=context)

    def call_begin_hooks(self) -> None:
        if self.context is not None:
            self.context.call_on_fit_task_begin(**self._get_arguments("on_fit_task_begin"))

    def call_end_hooks(self, get_attributes: AttributeGetter | None = None) -> bool:
        """Return whether a callback requests a stop."""
        if self.context is None:
            return False
        arguments = self._get_arguments("on_fit_task_end")
        return self.context.call_on_fit_task_end(
            **arguments, reconstruction_attributes=get_attributes
        )

    def _get_arguments(self, hook_name: str) -> dict[str, Any]:
        metadata = self.metadata_by_hook[hook_name]
        return {"estimator": self.estimator, "X": self.X, "y": self.y, "metadata": metadata}

    @contextmanager
    def report(self, sub_estimator: Any = None) -> Iterator[None]:
        """Call the hooks around a block, and propagate the callbacks to `sub_estimator`."""
        propagation = nullcontext()
        if self.context is not None and sub_estimator is not None:
            propagation = self.context.propagate_callback_context(sub_estimator)
        with propagation:
            self.call_begin_hooks()
            yield
            self.call_end_hooks()


UNREPORTED_TASK = FitTask()


def has_callbacks(estimator: Any) -> bool:
    return hasattr(estimator, "_skl_callbacks")


def _route_to_callbacks(estimator: Any, params: dict[str, Any]) -> Any:
    """Return, for each hook, the entries of `params` that the callbacks request."""
    if not get_config()["enable_metadata_routing"]:
        return estimator._get_manual_callback_params(params.get("sample_weight"))
    router = estimator._add_callback_routing(MetadataRouter(owner=estimator))
    passed_params = {name: value for name, value in params.items() if value is not None}
    return router.route_params(caller="fit", params=passed_params).callback


@contextmanager
def report_fit(
    estimator: Any, X: Any, y: Any, params: dict[str, Any], max_subtasks: int | None = None
) -> Iterator[FitTask]:
    """Yield the root task of a fit. The calling method must be decorated with `with_callbacks`."""
    context = estimator._init_callback_context(max_subtasks=max_subtasks)
    task = FitTask(context, estimator, X, y, _route_to_callbacks(estimator, params))
    task.call_begin_hooks()
    yield task
    task.call_end_hooks(get_attributes=dict)  # the estimator itself has every fitted attribute
