"""
Train on a compression
======================

An SVC trained on a few weighted points from :class:`~skdtm.CompressedEstimator` is about as
accurate as one trained on all the digit images. A random subsample of the same size is worse.
"""

import matplotlib.pyplot as plt
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.svm import SVC

from skdtm import CompressedEstimator

X, X_test, y, y_test = train_test_split(*load_digits(return_X_y=True), random_state=0)
sizes, model = [20, 40, 80, 160, 320], CompressedEstimator(SVC())
fit_functions = {
    "K compressed points": lambda k: model.set_params(compressor__n_clusters=k).fit(X, y),
    "K random images": lambda k: SVC().fit(X[:k], y[:k], sample_weight=[len(X) / k] * k),
}

_, ax = plt.subplots(figsize=(6, 3.4), layout="constrained")
for label, fit in fit_functions.items():
    ax.semilogx(sizes, [fit(k).score(X_test, y_test) for k in sizes], "o-", label=label)
ax.axhline(SVC().fit(X, y).score(X_test, y_test), color="grey", linestyle="--", label="all images")
ax.set(xlabel="K", ylabel="accuracy on held-out images")
ax.set_xticks(sizes, map(str, sizes))
ax.minorticks_off()
ax.legend()
plt.show()
