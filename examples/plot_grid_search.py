"""
Choose m and K without labels
=============================

Each estimator has a ``score`` that a plain :class:`~sklearn.model_selection.GridSearchCV` can use.
The data has four blobs and 15% noise.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs
from sklearn.model_selection import GridSearchCV

from skdtm import DTMOutlierScorer, MeasureCompressor, OutlierFilter
from skdtm.selection import smallest_within

rng = np.random.default_rng(0)
blobs, _ = make_blobs(850, centers=[[-12, -9], [-6, 10], [9, 12], [11, -6]], random_state=0)
X = rng.permutation(np.vstack([blobs, rng.uniform(-20, 20, (150, 2))]))

searches = {
    "DTMOutlierScorer": GridSearchCV(
        DTMOutlierScorer(), {"m": [0.001, 0.003, 0.01, 0.03, 0.1, 0.25]}
    ),
    "OutlierFilter(KMeans())": GridSearchCV(
        OutlierFilter(KMeans(random_state=0)), {"estimator__n_clusters": range(2, 9)}
    ),
    # The score increases with n_clusters, so select the smallest within tolerance of the best.
    "MeasureCompressor": GridSearchCV(
        MeasureCompressor(random_state=0),
        {"n_clusters": [2, 4, 8, 16, 32]},
        refit=smallest_within(0.05),
    ),
}
score_names = [
    "AUC against simulated outliers",
    "agreement with DTMClustering",
    "minus squared energy distance",
]

_, axes = plt.subplots(1, 3, figsize=(11, 3.4), layout="constrained")
for ax, (name, search), score_name in zip(axes, searches.items(), score_names, strict=True):
    ((parameter, best_value),) = search.fit(X).best_params_.items()
    ax.plot(search.param_grid[parameter], search.cv_results_["mean_test_score"], "o-")
    ax.axvline(best_value, color="#d55e00", linestyle="--", label=f"chosen: {best_value}")
    ax.set(title=name, xlabel=parameter, ylabel=f"held-out {score_name}")
    ax.legend()
axes[0].set_xscale("log")
plt.show()
