"""Reporting solver iterations to a progress bar and to scikit-learn callbacks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from skdtm._utils.arrays import Array
from skdtm._utils.callbacks import UNREPORTED_TASK, FitTask


@dataclass
class IterationMonitor:
    """Reports each iteration as a subtask of `task`, and records a callback's request to stop.

    `get_attributes` maps the current centers to the fitted attributes of an estimator.
    """

    advance_progress: Callable[[], object] = lambda: None
    task: FitTask = UNREPORTED_TASK
    get_attributes: Callable[[Array], dict[str, Any] | None] = lambda centers: None
    is_stopped: bool = False
    _open_iteration: FitTask | None = None

    def begin_iteration(self) -> None:
        """Open an iteration, unless one is open: a line search calls this at each evaluation."""
        if self._open_iteration is None:
            self._open_iteration = self.task.create_subtask("iteration")
            self._open_iteration.call_begin_hooks()

    def end_iteration(self, centers: Array) -> None:
        """Close the open iteration, if there is one."""
        iteration = self._open_iteration
        if iteration is None:
            return
        self._open_iteration = None
        self.advance_progress()
        self.is_stopped = iteration.call_end_hooks(lambda: self.get_attributes(centers))
