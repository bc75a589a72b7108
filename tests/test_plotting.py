import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers.data import make_noisy_blobs
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.cluster import AgglomerativeClustering, KMeans
from sklearn.decomposition import PCA
from sklearn.exceptions import NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.metrics import silhouette_score
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from skdtm import (
    DTMClustering,
    DTMOffset,
    DTMOutlierScorer,
    DTMSignatureTest,
    DTMTransformer,
    MeasureCompressor,
    OutlierFilter,
    plotting,
)
from skdtm.datasets import make_circle, make_sphere

FEATURE_NAMES = [r"$\nonsense{$", "_cost in $ per $"]


@pytest.fixture(autouse=True)
def agg_backend():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.fixture
def X():
    return pd.DataFrame(
        make_circle(300, outliers=0.1, random_state=0) * [2, 1], columns=FEATURE_NAMES
    )


@pytest.mark.parametrize(
    ("display_class", "estimator"),
    [
        (plotting.DTMFieldDisplay, DTMTransformer()),
        (plotting.DTMFieldDisplay, DTMOutlierScorer().set_output(transform="pandas")),
        (plotting.CompressionDisplay, MeasureCompressor(random_state=0)),
        (plotting.OffsetDisplay, DTMOffset(0.03, resolution=30)),
    ],
)
def test_feature_names_label_the_axes_as_plain_text(display_class, estimator, X):
    ax = plt.subplot()
    display = display_class.from_estimator(estimator.fit(X), X, ax=ax)
    display.figure_.canvas.draw()
    assert display.ax_ is ax
    assert [ax.get_xlabel(), ax.get_ylabel()] == FEATURE_NAMES
    assert display.plot().ax_ is not ax


def test_field_and_score_displays_match_scorer_predictions(X):
    scorer = DTMOutlierScorer().fit(X)
    field = plotting.DTMFieldDisplay.from_estimator(scorer, X, resolution=20)
    assert_array_equal(field.flagged, scorer.predict(X) == -1)
    node = pd.DataFrame([[field.axes[0][3], field.axes[1][11]]], columns=FEATURE_NAMES)
    assert_allclose(field.values[3, 11], scorer.transform(node))
    ax = plotting.OutlierScoreDisplay.from_estimator(scorer, X).ax_
    assert ax.lines[0].get_xdata()[0] == -scorer.offset_
    assert [sum(bars.datavalues) for bars in ax.containers] == np.bincount(field.flagged).tolist()


def test_threshold_label_names_threshold_rule(rng):
    X = make_noisy_blobs(rng, d=3, noise=0.2)[0]
    for contamination, expected_label in (("auto", "background"), (0.1, "contamination")):
        scorer = DTMOutlierScorer(contamination=contamination).fit(X)
        assert (
            expected_label
            in plotting.OutlierScoreDisplay.from_estimator(scorer, X).ax_.lines[0].get_label()
        )
    X_constant = np.ones((9, 1))
    plotting.OutlierScoreDisplay.from_estimator(
        DTMOutlierScorer().fit(X_constant), X_constant
    ).figure_.canvas.draw()


def test_explanation_display_shows_sample_and_neighbor_values(X):
    scorer, X_test = (
        DTMOutlierScorer(1).fit(X),
        pd.DataFrame([[0, 0], [0.5, 40]], columns=FEATURE_NAMES),
    )
    display = plotting.ExplanationDisplay.from_estimator(scorer, X_test, row=1)
    display.figure_.canvas.draw()
    assert [label.get_text() for label in display.ax_.get_yticklabels()] == FEATURE_NAMES[::-1]
    assert_allclose(display.shares, scorer.explain(X_test)[1, ::-1])
    assert_allclose([display.values, display.typical], [[40, 0.5], X.mean()[::-1]])


def test_explanation_display_accepts_negative_row_in_arrow_table(rng):
    X = rng.normal(size=(30, 2))
    table = pa.table({"a": X[:, 0], "b": X[:, 1]})
    display = plotting.ExplanationDisplay.from_estimator(
        DTMOutlierScorer().fit(table), table, row=-1
    )
    assert sorted(display.values) == sorted(X[-1])


def test_signature_and_null_displays_match_fitted_test(X):
    test = DTMSignatureTest(n_resamples=50, random_state=0).fit(X, 2 * X)
    display = plotting.SignatureDisplay.from_estimator(test, names=FEATURE_NAMES)
    display.figure_.canvas.draw()
    assert [text.get_text() for text in display.ax_.get_legend().get_texts()] == FEATURE_NAMES
    ax = plotting.NullDistributionDisplay.from_estimator(test).ax_
    assert ax.lines[-1].get_xdata()[0] == test.statistic_
    assert sum(ax.containers[0].datavalues) == 50


@pytest.mark.parametrize("features", [None, [1], FEATURE_NAMES[::-1]])
def test_compression_display_sizes_points_by_weight(features, X):
    model = MeasureCompressor(random_state=0).fit(X)
    ax = plotting.CompressionDisplay.from_estimator(model, X, features=features).ax_
    sizes = ax.collections[-1].get_sizes()
    assert_allclose(sizes / sizes.sum(), model.weights_)
    assert_allclose(
        ax.collections[-1].get_offsets()[:, 0], model.cluster_centers_[:, int(bool(features))]
    )


def test_offset_and_persistence_displays_draw_3d_offset():
    offset = DTMOffset(0.02, resolution=16).fit(make_sphere(1000, random_state=0))
    display = plotting.OffsetDisplay.from_estimator(offset)
    display.figure_.canvas.draw()
    assert display.ax_.get_zlabel() == "x2"
    with pytest.raises(ValueError, match="projection='3d'"):
        display.plot(plt.figure().add_subplot())
    ax = plotting.PersistenceDisplay.from_estimator(offset).ax_
    assert [len(collection.get_offsets()) for collection in ax.collections[1:]] == list(
        map(len, offset.diagram_)
    )


def test_displays_reject_invalid_estimators(X):
    with pytest.raises(NotFittedError):
        plotting.SignatureDisplay.from_estimator(DTMSignatureTest())
    with pytest.raises(TypeError, match="must be a MeasureCompressor"):
        plotting.CompressionDisplay.from_estimator(DTMTransformer().fit(X))
    with pytest.raises(ValueError, match="2 features"):
        plotting.DTMFieldDisplay.from_estimator(DTMTransformer().fit(np.eye(3)), np.eye(3))


@pytest.mark.parametrize(
    "model",
    [
        DTMClustering(),
        OutlierFilter(AgglomerativeClustering(3)),
        make_pipeline(StandardScaler(), OutlierFilter(KMeans(3, random_state=0))),
        GridSearchCV(OutlierFilter(KMeans(random_state=0)), {"estimator__n_clusters": [3]}, cv=2),
    ],
    ids=["clustering", "filter", "pipeline", "search"],
)
def test_clustering_display_draws_every_sample_in_its_cluster_color(model, rng):
    X = pd.DataFrame(make_noisy_blobs(rng)[0], columns=FEATURE_NAMES)
    labels = model.fit(X).predict(X)
    display = plotting.ClusteringDisplay.from_estimator(model, X)
    display.figure_.canvas.draw()
    ax = display.cluster_ax_
    dropped, kept = ax.collections
    assert [ax.get_xlabel(), ax.get_ylabel()] == FEATURE_NAMES
    assert_array_equal(np.sort(dropped.get_offsets(), axis=0), np.sort(X[labels < 0], axis=0))
    color_counts = np.unique(kept.get_facecolors(), axis=0, return_counts=True)[1]
    assert sorted(color_counts) == sorted(np.bincount(labels[labels >= 0]))
    assert (display.persistence_ax_ is not None) == isinstance(model, DTMClustering)


def test_clustering_display_draws_persistences_with_cut(rng):
    X = make_noisy_blobs(rng)[0]
    model = DTMClustering().fit(X)
    ax = plotting.ClusteringDisplay.from_estimator(model, X).persistence_ax_
    assert ax.lines[0].get_xdata()[0] == 3.5
    assert_array_equal(ax.collections[0].get_offsets()[:, 1], model.persistences_[1:15])


@pytest.mark.parametrize("kind", ["dense", "sparse", "missing", "distances", "one feature"])
def test_clustering_display_projection_separates_clusters(kind, rng):
    y = np.arange(300) % 3
    X = rng.normal(size=(300, 6)) + 12 * y[:, None]
    X[:2, 3] = 1e4
    X, metric = {
        "dense": (X, "euclidean"),
        "sparse": (sparse.csr_array(X), "euclidean"),
        "missing": (np.where(rng.random(X.shape) < 0.02, np.nan, X), "nan_euclidean"),
        "distances": (cdist(X, X), "precomputed"),
        "one feature": (X[:, :1], "euclidean"),
    }[kind]
    display = plotting.ClusteringDisplay.from_estimator(DTMClustering(metric=metric).fit(X), X)
    assert display.points.shape == (300, 2)
    assert silhouette_score(display.points[2:, :1], y[2:]) > 0.6


def test_clustering_display_draws_distant_outlier_at_border(rng):
    X = np.vstack([rng.uniform(size=(200, 2)), [[1e6, 0.5]]])
    ax = plotting.ClusteringDisplay.from_estimator(DTMClustering().fit(X), X).cluster_ax_
    assert ax.collections[0].get_offsets()[:, 0].max() == pytest.approx(2, abs=0.05)


def test_clustering_display_rejects_other_estimators(X):
    with pytest.raises(TypeError, match="must wrap a clusterer; got PCA"):
        plotting.ClusteringDisplay.from_estimator(OutlierFilter(PCA()).fit(X), X)
    with pytest.raises(TypeError, match=r"DTMClustering or OutlierFilter.*got KMeans"):
        plotting.ClusteringDisplay.from_estimator(KMeans(2).fit(X), X)


@pytest.mark.parametrize(
    "model",
    [
        make_pipeline(StandardScaler(), DTMOutlierScorer("local")),
        make_pipeline(StandardScaler(), DTMClustering()),
        make_pipeline(SimpleImputer(), StandardScaler(), OutlierFilter(KMeans(2))),
        OutlierFilter(
            KMeans(2), detector=make_pipeline(StandardScaler(), DTMOutlierScorer("local"))
        ),
        GridSearchCV(
            make_pipeline(StandardScaler(), DTMOutlierScorer()), {"dtmoutlierscorer__m": ["local"]}
        ),
    ],
    ids=["pipeline", "clustering", "filter", "detector", "search"],
)
def test_outlier_displays_unwrap_scorer_and_restore_units(model, X):
    scaler = StandardScaler().fit(X)
    scorer = DTMOutlierScorer("local").fit(scaler.transform(X))
    scores = plotting.OutlierScoreDisplay.from_estimator(model.fit(X), X).scores
    assert_allclose(scores, -scorer.score_samples(scaler.transform(X)))

    sample = pd.DataFrame([[0.5, 40]], columns=FEATURE_NAMES)
    display = plotting.ExplanationDisplay.from_estimator(model, sample)
    (expected,) = scaler.inverse_transform(scorer.barycenters(scaler.transform(sample)))
    assert display.feature_names == FEATURE_NAMES[::-1]
    assert_allclose([display.values, display.typical], [[40, 0.5], expected[::-1]])


def test_explanation_display_keeps_features_of_step_that_mixes_them(X):
    model = make_pipeline(PCA(), StandardScaler(), DTMOutlierScorer()).fit(X)
    display = plotting.ExplanationDisplay.from_estimator(model, X, row=3)
    values = dict(zip(display.feature_names, display.values, strict=True))
    assert_allclose([values["pca0"], values["pca1"]], model[0].transform(X)[3])
