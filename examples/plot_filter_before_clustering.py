"""
Filter outliers before clustering
=================================

Noise biases the centers of KMeans and chains the clusters of single linkage together.
:class:`~skdtm.OutlierFilter` detects the noise and fits the clusterer on the inliers.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.cluster import AgglomerativeClustering
from sklearn.datasets import make_moons
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skdtm import OutlierFilter
from skdtm.plotting import DTMFieldDisplay, OutlierScoreDisplay

moons, _ = make_moons(1500, noise=0.05, random_state=0)
X = np.vstack([moons, np.random.default_rng(0).uniform([-2, -1.5], [3, 2], (400, 2))])

linkage = AgglomerativeClustering(2, linkage="single")
filtered = make_pipeline(StandardScaler(), OutlierFilter(linkage))

_, axes = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
colors = np.array(["#0072b2", "#d55e00", "#bbbbbb"])  # label -1 is gray
for ax, model, title in zip(axes, (linkage, filtered), ("alone", "in OutlierFilter"), strict=True):
    ax.scatter(*X.T, s=8, c=colors[model.fit_predict(X)], linewidths=0)
    ax.set(title=f"Single linkage {title}", xticks=[], yticks=[])

# %%
# The detector's scores are bimodal. The threshold lies between the clusters and the noise.
X_scaled, detector = filtered[0].transform(X), filtered[-1].detector_
_, (left_ax, right_ax) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
DTMFieldDisplay.from_estimator(detector, X_scaled, ax=left_ax)
OutlierScoreDisplay.from_estimator(detector, X_scaled, ax=right_ax)
plt.show()
