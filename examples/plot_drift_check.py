"""
Detect drift and locate the drifted samples
===========================================

The test does not reject on a stratified split of the handwritten digits. Then 20% of the second
half is shifted one pixel to the right, as by a faulty scanner. :class:`~skdtm.EnergyTest` rejects,
and its ``witness`` function identifies the shifted images.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from skdtm import EnergyTest
from skdtm.plotting import NullDistributionDisplay

X, y = load_digits(return_X_y=True)
X_reference, X_current = train_test_split(X, test_size=0.5, stratify=y, random_state=0)
is_shifted = np.arange(len(X_current)) % 5 == 0
X_shifted = np.where(is_shifted[:, None], np.roll(X_current, 1, axis=1), X_current)

_, axes = plt.subplots(1, 3, figsize=(12, 3.8), layout="constrained")
for ax, title, X_test in zip(
    axes, ["No change", "A faulty scanner"], [X_current, X_shifted], strict=False
):
    test = EnergyTest(random_state=0).fit(X_reference, X_test)
    NullDistributionDisplay.from_estimator(test, ax=ax)
    ax.set_title(title)

top_indices = np.argsort(-test.witness(X_shifted))[:24]
images = np.pad(X_shifted[top_indices].reshape(4, 6, 8, 8), [(0, 0), (0, 0), (1, 1), (1, 1)])
axes[2].imshow(np.vstack([np.hstack(row) for row in images]), cmap="gray_r")
axes[2].set(
    title=f"Highest witness: {is_shifted[top_indices].sum()} of 24 were moved", xticks=[], yticks=[]
)
plt.show()
