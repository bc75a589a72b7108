"""Migrations of the meta-estimators."""

from typing import Any

import numpy as np

from skdtm._utils.migrations.base import Migrations, State, make_record


def _migrate_filter_from_1(state: State) -> None:
    """Format 1 read a clusterer's metric from its parameters, and looked through no Pipeline."""
    state["_self_affinities_"] = None
    if "labels_" not in state:
        return
    del state["likelihood_"]
    clusterer = state["estimator_"]
    state["_fingerprints_"] = state["_geometry_"] = None
    if hasattr(clusterer, "predict"):
        return
    metric: Any = getattr(clusterer, "metric", None)
    params = dict(getattr(clusterer, "metric_params", None) or {})
    if metric == "minkowski" and getattr(clusterer, "p", None):
        params["p"] = clusterer.p
    if state["inliers_"] is None and metric != "precomputed":
        geometry = {"kernel": "precomputed"}
    else:
        geometry = {
            "metric": "euclidean" if metric in (None, "infinity", "p", "pyfunc") else metric
        }
    state["_geometry_"] = geometry | {"params": params, "n_steps": 0}


def _migrate_filter_from_2(state: State) -> None:
    """`score` no longer needs a model of the clusters."""
    state.pop("_likelihood_", None)


def _migrate_metric_spec_from_4(state: State) -> None:
    """Format 4 stored a dictionary, with the kind of the metric as a key."""
    if "_geometry_" not in state:
        return
    stored = state.pop("_geometry_") or {}
    state["_metric_spec_"] = None
    state["_n_preceding_steps_"] = stored.get("n_steps", 0)
    for key, kind in {"metric": "metric", "kernel": "kernel", "of_table": "pairwise"}.items():
        if key in stored:
            state["_metric_spec_"] = make_record(
                "MetricSpec", kind=kind, function=stored[key], params=stored["params"]
            )


def _convert_row_hashes(sorted_hashes: Any, order: Any, verification_hashes: Any = None) -> State:
    """Format 2 stored no second hash, so the first, which has the seed 0, verifies itself."""
    has_second_hash = verification_hashes is not None
    if not has_second_hash:
        verification_hashes = sorted_hashes[np.argsort(order)]
    return make_record(
        "RowHashIndex",
        sorted_hashes=sorted_hashes,
        order=order,
        verification_hashes=verification_hashes,
        verification_seed=int(has_second_hash),
    )


def _drop_default_metadata_request(state: State) -> None:
    """Drop the metadata request that the filter set on its default detector: it is automatic now.

    A request made by `set_fit_request` is the user's, and is kept.
    """
    for name in ("detector", "detector_"):
        attributes = getattr(state.get(name), "__dict__", {})
        request = attributes.get("_metadata_request")
        if request is None or request.owner != "DTMOutlierScorer":
            continue
        requests = request.fit.requests, request.score.requests
        if requests == ({"sample_weight": True}, {"sample_weight": None}):
            del attributes["_metadata_request"]


def _migrate_filter_from_4(state: State) -> None:
    _drop_default_metadata_request(state)
    _migrate_metric_spec_from_4(state)
    if "labels_" in state:  # without the training samples, `score` uses the held-out ones alone
        state["_training_sample_"] = state["_pairwise_score_"] = None
    if "_fingerprints_" in state:
        hashes = state.pop("_fingerprints_")
        state["_row_hash_index_"] = None if hashes is None else _convert_row_hashes(*hashes)


def _migrate_compressed_estimator_from_4(state: State) -> None:
    _migrate_metric_spec_from_4(state)
    if "_rows_" in state:
        state["_transformed_points_"] = state.pop("_rows_")


MIGRATIONS: Migrations = {
    1: {"OutlierFilter": _migrate_filter_from_1},
    2: {"OutlierFilter": _migrate_filter_from_2},
    4: {
        "OutlierFilter": _migrate_filter_from_4,
        "CompressedEstimator": _migrate_compressed_estimator_from_4,
    },
}
