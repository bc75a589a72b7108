"""Displays in scikit-learn's style. Drawing needs the ``plot`` extra."""

from skdtm.plotting._audit import AuditDisplay
from skdtm.plotting._clustering import ClusteringDisplay
from skdtm.plotting._compression import CompressionDisplay
from skdtm.plotting._drift import DriftDisplay
from skdtm.plotting._dtm import DTMFieldDisplay
from skdtm.plotting._offset import OffsetDisplay, PersistenceDisplay
from skdtm.plotting._outliers import ExplanationDisplay, OutlierScoreDisplay
from skdtm.plotting._signatures import NullDistributionDisplay, SignatureDisplay

__all__ = [
    "AuditDisplay",
    "ClusteringDisplay",
    "CompressionDisplay",
    "DTMFieldDisplay",
    "DriftDisplay",
    "ExplanationDisplay",
    "NullDistributionDisplay",
    "OffsetDisplay",
    "OutlierScoreDisplay",
    "PersistenceDisplay",
    "SignatureDisplay",
]
