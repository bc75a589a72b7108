"""DTM signatures and the two-sample shape test."""

from skdtm.signature._transformer import DTMSignatureTransformer
from skdtm.signature._two_sample import DTMSignatureTest

__all__ = ["DTMSignatureTest", "DTMSignatureTransformer"]
