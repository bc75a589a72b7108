"""Steps of the compiled k-NN searches, on *blocks* of `BLOCK_SIZE` consecutive array entries.

Numba vectorizes only innermost loops, so it cannot keep a block in registers across a loop. These
intrinsics emit portable LLVM vector instructions that do. They take C-contiguous arrays, and check
no bounds.

As in scikit-learn, `rdist` is the reduced distance: the squared distance for the Euclidean norm,
and the distance for the norms 1 and inf. Keys are those of `reduction.select_k_smallest`.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from skdtm._utils.arrays import Array
from skdtm._utils.jit import jit_intrinsic, jit_subroutine

BLOCK_SIZE = 16
MAX_KEY = np.iinfo(np.int64).max

_INDEX = types.intp
_KEYS = types.int64[::1]
_RDISTS = types.float64[::1]
_MATRIX = types.float64[:, ::1]


def _make_code_generator(emit: Callable[..., Any]) -> Callable[..., Any]:
    """Adapt `emit(builder, *arguments)`, whose arrays have `data` and `shape`, to an intrinsic."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        values = [
            context.make_array(value_type)(context, builder, value)
            if isinstance(value_type, types.Array)
            else value
            for value_type, value in zip(signature.args, arguments, strict=True)
        ]
        return emit(builder, *values)

    return generate_code


def _broadcast(builder: Any, value: Any) -> Any:
    zeros = ir.VectorType(value.type, BLOCK_SIZE)(None)
    vector = builder.insert_element(zeros, value, ir.IntType(32)(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(ir.IntType(32), BLOCK_SIZE)(None))


def _get_block_pointer(builder: Any, array: Any, start: Any) -> Any:
    block_type = ir.VectorType(array.data.type.pointee, BLOCK_SIZE)
    return builder.bitcast(builder.gep(array.data, [start]), block_type.as_pointer())


def _load_block(builder: Any, array: Any, start: Any) -> Any:
    return builder.load(_get_block_pointer(builder, array, start), align=8)


def _load_repeated(builder: Any, array: Any, index: Any) -> Any:
    return _broadcast(builder, builder.load(builder.gep(array.data, [index])))


def _store_block(builder: Any, block: Any, array: Any, start: Any) -> None:
    builder.store(block, _get_block_pointer(builder, array, start), align=8)


def _emit_choice(builder: Any, left: Any, operator: str, right: Any) -> Any:
    """Return `left` where it compares to `right` by `operator`, and otherwise `right`."""
    return builder.select(builder.fcmp_ordered(operator, left, right), left, right)


def _emit_accumulation(builder: Any, rdists: Any, differences: Any, norm: float) -> Any:
    """Return `rdists` updated with the `differences` along one more axis."""
    if norm == 2:
        squares = builder.fmul(differences, differences, flags=["contract"])
        return builder.fadd(rdists, squares, flags=["contract"])
    fabs_type = ir.FunctionType(rdists.type, [rdists.type])
    fabs = cgutils.get_or_insert_function(builder.module, fabs_type, f"llvm.fabs.v{BLOCK_SIZE}f64")
    magnitudes = builder.call(fabs, [differences])
    if norm == 1:
        return builder.fadd(rdists, magnitudes)
    return _emit_choice(builder, rdists, ">", magnitudes)


def _emit_rdists(
    builder: Any, queries: Any, row: Any, norm: Any, load_targets: Callable[[Any, Any], Any]
) -> Any:
    """Return the rdists from `queries[row]` to the block `load_targets(axis, coordinate)`."""
    _, n_features = cgutils.unpack_tuple(builder, queries.shape)
    query_start = builder.mul(row, n_features)
    rdists = cgutils.alloca_once_value(builder, _broadcast(builder, norm.type(0)))
    for norm_value in (1.0, 2.0, np.inf):
        is_selected = builder.fcmp_ordered("==", norm, norm.type(norm_value))
        with builder.if_then(is_selected), cgutils.for_range(builder, n_features) as loop:
            coordinate = _load_repeated(builder, queries, builder.add(query_start, loop.index))
            differences = builder.fsub(load_targets(loop.index, coordinate), coordinate)
            sums = _emit_accumulation(builder, builder.load(rdists), differences, norm_value)
            builder.store(sums, rdists)
    return builder.load(rdists)


@jit_intrinsic
def store_block_rdists(
    typing_context: Any, queries: Any, row: Any, columns: Any, start: Any, norm: Any, out: Any,
    out_start: Any,
) -> Any:  # fmt: skip
    """Store the rdists from `queries[row]` to a block of `columns` in a block of `out`."""

    def emit(builder: Any, *arguments: Any) -> None:
        queries, row, columns, start, norm, out, out_start = arguments
        _, column_size = cgutils.unpack_tuple(builder, columns.shape)

        def load_points(axis: Any, coordinate: Any) -> Any:
            return _load_block(builder, columns, builder.add(builder.mul(axis, column_size), start))

        rdists = _emit_rdists(builder, queries, row, norm, load_points)
        _store_block(builder, rdists, out, out_start)

    argument_types = _MATRIX, _INDEX, _MATRIX, _INDEX, types.float64, _RDISTS, _INDEX
    return types.void(*argument_types), _make_code_generator(emit)


@jit_intrinsic
def store_box_rdists(
    typing_context: Any, queries: Any, row: Any, boxes: Any, node: Any, norm: Any, out: Any
) -> Any:
    """Store in `out` the rdists from `queries[row]` to a block of boxes, or NaN for a NaN box.

    `boxes[node, axis]` holds a block of lower bounds, then one of upper bounds.
    """

    def emit(builder: Any, *arguments: Any) -> None:
        queries, row, boxes, node, norm, out = arguments
        _, n_features, _, _ = cgutils.unpack_tuple(builder, boxes.shape)

        def load_nearest_points(axis: Any, coordinate: Any) -> Any:
            axis_index = builder.add(builder.mul(node, n_features), axis)
            start = builder.mul(axis_index, node.type(2 * BLOCK_SIZE))
            lows = _load_block(builder, boxes, start)
            highs = _load_block(builder, boxes, builder.add(start, node.type(BLOCK_SIZE)))
            return _emit_choice(builder, _emit_choice(builder, coordinate, ">", lows), "<", highs)

        rdists = _emit_rdists(builder, queries, row, norm, load_nearest_points)
        _store_block(builder, rdists, out, node.type(0))

    argument_types = _MATRIX, _INDEX, types.float64[:, :, :, ::1], _INDEX, types.float64, _RDISTS
    return types.void(*argument_types), _make_code_generator(emit)


@jit_intrinsic
def compute_block_mask(typing_context: Any, values: Any, start: Any, limit: Any) -> Any:
    """Return an integer whose bit i is set if `values[start + i] <= limit`."""
    dtype = values.dtype  # float64 or int64

    def emit(builder: Any, values: Any, start: Any, limit: Any) -> Any:
        compare = builder.fcmp_ordered if dtype == types.float64 else builder.icmp_signed
        is_within = compare("<=", _load_block(builder, values, start), _broadcast(builder, limit))
        return builder.zext(builder.bitcast(is_within, ir.IntType(BLOCK_SIZE)), ir.IntType(64))

    return types.int64(dtype[::1], _INDEX, dtype), _make_code_generator(emit)


@jit_intrinsic
def store_block_minima(
    typing_context: Any, keys: Any, start: Any, stop: Any, step: Any, out: Any
) -> Any:
    """Store the minimum of the blocks of `keys` at `range(start, stop, step)` in `out[start:]`."""

    def emit(builder: Any, keys: Any, start: Any, stop: Any, step: Any, out: Any) -> None:
        minima = cgutils.alloca_once_value(builder, _load_block(builder, keys, start))
        with cgutils.for_range_slice(builder, start, stop, step) as (block_start, _):
            block = _load_block(builder, keys, block_start)
            previous = builder.load(minima)
            is_smaller = builder.icmp_signed("<", block, previous)
            builder.store(builder.select(is_smaller, block, previous), minima)
        _store_block(builder, builder.load(minima), out, start)

    return types.void(_KEYS, _INDEX, _INDEX, _INDEX, _KEYS), _make_code_generator(emit)


@jit_intrinsic
def _scatter_block_by_rank(
    typing_context: Any, keys: Any, start: Any, count: Any, sort_order: Any
) -> Any:
    """For each index i in a block, set `sort_order[(keys[:count] < keys[i]).sum()] = i`."""

    def emit(builder: Any, keys: Any, start: Any, count: Any, sort_order: Any) -> None:
        block = _load_block(builder, keys, start)
        ranks = cgutils.alloca_once_value(builder, block.type(None))
        with cgutils.for_range(builder, count) as loop:
            is_smaller = builder.icmp_signed("<", _load_repeated(builder, keys, loop.index), block)
            increments = builder.zext(is_smaller, block.type)
            builder.store(builder.add(builder.load(ranks), increments), ranks)
        for offset in map(start.type, range(BLOCK_SIZE)):
            rank = builder.extract_element(builder.load(ranks), offset)
            builder.store(builder.add(start, offset), builder.gep(sort_order.data, [rank]))

    return types.void(_KEYS, _INDEX, _INDEX, _KEYS), _make_code_generator(emit)


@jit_subroutine
def argsort_keys(keys: Array, count: int, sort_order: Array) -> None:
    """Fill `sort_order` with the argsort of the distinct `keys[:count]`, by counting smaller keys.

    Both arrays need `BLOCK_SIZE` more entries, which are overwritten.
    """
    for i in range(count, count + BLOCK_SIZE):
        keys[i] = MAX_KEY
    for start in range(0, count, BLOCK_SIZE):
        _scatter_block_by_rank(keys, start, count, sort_order)


@jit_subroutine
def find_lowest_set_bit(word: Any) -> Any:
    """Return the index of the lowest set bit of `word`, from that bit's exponent as a float."""
    lowest_bit = word & -word
    return (np.float64(lowest_bit).view(np.int64) >> 52 & 2047) - 1023
