"""
Do two samples have the same shape?
===================================

The spirals of Wan's report. The test does not reject a rotated spiral, and rejects one that is
wound 20% more tightly.
"""

import matplotlib.pyplot as plt

from skdtm import DTMSignatureTest
from skdtm.datasets import make_spiral
from skdtm.plotting import NullDistributionDisplay, SignatureDisplay

X = make_spiral(v=10, random_state=0)
alternatives = {
    "v = 10, rotated": make_spiral(v=10, random_state=1) @ [[0, 1], [-1, 0]],
    "v = 12": make_spiral(v=12, random_state=2),
}

_, axes = plt.subplots(2, 3, figsize=(12, 6.5), layout="constrained")
for (name, Y), (cloud_ax, signature_ax, null_ax) in zip(alternatives.items(), axes, strict=True):
    test = DTMSignatureTest(random_state=0).fit(X, Y)
    cloud_ax.scatter(*X.T, s=2, color="#0072b2")
    cloud_ax.scatter(Y[:, 0] + 2, Y[:, 1], s=2, color="#d55e00")
    cloud_ax.set(aspect="equal", title=f"v = 10 against {name}", xticks=[], yticks=[])
    SignatureDisplay.from_estimator(test, names=["v = 10", name], ax=signature_ax)
    NullDistributionDisplay.from_estimator(test, ax=null_ax)
plt.show()
