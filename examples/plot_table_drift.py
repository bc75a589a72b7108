"""
Which columns of a table drifted?
=================================

Three changes are injected into one half of a table of patients: a location shift, a stuck value
and missing values. :class:`~skdtm.DriftTest` takes the data frames without preprocessing, and
reports each change.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_diabetes

from skdtm import DriftTest
from skdtm.plotting import DriftDisplay

patients = load_diabetes(as_frame=True, scaled=False).data
patients["sex"] = patients["sex"].map({1: "a", 2: "b"})
reference, current = patients[::2], patients[1::2].copy()
uniform_draws = np.random.default_rng(0).random((2, len(current)))
current["bp"] += 10
current.loc[uniform_draws[0] < 0.25, "bmi"] = 25
current.loc[uniform_draws[1] < 0.2, "sex"] = None

test = DriftTest(random_state=0).fit(reference, current)
print(test.report().round(3).to_string())
_, ax = plt.subplots(figsize=(9, 5.5), layout="constrained")
DriftDisplay.from_estimator(test, ax=ax)
plt.show()
