"""
Compress Gaussians, digits and Brownian motion
==============================================

The experiments of Turinici's slides, with uniform weights. On the 2-D Gaussian, 17 points form
three rings. On 16 Gaussians, each component receives 3 of the 48 points.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import multivariate_normal
from sklearn.datasets import load_digits
from sklearn.mixture import GaussianMixture

from skdtm import MeasureCompressor
from skdtm.plotting import CompressionDisplay


def make_compressor(k, **params):
    return MeasureCompressor(k, weights="uniform", random_state=0, **params)


gaussian = multivariate_normal([0, 0])
means = np.indices((4, 4)).reshape(2, 16).T
grid = means.repeat(200, axis=0) + np.random.default_rng(0).normal(0, 0.15, (3200, 2))
mixture = GaussianMixture(16, means_init=means, random_state=0).fit(grid)

_, (left_ax, right_ax) = plt.subplots(1, 2, figsize=(9, 4.8), layout="constrained")
ring_compressor = make_compressor(17).fit_distribution(gaussian)
CompressionDisplay.from_estimator(ring_compressor, gaussian.rvs(3000, random_state=0), ax=left_ax)
left_ax.set(xlim=(-3, 3), ylim=(-3, 3))
for radius in (0.36, 0.97, 1.82):
    left_ax.add_patch(plt.Circle((0, 0), radius, fill=False, linestyle=":"))
CompressionDisplay.from_estimator(
    make_compressor(48, n_init=2).fit_distribution(mixture), grid, ax=right_ax
)

# %%
# Ten images selected to represent the handwritten digits. The labels are not used.
X, y = load_digits(return_X_y=True)
support_indices = make_compressor(10, support="rows").fit(X).support_indices_
figure, axes = plt.subplots(1, 10, figsize=(9, 1.6), layout="constrained")
figure.suptitle(f"{len(set(y[support_indices]))} of the 10 digits are covered")
for ax, index in zip(axes, support_indices[np.argsort(y[support_indices])], strict=True):
    ax.imshow(X[index].reshape(8, 8), cmap="gray_r")
    ax.set(xlabel=y[index], xticks=[], yticks=[])

# %%
# A cubature: 32 paths that represent Brownian motion W, used to average exp(W / 2) over time.
times = np.arange(1, 17) / 16
brownian = multivariate_normal(np.zeros(16), np.minimum.outer(times, times))
paths = make_compressor(32).fit_distribution(brownian).cluster_centers_
error = abs(np.exp(paths / 2).mean() - np.exp(times / 8).mean())
monte_carlo_error = np.exp(brownian.rvs(10_000, random_state=0) / 2).mean(axis=1).std() / np.sqrt(
    32
)

_, ax = plt.subplots(layout="constrained")
ax.plot(np.append(0, times), np.pad(paths, [(0, 0), (1, 0)]).T, color="#0072b2", alpha=0.6)
ax.set(
    xlabel="time",
    ylabel="W",
    title=f"Error {error:.4f}; with 32 random paths, {monte_carlo_error:.4f}",
)
plt.show()
