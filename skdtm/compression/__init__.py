"""Compression of a measure to the K weighted points that are closest to it.

With a kernel h, the squared distance between K points x_k with weights w_k and a target measure is

    D^2 = 2 sum_k w_k b(x_k) - sum_kl w_k w_l h(x_k - x_l) - E h(y - y'),

where b(x) = E h(x - y) is the potential of the target. The last term is constant and costs O(n^2),
so the solvers omit it and minimize the remainder, called the objective.
"""

from skdtm.compression._compressed_estimator import CompressedEstimator
from skdtm.compression._compressor import MeasureCompressor
from skdtm.compression._family import MeasureFamilyCompressor

__all__ = ["CompressedEstimator", "MeasureCompressor", "MeasureFamilyCompressor"]
