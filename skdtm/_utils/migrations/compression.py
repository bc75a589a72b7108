"""Migrations of the compressors."""

import numpy as np

from skdtm._utils.migrations.base import Migrations, State, make_record


def _migrate_compressor_from_1(state: State) -> None:
    state["_summary_"] = state.pop("summary_")


def _migrate_kernel_from_2(state: State) -> None:
    state["_kernel_"] = state["kernel"], state["exponent"], state["bandwidth_"]


def _migrate_compressor_from_3(state: State) -> None:
    state["inertia_"] = np.nan


def _migrate_kernel_from_4(state: State) -> None:
    name, exponent, bandwidth = state["_kernel_"]
    state["_kernel_"] = make_record("Kernel", name=name, exponent=exponent, bandwidth=bandwidth)


def _migrate_compressor_from_4(state: State) -> None:
    _migrate_kernel_from_4(state)
    summary = state.pop("_summary_")
    state["_coreset_"] = make_record(
        "Coreset",
        points=summary["points"],
        weights=summary["weights"],
        indices=summary["indices"],
        n_samples_seen=summary["n_seen"],
        pending_mass=summary["fresh"],
    )


def _migrate_family_from_4(state: State) -> None:
    """Format 4 did not constrain the centers."""
    _migrate_kernel_from_4(state)
    state["_bounds_"] = np.array([[-np.inf], [np.inf]])


MIGRATIONS: Migrations = {
    1: {"MeasureCompressor": _migrate_compressor_from_1},
    2: {
        "MeasureCompressor": _migrate_kernel_from_2,
        "MeasureFamilyCompressor": _migrate_kernel_from_2,
    },
    3: {"MeasureCompressor": _migrate_compressor_from_3},
    4: {
        "MeasureCompressor": _migrate_compressor_from_4,
        "MeasureFamilyCompressor": _migrate_family_from_4,
    },
}
