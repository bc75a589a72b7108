"""
Denoise a cloud
===============

:meth:`~skdtm.DTMTransformer.barycenters` maps each sample to the barycenter of its nearest mass
``m``. Both noisy samples and outliers converge to the curve.
"""

import matplotlib.pyplot as plt
import numpy as np

from skdtm import DTMTransformer
from skdtm.datasets import make_circle

X = make_circle(2000, noise=0.08, outliers=0.1, random_state=0)

_, axes = plt.subplots(1, 3, figsize=(10, 3.8), sharex=True, sharey=True, layout="constrained")
for step, ax in enumerate(axes):
    error = np.abs(np.linalg.norm(X, axis=1) - 1).mean()
    ax.scatter(*X.T, s=4, linewidths=0)
    ax.set(aspect="equal", title=f"Step {step}: {error:.3f} from the circle")
    X = DTMTransformer(m=0.05).fit(X).barycenters(X)
plt.show()
