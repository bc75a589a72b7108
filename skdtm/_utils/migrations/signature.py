"""Migrations of the signature test."""

import numpy as np

from skdtm._utils.migrations.base import Migrations, State


def _migrate_test_from_4(state: State) -> None:
    """Add the results by mass. Only those of the most significant mass were stored."""
    state["masses_"] = np.array([state.setdefault("mass_", float(np.min(state["m"])))])
    state["statistics_"] = np.array([state["statistic_"]])
    state["pvalues_"] = np.array([state["pvalue_"]])
    state["n_outliers_"] = state["n_duplicates_"] = (0, 0)

    scale = sum(float((values / len(values)).sum()) / 2 for values in state["signatures_"])
    if state["method"] == "subsample":
        n_smaller = min(map(len, state["signatures_"]))
        scale *= (state["subsample_size"] or int(n_smaller**0.4)) ** 0.5
    state["_effect_scale_"] = scale


MIGRATIONS: Migrations = {4: {"DTMSignatureTest": _migrate_test_from_4}}
