"""Long folds with few results would leave most multiprocessors idle. They become partial folds and a sum of those."""

import math
from dataclasses import replace
from itertools import groupby

from hlocc.index.digits import ceil_div, power_of_two_above
from hlocc.index.folds import (
    Matmul,
    accumulator_types,
    fold_size,
    folded_dims,
    identity,
    initial_values,
    kept_minor_size,
    result_dims,
)
from hlocc.ir import build
from hlocc.ir.attrs import Convolution, Dims, Dot, Ints
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Computation, Instruction, Module
from hlocc.ir.ops import Op
from hlocc.ir.queries import reducer_op
from hlocc.ir.rewrite import map_computations, rebuild, runs_launches
from hlocc.options import Options
from hlocc.passes.fusion.groups import is_fusable
from hlocc.passes.manager import Pass, note_fired
from hlocc.support.memo import memo
from hlocc.target import Target
from hlocc.tiling.cost import L2_SPEEDUP, LAUNCH_US
from hlocc.tiling.tiles import BUSY_SHARE

SHORTEST_ROW_PART = 4096
SHORTEST_COLUMN_PART = 32
SHORTEST_PRODUCT_PART = 256
COLUMN_TILE = 128  # Columns that one block takes.


def split_folds(module: Module, options: Options) -> Module:
    def with_split_folds(computation: Computation) -> Computation:
        reductions = (node for node in computation.instructions if node.op is Op.REDUCE and is_fusable(node))
        rows = {(node.operands[0].shape.size, fold_size(node)) for node in reductions if kept_minor_size(node) == 1}

        def split(node: Instruction) -> Instruction | None:
            if node.op not in (Op.REDUCE, Op.DOT, Op.CONVOLUTION) or not is_fusable(node):
                return None
            if node.op is Op.DOT:
                replacement = split_dot(node, options.target)
            elif node.op is Op.CONVOLUTION:
                replacement = split_convolution(node, options.target)
            else:
                replacement = split_reduce(
                    node, options.target, (node.operands[0].shape.size, kept_minor_size(node)) in rows
                )
            if replacement is None:
                return None
            note_fired(f"split_{node.op}")
            return build.inherit(replacement, node)

        return rebuild(computation, split)

    return map_computations(module, with_split_folds, runs_launches)


def _is_starved(node: Instruction, blocks: int, target: Target) -> bool:
    """Whether so few blocks take longer to read the operands than a second launch would."""
    alone_us = sum(operand.shape.bytes for operand in node.operands) / (L2_SPEEDUP * target.bytes_per_us)
    return blocks < BUSY_SHARE * target.multiprocessors and alone_us * target.multiprocessors / blocks > LAUNCH_US


def split_reduce(node: Instruction, target: Target, whole_rows: bool) -> Instruction | None:
    """It reorders the reduction and, unless the reducer is one we know, applies the initial value more than once."""
    dims, reduced = node.operands[0].shape.dims, node.attrs_as(Dims).dimensions
    kept, inner = math.prod(result_dims(node)), kept_minor_size(node)
    # A block takes whole rows if it is to reduce those too.
    blocks = kept // inner * (1 if whole_rows else ceil_div(inner, COLUMN_TILE))
    if not _is_starved(node, blocks, target):
        return None
    wanted = power_of_two_above((1 if whole_rows else 4) * target.multiprocessors // blocks)
    wanted = min(wanted, math.prod(dims) // kept // (SHORTEST_ROW_PART if inner == 1 else SHORTEST_COLUMN_PART))
    runs = [
        (folded, math.prod(dims[d] for d in run)) for folded, run in groupby(range(len(dims)), reduced.__contains__)
    ]
    folded_runs = [i for i, (folded, _) in enumerate(runs) if folded]
    if wanted < 2:
        return None
    axis = next((i for i in folded_runs if runs[i][1] >= wanted // 2), max(folded_runs, key=lambda i: runs[i][1]))
    sizes, length = [size for _, size in runs], runs[axis][1]
    parts, each = _parts(length, min(wanted, length), 8 if axis == len(runs) - 1 else 1)

    initial, reducer = initial_values(node), node.calls[0]
    data, start, final = node.operands[: len(initial)], initial, initial
    if (neutral := identity(node)) is not None and (op := reducer_op(reducer)):
        (wide,) = accumulator_types(node)
        data, start = (build.convert(data[0], wide),), (build.constant(neutral, wide),)
        final, reducer = (build.convert(initial[0], wide),), build.reducer(op, wide)
    padded = [
        build.pad_along(build.reshape(x, sizes), fill, axis, high=parts * each - length) for x, fill in zip(data, start)
    ]
    folded = [build.reshape(x, [*sizes[:axis], parts, each, *sizes[axis + 1 :]]) for x in padded]
    partial = build.reduce(folded, start, [i + (i >= axis) for i in folded_runs], reducer)
    total = build.reduce(build.elements(partial), final, [axis - folded_runs.index(axis)], reducer)
    results = zip(build.elements(total), node.shape.arrays())
    return build.one_or_tuple([build.reshape(build.convert(x, shape.dtype), shape.dims) for x, shape in results])


@memo
def _parts(length: int, wanted: int, alignment: int) -> tuple[int, int]:
    """How many parts, and how long. Even ones are preferred, since padding keeps other outputs out of the kernel."""
    exact = [n for n in range(max(wanted // 2, 2), 2 * wanted + 1) if length % (n * math.gcd(alignment, length)) == 0]
    if exact:
        parts = min(exact, key=lambda n: abs(n - wanted))
        return parts, length // parts
    each = ceil_div(length, wanted * alignment) * alignment
    return ceil_div(length, each), each


def _product_tiles(matmul: Matmul) -> int:
    short, long = sorted((matmul.m, matmul.n))
    return matmul.batch * ceil_div(short, 64) * ceil_div(long, 32)


def _product_parts(matmul: Matmul, tiles: int, target: Target) -> int:
    """How many parts would fill the GPU."""
    if matmul.node.shape.dtype is DType.PRED or not _is_starved(matmul.node, tiles, target):
        return 1
    return min(power_of_two_above(3 * target.multiprocessors // (2 * tiles)), matmul.k // SHORTEST_PRODUCT_PART)


def _divided(x: Instruction, axis: int, parts: int, each: int) -> Instruction:
    dims = x.shape.dims
    padded = build.pad_along(x, build.constant(0, x.shape.dtype), axis, high=parts * each - dims[axis])
    return build.reshape(padded, [*dims[:axis], parts, each, *dims[axis + 1 :]])


def _joined(x: Instruction, axes: Ints, place: int) -> Instruction:
    """The axes as one, with `place` of the others before it."""
    dims, rest = x.shape.dims, [d for d in range(x.shape.rank) if d not in axes]
    sizes = [dims[d] for d in rest]
    sizes.insert(place, math.prod(dims[d] for d in axes))
    return build.reshape(build.transpose(x, [*rest[:place], *axes, *rest[place:]]), sizes)


def _contracting_once(node: Instruction) -> Instruction:
    """The same dot, with its contracting dimensions joined."""

    def side(x: Instruction, batch: Ints, contracting: Ints) -> tuple[Instruction, Ints, Ints]:
        place = min(contracting)
        moved = tuple(d - sum(c < d for c in contracting) + (d > place) for d in batch)
        return _joined(x, contracting, place), moved, (place,)

    dot = node.attrs_as(Dot)
    lhs, lhs_batch, lhs_contracting = side(node.operands[0], dot.lhs_batch_dims, dot.lhs_contracting_dims)
    rhs, rhs_batch, rhs_contracting = side(node.operands[1], dot.rhs_batch_dims, dot.rhs_contracting_dims)
    dot = replace(dot, lhs_batch_dims=lhs_batch, lhs_contracting_dims=lhs_contracting)
    dot = replace(dot, rhs_batch_dims=rhs_batch, rhs_contracting_dims=rhs_contracting)
    return build.dot(lhs, rhs, dot, node.shape.dtype)


def split_dot(node: Instruction, target: Target) -> Instruction | None:
    """Split-K. It changes the order of the sum."""
    matmul = Matmul.of(node)
    is_rows = min(matmul.m, matmul.n) == 1 and kept_minor_size(node) == 1
    wanted = _product_parts(matmul, _product_tiles(matmul), target)
    if wanted < 2 or (is_rows and node.shape.size >= target.multiprocessors):
        return None
    if max(folded_dims(node)) < 8 * wanted:
        node = _contracting_once(node)
    dot, (lhs, rhs) = node.attrs_as(Dot), node.operands
    pair = max(zip(dot.lhs_contracting_dims, dot.rhs_contracting_dims), key=lambda pair: lhs.shape.dims[pair[0]])
    parts, each = _parts(lhs.shape.dims[pair[0]], wanted, 8)

    def shifted(dims: tuple[int, ...], axis: int) -> tuple[int, ...]:
        return tuple(d + (d >= axis) for d in dims)

    numbers = replace(
        dot,
        lhs_batch_dims=(pair[0], *shifted(dot.lhs_batch_dims, pair[0])),
        rhs_batch_dims=(pair[1], *shifted(dot.rhs_batch_dims, pair[1])),
        lhs_contracting_dims=shifted(dot.lhs_contracting_dims, pair[0]),
        rhs_contracting_dims=shifted(dot.rhs_contracting_dims, pair[1]),
    )
    lhs, rhs = _divided(lhs, pair[0], parts, each), _divided(rhs, pair[1], parts, each)
    partial = build.dot(lhs, rhs, numbers, accumulator_types(node)[0])
    return build.convert(build.reduce_sum(partial, [0]), node.shape.dtype)


def split_convolution(node: Instruction, target: Target) -> Instruction | None:
    """Split-K over the input features, which in a filter's gradient are the images. Each part is a batch group."""
    conv, matmul = node.attrs_as(Convolution), Matmul.of(node)
    (batch, feature, *_), (output, input_, *_) = conv.dim_labels.lhs, conv.dim_labels.rhs
    lhs, rhs = node.operands
    is_columns = min(matmul.m, matmul.n) == 1 and kept_minor_size(node) > 1
    tiles = ceil_div(node.shape.size, COLUMN_TILE) if is_columns else _product_tiles(matmul)
    length, alignment = lhs.shape.dims[feature], 8 if feature == lhs.shape.rank - 1 else 1
    wanted = min(_product_parts(matmul, tiles, target), length // alignment)
    if wanted < 2 or conv.feature_group_count > 1:
        return None
    parts, each = _parts(length, wanted, alignment)

    def grouped(x: Instruction, folded: int, kept: int) -> Instruction:
        return _joined(_divided(x, folded, parts, each), (folded, kept + (kept > folded)), kept)

    lhs, rhs = grouped(lhs, feature, batch), grouped(rhs, input_, output)
    conv = replace(conv, batch_group_count=parts * conv.batch_group_count)
    axis = conv.dim_labels.result[1]
    partial = _divided(
        build.convolution(lhs, rhs, conv, accumulator_types(node)[0]), axis, parts, node.shape.dims[axis]
    )
    return build.convert(build.reduce_sum(partial, [axis]), node.shape.dtype)


SPLIT_FOLDS = Pass(
    "split-folds", split_folds, "Split long reductions and products that have too few results to fill the GPU"
)
