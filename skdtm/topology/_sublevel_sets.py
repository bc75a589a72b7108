"""Sublevel sets of values on a grid: persistence, selection of a stable level, and boundary."""

import warnings

import numpy as np

from skdtm._utils.arrays import Array
from skdtm._utils.optional_dependencies import import_extra

# Bounds on the length at which an interval of levels counts as stable. A length is the logarithm of
# the ratio of the endpoints.
_MIN_STABLE_LENGTH = 0.2
_MAX_STABLE_LENGTH = 0.5
# scikit-image 0.26 causes this warning when it loads the lookup tables of marching cubes.
_SKIMAGE_WARNING = r"Setting the shape on a NumPy array has been deprecated in NumPy 2\.5\."


def compute_cubical_persistence(values: Array) -> list[Array]:
    """Return the (birth, death) pairs of each dimension, by decreasing persistence."""
    cubical_complex = import_extra("gudhi", "geometry").CubicalComplex(vertices=values)
    cubical_complex.compute_persistence(homology_coeff_field=2)
    diagram = [
        cubical_complex.persistence_intervals_in_dimension(k).reshape(-1, 2)
        for k in range(values.ndim)
    ]
    return [bars[np.argsort(bars[:, 0] - bars[:, 1])] for bars in diagram]


def compute_betti_numbers(diagram: list[Array], level: float) -> tuple[int, ...]:
    betti_numbers = []
    for bars in diagram:
        births, deaths = bars.T
        betti_numbers.append(int(np.sum((births <= level) & (level < deaths))))
    return tuple(betti_numbers)


def select_stable_level(diagram: list[Array], min_level: float, spacing: float) -> float:
    """Return a level in the first long interval above `min_level` with constant topology.

    Later intervals are stable too, but only after holes have been filled. Bars too short to be
    resolved at the grid `spacing` do not end an interval, but the level avoids them.
    """
    bars = np.vstack(diagram)
    is_resolved = bars[:, 1] - bars[:, 0] > spacing / 2
    log_bars = np.log(bars.clip(min_level) / min_level)

    # The intervals between births and deaths. The last is unbounded, so it is always stable.
    events = np.union1d(log_bars[is_resolved], [0, np.inf])
    lengths = np.diff(events)
    length_threshold = np.clip(
        lengths[:-1].max(initial=0) / 2, _MIN_STABLE_LENGTH, _MAX_STABLE_LENGTH
    )
    first_stable = np.argmax(lengths >= length_threshold)

    # The sublevel set is tighter early in the interval, so prefer levels near 40% of it.
    fractions = np.linspace(0.05, 0.95, 91)
    fractions = fractions[np.argsort(np.abs(fractions - 0.401))]
    candidates = (
        events[first_stable] + min(lengths[first_stable], 2 * _MAX_STABLE_LENGTH) * fractions
    )
    n_alive = [compute_betti_numbers([log_bars], level)[0] for level in candidates]
    return float(min_level * np.exp(candidates[np.argmin(n_alive)]))


def _extract_surface(signed_values: Array) -> tuple[Array, Array]:
    """Run marching cubes with the topology of the cubical complex, which joins nodes along edges.

    In an ambiguous cube, marching cubes follows the interpolated values. So it is given values that
    always resolve the ambiguity in favor of the exterior, and each vertex is then moved along its
    edge to the zero of `signed_values`.
    """
    skimage_measure = import_extra("skimage.measure", "geometry")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", _SKIMAGE_WARNING, DeprecationWarning, "skimage")
        vertices, faces = skimage_measure.marching_cubes(np.where(signed_values > 0, 1, -0.05), 0)[
            :2
        ]
    start = np.floor(vertices).astype(np.intp)
    end = np.ceil(vertices).astype(np.intp)
    start_values = signed_values[*start.T]
    end_values = signed_values[*end.T]
    return start + (end - start) * (start_values / (start_values - end_values))[
        :, None
    ], faces.astype(np.intp)


def _extract_contours(signed_values: Array) -> tuple[Array, Array]:
    skimage_measure = import_extra("skimage.measure", "geometry")
    loops = [
        loop[:-1]
        for loop in skimage_measure.find_contours(signed_values, 0, fully_connected="high")
    ]
    ends = np.cumsum([len(loop) for loop in loops])
    next_indices = np.arange(1, ends[-1] + 1)
    next_indices[ends - 1] = np.append(0, ends[:-1])
    return np.vstack(loops), np.column_stack([np.arange(ends[-1]), next_indices])


def extract_boundary(values: Array, level: float) -> tuple[Array, Array]:
    """Return the closed boundary of {values <= level}: vertices in grid indices, and faces."""
    if values.min() > level:
        return np.empty((0, values.ndim)), np.empty((0, values.ndim), dtype=np.intp)
    signed_values = np.minimum(values, 1001 * level) / level - 1
    # A node exactly at `level` would produce degenerate faces.
    signed_values = np.where(
        values > level, signed_values.clip(1e-4), signed_values.clip(max=-1e-4)
    )
    extract = _extract_surface if values.ndim == 3 else _extract_contours
    vertices, faces = extract(np.pad(signed_values, 1, constant_values=1e3))
    return vertices - 1, faces
