"""Point clouds of known shape."""

import numpy as np
from sklearn.utils import check_random_state

from skdtm._utils.arrays import Array
from skdtm._utils.validation import Seed, check_count, check_number

__all__ = ["make_circle", "make_machined_part", "make_sphere", "make_spiral", "make_torus"]

_MAX_SAMPLES = 50_000_000


def _check_generator_params(
    n_samples: int, noise: float, outliers: float, random_state: Seed
) -> tuple[int, np.random.RandomState]:
    """Validate the parameters, and return the number of inliers and the RandomState."""
    check_count(n_samples, "n_samples", limit=_MAX_SAMPLES)
    check_number(noise, "noise", 0)
    check_number(outliers, "outliers", 0, 1)
    return max(1, n_samples - round(outliers * n_samples)), check_random_state(random_state)


def _add_noise_and_outliers(
    inliers: Array, n_samples: int, noise: float, random_state: np.random.RandomState
) -> Array:
    inliers = inliers + noise * random_state.standard_normal(inliers.shape)
    margin = 0.1 * np.ptp(inliers, axis=0).max()
    size = (n_samples - len(inliers), inliers.shape[1])
    outliers = random_state.uniform(
        inliers.min(axis=0) - margin, inliers.max(axis=0) + margin, size
    )
    return np.vstack([inliers, outliers])


def _sample_unit_vectors(
    n_samples: int, n_features: int, random_state: np.random.RandomState
) -> Array:
    points = random_state.standard_normal((n_samples, n_features))
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def make_spiral(
    n_samples: int = 2000,
    v: float = 10,
    *,
    noise: float = 0.03,
    outliers: float = 0,
    random_state: Seed = None,
) -> Array:
    """Draw the spiral ``(R sin vR, R cos vR)``, with R uniform on (0, 1).

    Parameters
    ----------
    n_samples : int, default=2000
        Number of samples, outliers included.
    v : float, default=10
        Rotation angle from the center to the outer end, in radians.
    noise : float, default=0.03
        Standard deviation of the Gaussian noise on each coordinate.
    outliers : float, default=0
        Fraction of the samples drawn uniformly from a box around the shape. They are the last rows.
    random_state : int, RandomState or None, default=None
        Seed or generator of the random draws.

    Returns
    -------
    ndarray of shape (n_samples, 2)
        The point cloud.

    Examples
    --------
    >>> from skdtm.datasets import make_spiral
    >>> make_spiral(500, v=15, random_state=0).shape
    (500, 2)
    """
    check_number(v, "v", -np.inf, include_boundaries="neither")
    n_inliers, random_state = _check_generator_params(n_samples, noise, outliers, random_state)
    radii = random_state.uniform(size=(n_inliers, 1))
    spiral = radii * np.hstack([np.sin(v * radii), np.cos(v * radii)])
    return _add_noise_and_outliers(spiral, n_samples, noise, random_state)


def make_circle(
    n_samples: int = 2000, *, noise: float = 0.01, outliers: float = 0, random_state: Seed = None
) -> Array:
    """Draw the unit circle. Its Betti numbers are (1, 1).

    Parameters
    ----------
    n_samples : int, default=2000
        Number of samples, outliers included.
    noise : float, default=0.01
        Standard deviation of the Gaussian noise on each coordinate.
    outliers : float, default=0
        Fraction of the samples drawn uniformly from a box around the shape. They are the last rows.
    random_state : int, RandomState or None, default=None
        Seed or generator of the random draws.

    Returns
    -------
    ndarray of shape (n_samples, 2)
        The point cloud.

    Examples
    --------
    >>> from skdtm.datasets import make_circle
    >>> make_circle(500, outliers=0.1, random_state=0).shape
    (500, 2)
    """
    n_inliers, random_state = _check_generator_params(n_samples, noise, outliers, random_state)
    return _add_noise_and_outliers(
        _sample_unit_vectors(n_inliers, 2, random_state), n_samples, noise, random_state
    )


def make_sphere(
    n_samples: int = 5000, *, noise: float = 0.01, outliers: float = 0, random_state: Seed = None
) -> Array:
    """Draw the unit sphere. Its Betti numbers are (1, 0, 1).

    Parameters
    ----------
    n_samples : int, default=5000
        Number of samples, outliers included.
    noise : float, default=0.01
        Standard deviation of the Gaussian noise on each coordinate.
    outliers : float, default=0
        Fraction of the samples drawn uniformly from a box around the shape. They are the last rows.
    random_state : int, RandomState or None, default=None
        Seed or generator of the random draws.

    Returns
    -------
    ndarray of shape (n_samples, 3)
        The point cloud.

    Examples
    --------
    >>> from skdtm.datasets import make_sphere
    >>> make_sphere(500, outliers=0.1, random_state=0).shape
    (500, 3)
    """
    n_inliers, random_state = _check_generator_params(n_samples, noise, outliers, random_state)
    return _add_noise_and_outliers(
        _sample_unit_vectors(n_inliers, 3, random_state), n_samples, noise, random_state
    )


def make_torus(
    n_samples: int = 10000, *, noise: float = 0.01, outliers: float = 0, random_state: Seed = None
) -> Array:
    """Draw a torus of radii 1 and 0.4, uniformly by area. Its Betti numbers are (1, 2, 1).

    Parameters
    ----------
    n_samples : int, default=10000
        Number of samples, outliers included.
    noise : float, default=0.01
        Standard deviation of the Gaussian noise on each coordinate.
    outliers : float, default=0
        Fraction of the samples drawn uniformly from a box around the shape. They are the last rows.
    random_state : int, RandomState or None, default=None
        Seed or generator of the random draws.

    Returns
    -------
    ndarray of shape (n_samples, 3)
        The point cloud.

    Examples
    --------
    >>> from skdtm.datasets import make_torus
    >>> make_torus(500, outliers=0.1, random_state=0).shape
    (500, 3)
    """
    n_inliers, random_state = _check_generator_params(n_samples, noise, outliers, random_state)
    angles = np.linspace(0, 2 * np.pi, 4097)
    cumulative_areas = angles + 0.4 * np.sin(angles)  # the tube's outer side has more area
    tube_angles = np.interp(
        random_state.uniform(0, 2 * np.pi, (n_inliers, 1)), cumulative_areas, angles
    )
    torus = np.hstack(
        [
            (1 + 0.4 * np.cos(tube_angles)) * _sample_unit_vectors(n_inliers, 2, random_state),
            0.4 * np.sin(tube_angles),
        ]
    )
    return _add_noise_and_outliers(torus, n_samples, noise, random_state)


def make_machined_part(
    n_samples: int = 30000, *, noise: float = 0.005, outliers: float = 0, random_state: Seed = None
) -> Array:
    """Draw the surface of a thick link plate with two through-holes, uniformly by area.

    The surface has genus 2, so its Betti numbers are (1, 4, 1).

    Parameters
    ----------
    n_samples : int, default=30000
        Number of samples, outliers included.
    noise : float, default=0.005
        Standard deviation of the Gaussian noise on each coordinate.
    outliers : float, default=0
        Fraction of the samples drawn uniformly from a box around the shape. They are the last rows.
    random_state : int, RandomState or None, default=None
        Seed or generator of the random draws.

    Returns
    -------
    ndarray of shape (n_samples, 3)
        The point cloud.

    Examples
    --------
    >>> from skdtm.datasets import make_machined_part
    >>> make_machined_part(500, outliers=0.1, random_state=0).shape
    (500, 3)
    """
    n_inliers, random_state = _check_generator_params(n_samples, noise, outliers, random_state)
    # Two half discs joined by a square of side 2, with a hole at the center of each.
    hole_radius = 0.4
    thickness = 0.7
    face_area = 4 + np.pi - 2 * np.pi * hole_radius**2
    areas = np.array(
        [2 * face_area, 4 * thickness, 2 * np.pi * thickness, 4 * np.pi * hole_radius * thickness]
    )
    n_faces, n_sides, n_ends, n_holes = random_state.multinomial(n_inliers, areas / areas.sum())

    # The (x, y) coordinates of the top and bottom faces, by rejection sampling from a rectangle.
    faces = np.empty((0, 2))
    while len(faces) < n_faces:
        candidates = random_state.uniform([-2, -1], [2, 1], (n_faces, 2))
        x, y = candidates.T
        hole_distances = np.hypot(np.abs(x) - 1, y)
        is_in_outline = (np.abs(x) < 1) | (hole_distances < 1)
        faces = np.vstack([faces, candidates[is_in_outline & (hole_distances > hole_radius)]])

    # The walls: two straight sides, two round ends and two holes.
    sides = np.column_stack(
        [random_state.uniform(-1, 1, n_sides), random_state.choice([-1, 1], n_sides)]
    )
    ends = _sample_unit_vectors(n_ends, 2, random_state)
    holes = hole_radius * _sample_unit_vectors(n_holes, 2, random_state)
    ends[:, 0] += np.sign(ends[:, 0])
    holes[:, 0] += random_state.choice([-1, 1], n_holes)

    face_heights = random_state.choice([-1, 1], n_faces)
    wall_heights = random_state.uniform(-1, 1, n_inliers - n_faces)
    heights = np.append(face_heights, wall_heights) * thickness / 2
    xy_coordinates = np.vstack([faces[:n_faces], sides, ends, holes])
    part = random_state.permutation(np.column_stack([xy_coordinates, heights]))
    return _add_noise_and_outliers(part, n_samples, noise, random_state)
