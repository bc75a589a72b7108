"""Outlier detection and filtering."""

from skdtm.outliers._filter import OutlierFilter
from skdtm.outliers._scorer import DTMOutlierScorer

__all__ = ["DTMOutlierScorer", "OutlierFilter"]
