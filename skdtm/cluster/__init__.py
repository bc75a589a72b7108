"""Clustering of noisy data."""

from skdtm.cluster._clustering import DTMClustering

__all__ = ["DTMClustering"]
