"""Two-sample tests for a change of distribution."""

from skdtm.drift._energy import EnergyTest
from skdtm.drift._table_drift import DriftTest

__all__ = ["DriftTest", "EnergyTest"]
