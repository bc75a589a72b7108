"""
Estimate a long-tailed density
==============================

Two features of 569 breast tumors. No single bandwidth fits both the mode and the tail, whereas the
DTM's neighborhood widens where samples are sparse. Both models are cross-validated.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neighbors import KernelDensity
from sklearn.preprocessing import scale

from skdtm import DTMDensity

X = scale(load_breast_cancer().data[:, [3, 16]])
cv = KFold(shuffle=True, random_state=0)
masses = np.geomspace(0.005, 1, 12)
dtm_search = GridSearchCV(DTMDensity(), {"m": masses}, cv=cv).fit(X)
kde_search = GridSearchCV(KernelDensity(), {"bandwidth": np.geomspace(0.1, 2, 12)}, cv=cv).fit(X)

x, y = np.meshgrid(np.linspace(-2, 6, 100), np.linspace(-2, 6, 100))
figure, axes = plt.subplots(1, 3, figsize=(12, 3.8), layout="constrained")
for ax, search in zip(axes, (kde_search, dtm_search), strict=False):
    log_density = search.score_samples(np.c_[x.ravel(), y.ravel()]).reshape(x.shape)
    contours = ax.contourf(x, y, log_density, np.arange(-9, 0.5, 0.5), cmap="Blues", extend="min")
    ax.scatter(*X.T, s=3, c="black", linewidths=0)
    ax.set(title=type(search.estimator).__name__, xlim=(-2, 6), ylim=(-2, 6))
    ax.set(xlabel="mean area, scaled", ylabel="concavity error, scaled")
figure.colorbar(contours, ax=axes[1], label="log density")
axes[2].semilogx(masses, dtm_search.cv_results_["mean_test_score"], "o-")
axes[2].set(title="Choosing m", xlabel="m", ylabel="held-out score")
plt.show()
