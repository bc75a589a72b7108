"""
Summarize a dataset and preserve its dispersion
===============================================

Thirty weighted points represent the 569 samples of the breast cancer dataset, in all 30 features.
KMeans centers underestimate the dispersion of each feature. Random samples are right on average,
but have a high variance.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.cluster import KMeans
from sklearn.datasets import load_breast_cancer
from sklearn.preprocessing import StandardScaler

from skdtm import MeasureCompressor
from skdtm.plotting import CompressionDisplay

cancer = load_breast_cancer()
X = StandardScaler().fit_transform(cancer.data)
compressor = MeasureCompressor(30, random_state=0).fit(X)
kmeans = KMeans(30, random_state=0).fit(X)
summaries = {
    "MeasureCompressor": (compressor.cluster_centers_, compressor.weights_),
    "KMeans with counts": (kmeans.cluster_centers_, np.bincount(kmeans.labels_)),
    "Random rows": (np.random.default_rng(0).permutation(X)[:30], None),
}

_, (left_ax, right_ax) = plt.subplots(1, 2, figsize=(10, 4.6), layout="constrained")
CompressionDisplay.from_estimator(compressor, X, ax=left_ax)
left_ax.set(xlabel=cancer.feature_names[0], ylabel=cancer.feature_names[1])
for position, (points, weights) in enumerate(summaries.values()):
    deviations = np.abs(points - np.average(points, axis=0, weights=weights))
    ratios = np.average(deviations, axis=0, weights=weights) / np.abs(X).mean(axis=0)
    right_ax.scatter(position + np.linspace(-0.2, 0.2, len(ratios)), ratios, s=14, color="#0072b2")
right_ax.axhline(1, color="black", linewidth=0.8)
right_ax.set_xticks(range(3), summaries)
right_ax.set(ylabel="Mean absolute deviation, over the table's", title="One dot for each column")
plt.show()
