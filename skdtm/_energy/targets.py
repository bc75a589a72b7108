"""Target measures, which compute their potential b(x) = E h(x - y), and its gradient."""

import math
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from skdtm._energy.kernel_sums import Block, ProductBlock
from skdtm._energy.kernels import Kernel
from skdtm._utils.arrays import Array, Matrix, generate_slices
from skdtm._utils.parallel import map_chunks

_MAX_BLOCK_ENTRIES = 1 << 20


class Target(Protocol):
    smoothing: float  # fraction of the spacing between centers over which solvers smooth a cusp
    block: type[Block]  # block class for the other kernel sums of the same fit

    def compute_potentials(self, points: Array, kernel: Kernel) -> Array: ...

    def compute_potential_and_gradient(
        self, points: Array, kernel: Kernel
    ) -> tuple[Array, Array]: ...


class RowTarget:
    """An empirical measure, read in blocks, which are cached unless they are too large."""

    smoothing = 0.02

    def __init__(
        self,
        read_rows: Callable[[slice], Matrix],
        weights: Array,
        row_size: int,
        block: type[Block],
    ) -> None:
        self.read_rows = read_rows
        self.weights = weights
        self.block = block
        n_entries = len(weights) * row_size
        min_blocks = max(1, len(weights) / block.max_rows, n_entries / _MAX_BLOCK_ENTRIES)
        # Blocks of equal size, in a number that is a power of two, balance the threads' load.
        n_blocks = 2 ** math.ceil(math.log2(min_blocks))
        self.slices = list(generate_slices(len(weights), math.ceil(len(weights) / n_blocks)))
        self.is_cached = n_entries <= block.max_cached_entries
        self.cache: dict[int, Block] = {}

    @classmethod
    def from_points(
        cls, points: Matrix, weights: Array, block: type[Block] = ProductBlock
    ) -> RowTarget:
        return cls(points.__getitem__, weights, points.size // len(weights), block)

    def _get_block(self, rows: slice) -> Block:
        block = self.cache.get(rows.start) or self.block(self.read_rows(rows), self.weights[rows])
        if self.is_cached:
            self.cache[rows.start] = block
        return block

    def compute_potentials(self, points: Matrix, kernel: Kernel) -> Array:
        block_potentials = map_chunks(
            lambda rows: self._get_block(rows).compute_potentials(points, kernel), self.slices
        )
        return sum(block_potentials, np.zeros(points.shape[0]))

    def compute_potential_and_gradient(self, points: Array, kernel: Kernel) -> tuple[Array, Array]:
        results = map_chunks(
            lambda rows: self._get_block(rows).compute_potential_and_gradient(points, kernel),
            self.slices,
        )
        sums, gradients = next(results)
        for block_sums, block_gradients in results:
            sums += block_sums
            gradients += block_gradients
        return sums, gradients


class GaussianTarget:
    """A Gaussian mixture, whose potential is computed without sampling.

    Each kernel is a mixture of Gaussians in r. Along the axes of a component with variances v,
    and for z = x - mean, E exp(-t |x - y|^2) = prod (1 + 2 t v)^(-1/2) exp(-t z^2 / (1 + 2 t v)).
    """

    smoothing = 1e-3
    block: type[Block] = ProductBlock

    def __init__(self, weights: Array, means: Array, covariances: Array) -> None:
        variances, self.axes = np.linalg.eigh(covariances)
        self.weights = weights
        self.means = means
        self.variances = variances.clip(0)

    def draw_samples(self, size: int, rng: np.random.Generator) -> Array:
        """Return about `size` initial points for a solver, at least one per component."""
        samples = []
        for weight, mean, variances, axes in self._iter_components():
            normal = rng.standard_normal((int(weight * size) + 1, len(mean)))
            samples.append(mean + normal * np.sqrt(variances) @ axes.T)
        return np.vstack(samples)

    def _iter_components(self) -> Iterator[tuple[float, Array, Array, Array]]:
        return zip(self.weights, self.means, self.variances, self.axes, strict=True)

    def compute_potential_and_gradient(self, points: Array, kernel: Kernel) -> tuple[Array, Array]:
        # The approximation of the kernel must be valid for every distance that can occur.
        total_stds = np.sqrt(self.variances.sum(axis=1))
        min_distance = max(total_stds.min(), 1e-6)
        max_extent = np.abs(points).max() + np.abs(self.means).max() + total_stds.max() + 1
        rates, coefficients = kernel.compute_gaussian_mixture(
            min_distance, max_extent * points.shape[1]
        )

        sums = np.zeros(len(points))
        gradients = np.zeros(points.shape)
        for weight, mean, variances, axes in self._iter_components():
            z = (points - mean) @ axes
            scaled_variances = 2 * np.outer(variances, rates)  # 2 t v
            damped_rates = rates / (1 + scaled_variances)
            # The logarithm of the product above, for each point and rate.
            exponents = -(z * z) @ damped_rates - np.log1p(scaled_variances).sum(axis=0) / 2
            sums -= weight * np.expm1(exponents) @ coefficients
            component_gradients = z * ((np.exp(exponents) * coefficients) @ damped_rates.T)
            gradients += 2 * weight * component_gradients @ axes.T
        return sums, gradients

    def compute_potentials(self, points: Array, kernel: Kernel) -> Array:
        return self.compute_potential_and_gradient(points, kernel)[0]
