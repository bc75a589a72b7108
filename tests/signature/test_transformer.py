import numpy as np
from helpers import reference
from helpers.data import apply_random_isometry
from numpy.testing import assert_allclose
from scipy.spatial.distance import cdist
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skdtm import DTMSignatureTransformer
from skdtm.datasets import make_spiral


def test_features_are_quantiles_of_leave_one_out_dtm(rng):
    clouds = [rng.normal(size=(30, 2)), rng.normal(size=(50, 5))]
    model = DTMSignatureTransformer([0.1, 0.4], n_quantiles=2)
    expected = [
        np.ravel(
            [
                np.quantile(reference.compute_dtm(X, X, m, leave_out=True), [0.25, 0.75])
                for m in model.m
            ]
        )
        for X in clouds
    ]
    assert_allclose(model.fit_transform(clouds), expected)
    model.set_params(metric="precomputed").set_output(transform="pandas")
    frame = model.fit_transform([cdist(X, X) for X in clouds])
    assert_allclose(frame, expected)
    assert frame.columns[2] == "dtm_m0.4_quantile0"


def test_pipeline_classifies_rotated_clouds_of_different_sizes(rng):
    frequencies = [10, 20] * 15
    clouds = [
        apply_random_isometry(make_spiral(200 + i, v, random_state=i), rng)
        for i, v in enumerate(frequencies)
    ]
    model = make_pipeline(DTMSignatureTransformer(), StandardScaler(), LogisticRegression())
    search = GridSearchCV(model, {"dtmsignaturetransformer__m": [0.02, 0.05]}, cv=3)
    assert search.fit(clouds, frequencies).best_score_ > 0.9
