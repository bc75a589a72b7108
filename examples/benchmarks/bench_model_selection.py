"""Unsupervised model selection with GridSearchCV, against the defaults and the silhouette score."""

import numpy as np
from _harness import load_datasets, load_rdataset, print_table
from joblib import Parallel, delayed
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score, roc_auc_score, silhouette_score
from sklearn.model_selection import GridSearchCV
from sklearn.preprocessing import scale

from skdtm import DTMOutlierScorer, OutlierFilter

MASSES = [0.003, 0.01, 0.03, 0.1, 0.3]


def subsample_dataset(X, y, size, rng):
    indices = rng.permutation(len(X))[:size]
    return X[indices], y[indices]


def compute_aucs(X, is_outlier):
    X, is_outlier = subsample_dataset(X, is_outlier, 5000, np.random.default_rng(1))
    search = GridSearchCV(DTMOutlierScorer(), {"m": MASSES}, refit=False).fit(X := scale(X))
    scorers = [DTMOutlierScorer(m).fit(X) for m in ["auto", *MASSES]]
    auto_auc, *fixed_aucs = (
        roc_auc_score(is_outlier, -scorer.training_scores_) for scorer in scorers
    )
    return fixed_aucs[search.best_index_], auto_auc, fixed_aucs[0], fixed_aucs[-1], max(fixed_aucs)


def bench_mass_selection(data_directory):
    def compute_row(name, subdirectory, outlier_label):
        datasets = load_datasets(data_directory, subdirectory).values()
        aucs = Parallel(-1)(delayed(compute_aucs)(X, y == outlier_label) for X, y in datasets)
        return name, len(datasets), *np.mean(aucs, axis=0)

    families = [("ADBench", "outliers", 1), ("Shapes in noise", "noisy-clusters", -1)]
    print_table(
        "Mean ROC AUC after a search over m from 0.003 to 0.3",
        ["Data", "Data sets", "Grid search", '`"auto"`', "0.003", "0.3", "Oracle"],
        (compute_row(*family) for family in families if data_directory),
    )


def select_n_clusters(X, y, max_clusters):
    """Return K and its ARI as selected by the search, by the silhouette score and by the ARI."""
    grid = np.arange(2, max_clusters + 1)
    labels = [KMeans(k, n_init=3, random_state=0).fit_predict(X) for k in grid]
    ari_scores = np.array([adjusted_rand_score(y, k_labels) for k_labels in labels])
    model = OutlierFilter(KMeans(n_init=3, random_state=0))
    search = GridSearchCV(model, {"estimator__n_clusters": grid}, cv=3, refit=False).fit(X)
    silhouettes = [silhouette_score(X, k_labels) for k_labels in labels]
    selected = [search.best_index_, np.argmax(silhouettes), ari_scores.argmax()]
    return grid[selected], ari_scores[selected]


def make_random_mixture(rng):
    """Return 2 to 12 anisotropic, possibly overlapping clusters from one of four distributions."""
    d, k = rng.choice([2, 4, 8, 20]), rng.integers(2, 13)
    y = rng.choice(k, 1000, p=rng.dirichlet(np.full(k, 3)))
    noise_samples = [
        rng.normal(size=(1000, d)),
        rng.uniform(-1.7, 1.7, (1000, d)),
        rng.laplace(0, 0.7, (1000, d)),
        rng.gumbel(0, 0.8, (1000, d)),
    ]
    linear_maps = np.eye(d) + rng.normal(size=(k, d, d)) / np.sqrt(6 * d)
    centers = rng.normal(size=(k, d)) * rng.uniform(6, 14) / d**0.7
    return centers[y] + np.einsum("ni,nij->nj", noise_samples[rng.integers(4)], linear_maps[y]), y


def load_penguins(rng):
    frame = load_rdataset("palmerpenguins/penguins", 400, rng).dropna(subset="body_mass_g")
    return scale(frame.select_dtypes(float)), frame["species"].to_numpy()


def bench_cluster_selection(data_directory):
    rng = np.random.default_rng(0)
    clean = [
        subsample_dataset(*dataset, 1500, rng)
        for dataset in load_datasets(data_directory, "clean-clusters").values()
    ]
    families = {
        "Clean data sets": ([(X, y) for X, y in clean if len(set(y)) <= 20], 25),
        "Random mixtures": ([make_random_mixture(rng) for _ in range(40)], 16),
        "Digits": (
            [subsample_dataset(*load_digits(return_X_y=True), 2000, rng) for _ in range(3)],
            30,
        ),
        "Penguins": ([load_penguins(rng) for _ in range(8)], 10),
    }

    def compute_row(name):
        datasets, max_clusters = families[name]
        results = np.array(
            Parallel(-1)(delayed(select_n_clusters)(X, y, max_clusters) for X, y in datasets)
        )
        selected_k, ari_scores = results[results[:, 1, 2] >= 0.5].transpose(1, 2, 0)
        return (
            name,
            selected_k.shape[1],
            *(
                f"{ari.mean():.3f}" + f" (K = {k.min():.0f}-{k.max():.0f})" * (len(datasets) < 10)
                for k, ari in zip(selected_k, ari_scores, strict=True)
            ),
        )

    print_table(
        "Mean ARI of KMeans at the selected K",
        ["Data", "Data sets or shuffles", "Grid search", "Silhouette score", "Oracle"],
        (compute_row(name) for name in families if families[name][0]),
    )
