"""
Clusters of noisy data
======================

Three data sets with 10% of uniform noise. KMeans is given the number of clusters, but cannot follow
a curve or drop a sample. HDBSCAN and ``DTMClustering`` run with their defaults. The titles give the
adjusted Rand index (ARI) with the true clusters, where noise is one more class.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.cluster import HDBSCAN, KMeans
from sklearn.datasets import make_blobs, make_circles, make_moons
from sklearn.metrics import adjusted_rand_score

from skdtm import DTMClustering
from skdtm.plotting import ClusteringDisplay

rng = np.random.default_rng(0)
centers = [[-1, 0], [1, 0.6], [1.2, -0.8], [0.2, 1.4]]
datasets = [
    make_moons(2000, noise=0.08, random_state=0),
    make_circles(2000, noise=0.05, factor=0.5, random_state=0),
    make_blobs(
        [1000, 500, 300, 200], centers=centers, cluster_std=[0.4, 0.2, 0.1, 0.1], random_state=0
    ),
]

_, axes = plt.subplots(3, 3, figsize=(10, 9.5), layout="constrained")
for row_axes, (X, y) in zip(axes, datasets, strict=True):
    X = np.vstack([X, rng.uniform(X.min(axis=0) - 1, X.max(axis=0) + 1, (200, 2))])
    y = np.append(y, np.full(200, -1))
    models = KMeans(y.max() + 1, random_state=0), HDBSCAN(copy=True), DTMClustering()
    for ax, model in zip(row_axes, models, strict=True):
        labels = model.fit_predict(X)
        ClusteringDisplay(X, labels, ["", ""]).plot(ax)
        title = f"{type(model).__name__}: ARI {adjusted_rand_score(y, labels):.2f}"
        ax.set(title=title, xticks=[], yticks=[])
plt.show()
