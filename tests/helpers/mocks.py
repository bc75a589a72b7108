"""Patches that force a search algorithm or record calls."""

from unittest import mock

from skdtm._measure import ivf_index, subsampling
from skdtm._search import index
from skdtm._search.cost_model import estimate_algorithm_costs
from skdtm._search.reduction import KNEIGHBORS_POWER

ALGORITHMS = ["kd_tree", "scipy_tree", "tiled", "query_tree", "brute_force_jit", "brute_force"]


def force_algorithm(algorithm):
    """Force `algorithm` for every DTM query. k-NN queries still use the cost model."""

    def estimate_forced_costs(points, queries, spec, norm):
        if spec.power == KNEIGHBORS_POWER or (algorithm == "tiled" and norm != 2):
            return estimate_algorithm_costs(points, queries, spec, norm)
        return {
            algorithm: 0,
            "brute_force": 0,
        }  # brute force is the fallback for unresolved queries

    return mock.patch.object(index, "estimate_algorithm_costs", estimate_forced_costs)


def force_approximation(n_points, monkeypatch):
    """Enable subsampling and the approximate index for data with more than `n_points` points."""
    for module in (ivf_index, subsampling):
        monkeypatch.setattr(module, "MAX_EXACT_PAIRS", n_points**2)
    monkeypatch.setattr(ivf_index, "_MAX_EXACT_OPERATIONS", 0)
    monkeypatch.setattr(ivf_index, "_MAX_EXACT_FEATURES", 0)


def spy_on(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))
