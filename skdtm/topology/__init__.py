"""Sublevel sets of the DTM and their persistent homology."""

from skdtm.topology._offset import DTMOffset
from skdtm.topology._persistence import DTMPersistence

__all__ = ["DTMOffset", "DTMPersistence"]
