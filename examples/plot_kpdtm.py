"""
The distance to measure from a few points
=========================================

The k-PDTM replaces 5,000 samples by K points, each with a variance. It is an upper bound on the
DTM that tightens as K grows. Trimming keeps outliers from attracting the points.
"""

import matplotlib.pyplot as plt
import numpy as np

from skdtm import KPDTM, DTMTransformer
from skdtm.datasets import make_circle

X = make_circle(5000, noise=0.05, outliers=0.1, random_state=0)
models = {f"K = {k}": KPDTM(k, m=0.02, trim=0.1, random_state=0) for k in (10, 40)}
models["The DTM and its rows"] = DTMTransformer(m=0.02)

x, y = np.meshgrid(*[np.linspace(-1.4, 1.4, 120)] * 2)
figure, axes = plt.subplots(1, 3, figsize=(12, 3.8), layout="constrained")
for ax, (title, model) in zip(axes, models.items(), strict=True):
    values = model.fit(X).transform(np.c_[x.ravel(), y.ravel()]).reshape(x.shape)
    contours = ax.contourf(x, y, values, np.linspace(0, 1, 11), cmap="Blues_r", extend="max")
    points, marker_size = (model.cluster_centers_, 25) if isinstance(model, KPDTM) else (X, 1)
    ax.scatter(*points.T, s=marker_size, c="#e69f00", linewidths=0)
    ax.set(title=title, aspect="equal", xlim=(-1.4, 1.4), ylim=(-1.4, 1.4))
figure.colorbar(contours, ax=axes, label="distance")
plt.show()
