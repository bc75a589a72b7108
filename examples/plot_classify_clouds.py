"""
Classify and cluster point clouds in any pose
=============================================

:class:`~skdtm.DTMSignatureTransformer` maps point clouds of any size to feature vectors that are
invariant to rotation and translation. :func:`~skdtm.pairwise_signature_distances` gives a distance
matrix for clustering them.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.stats import ortho_group
from sklearn.cluster import AgglomerativeClustering
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skdtm import DTMSignatureTransformer, pairwise_signature_distances
from skdtm.datasets import make_machined_part, make_sphere, make_torus

random_state = np.random.RandomState(0)
shape_generators = {"sphere": make_sphere, "torus": make_torus, "part": make_machined_part}
names = list(shape_generators) * 30
clouds = [
    shape_generators[name](random_state.randint(200, 400), outliers=0.1, random_state=random_state)
    for name in names
]
clouds = [cloud @ ortho_group.rvs(3, random_state=random_state) / cloud.std() for cloud in clouds]

model = make_pipeline(DTMSignatureTransformer(m=0.3), StandardScaler(), LogisticRegression())
accuracy = cross_val_score(model, clouds, names).mean()

features = model[0].transform(clouds)
figure, (ax, right_ax) = plt.subplots(1, 2, figsize=(11, 4.4), layout="constrained")
for i, name in enumerate(shape_generators):
    lines = ax.plot((np.arange(32) + 0.5) / 32, features[i::3].T, color=f"C{i}", alpha=0.4)
    lines[0].set(label=name, alpha=1)
ax.set(xlabel="quantile", ylabel="leave-out DTM", title=f"A line a cloud; accuracy {accuracy:.0%}")
ax.legend()

distances = pairwise_signature_distances(clouds, m=0.3)
cluster_labels = AgglomerativeClustering(3, metric="precomputed", linkage="average").fit_predict(
    distances
)
order = np.argsort(np.arange(90) % 3, kind="stable")
figure.colorbar(right_ax.imshow(distances[np.ix_(order, order)]), label="signature distance")
right_ax.set(
    xticks=[15, 45, 75],
    xticklabels=shape_generators,
    yticks=[15, 45, 75],
    yticklabels=shape_generators,
)
right_ax.set_title(
    f"Clustered: adjusted Rand index {adjusted_rand_score(names, cluster_labels):.2f}"
)
plt.show()
