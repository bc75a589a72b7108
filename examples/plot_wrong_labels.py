"""
Find mislabeled digits
======================

Twelve of scikit-learn's digits are relabeled, and the classifier is fitted on the noisy labels.
The figure shows the samples with the highest probability of a label error. The relabeled ones are
in red, and the others have their published label.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits

from skdtm import DTMClassifier

X, y_published = load_digits(return_X_y=True)
rng = np.random.default_rng(0)
relabeled_indices = rng.choice(len(X), 12, replace=False)
y = y_published.copy()
y[relabeled_indices] = (y[relabeled_indices] + rng.integers(1, 10, 12)) % 10

model = DTMClassifier().fit(X, y)
error_probabilities = model.label_errors(X, y)
top_indices = np.argsort(-error_probabilities)[:16]

_, axes = plt.subplots(2, 8, figsize=(10, 3.4), layout="constrained")
for ax, index, prediction in zip(
    axes.flat, top_indices, model.predict(X[top_indices]), strict=True
):
    ax.imshow(X[index].reshape(8, 8), cmap="gray_r")
    title = f"{y[index]}, or a {prediction}?\n{error_probabilities[index]:.0%} wrong"
    ax.set_title(title, color="tab:red" if index in relabeled_indices else "black", fontsize=10)
    ax.set(xticks=[], yticks=[])
plt.show()
