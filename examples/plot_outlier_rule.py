"""
Outlier threshold rules
=======================

The four threshold rules of :class:`~skdtm.DTMOutlierScorer`, each on data that triggers it. The
density of the tumor measurements decays gradually, so the threshold is in the tail. For three blobs
in uniform noise, it is where their density exceeds the background. With ``m="local"``, the scorer
flags local outliers around a tight and a wide cluster, and noise images that are close to no digit.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_breast_cancer, load_digits, make_blobs
from sklearn.preprocessing import scale

from skdtm import DTMOutlierScorer
from skdtm.plotting import OutlierScoreDisplay

rng = np.random.default_rng(0)
blobs, _ = make_blobs(1600, 3, centers=3, random_state=0)
noise = rng.uniform(-15, 15, (400, 3))
clusters, _ = make_blobs([900, 600], 5, cluster_std=[0.3, 2], random_state=0)
distant_samples = rng.normal(0, 25, (12, 5))
noise_images = rng.uniform(0, 16, (40, 64))
cases = {
    "Tail: tumor measurements": ("auto", scale(load_breast_cancer().data)),
    "Background: blobs, with a fifth of noise": ("auto", np.vstack([blobs, noise])),
    "Local outliers: a tight and a wide cluster": ("local", np.vstack([clusters, distant_samples])),
    "Isolated: digits, with random images": (
        "local",
        np.vstack([load_digits().data, noise_images]),
    ),
}

_, axes = plt.subplots(2, 2, figsize=(9, 6.4), layout="constrained")
for ax, (title, (m, X)) in zip(axes.flat, cases.items(), strict=True):
    OutlierScoreDisplay.from_estimator(DTMOutlierScorer(m).fit(X), X, ax=ax)
    ax.set_title(title)
plt.show()
