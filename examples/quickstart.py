"""Filter outliers and cluster the rest, on scikit-learn's 178 wines from three cultivars."""

import numpy as np
from sklearn.cluster import KMeans
from sklearn.datasets import load_wine
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import RobustScaler

from skdtm import OutlierFilter

wines = load_wine()
X = wines.data
rng = np.random.default_rng(0)
corrupted_rows = np.sort(rng.choice(len(X), 8, replace=False))
X[corrupted_rows, rng.integers(X.shape[1], size=8)] *= 10
print("1. We move a decimal point in these rows:", *corrupted_rows)

kmeans = KMeans(3, n_init=3, random_state=0)
model = Pipeline([("scale", RobustScaler()), ("filter", OutlierFilter(kmeans))])
grid = {"filter__detector__m": [0.02, 0.1, "local"], "filter__estimator__n_clusters": range(2, 7)}
search = GridSearchCV(model, grid, cv=3).fit(X)
scaler, outlier_filter = search.best_estimator_
detector = outlier_filter.detector_
print(f"\n2. Without labels, the search chose m = {detector.m}", end=" ")
print(f"and K = {outlier_filter.estimator_.n_clusters}, with a score of {search.best_score_:.2f}.")
print("   A negative score would mean that no K gives separate clusters.")

labels = search.predict(X)
dropped_rows = np.flatnonzero(labels == -1)
print("\n3. The filter dropped these rows:", *dropped_rows)
contributions = detector.explain(scaler.transform(X[dropped_rows]))
for row, column in zip(dropped_rows, contributions.argmax(axis=1), strict=True):
    print(f"   row {row}: {wines.feature_names[column]} = {X[row, column]:g}")

print(
    "\n4. How well do the clusters match the cultivars? The adjusted Rand index, where 1 is best:"
)
unfiltered_labels = make_pipeline(RobustScaler(), kmeans).fit_predict(X)
print(f"   KMeans alone     {adjusted_rand_score(wines.target, unfiltered_labels):z.2f}")
print(f"   with the filter  {adjusted_rand_score(wines.target, labels):.2f}")
