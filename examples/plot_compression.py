"""
Compress a dataset and query the compression
============================================

20,000 samples are compressed to 100 weighted points. These points are also a measure, and their
exact DTM approximates that of the full dataset.
"""

import matplotlib.pyplot as plt
import numpy as np

from skdtm import DTMTransformer, MeasureCompressor
from skdtm.datasets import make_spiral
from skdtm.plotting import CompressionDisplay

X, queries = (make_spiral(n, outliers=0.1, random_state=n) for n in (20_000, 1000))
compressor = MeasureCompressor(100, random_state=0).fit(X)

exact = DTMTransformer(m=0.1).fit(X).transform(queries)
compressions = {
    "100 random rows": (np.random.default_rng(0).permutation(X)[:100], None),
    "100 compressed points": (compressor.cluster_centers_, compressor.weights_),
}

_, (left_ax, right_ax) = plt.subplots(1, 2, figsize=(10, 4.6), layout="constrained")
CompressionDisplay.from_estimator(compressor, X, ax=left_ax)
for name, (points, weights) in compressions.items():
    values = DTMTransformer(m=0.1).fit(points, sample_weight=weights).transform(queries)
    error = np.abs(values / exact - 1).mean()
    right_ax.scatter(exact, values, s=6, linewidths=0, label=f"{name}: mean error {error:.1%}")
right_ax.set(xlabel="DTM to all the rows", ylabel="DTM to the summary")
right_ax.legend(markerscale=3)
plt.show()
