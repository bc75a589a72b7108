"""
Compress a family of measures
=============================

A point cloud translates and rotates with a parameter u. If each value of u is compressed
independently, the path of point k is discontinuous. :class:`~skdtm.MeasureFamilyCompressor` gives
each point a smooth path.
"""

import matplotlib.pyplot as plt
import numpy as np

from skdtm import MeasureCompressor, MeasureFamilyCompressor

rng, u = np.random.default_rng(0), np.linspace(0, np.pi / 2, 15)
rotations = [[[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]] for angle in u]
samples = [rng.normal([6, 0], [1.5, 0.4], (1000, 2)) @ rotation for rotation in rotations]

compressor = MeasureCompressor(5, weights="uniform", random_state=0)
results = {
    "One at a time": np.array([compressor.fit(sample).cluster_centers_ for sample in samples]),
    "As a family": MeasureFamilyCompressor(5, random_state=0).fit(samples, u).cluster_centers_,
}

_, axes = plt.subplots(1, 2, figsize=(9, 4.6), sharey=True, layout="constrained")
for ax, (title, paths) in zip(axes, results.items(), strict=True):
    ax.scatter(*np.vstack(samples[::7]).T, s=2, color="#bbbbbb")
    ax.plot(paths[..., 0], paths[..., 1], "o-", markersize=4)
    ax.set(aspect="equal", title=title)
plt.show()
