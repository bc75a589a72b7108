"""Data generators and Hypothesis strategies."""

import numpy as np
from hypothesis import strategies as st
from scipy.stats import ortho_group


def make_cloud(kind, n_samples, n_features, rng):
    X = rng.normal(size=(n_samples, n_features))
    return {
        "gaussian": X,
        "lattice": np.round(3 * X),
        "duplicates": X[rng.integers(n_samples // 3 + 1, size=n_samples)],
        "collinear": X[:, :1] * rng.normal(size=n_features),
        "far groups": X + 1e9 * (rng.random((n_samples, 1)) < 0.5),
        "many scales": X * 10.0 ** rng.integers(-6, 7, (n_samples, 1)),
        "heavy tails": X / np.abs(rng.normal(size=(n_samples, 1))),
    }[kind]


CLOUD_KINDS = [
    "gaussian",
    "lattice",
    "duplicates",
    "collinear",
    "far groups",
    "many scales",
    "heavy tails",
]
rng_strategy = st.integers(0, 2**32).map(np.random.default_rng)
mass_strategy = st.floats(0.01, 1)


def apply_random_isometry(X, rng):
    return X @ ortho_group.rvs(X.shape[1], random_state=rng) + rng.normal(size=X.shape[1])


def make_noisy_blobs(rng, k=3, d=2, noise=0.1, n=600):
    """Return X and y: `k` blobs on a circle in the first two features, and uniform noise (-1)."""
    angles = 2 * np.pi * np.arange(k) / k
    centers = np.pad(16 * np.column_stack([np.cos(angles), np.sin(angles)]), [(0, 0), (0, d - 2)])
    y = np.where(rng.random(n) < noise, -1, rng.integers(k, size=n))
    blobs = centers[y] + rng.normal(size=(n, d))
    return np.where(y[:, None] < 0, rng.uniform(-25, 25, (n, d)), blobs), y


def make_imbalanced_mixture(rng, n_samples):
    """Return a heavy-tailed sample, or a Gaussian mixture with very unequal weights and scales."""
    n_features, n_groups = rng.choice([1, 2, 3, 5, 10]), rng.integers(2, 9)
    if rng.random() < 0.3:
        return rng.standard_t(rng.uniform(0.7, 3), (n_samples, n_features))
    groups = rng.choice(n_groups, n_samples, p=rng.dirichlet(np.full(n_groups, 0.4)))
    means = rng.normal(size=(n_groups, n_features)) * 10 ** rng.uniform(0, 4, (n_groups, 1))
    return rng.normal(means[groups], 10 ** rng.uniform(-2, 1.5, (n_groups, 1))[groups])
