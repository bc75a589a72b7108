"""
DTM features in a pipeline
==========================

A spiral is not linearly separable from uniform noise. The distance to measure provides proximity
to the data as a feature, and the grid search selects the mass m that best separates the two. With
``leave_one_out=True``, a training sample is not its own neighbor, as a new sample is not.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skdtm import DTMTransformer
from skdtm.datasets import make_spiral
from skdtm.plotting import DTMFieldDisplay

X = make_spiral(2000, noise=0.015, outliers=0.25, random_state=0)
y = np.arange(2000) >= 1500  # the outliers come last

masses = [0.001, 0.003, 0.01, 0.03, 0.1, 0.3]
model = make_pipeline(DTMTransformer(leave_one_out=True), StandardScaler(), LogisticRegression())
search = GridSearchCV(model, {"dtmtransformer__m": masses}).fit(X, y)

_, (left_ax, right_ax) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
left_ax.semilogx(masses, search.cv_results_["mean_test_score"], "o-", label="on the DTM")
baseline = cross_val_score(LogisticRegression(), X, y).mean()
left_ax.axhline(baseline, color="grey", linestyle="--", label="on the coordinates")
left_ax.set(xlabel="m", ylabel="cross-validated accuracy", title="Logistic regression")
left_ax.legend()
best_transformer = search.best_estimator_[0]
DTMFieldDisplay.from_estimator(best_transformer, X, ax=right_ax)
right_ax.set_title(f"The feature at m = {best_transformer.m}")
plt.show()
