"""Migrations of `TableAuditor`.

Formats 3 and 4 stored nested tuples, and read the tuning constants from their modules.
"""

import math
from typing import Any

from skdtm._utils.migrations.base import Migrations, State, make_record
from skdtm._utils.migrations.measure import migrate_ivf_index_from_3


def _migrate_auditor_from_3(state: State) -> None:
    """Format 3 audited only the encoded columns, and had no rule but that for typos."""
    encoder, (codes, cardinalities, arrays), baselines = state["_model_"]
    column_indices, transforms, categorical_columns = encoder

    n_coordinates = max(1, codes.shape[1] - len(cardinalities) + sum(cardinalities))
    centroids, members = arrays["cells"]
    ivf_index = migrate_ivf_index_from_3(centroids, members, len(codes), n_coordinates)
    encoded = [categories[:n_encoded] for categories, _, n_encoded in categorical_columns]
    encoder = column_indices, transforms, encoded
    reference = codes, cardinalities, arrays | {"cells": ivf_index}

    numeric_indices = column_indices[: len(transforms)]
    categorical_indices = column_indices[len(transforms) :]
    parsers = dict.fromkeys(numeric_indices, ("number", None, False))
    vocabularies: dict[int, tuple] = {}
    for j, (categories, counts, _) in zip(categorical_indices, categorical_columns, strict=True):
        parsers[j] = "category", None, False
        vocabularies[j] = categories, counts, (), True, 0, [], 0, None, None
    empty_lists: dict[int, list] = {j: [] for j in numeric_indices}
    rules: tuple = vocabularies, empty_lists, empty_lists, {}, {}, [], []
    state["_model_"] = parsers, rules, (encoder, reference, baselines)


def _convert_tuple(class_name: str, field_names: str, values: Any, **extra_fields: Any) -> State:
    """Return the record of `values`, whose names are the words of `field_names`."""
    fields = dict(zip(field_names.split(), values, strict=True))
    return make_record(class_name, **fields, **extra_fields)


def _convert_parser(values: tuple) -> State:
    parser = _convert_tuple("ColumnParser", "kind number_format is_padded", values, notations=())
    if number_format := parser["number_format"]:
        field_names = "prefix suffix decimal_mark"
        parser["number_format"] = _convert_tuple("NumberFormat", field_names, number_format)
    return parser


def _convert_vocabulary(values: tuple) -> State:
    typo_params = make_record(
        "TypoParams",
        min_count_ratio=4,
        max_edit_fraction=0.25,
        max_canonical_characters=12_000,
        max_common_typo_count=30,
        max_other_typo_count=2,
        max_variant_ratio=0.5,
        max_short_code_length=3,
        min_canonical_token_count=3,
        min_dominant_fraction=0.1,
    )
    field_names = (
        "categories counts text_format has_typos n_singleton_typos distinct_categories "
        "extra_typo_count token_corrector matches"
    )
    vocabulary = _convert_tuple("Vocabulary", field_names, values, typo_params=typo_params)
    counts = vocabulary["counts"]
    n_singletons = max(1, (counts == 1).sum() - vocabulary["n_singleton_typos"])
    vocabulary["unseen_score"] = -1.4 * math.log10(n_singletons / (counts.sum() + 1))
    text_format = vocabulary["text_format"] or (None, None)
    vocabulary["text_format"] = _convert_tuple("TextFormat", "patterns length", text_format)
    if (token_counts := vocabulary["token_corrector"]) is not None:
        vocabulary["token_corrector"] = make_record("TokenCorrector", counts=token_counts)
    return vocabulary


def _convert_dependency(values: tuple) -> State:
    is_strong = values[-1]
    return _convert_tuple(
        "FunctionalDependency",
        "determinant dependent strength modes mode_counts pairs pair_counts is_strong",
        values,
        min_support=3,
        majority_ratio=5 if is_strong else 1.25,
        determinant_weight=0.9 if is_strong else 0,
    )


def _convert_rule_detector(values: tuple) -> State:
    vocabularies, *other_values, dependencies = values
    return _convert_tuple(
        "RuleDetector",
        "sentinel_values valid_tokens date_lengths discrete_values id_columns",
        other_values,
        vocabularies={j: _convert_vocabulary(fields) for j, fields in vocabularies.items()},
        dependencies=list(map(_convert_dependency, dependencies)),
        rule_score=3.5,
        threshold=2.8,
    )


def _convert_transform(values: tuple) -> State:
    return _convert_tuple(
        "NormalScoreTransform",
        "knots scores tail_scales limits mode",
        values,
        log_slope=2,
        is_discrete=len(values[0]) <= 10,
    )


def _convert_encoder(column_indices: list, transforms: list, categories: list) -> State:
    return make_record(
        "TableEncoder",
        column_indices=column_indices,
        transforms=list(map(_convert_transform, transforms)),
        categories=categories,
    )


def _convert_reference_set(codes: Any, cardinalities: list, arrays: dict) -> State:
    params = make_record(
        "ReferenceParams",
        n_candidates=64,
        n_neighbors=20,
        mass=0.3,
        extreme_code=2.2,
        max_predictor_code=3,
        indicator_scale=0.7,
        n_folds=5,
        self_match_atol=1e-4,
    )
    index_field_names = "centroids members coarse_centroids direction max_shard_size"
    return make_record(
        "ReferenceSet",
        codes=codes,
        cardinalities=cardinalities,
        params=params,
        means=arrays["means"],
        precisions=arrays["precisions"],
        residuals=arrays["residuals"],
        ivf_index=_convert_tuple("IVFIndex", index_field_names, arrays["cells"]),
    )


def _convert_baselines(values: tuple) -> State:
    params = make_record(
        "ScoringParams",
        numeric_offset=0.35,
        categorical_offset=0.25,
        dispersion_weight=1 / 16,
        min_best_support=0.7,
        localization_threshold=2,
        n_candidate_cells=3,
        max_errors_per_row=3,
        min_error_score=1.5,
    )
    *quantiles, sentinels = values
    return _convert_tuple(
        "ColumnBaselines",
        "modes distances extreme_distances supports",
        quantiles,
        sentinels=[_convert_tuple("SentinelCode", "column code score", item) for item in sentinels],
        params=params,
    )


def _convert_neighbor_detector(encoder: tuple, reference: tuple, baselines: tuple) -> State:
    return make_record(
        "NeighborDetector",
        encoder=_convert_encoder(*encoder),
        reference=_convert_reference_set(*reference),
        baselines=_convert_baselines(baselines),
    )


def _migrate_auditor_from_4(state: State) -> None:
    state["_column_names_"] = state.pop("_names_")
    state["_matches_by_name_"] = state.pop("_by_name_")
    parsers, rules, neighbors = state["_model_"]
    state["_model_"] = make_record(
        "AuditModel",
        parsers={j: _convert_parser(values) for j, values in parsers.items()},
        rule_detector=_convert_rule_detector(rules),
        neighbor_detector=None if neighbors is None else _convert_neighbor_detector(*neighbors),
    )


MIGRATIONS: Migrations = {
    3: {"TableAuditor": _migrate_auditor_from_3},
    4: {"TableAuditor": _migrate_auditor_from_4},
}
