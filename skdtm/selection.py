"""Refit rules that select a candidate of a parameter search."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from skdtm._utils.validation import check_number

__all__ = ["smallest_index", "smallest_within"]


def smallest_index(
    cv_results: Mapping[str, Any], tolerance: float, param: str = "n_clusters"
) -> int:
    """Find the candidate that :func:`smallest_within` selects.

    Parameters
    ----------
    cv_results : dict
        The ``cv_results_`` of a search with one metric.
    tolerance : float
        Maximum loss from the best mean score, as a fraction in [0, 1] of the range of mean scores.
    param : str, default="n_clusters"
        The parameter to minimize. The prefix of a pipeline step can be omitted.

    Returns
    -------
    int
        The candidate's index. Among equal values of `param`, the one with the best score.

    Examples
    --------
    >>> from skdtm.selection import smallest_index
    >>> results = {"param_n_clusters": [2, 8, 32], "mean_test_score": [-1.0, -0.13, -0.1]}
    >>> smallest_index(results, 0.05)
    1
    """
    check_number(tolerance, "tolerance", 0, 1, include_boundaries="both")
    searched_params = [key.removeprefix("param_") for key in cv_results if key.startswith("param_")]
    names = (
        [param]
        if param in searched_params
        else [name for name in searched_params if name.endswith(f"__{param}")]
    )
    if len(names) != 1:
        raise ValueError(
            f"param={param!r} must name one of the searched parameters: {searched_params}."
        )
    if "mean_test_score" not in cv_results:
        raise ValueError(
            "cv_results has no 'mean_test_score': smallest_within requires a search with a single "
            "`scoring` metric."
        )
    scores = np.asarray(cv_results["mean_test_score"], dtype=np.float64)
    values = np.ma.asarray(cv_results[f"param_{names[0]}"])
    valid_indices = np.flatnonzero(np.isfinite(scores) & ~np.ma.getmaskarray(values))
    if len(valid_indices) == 0:
        raise ValueError(f"No candidate that sets param={param!r} has a finite mean_test_score.")
    score_losses = scores[valid_indices].max() - scores[valid_indices]
    within_tolerance = valid_indices[score_losses <= tolerance * score_losses.max()]
    return int(min(within_tolerance, key=lambda index: (values[index], -scores[index])))


def smallest_within(
    tolerance: float, param: str = "n_clusters"
) -> Callable[[Mapping[str, Any]], int]:
    """Make a ``refit`` rule that selects the smallest parameter value with a near-best score.

    The compression score increases with the number of points, so the best score alone always
    selects the largest value in the grid.

    Parameters
    ----------
    tolerance : float
        A candidate qualifies if its mean test score is within ``tolerance * (best - worst)`` of
        the best.
    param : str, default="n_clusters"
        The parameter to minimize. The prefix of a pipeline step can be omitted.

    Returns
    -------
    callable
        For the ``refit`` argument of :class:`~sklearn.model_selection.GridSearchCV`.

    Examples
    --------
    >>> from sklearn.datasets import make_blobs
    >>> from sklearn.model_selection import GridSearchCV
    >>> from skdtm import MeasureCompressor
    >>> from skdtm.selection import smallest_within
    >>> X, _ = make_blobs(300, centers=[[0, 0], [30, 0], [0, 30]], random_state=0)
    >>> grid = {"n_clusters": [1, 2, 3, 6]}
    >>> search = GridSearchCV(MeasureCompressor(), grid, refit=smallest_within(0.05))
    >>> search.fit(X).best_params_
    {'n_clusters': 3}
    """
    check_number(tolerance, "tolerance", 0, 1, include_boundaries="both")
    # Unlike a closure, this pickles with the search.
    return functools.partial(smallest_index, tolerance=tolerance, param=param)
