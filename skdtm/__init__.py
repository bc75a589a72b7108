"""Scikit-learn estimators that treat a data set as a measure."""

from skdtm import datasets, plotting, selection
from skdtm._utils.migrations import register_module_aliases
from skdtm.audit import TableAuditor
from skdtm.cluster import DTMClustering
from skdtm.compression import CompressedEstimator, MeasureCompressor, MeasureFamilyCompressor
from skdtm.drift import DriftTest, EnergyTest
from skdtm.metrics import energy_distance, pairwise_signature_distances, signature_distance
from skdtm.neighbors import KPDTM, DTMClassifier, DTMDensity, DTMTransformer
from skdtm.outliers import DTMOutlierScorer, OutlierFilter
from skdtm.signature import DTMSignatureTest, DTMSignatureTransformer
from skdtm.topology import DTMOffset, DTMPersistence

__version__ = "0.5.0"

register_module_aliases()

__all__ = [
    "KPDTM",
    "CompressedEstimator",
    "DTMClassifier",
    "DTMClustering",
    "DTMDensity",
    "DTMOffset",
    "DTMOutlierScorer",
    "DTMPersistence",
    "DTMSignatureTest",
    "DTMSignatureTransformer",
    "DTMTransformer",
    "DriftTest",
    "EnergyTest",
    "MeasureCompressor",
    "MeasureFamilyCompressor",
    "OutlierFilter",
    "TableAuditor",
    "datasets",
    "energy_distance",
    "pairwise_signature_distances",
    "plotting",
    "selection",
    "signature_distance",
]
