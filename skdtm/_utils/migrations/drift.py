"""Migrations of the drift tests."""

from skdtm._utils.migrations.base import Migrations, State, make_record


def _migrate_drift_test_from_4(state: State) -> None:
    state["_report_records_"] = state.pop("_lines_")


def _migrate_energy_test_from_4(state: State) -> None:
    """Format 4 stored the witness function in three attributes."""
    name, exponent, bandwidth = state.pop("_kernel_")
    points, weights, offset = state["_witness_"]
    state["_witness_"] = make_record(
        "WitnessFunction",
        points=points,
        weights=weights,
        offset=offset,
        kernel=make_record("Kernel", name=name, exponent=exponent, bandwidth=bandwidth),
        scale=state.pop("_unit_"),
    )


MIGRATIONS: Migrations = {
    4: {"DriftTest": _migrate_drift_test_from_4, "EnergyTest": _migrate_energy_test_from_4}
}
