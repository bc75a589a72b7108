import pickle

import numpy as np
import pytest
from helpers.data import make_noisy_blobs
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skdtm import MeasureCompressor
from skdtm.selection import smallest_within

CV_RESULTS = {"param_k": [9, 1, 4, 4, 2], "mean_test_score": [0, -10, -0.5, -0.4, np.nan]}


@pytest.mark.parametrize(("tolerance", "expected_index"), [(0, 0), (0.05, 3), (1, 1)])
def test_smallest_within_selects_smallest_value_within_tolerance(tolerance, expected_index):
    assert smallest_within(tolerance, "k")(CV_RESULTS) == expected_index


def test_smallest_within_rejects_unsearched_parameter():
    with pytest.raises(ValueError, match=r"'n_clusters' must name one of .* \['k'\]"):
        smallest_within(0.05)(CV_RESULTS)


def test_smallest_within_selects_n_clusters_in_pickled_pipeline_search(rng):
    model = make_pipeline(StandardScaler(), MeasureCompressor(random_state=0))
    grid = {"measurecompressor__n_clusters": [1, 2, 3, 6, 12]}
    search = GridSearchCV(model, grid, refit=smallest_within(0.05), cv=3)
    search = pickle.loads(pickle.dumps(search.fit(make_noisy_blobs(rng, noise=0)[0])))
    assert search.best_params_ == {"measurecompressor__n_clusters": 3}
