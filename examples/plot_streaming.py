"""
Compress a stream
=================

:meth:`~skdtm.MeasureCompressor.partial_fit` keeps a bounded coreset of all batches, so the start of
a drifting stream stays represented. Here the samples arrive from the center outward.
"""

import matplotlib.pyplot as plt
import numpy as np

from skdtm import MeasureCompressor
from skdtm.datasets import make_spiral
from skdtm.plotting import CompressionDisplay

X = make_spiral(18_000, random_state=0)
X = X[np.argsort(np.linalg.norm(X, axis=1))]

online_compressor = MeasureCompressor(30, random_state=0)
_, axes = plt.subplots(1, 3, figsize=(11, 4.4), sharex=True, sharey=True, layout="constrained")
for ax, segment in zip(axes, np.split(X, 3), strict=True):
    for batch in np.split(segment, 6):
        online_compressor.partial_fit(batch)
    n_samples_seen = int(online_compressor.total_mass_)
    CompressionDisplay.from_estimator(online_compressor, X[:n_samples_seen], ax=ax)
    ax.set_title(f"After {n_samples_seen:,} rows")

batch_compressor = MeasureCompressor(30, random_state=0).fit(X)
print(
    f"Squared distance: {-online_compressor.score(X):.5f} streamed, "
    f"{-batch_compressor.score(X):.5f} fitted at once"
)
plt.show()
