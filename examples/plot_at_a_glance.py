"""
At a glance
===========

``DTMClustering`` drops the noise around two curved clusters, and finds their number. The second
mode is far more persistent than the rest, so K = 2 is a clear choice.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import make_moons

from skdtm import DTMClustering
from skdtm.plotting import ClusteringDisplay

moons, _ = make_moons(2000, noise=0.07, random_state=0)
X = np.vstack([moons, np.random.default_rng(0).uniform(-2, 3, (200, 2))])  # add noise

model = DTMClustering().fit(X)
ClusteringDisplay.from_estimator(model, X)
plt.show()
