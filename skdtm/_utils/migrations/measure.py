"""Migrations of the stored measure, and of the estimators in `neighbors` and `topology`."""

from typing import Any

import numpy as np

from skdtm._utils.migrations.base import Migrations, State, make_record


def migrate_measure_from_1(state: State) -> None:
    """Format 1 left out a weight of one, and read the metric from the parameters."""
    weights = state["weights_"]
    params = state.pop("effective_metric_params_", {})
    metric = state.get("metric", "euclidean")
    state["_measure_"] = state["points_"], weights, metric, params, np.ones(len(weights))


def _migrate_offset_from_1(state: State) -> None:
    migrate_measure_from_1(state)
    state["m_"] = float(state["m"])


def _migrate_transformer_from_2(state: State) -> None:
    """Format 2 read these from the parameters at each query."""
    state.update(_masses_=np.array(state["m"], np.float64, ndmin=1), _q_=float(state["q"]))


def migrate_ivf_index_from_3(
    centroids: Any, members: list, n_points: int, n_features: int
) -> tuple:
    """Format 3 computed the shards' direction and size at each query."""
    direction = np.random.default_rng(0).standard_normal(n_features)
    direction /= 2 ** int(np.log2(8 * n_features))
    coarse_centroids = np.empty(0, np.intp)
    return centroids, members, coarse_centroids, direction, max(4096, 8 * int(np.sqrt(n_points)))


def _migrate_measures_from_3(state: State) -> None:
    """Format 3 kept a measure's imputation among the parameters of its metric."""
    for name, value in state.items():
        if not name.endswith("_measure_") or value is None:
            continue
        points, weights, metric, params, excluded_weights = value
        params = dict(params)
        imputation = (
            params.pop("absent", None),
            params.pop("horizon", np.inf),
            params.pop("reach", np.inf),
        )
        state[name] = points, weights, metric, params, excluded_weights, imputation


def _migrate_measures_from_4(state: State) -> None:
    """Format 4 stored each measure as a tuple, in an attribute that ends in `_measure_`."""
    for name, value in state.items():
        if not name.endswith("_measure_") or value is None:
            continue
        points, weights, metric, params, excluded_weights, imputation_fields = value
        column_moments, fill_distance, n_graph_neighbors = imputation_fields
        imputation = make_record(
            "Imputation",
            column_moments=column_moments,
            fill_distance=fill_distance,
            n_graph_neighbors=n_graph_neighbors,
        )
        space = make_record("MetricSpace", metric=metric, params=params, imputation=imputation)
        fields = {"weights": weights, "space": space, "excluded_weights": excluded_weights}
        if points is None:
            state[name] = make_record("PrecomputedMeasure", **fields)
        else:
            state[name] = make_record("EmpiricalMeasure", points=points, **fields)


def _migrate_classifier_from_4(state: State) -> None:
    """Format 4 stored the class weights in CSR layout, and read the noise tolerance at queries."""
    weights, point_indices, class_bounds = state.pop("_members_")
    state["_class_measures_"] = make_record(
        "ClassMeasures",
        measure=state["_measure_"],
        class_indices=np.arange(len(class_bounds) - 1).repeat(np.diff(class_bounds)),
        point_indices=point_indices,
        weights=weights,
        spacing=state.pop("_spacing_"),
        noise_rtol=min(0.15, 1e-9 ** (1 / state["n_features_in_"])),
        hub_indices=np.empty(0, np.intp),
    )
    state["_label_model_"] = make_record(
        "LabelModel",
        inverse_temperature=state.pop("_sharpness_"),
        duplicate_weight=state.pop("_copy_weight_"),
        transition_matrix=state.pop("label_noise_"),
    )
    # Format 4 fitted no frequent points, and no weight reaches these thresholds.
    state["_frequent_point_model_"] = make_record(
        "FrequentPointModel",
        observation_weight=1.0,
        min_weight=np.inf,
        min_trusted_weight=np.inf,
        prior_count=1.0,
    )


def _migrate_transformer_from_4(state: State) -> None:
    state["_training_dtm_"] = None


def _migrate_kpdtm_from_4(state: State) -> None:
    state["_components_"] = state.pop("_pieces_")


MIGRATIONS: Migrations = {
    1: {"DTMTransformer": migrate_measure_from_1, "DTMOffset": _migrate_offset_from_1},
    2: {"DTMTransformer": _migrate_transformer_from_2},
    3: {"MeasureEstimator": _migrate_measures_from_3},
    4: {
        "MeasureEstimator": _migrate_measures_from_4,
        "DTMClassifier": _migrate_classifier_from_4,
        "DTMTransformer": _migrate_transformer_from_4,
        "KPDTM": _migrate_kpdtm_from_4,
    },
}
