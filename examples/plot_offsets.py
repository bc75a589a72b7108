"""
Recover a shape from a cloud with outliers
==========================================

The points within some distance of a cloud include a ball around every outlier. The points whose
*distance to measure* is small do not.
"""

# sphinx_gallery_thumbnail_number = 2
import matplotlib.pyplot as plt

from skdtm import DTMOffset
from skdtm.datasets import make_circle, make_machined_part
from skdtm.plotting import OffsetDisplay, PersistenceDisplay

X = make_circle(outliers=0.1, random_state=0)
offset = DTMOffset().fit(X)
nearest_neighbor_offset = DTMOffset(m=1 / len(X), level=offset.level_).fit(X)

_, (left_ax, middle_ax, right_ax) = plt.subplots(1, 3, figsize=(12, 4.2), layout="constrained")
for name, model, ax in (
    ("Plain distance", nearest_neighbor_offset, left_ax),
    ("DTM", offset, middle_ax),
):
    OffsetDisplay.from_estimator(model, X, ax=ax)
    ax.set_title(f"{name}: {ax.get_title()}")
PersistenceDisplay.from_estimator(offset, ax=right_ax)

# %%
# A machined part with 10% outliers, as in the first figure of Wan's report. Its surface has
# one component, four independent loops (two for each hole) and one cavity.
X = make_machined_part(outliers=0.1, random_state=0)
offset = DTMOffset().fit(X)

figure = plt.figure(figsize=(13, 4.5))
cloud_ax = figure.add_subplot(1, 3, 1, projection="3d", title="The cloud")
cloud_ax.scatter(*X[::3].T, s=1, c=X[::3, 2], linewidths=0)
surface_ax = figure.add_subplot(1, 3, 2, projection="3d")
OffsetDisplay.from_estimator(offset, ax=surface_ax)
for ax in (cloud_ax, surface_ax):
    ax.set(aspect="equal")
    ax.view_init(elev=70)
    ax.set_axis_off()
PersistenceDisplay.from_estimator(offset, ax=figure.add_subplot(1, 3, 3))
figure.subplots_adjust(left=0, right=0.98, wspace=0.1)
plt.show()
