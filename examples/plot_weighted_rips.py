"""
A loop in 64 dimensions
=======================

The rotations of a digit form a loop in image space. Averages of two rotations are outliers inside
it. They enter the DTM filtration late, so the loop persists longer than in the Rips filtration.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.ndimage import gaussian_filter, rotate
from sklearn.datasets import load_digits

from skdtm import DTMPersistence
from skdtm.plotting import PersistenceDisplay

digit = gaussian_filter(load_digits().images[7], 0.8)
angles = np.linspace(0, 360, 200, endpoint=False)
rotations = np.array([rotate(digit, angle, reshape=False, mode="nearest") for angle in angles])
outliers = rotations[np.random.default_rng(0).integers(200, size=(30, 2))].mean(axis=1)
X = np.vstack([rotations, outliers]).reshape(-1, 64)

_, axes = plt.subplots(1, 3, figsize=(12, 4), layout="constrained")
thumbnails = np.vstack([rotations[::17], outliers[:4]]).reshape(4, 4, 8, 8)
thumbnails = np.pad(thumbnails, [(0, 0), (0, 0), (1, 1), (1, 1)])
axes[0].imshow(np.vstack([np.hstack(row) for row in thumbnails]), cmap="Greys")
axes[0].set(title="Twelve angles, and four outliers", xticks=[], yticks=[])
for ax, title, m in (axes[1], "Plain Rips", 1 / len(X)), (axes[2], "With the DTM", 0.05):
    PersistenceDisplay.from_estimator(DTMPersistence(m), X, ax=ax)
    ax.set_title(title)
plt.show()
