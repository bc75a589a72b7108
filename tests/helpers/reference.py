"""Naive reference implementations that follow the definitions."""

import numpy as np
from scipy.spatial.distance import cdist


def compute_mass_fractions(distances, weights, m, leave_out=0):
    """Return the fraction of the mass `m` that each sample contributes to one query.

    First, up to `leave_out` of the weight at distance zero is removed. True counts as 1.
    """
    weights = np.array(weights, dtype=float)
    zero_distance_weight = weights[distances == 0].sum()
    if zero_distance_weight > 0:
        weights[distances == 0] *= 1 - min(leave_out, zero_distance_weight) / zero_distance_weight
    order, fractions = np.argsort(distances, kind="stable"), np.zeros(len(weights))
    target_mass = m * weights.sum()
    remaining_mass = target_mass - (np.cumsum(weights[order]) - weights[order])
    fractions[order] = (
        np.where(
            remaining_mass > 1e-12 * target_mass, np.minimum(remaining_mass, weights[order]), 0
        )
        / target_mass
    )
    return fractions


def compute_dtm(X, queries, m, q=2, weights=None, leave_out=False, distances=None):
    weights = np.ones(len(X)) if weights is None else weights
    values = []
    for row in cdist(queries, X) if distances is None else distances:
        fractions = compute_mass_fractions(row, weights, m, leave_out)
        row, fractions = row[fractions > 0], fractions[fractions > 0]
        max_distance = row.max()
        values.append(
            max_distance
            * (1 if q == np.inf or max_distance == 0 else fractions @ (row / max_distance) ** q)
            ** (1 / q)
        )
    return np.array(values)


def compute_squared_energy(
    X, Y, x_weight=None, y_weight=None, kernel="energy", exponent=0.5, bandwidth=0
):
    a, e = bandwidth, exponent
    h = {
        "energy": lambda r: (a**2 + r**2) ** e - a ** (2 * e),
        "rational": lambda r: r**2 / (a**2 + r**2) ** e,
        "gaussian": lambda r: 1 - np.exp(-(r**2) / (2 * a**2)),
    }[kernel]
    v, w = (np.ones(len(Z)) if u is None else u for Z, u in ((X, x_weight), (Y, y_weight)))
    v, w = v / np.sum(v), w / np.sum(w)
    return 2 * v @ h(cdist(X, Y)) @ w - v @ h(cdist(X, X)) @ v - w @ h(cdist(Y, Y)) @ w
