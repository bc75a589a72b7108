"""The definition of a compression problem: target measure, kernel and solver options.

The target is a weighted sample, or a SciPy or scikit-learn Gaussian converted to a mixture.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils.validation import check_is_fitted

from skdtm._energy.kernel_sums import Block, ProductBlock, select_block_type
from skdtm._energy.kernels import Kernel
from skdtm._energy.targets import GaussianTarget, Target
from skdtm._energy.weighted_sample import Scaling, WeightedSample
from skdtm._utils.arrays import Array, to_dense
from skdtm.compression._objective import Solution
from skdtm.compression._solvers import UNBOUNDED, SolverOptions

DATA_TOL = 0.005
SMOOTH_KERNEL_TOL = 2e-4  # `estimate_error_scale` overestimates D^2 for a kernel without a cusp
DISTRIBUTION_TOL = 1e-7


class SolverResult(NamedTuple):
    solution: Solution
    n_iter: int
    converged: bool


@dataclass(frozen=True)
class Problem:
    """A compression problem. `kernel`, `init` and all results are in `scaling` coordinates."""

    source: WeightedSample | GaussianTarget
    scaling: Scaling
    kernel: Kernel
    weights: Array  # uniform if `optimizes_weights`
    optimizes_weights: bool
    has_row_support: bool
    init: str | Array
    options: SolverOptions
    solver: str = "auto"
    batch_size: int = 0
    n_init: int = 1
    bounds: Array | None = None  # the range of each feature, in the original coordinates
    warm_start: bool = False  # whether `init` is a previous result, which swaps may reorder
    n_partitions: int = 1  # number of partitions of the parent problem

    @property
    def sample(self) -> WeightedSample:
        assert isinstance(self.source, WeightedSample)
        return self.source

    @property
    def fixed_weights(self) -> Array | None:
        return None if self.optimizes_weights else self.weights

    @property
    def selects_all_samples(self) -> bool:
        if isinstance(self.source, GaussianTarget):
            return False
        return len(self.source) <= len(self.weights) and (
            self.optimizes_weights or self.has_row_support
        )

    @property
    def has_init_array(self) -> bool:
        """Whether the user gave the initial centers."""
        return isinstance(self.init, np.ndarray) and not self.warm_start

    @cached_property
    def scaled_bounds(self) -> Array:
        return UNBOUNDED if self.bounds is None else self.scaling.transform(self.bounds)

    @cached_property
    def block_type(self) -> type[Block]:
        if isinstance(self.source, GaussianTarget):
            return ProductBlock
        n_samples = len(self.source)
        # Row selection also evaluates the kernel on all pairs of samples.
        n_points = len(self.weights) + self.has_row_support * n_samples // 100
        max_norm = np.hypot.reduce(np.abs(self.scaled_bounds).max(axis=0))
        return select_block_type(
            n_samples * self.n_partitions, len(self.scaling.origin), n_points, self.kernel, max_norm
        )

    def restore_centers(self, centers: Array) -> Array:
        """Return `centers` in the original coordinates."""
        centers = self.scaling.inverse_transform(to_dense(centers))
        # The solvers respect the bounds, but scaling adds a rounding error.
        return centers if self.bounds is None else centers.clip(*self.bounds)

    def is_at_precision_limit(self, solution: Solution) -> bool:
        """Return whether the D^2 of `solution` is down to rounding error, for a smooth kernel.

        Optimizing the weights is then slow and does not improve the objective.
        """
        return self.optimizes_weights and self.kernel.bandwidth > 0 and solution.has_many_inactive

    def make_target(self, source: WeightedSample | GaussianTarget) -> Target:
        return (
            source.make_target(self.scaling, self.block_type)
            if isinstance(source, WeightedSample)
            else source
        )


def _get_mixture_parameters(dist: Any) -> tuple[Any, Any, Any, float]:
    """Return weights (k,), means (k, d), covariances (k, d, d) and their length scale.

    The covariances of `dist` are the returned ones times the square of that scale.
    """
    if hasattr(dist, "covariance_type"):
        check_is_fitted(dist)
        n_components, n_features = dist.means_.shape
        covariances = dist.covariances_
        if dist.covariance_type in ("diag", "spherical"):
            covariances = covariances.reshape(n_components, -1, 1) * np.eye(n_features)
        return (
            dist.weights_,
            dist.means_,
            np.broadcast_to(covariances, (n_components, n_features, n_features)),
            1,
        )
    if type(dist).__name__ == "multivariate_normal_frozen":  # SciPy does not export the class
        return [1], [dist.mean], [dist.cov], 1
    if getattr(getattr(dist, "dist", None), "name", None) == "norm":
        # The variance may overflow or underflow, but the entropy contains log(std).
        stds = np.exp(np.atleast_1d(dist.entropy()) - (1 + np.log(2 * np.pi)) / 2)
        scale = stds.max()
        return [1], [np.atleast_1d(dist.median())], [np.diag((stds / scale) ** 2)], scale
    raise TypeError(
        "dist must be a frozen scipy.stats.norm or multivariate_normal, or a fitted "
        f"GaussianMixture; got {type(dist).__name__}. Otherwise, call fit on a sample."
    )


def make_gaussian_target(dist: Any) -> tuple[GaussianTarget, Scaling, WeightedSample]:
    """Return `dist` as a rescaled target, its scaling, and a centered sample drawn from it."""
    *parameters, dist_scale = _get_mixture_parameters(dist)
    weights, means, covariances = (
        np.array(parameter, dtype=np.float64) for parameter in parameters
    )
    if not (np.isfinite(means).all() and np.isfinite(covariances).all()):
        raise ValueError(
            "dist must have a finite mean and variance. Check or rescale its parameters."
        )
    weights /= weights.sum()
    origin = weights @ means

    def make_target(scale: float) -> GaussianTarget:
        ratio = dist_scale / scale
        return GaussianTarget(weights, (means - origin) / scale, covariances * ratio * ratio)

    points = make_target(dist_scale).draw_samples(1024, np.random.default_rng(0)) * dist_scale
    sample = WeightedSample.from_samples(points, np.ones(len(points)))
    scaling = Scaling(origin, sample.fit_scaling().scale)
    return make_target(scaling.scale), scaling, sample
