"""Migrations of `DTMOutlierScorer`."""

import numpy as np

from skdtm._utils.arrays import Array
from skdtm._utils.migrations.base import Migrations, State, make_record
from skdtm._utils.migrations.measure import migrate_ivf_index_from_3, migrate_measure_from_1


def _migrate_scorer_from_1(state: State) -> None:
    """Format 1 kept the scores of its distinct points, so these stand for the training rows."""
    migrate_measure_from_1(state)
    scores = state["dtm_"]
    weights = state["weights_"]
    order = np.argsort(scores)
    above = np.append(np.cumsum(weights[order[::-1]])[::-1], 0) + min(1, weights.max())
    state.update(
        masses_=np.array([state["m"]], dtype=np.float64),
        training_scores_=-scores,
        threshold_rule_="stored" if state["contamination"] == "auto" else "contamination",
        _q_=float(state["q"]),
        _calibration_=np.array([np.append(scores[order], np.inf), above / above[0]]),
        _sample_measure_=None,
        _n_sampled_=0,
        _typical_=None,
        _cluster_levels_=None,
    )


def _migrate_scorer_from_2(state: State) -> None:
    state["_peers_"] = None


def _migrate_scorer_from_3(state: State) -> None:
    """In format 3, only `m="local"` had an IVF index, and its results were not corrected."""
    centroids = np.empty(0, np.intp)
    members = []
    if state["_peers_"] is not None:
        centroids, members = state["_peers_"][:2]
        state["_peers_"] = state["_peers_"][2:]
    ivf_index = migrate_ivf_index_from_3(
        centroids, members, len(state["weights_"]), state["n_features_in_"]
    )
    state["_neighbours_"] = ivf_index, 1.0, np.inf
    state.update(_copy_share_=0.0, _isolation_measure_=None, _isolation_fence_=np.inf)


def _convert_cluster_references(state: State, cluster_dtm: Array) -> tuple:
    """Return the local model of format 4 for an `m="local"` scorer of release 0.2.

    That release scored min(d / median, (d / cluster_dtm)^1.5). The stored points keep these scores.
    For a new sample, d / max(median, cluster_dtm / T^(1/3)) crosses the threshold T at the same d.
    """
    median_dtm = state["_typical_"][0]
    cluster_dtm = np.maximum(cluster_dtm, median_dtm)
    with np.errstate(over="ignore"):
        scores = np.minimum(state["dtm_"] / median_dtm, (state["dtm_"] / cluster_dtm) ** 1.5)
    threshold = max(-state["offset_"], 1)
    reference_dtm = np.append(cluster_dtm / threshold ** (1 / 3), median_dtm)
    return np.sqrt(state["weights_"]), reference_dtm, (median_dtm, np.inf), scores, 0.0


def _make_local_model(fields: tuple, bulk_measure: State | None, fence: float) -> State:
    """Return the record of a local model of format 4, whose only global rule was isolation."""
    sqrt_weights, smoothed_dtm, reference_bounds, support_scores, *optional_fields = fields
    bulk = None
    if bulk_measure is not None:
        bulk = make_record("SubsampledDTM", measure=bulk_measure, mass=0.25)
    isolation = make_record("IsolationRule", fence=fence, contrast=0.5, bulk_radius=np.inf)
    isolation_scale = optional_fields[0] if optional_fields else 0.0  # absent in format 3
    no_sentinels = make_record(
        "SentinelValues", features=np.empty(0, np.intp), values=np.empty(0), ratios=np.empty(0)
    )
    return make_record(
        "LocalScoreModel",
        sqrt_weights=sqrt_weights,
        neighbor_weights=None,
        smoothed_dtm=smoothed_dtm,
        min_reference_dtm=reference_bounds[0],
        max_reference_dtm=reference_bounds[1],
        global_rules=make_record(
            "GlobalRules",
            bulk=bulk,
            isolation=isolation,
            extreme=None,
            sentinels=no_sentinels,
            isolation_scale=isolation_scale,
            gross_error_scale=0.0,
        ),
        support_scores=support_scores,
    )


def _migrate_scorer_from_4(state: State) -> None:
    """Format 4 stored tuples, and read the number of neighbors from a constant."""
    ivf_fields, correction_factor, max_unchecked_distance = state.pop("_neighbours_")
    ivf_names = "centroids", "members", "coarse_centroids", "direction", "max_shard_size"
    state["_neighbor_search_"] = make_record(
        "NeighborSearch",
        ivf_index=make_record("IVFIndex", **dict(zip(ivf_names, ivf_fields, strict=True))),
        correction_factor=correction_factor,
        max_unchecked_distance=max_unchecked_distance,
        n_mean_neighbors=6,
    )
    state["_n_neighbors_"] = int(np.clip(np.count_nonzero(state["weights_"]) - 1, 1, 20))

    local_fields = state.pop("_peers_")
    cluster_dtm = state.pop("_cluster_levels_")
    if cluster_dtm is not None:
        local_fields = _convert_cluster_references(state, cluster_dtm)
    bulk_measure = state.pop("_isolation_measure_")
    fence = state.pop("_isolation_fence_")
    state["_local_model_"] = local_fields and _make_local_model(local_fields, bulk_measure, fence)

    state["_sampled_measure_"] = state.pop("_sample_measure_")
    state["_n_sampled_masses_"] = state.pop("_n_sampled_")
    state["_match_rtol_"] = state.pop("_copy_share_")
    state["_median_dtm_"] = state.pop("_typical_")


MIGRATIONS: Migrations = {
    1: {"DTMOutlierScorer": _migrate_scorer_from_1},
    2: {"DTMOutlierScorer": _migrate_scorer_from_2},
    3: {"DTMOutlierScorer": _migrate_scorer_from_3},
    4: {"DTMOutlierScorer": _migrate_scorer_from_4},
}
