"""The kernels h, as functions of the squared distance."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from skdtm._utils.arrays import Array
from skdtm._utils.pairwise import compute_euclidean_distances
from skdtm._utils.serialization import serializable
from skdtm._utils.stats import compute_weighted_quantile
from skdtm._utils.validation import check_number, check_option

KERNEL_NAMES = ("energy", "rational", "gaussian")
_LOG_STEP = 0.5  # the trapezoid rule's error is about exp(-pi^2 / step)


def _compute_power_inplace(values: Array, exponent: float) -> Array:
    if exponent == 0.5:
        return np.sqrt(values, out=values)
    return np.power(values, exponent, out=values)


@serializable
@dataclass(frozen=True)
class Kernel:
    name: str
    exponent: float
    bandwidth: float

    @property
    def degree(self) -> float:
        """The degree of homogeneity: scaling the data by s multiplies D^2 by s**degree."""
        return {"energy": 2 * self.exponent, "rational": 2 - 2 * self.exponent}.get(self.name, 0)

    @property
    def has_cusp(self) -> bool:
        """Whether h grows at least linearly from 0. Otherwise D^2 falls much faster with K."""
        return self.name == "energy" and self.bandwidth == 0 and self.exponent <= 0.5

    def rescale(self, scale: float) -> Kernel:
        """Return the equivalent kernel for data divided by `scale`."""
        ratio = min(max(float(self.bandwidth) / float(scale), 1e-140), 1e140)
        # Rounding makes the bandwidth independent of the scale of the data.
        return replace(self, bandwidth=float(f"{ratio:.12g}") if self.bandwidth else 0.0)

    def smooth(self, min_bandwidth: float) -> Kernel:
        """Return the kernel with its cusp at zero, if any, smoothed over `min_bandwidth`."""
        if self.name != "energy":
            return self
        return replace(self, bandwidth=max(self.bandwidth, min_bandwidth))

    def evaluate(self, squared_distances: Array) -> Array:
        """Return h. This overwrites `squared_distances`."""
        a2 = self.bandwidth**2
        e = self.exponent
        if self.name == "gaussian":
            squared_distances *= -0.5 / a2
            return np.negative(
                np.expm1(squared_distances, out=squared_distances), out=squared_distances
            )
        if self.name == "rational":
            return squared_distances / _compute_power_inplace(squared_distances + a2, e)
        if a2 == 0:
            return _compute_power_inplace(squared_distances, e)
        if e == 0.5:
            return squared_distances / (np.sqrt(squared_distances + a2) + self.bandwidth)
        return a2**e * np.expm1(e * np.log1p(squared_distances / a2))

    def compute_sums_and_derivatives(
        self, squared_distances: Array, weights: Array
    ) -> tuple[Array, Array, float]:
        """Return h @ weights, and dh/d(r^2) as a matrix and a scalar factor.

        The kernel must be smooth. This overwrites `squared_distances`.
        """
        a2 = self.bandwidth**2
        e = self.exponent
        if self.name == "gaussian":
            values = self.evaluate(squared_distances)
            return values @ weights, np.subtract(1, values, out=values), 0.5 / a2
        if self.name == "rational":
            base = squared_distances + a2
            inverse = 1 / _compute_power_inplace(base.copy(), e)
            return (
                (squared_distances * inverse) @ weights,
                inverse * (1 - e * squared_distances / base),
                1.0,
            )
        squared_distances += a2
        if e == 0.5:
            powers = np.sqrt(squared_distances, out=squared_distances)
            sums = powers @ weights
            derivatives = np.divide(1, powers, out=powers)
        else:
            powers = squared_distances**e
            sums = powers @ weights
            derivatives = np.divide(powers, squared_distances, out=squared_distances)
        return sums - a2**e * weights.sum(), derivatives, e

    def compute_gaussian_mixture(
        self, min_distance: float, max_distance: float
    ) -> tuple[Array, Array]:
        """Return rates t and coefficients c such that h(r) = sum c (1 - exp(-t r^2)).

        The approximation holds for r between `min_distance` and `max_distance`. It is a trapezoid
        rule in log t for the Laplace transforms

            (a^2 + r^2)^p - a^2p = p / Gamma(1 - p) int (1 - exp(-t r^2)) exp(-t a^2) t^(-1 - p) dt
            a^-2e - (a^2 + r^2)^-e = 1 / Gamma(e) int (1 - exp(-t r^2)) exp(-t a^2) t^(e - 1) dt.

        The rational kernel is the first with p = 1 - e, plus a^2 times the second.
        """
        a2 = self.bandwidth**2
        e = self.exponent
        if self.name == "gaussian":
            return np.array([0.5 / a2]), np.ones(1)
        start = -2 * math.log(max(max_distance, self.bandwidth)) - 16
        rates = np.exp(np.arange(start, 16 - 2 * math.log(min_distance), _LOG_STEP))
        p = e if self.name == "energy" else 1 - e
        coefficients = p / math.gamma(1 - p) * rates**-p
        # Beyond each end the terms form a geometric series.
        coefficients[0] /= -math.expm1(-_LOG_STEP * (1 - p))
        coefficients[-1] /= -math.expm1(-_LOG_STEP * p)
        if self.name == "rational":
            coefficients += a2 / math.gamma(e) * rates**e
        return rates, _LOG_STEP * coefficients * np.exp(-rates * a2)


EUCLIDEAN = Kernel("energy", exponent=0.5, bandwidth=0.0)  # h = r


def compute_median_distance(points: Array, weights: Array) -> float:
    """Return the weighted median nonzero distance between `points`, or 1 if there is none."""
    distances = compute_euclidean_distances(points, points)
    is_positive = np.triu(distances > 0)
    if not is_positive.any():
        return 1.0
    relative_weights = weights / weights.max()
    return float(
        compute_weighted_quantile(
            distances[is_positive], np.outer(relative_weights, relative_weights)[is_positive], 0.5
        )
    )


def check_kernel(kernel: Any, exponent: Any, bandwidth: Any) -> None:
    check_option(kernel, "kernel", KERNEL_NAMES)
    check_number(exponent, "exponent", 0, 1, include_boundaries="neither")
    if bandwidth is not None:
        check_number(
            bandwidth,
            "bandwidth",
            0,
            include_boundaries="left" if kernel == "energy" else "neither",
        )
