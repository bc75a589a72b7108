"""Weighted selection in a row of distances, compiled and without sorting.

A query accumulates a target mass from its nearest points; see `reduction`. A *value* is a distance
or its square, and a *cost* is a weighted sum of values. The radius at which the cumulative mass
reaches the target is computed in two steps.

1. Bracket the radius in a narrow range, by a few secant steps on the cumulative mass, which
   vectorizes. If that range does not contain the radius, or there are many targets, use a histogram
   bin instead.
2. Repeatedly bin the values in that range, until one distinct value remains.

Bins are ranges of the floats' bit patterns: uniform over a narrow range of values and logarithmic
over a wide one. An index is cast to `uint64` where Numba would otherwise emit a check for negative
indices.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from skdtm._utils.arrays import Array
from skdtm._utils.jit import jit_kernel, jit_subroutine

_N_BINS = 256
_SAMPLE_SIZE = 48  # evenly spaced values that represent a row
_LARGE_ROW_SIZE = 400  # shorter rows use the histogram directly
_MAX_SECANT_STEPS = 6
# Below this mass fraction, multi-pass reductions first copy the smallest values.
_MAX_PREFILTER_FRACTION = 0.2
# The bin of `_mark_range`. A literal 1 would make Numba compile `_gather_bin` twice.
_IN_RANGE_BIN = np.int64(1)
_LOW_BITS = np.uint64(0x0101010101010101)
_HIGH_BITS = np.uint64(0x8080808080808080)
_ARC_SERIES = np.array([2 / (n * n * math.comb(2 * n, n)) for n in range(15, 0, -1)])


class SelectionBuffers(NamedTuple):
    """Work arrays for rows of a given size. Allocating them in Python shortens compilation."""

    bins: Array  # the bin index of each value in the row
    words: Array  # a view of `bins`, eight entries per word
    totals: Array  # the mass and the cost of each bin, interleaved
    members: Array  # the values in the bin that contains the radius
    member_weights: Array
    inner_bins: Array  # the bin index of each member
    inner_totals: Array
    candidates: Array  # the values that may contribute to any target
    candidate_weights: Array
    matching_words: Array  # the indices of the words that contain a member
    indices: Array  # the indices of the members in the row
    results: Array  # for each target: the radius, and the mass and the cost strictly within it

    @classmethod
    def allocate(cls, size: int, n_targets: int) -> SelectionBuffers:
        words = np.empty(size // 8 + 1, np.uint64)
        members, member_weights, candidates, candidate_weights = np.empty((4, size + 1))
        return cls(
            bins=words.view(np.uint8),
            words=words,
            totals=np.empty(2 * _N_BINS),
            members=members,
            member_weights=member_weights,
            inner_bins=np.empty(size, np.uint8),
            inner_totals=np.empty(2 * _N_BINS),
            candidates=candidates,
            candidate_weights=candidate_weights,
            matching_words=np.empty(len(words), np.uint32),
            indices=np.empty(size + 8, np.uint32),
            results=np.empty((n_targets, 3)),
        )


@jit_subroutine
def _to_bits(value: float) -> Any:
    """Return the bits of `abs(value)`: an increasing, roughly logarithmic function of it."""
    return np.float64(abs(value)).view(np.int64)


@jit_subroutine
def _from_bits(bits: float) -> Any:
    return np.int64(bits).view(np.float64)


@jit_subroutine
def compute_sum(values: Array, size: int) -> float:
    total = 0.0
    for i in range(size):
        total += values[i]
    return total


@jit_subroutine
def _sum_mass_below(values: Array, weights: Array, size: int, threshold: float) -> float:
    mass = 0.0
    for i in range(size):
        mass += weights[i] if values[i] < threshold else 0.0
    return mass


@jit_subroutine
def _compute_log_odds(mass: float, total: float, size: int) -> float:
    mean_weight = total / size  # keeps the odds finite at both ends
    below = max(mass, 0.0) + mean_weight
    above = max(total - mass, 0.0) + mean_weight
    return math.log(below / above)


@jit_subroutine
def estimate_radius_range(
    values: Array, weights: Array, size: int, total: float, target: float
) -> tuple[float, float]:
    """Return a narrow range in which the cumulative mass probably reaches `target`.

    The secant steps operate on the bit patterns of `values`.
    """
    stride = size // _SAMPLE_SIZE
    mean = 0.0
    for i in range(_SAMPLE_SIZE):
        mean += _to_bits(values[np.uint64(i * stride)]) * (1 / _SAMPLE_SIZE)
    deviation = 0.0
    for i in range(_SAMPLE_SIZE):
        deviation += abs(_to_bits(values[np.uint64(i * stride)]) - mean) * (1 / _SAMPLE_SIZE)

    # Start as if the bits had a logistic distribution, whose log odds are linear in them.
    target_odds = _compute_log_odds(target, total, size)
    slope = 0.7 * deviation
    threshold = mean + slope * target_odds
    low = 0.0
    high = float(_to_bits(np.inf))
    previous_threshold = 0.0
    previous_odds = 0.0
    margin = total * (8 / size + 0.001)
    for step in range(_MAX_SECANT_STEPS):
        if not low < threshold < high:
            threshold = (low + high) / 2
        mass = _sum_mass_below(values, weights, size, _from_bits(threshold))
        odds = _compute_log_odds(mass, total, size)
        deficit = target - mass
        if deficit > 0:
            low = threshold
        else:
            high = threshold

        tolerance = 2 * margin
        if step > 0:
            tolerance = 4 * margin  # an observed slope is more reliable than the initial one
            if odds == previous_odds:
                slope *= 4
            else:
                slope = (threshold - previous_threshold) / (odds - previous_odds)

        # Near the target, extrapolate the other bound to slightly beyond it.
        if abs(deficit) < tolerance:
            overshoot_mass = target + 0.4 * deficit + math.copysign(margin, deficit)
            other_bound = threshold + slope * (
                _compute_log_odds(overshoot_mass, total, size) - odds
            )
            if deficit > 0:
                high = min(high, other_bound)
            else:
                low = max(low, other_bound)
            break
        previous_threshold = threshold
        previous_odds = odds
        threshold += slope * (target_odds - odds)
    return _from_bits(low), _from_bits(high)


@jit_subroutine
def _mark_range(
    values: Array, weights: Array, size: int, low: float, high: float, bins: Array
) -> tuple[float, float]:
    """Assign the values in [`low`, `high`] to bin 1; return the mass and the cost below `low`."""
    mass = 0.0
    cost = 0.0
    for i in range(size):
        value = values[i]
        weight = weights[i] if value < low else 0.0
        mass += weight
        cost += weight * min(value, low)
        bins[i] = (value >= low) & (value <= high)
    return mass, cost


@jit_subroutine
def _has_zero_byte(word: Any) -> Any:
    # Subtracting 1 sets a previously clear high bit only in a zero byte.
    return (word - _LOW_BITS) & ~word & _HIGH_BITS != 0


@jit_subroutine
def _gather_bin(
    values: Array, weights: Array, size: int, target_bin: int, members: Array,
    member_weights: Array, buffers: SelectionBuffers,
) -> Any:  # fmt: skip
    """Copy the values and weights in `target_bin` to the member arrays, and return their count.

    A branch on membership would be unpredictable, so each loop writes every candidate and advances
    the output index only on a match.
    """
    bins = buffers.bins
    words = buffers.words
    matching_words = buffers.matching_words
    indices = buffers.indices
    n_words = (size + 7) >> 3
    for i in range(size, 8 * n_words):
        bins[i] = target_bin ^ 1  # pad the last word with a different bin

    # Most words contain no member, and are skipped with one comparison.
    broadcast_bin = _LOW_BITS * np.uint64(target_bin)
    n_matching_words = np.uint64(0)
    for word in range(n_words):
        differences = words[word] ^ broadcast_bin
        matching_words[n_matching_words] = word
        n_matching_words += np.uint64(_has_zero_byte(differences))

    count = np.uint64(0)
    for match in range(n_matching_words):
        for byte in range(8):
            index = np.uint64(8 * np.int64(matching_words[match]) + byte)
            indices[count] = index
            count += np.uint64(bins[index] == target_bin)

    for i in range(np.int64(count)):
        index = indices[i]
        members[i] = values[index]
        member_weights[i] = weights[index]
    return np.int64(count)


@jit_subroutine
def _build_histogram(values: Array, weights: Array, size: int, bins: Array, totals: Array) -> int:
    """Fill `bins`, and `totals` with the mass and cost of each bin; return the number of bins."""
    # The positive values of a strided sample set the range. Others may fall in the end bins.
    low = np.inf
    high = 0.0
    for i in range(0, size, size // _SAMPLE_SIZE + 1):
        value = abs(values[np.uint64(i)])
        if value > 0:
            low = min(low, value)
        high = max(high, value)
    low = min(low, high)

    # The bin width is a power of two, read from a float's exponent, so division is a shift.
    last_bin = min(_N_BINS - 1, size + 3)
    min_width = (_to_bits(high) - _to_bits(low)) / (last_bin - 2)
    shift = max(0, (_to_bits(min_width) >> 52) - 1022)
    origin = _to_bits(low) - (1 << shift)
    for i in range(size):
        above_origin = np.uint64(max(_to_bits(values[i]) - origin, 0))
        bins[i] = min(above_origin >> np.uint64(shift), np.uint64(last_bin))

    n_bins = last_bin + 1
    for i in range(2 * n_bins):
        totals[i] = 0
    for i in range(size):
        index = 2 * np.int64(bins[i])
        weight = weights[i]
        value = values[i]
        totals[index] += weight
        totals[index + 1] += weight * value
    return n_bins


@jit_subroutine
def _find_bin(totals: Array, n_bins: int, target: float) -> tuple[int, float, float]:
    """Return the bin where the cumulative mass reaches `target`, and the mass and cost below it."""
    target_bin = 0
    mass = 0.0
    cost = 0.0
    mass_below = 0.0
    cost_below = 0.0
    for b in range(n_bins):
        # Falls back to the last non-empty bin if round-off leaves the total below `target`.
        if totals[2 * b] > 0:
            target_bin = b
            mass_below = mass
            cost_below = cost
        mass += totals[2 * b]
        cost += totals[2 * b + 1]
        if mass >= target and mass > 0:
            break
    return target_bin, mass_below, cost_below


@jit_subroutine
def _is_constant(values: Array, size: int) -> bool:
    n_differing = 0
    for i in range(size):
        n_differing += abs(values[i]) != abs(values[0])
    return n_differing == 0


@jit_subroutine
def select_radii(
    values: Array,
    weights: Array,
    size: int,
    total: float,
    targets: Array,
    buffers: SelectionBuffers,
) -> None:
    """Fill `buffers.results` for each of `targets`.

    A value that round-off made slightly negative is treated as its absolute value.
    """
    bins = buffers.bins
    totals = buffers.totals
    members = buffers.members
    member_weights = buffers.member_weights
    inner_bins = buffers.inner_bins
    inner_totals = buffers.inner_totals
    results = buffers.results

    use_estimate = size > _LARGE_ROW_SIZE and len(targets) <= 2
    n_bins = 0  # the histogram is built at most once, for all targets
    for j in range(len(targets)):
        target = targets[j]
        mass = 0.0
        cost = 0.0
        count = np.int64(0)

        # Step 1: gather the members of a range that contains the radius.
        if use_estimate:
            low, high = estimate_radius_range(values, weights, size, total, target)
            mass, cost = _mark_range(values, weights, size, low, high, bins)
            count = _gather_bin(
                values, weights, size, _IN_RANGE_BIN, members, member_weights, buffers
            )
            use_estimate = mass < target <= mass + compute_sum(member_weights, count)
        if not use_estimate:
            if n_bins == 0:
                n_bins = _build_histogram(values, weights, size, bins, totals)
            target_bin, mass, cost = _find_bin(totals, n_bins, target)
            count = _gather_bin(values, weights, size, target_bin, members, member_weights, buffers)

        # Step 2: keep one bin of the members, until all of them equal the radius.
        while not _is_constant(members, count):
            n_inner_bins = _build_histogram(
                members, member_weights, count, inner_bins, inner_totals
            )
            target_bin, inner_mass, inner_cost = _find_bin(
                inner_totals, n_inner_bins, target - mass
            )
            mass += inner_mass
            cost += inner_cost
            n_kept = np.uint64(0)
            for i in range(count):
                members[n_kept] = members[i]
                member_weights[n_kept] = member_weights[i]
                n_kept += np.uint64(inner_bins[i] == target_bin)
            count = np.int64(n_kept)

        results[j, 0] = abs(members[0])
        results[j, 1] = mass
        results[j, 2] = cost


@jit_subroutine
def _compute_squared_arc(squared_chord: float) -> float:
    """Return the squared arc for `squared_chord`, by a series in the chord of a quarter arc.

    Unlike `asin`, this vectorizes.
    """
    square = min(abs(squared_chord), 4.0)
    square /= 2 + math.sqrt(4 - square)  # the squared chord of half the arc
    square /= 2 + math.sqrt(4 - square)
    series = 0.0
    for n in range(len(_ARC_SERIES)):
        series = (series + _ARC_SERIES[n]) * square
    return 16 * series


@jit_subroutine
def _sum_powers(
    values: Array, weights: Array, size: int, scale: float, power: float, on_sphere: bool
) -> float:
    """Return the weighted sum of `(values / scale) ** power`.

    Common powers have specialized loops, which vectorize.
    """
    total = 0.0
    if on_sphere and power == 1:
        for i in range(size):
            total += weights[i] * _compute_squared_arc(values[i]) * (1 / scale)
    elif on_sphere:
        for i in range(size):
            total += weights[i] * (_compute_squared_arc(values[i]) / scale) ** power
    elif power == 0.5:
        for i in range(size):
            total += weights[i] * math.sqrt(values[i] / scale)
    elif power == 2:
        for i in range(size):
            total += weights[i] * (values[i] / scale) ** 2
    else:
        for i in range(size):
            total += weights[i] * (values[i] / scale) ** power
    return total


@jit_subroutine
def reduce_row(
    values: Array, weights: Array, size: int, total: float, targets: Array, power: float,
    on_sphere: bool, power_sum: Array, radius: Array, buffers: SelectionBuffers,
) -> None:  # fmt: skip
    """Fill `power_sum` and `radius` for one query, given ascending `targets`."""
    cost_suffices = power == 1 and not on_sphere
    needs_one_pass = len(targets) == 1 and (cost_suffices or power == np.inf)

    # Multiple passes are faster over a copy of the few values that can contribute.
    if (
        not needs_one_pass
        and size > _LARGE_ROW_SIZE
        and targets[-1] < _MAX_PREFILTER_FRACTION * total
    ):
        _, high = estimate_radius_range(values, weights, size, total, targets[-1])
        _mark_range(values, weights, size, -1e300, high, buffers.bins)
        count = _gather_bin(
            values,
            weights,
            size,
            _IN_RANGE_BIN,
            buffers.candidates,
            buffers.candidate_weights,
            buffers,
        )
        candidate_mass = compute_sum(buffers.candidate_weights, count)
        if candidate_mass >= targets[-1]:
            values = buffers.candidates
            weights = buffers.candidate_weights
            size = count
            total = candidate_mass

    select_radii(values, weights, size, total, targets, buffers)
    for j in range(len(targets)):
        radius[j] = buffers.results[j, 0]
        power_sum[j] = targets[j] - buffers.results[j, 1]  # the mass accumulated at the radius
        if cost_suffices and radius[j] > 0:
            power_sum[j] += buffers.results[j, 2] / radius[j]
    if cost_suffices:
        return

    # Process targets in descending order, so each pass scans only the previous one's inner values.
    inner_values = buffers.members
    inner_weights = buffers.member_weights
    for j in range(len(targets) - 1, -1, -1):
        threshold = radius[j]
        if on_sphere:
            radius[j] = _compute_squared_arc(threshold)
        if power == np.inf:
            continue
        count = 0
        for i in range(size):
            value = abs(values[i])
            weight = weights[i]
            inner_values[np.uint64(count)] = value
            inner_weights[np.uint64(count)] = weight
            count += value < threshold
        values = inner_values
        weights = inner_weights
        size = count
        power_sum[j] += _sum_powers(values, weights, size, radius[j], power, on_sphere)


@jit_kernel
def reduce_rows(
    block: Array, weights: Array, targets: Array, power: float, on_sphere: bool,
    power_sum: Array, radius: Array, buffers: SelectionBuffers,
) -> None:  # fmt: skip
    """Fill `power_sum` and `radius` for each row of the distance matrix `block`."""
    size = len(weights)
    total = compute_sum(weights, size)
    for i in range(len(block)):
        reduce_row(
            block[i], weights, size, total, targets[i], power, on_sphere, power_sum[i], radius[i],
            buffers,
        )  # fmt: skip
