"""Features, densities and classification from the distance to measure."""

from skdtm.neighbors._classification import DTMClassifier
from skdtm.neighbors._density import DTMDensity
from skdtm.neighbors._kpdtm import KPDTM
from skdtm.neighbors._transformer import DTMTransformer

__all__ = ["KPDTM", "DTMClassifier", "DTMDensity", "DTMTransformer"]
