"""Invalid input raises an error that names its cause, before any large allocation."""

import datetime
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers.estimators import ESTIMATORS, TABULAR_CASES
from scipy import sparse, stats

import skdtm
from skdtm import (
    DTMOffset,
    DTMOutlierScorer,
    DTMSignatureTest,
    DTMSignatureTransformer,
    DTMTransformer,
    MeasureCompressor,
    MeasureFamilyCompressor,
    energy_distance,
    signature_distance,
)

X = np.random.default_rng(0).random((20, 2))
INVALID_INPUTS = [
    (np.vstack([X, [[np.nan, 0]]]), "NaN"),
    (np.vstack([X, [[np.inf, 0]]]), "infinity"),
    (X[:0], "0 sample|at least one row"),
    (pd.DataFrame({"a": X[:, 0], "city": "Oslo"}), "'city'"),
    (pd.DataFrame({"a": X[:, 0], "city": pd.Series(["Oslo"] * 20, dtype=object)}), "'city'"),
    (pd.DataFrame({"a": X[:, 0], "day": pd.Timestamp("2020-01-01")}), "'day'"),
    (np.ma.masked_less(X, 0.1), "masked"),
]


@pytest.mark.parametrize(("X_invalid", "message"), INVALID_INPUTS)
def test_invalid_data_raises(X_invalid, message):
    for make, fit, _ in (ESTIMATORS[name] for name in ESTIMATORS if name not in TABULAR_CASES):
        with pytest.raises(ValueError, match=message):
            fit(make(), X_invalid)
    for function in (energy_distance, signature_distance, DTMSignatureTest().fit):
        with pytest.raises(ValueError, match=message):
            function(X, X_invalid)


@pytest.mark.parametrize("name", ["transformer", "scorer", "filter", "offset", "compressor"])
def test_reordered_columns_raise(name):
    make, fit, read = ESTIMATORS[name]
    frame = pd.DataFrame(X, columns=["a", "b"])
    with pytest.raises(ValueError, match="same order"):
        read(fit(make(), frame), frame[["b", "a"]])


@pytest.mark.parametrize(
    "estimator_class", [DTMTransformer, DTMOutlierScorer, DTMOffset, MeasureCompressor]
)
@pytest.mark.parametrize(
    ("weights", "message"),
    [(-X[:, 0], "negative"), (np.zeros(20), "zero"), (np.ones(3), "shape"), ([np.nan] * 20, "NaN")],
)
def test_invalid_sample_weight_raises(estimator_class, weights, message):
    with pytest.raises(ValueError, match=f"sample_weight.*{message}"):
        estimator_class().fit(X, sample_weight=weights)


INVALID_CALLS = {
    r"m = k / n": lambda: DTMTransformer(10).fit(X),
    r"m is a fraction .* got 0": lambda: DTMOutlierScorer(0).fit(X),
    r"m must be one number": lambda: DTMOffset([0.1]).fit(X),
    r"m must be one of 'auto', 'local'": lambda: DTMOutlierScorer("global").fit(X),
    r"metric='nan_euclidean'": lambda: DTMOutlierScorer().fit([[0, np.nan], [1, 1]]),
    r"datetime64": lambda: energy_distance(np.array(["2020", "NaT"], "datetime64[D]"), X[:, 0]),
    r"X has type Datetime": lambda: energy_distance(pd.Series(pd.to_datetime(["2020"])), X[:, 0]),
    r"X has type Date": lambda: energy_distance(pl.Series([datetime.date.min]), X[:, 0]),
    r"X has type timedelta": lambda: DTMTransformer().fit(np.ones((3, 1), "timedelta64[s]")),
    r"values of m=1000000 is past": lambda: DTMTransformer(np.full(10**6, 0.1)).fit(X),
    r"x 100,000 values is past": lambda: DTMSignatureTransformer(n_quantiles=100_000).transform(
        [X] * 10_000
    ),
    r"q == 0.5, must be >= 1": lambda: signature_distance(X, X, q=0.5),
    r"metric must be one of": lambda: DTMTransformer(metric="euclid").fit(X),
    r"kernel must be one of": lambda: energy_distance(X, X, kernel="rbf"),
    r"method must be one of": lambda: DTMSignatureTest(method="ks").fit(X, X),
    r"exponent == 1": lambda: MeasureCompressor(exponent=1).fit(X),
    r"contamination == 0.9": lambda: DTMOutlierScorer(contamination=0.9).fit(X),
    r"1 sample": lambda: DTMOutlierScorer().fit(X[:1]),
    r"Y has 3 sample": lambda: DTMSignatureTest().fit(X, X[:3]),
    r"subsample_size=50": lambda: DTMSignatureTest(method="subsample", subsample_size=50).fit(X, X),
    r"square matrix": lambda: DTMTransformer(metric="precomputed").fit(X),
    r"Negative values": lambda: DTMOutlierScorer(metric="precomputed").fit(-np.eye(3)),
    r"must be dense": lambda: signature_distance(
        sparse.eye(3), sparse.eye(3), metric="precomputed"
    ),
    r"radians": lambda: DTMTransformer(metric="haversine").fit(90 * X),
    r"Row 1 of X is all zeros": lambda: DTMTransformer(metric="cosine").fit([[1, 1], [0, 0]]),
    r"single m": lambda: DTMTransformer([0.1, 0.2]).fit(X).gradient(X),
    r"pass \[cloud\]": lambda: DTMSignatureTransformer().fit(X),
    r"X has 2 columns and Y has 1": lambda: energy_distance(X, X[:, 0]),
    r"needs n_clusters=30 rows": lambda: MeasureCompressor(30, support="rows").fit(X),
    r"weights must have shape \(8,\)": lambda: MeasureCompressor(weights=[1, 2]).fit(X),
    r"dist must be a frozen": lambda: MeasureCompressor().fit_distribution(stats.expon()),
    r"u has equal values": lambda: MeasureFamilyCompressor().fit([X, X], [1, 1]),
    r"an entry for each of the 2 samples": lambda: MeasureFamilyCompressor().fit([X, X], [1]),
    r"WeightedRipsComplex": lambda: DTMOffset().fit(np.eye(4)),
    r"no scale": lambda: DTMOffset().fit(np.ones((9, 2))),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_call_raises(message):
    with pytest.raises((ValueError, TypeError), match=message):
        INVALID_CALLS[message]()


@pytest.mark.parametrize(
    ("module", "extra", "call"),
    [
        ("gudhi", "geometry", lambda: DTMOffset().fit(X)),
        ("gudhi", "geometry", lambda: skdtm.DTMPersistence().transform([X])),
        ("matplotlib.pyplot", "plot", lambda: skdtm.plotting.OutlierScoreDisplay(X[0], 1).plot()),
    ],
)
def test_missing_extra_raises_with_install_command(module, extra, call, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf'import {module}.*pip install "\.\[{extra}\]"'):
        call()


MEMORY_LIMIT_SCRIPT = """
import importlib.util, pathlib, resource, sys
import numpy as np, pytest
from skdtm import *
assert not {"gudhi", "skimage", "matplotlib", "distributed"} & set(sys.modules)

X = np.random.default_rng(0).normal(size=(20_000, 3))
calls = []
DTMTransformer().fit_transform(X[:999])  # loads the libraries
if importlib.util.find_spec("gudhi"):
    DTMOffset(resolution=5).fit(X[:999])
    calls.append(lambda: DTMOffset(resolution=5000).fit(X))
n_pages = int(pathlib.Path("/proc/self/statm").read_text().split()[0])
max_bytes = n_pages * resource.getpagesize() + 500_000_000
resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
for call in (
    *calls,
    lambda: MeasureCompressor(10**6).fit(X),
    lambda: MeasureFamilyCompressor(5000).fit([X] * 1000, range(1000)),
    lambda: DTMSignatureTest(n_resamples=10**10).fit(X, X),
    lambda: DTMSignatureTransformer(n_quantiles=10**10).transform([X]),
    lambda: datasets.make_torus(10**11),
):
    with pytest.raises(ValueError, match="past the limit"):
        call()
# An n x k array would take 1.6 GB, and an n x n one 3.2 GB.
DTMOutlierScorer(m=0.5).fit(X)
DTMSignatureTest(m=0.5, n_resamples=9).fit(X, X)
energy_distance(X, X[:5])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's RLIMIT_AS and /proc")
def test_size_limits_raise_before_allocation():
    subprocess.run([sys.executable, "-c", MEMORY_LIMIT_SCRIPT], check=True)
