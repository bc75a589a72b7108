"""
A search over m and K
=====================

Uniform noise biases the KMeans centers of four clusters. An unsupervised grid search selects the
mass ``m`` of the outlier filter and the number of clusters K.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.cluster import KMeans
from sklearn.datasets import make_blobs
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

from skdtm import OutlierFilter

rng = np.random.default_rng(0)
blobs, _ = make_blobs(900, centers=[[-6, 0], [0, -1], [6, 2], [0, 7]], random_state=0)
X = rng.permutation(np.vstack([blobs, rng.uniform(-30, 30, (100, 2))]))  # 10% noise

model = Pipeline([("scale", StandardScaler()), ("filter", OutlierFilter(KMeans(random_state=0)))])
grid = {"filter__detector__m": [0.01, 0.03, 0.1], "filter__estimator__n_clusters": range(2, 8)}
search = GridSearchCV(model, grid).fit(X)
labels = search.predict(X)  # -1 for an outlier

_, (left_ax, middle_ax, right_ax) = plt.subplots(1, 3, figsize=(12, 3.8), layout="constrained")
colors = np.array(["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#bbbbbb"])  # label -1 is gray

unfiltered = KMeans(4, random_state=0).fit_predict(model["scale"].fit_transform(X))
left_ax.scatter(*X.T, s=8, c=colors[unfiltered], linewidths=0)
left_ax.set(title="KMeans alone, with K = 4", xticks=[], yticks=[])

masses, cluster_counts = grid.values()
scores = search.cv_results_["mean_test_score"].reshape(len(masses), -1)
for m, mass_scores, marker in zip(masses, scores, "ox+", strict=True):
    middle_ax.plot(cluster_counts, mass_scores, marker=marker, label=f"m = {m}")
middle_ax.set(title="The search", xlabel="K", ylabel="held-out score")
middle_ax.legend()

best_m, best_k = search.best_params_.values()
right_ax.scatter(*X.T, s=8, c=colors[labels], linewidths=0)
right_ax.set(title=f"Filtered, with m = {best_m} and K = {best_k}", xticks=[], yticks=[])
plt.show()
