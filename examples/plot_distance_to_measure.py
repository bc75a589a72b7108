"""
A distance that is robust to outliers
=====================================

The distance to the nearest sample is small around every outlier. The distance to the nearest 10%
of the iris samples is small only in dense regions.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_iris

from skdtm import DTMTransformer
from skdtm.plotting import DTMFieldDisplay

outliers = np.random.default_rng(0).uniform([4, 0], [8.5, 8], (12, 2))
X = np.vstack([load_iris().data[:, [0, 2]], outliers])
masses = {"To the nearest row": 1 / len(X), "To the nearest tenth: m = 0.1": 0.1}

_, axes = plt.subplots(1, 2, figsize=(9, 3.6), layout="constrained")
for ax, (title, m) in zip(axes, masses.items(), strict=True):
    DTMFieldDisplay.from_estimator(DTMTransformer(m).fit(X), X, ax=ax)
    ax.set(title=title, xlabel="sepal length, cm", ylabel="petal length, cm")
plt.show()
