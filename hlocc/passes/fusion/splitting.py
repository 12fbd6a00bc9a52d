"""Long folds with few results would leave most multiprocessors idle. They become partial folds and a sum of those."""

import math
from dataclasses import replace
from itertools import groupby, pairwise

from hlocc.index.digits import ceil_div, divisors, power_of_two_above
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
from hlocc.ir.attrs import Dims, Dot, Ints
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Computation, Instruction, Module
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import reducer_op
from hlocc.ir.rewrite import map_computations, rebuild_from_originals, runs_launches
from hlocc.options import Options
from hlocc.passes.convolutions.parts import even_cuts, split_by_features, split_convolution
from hlocc.passes.fusion.groups import is_fusable
from hlocc.passes.manager import Pass, note_fired
from hlocc.support.memo import memo
from hlocc.target import Target
from hlocc.tiling.cost import LAUNCH_US, cache_time
from hlocc.tiling.products.planner import on_tensor_cores
from hlocc.tiling.products.pricing import best_split, lone_problem, uneven_depth
from hlocc.tiling.region import Region
from hlocc.tiling.tuning import summary, timed_products

SHORTEST_ROW_PART = 4096
SHORTEST_COLUMN_PART = 32
SHORTEST_PRODUCT_PART = 256
PADDED_PROLOGUE = 1.1  # A guess at what guards cost a product that may come to compute its operand.
COLUMN_TILE = 128  # Columns that one block takes.
NEIGHBOURS = 4  # Windows that it takes in each, typically.


def split_folds(module: Module, options: Options) -> Module:
    def with_split_folds(computation: Computation) -> Computation:
        reductions = (node for node in computation.instructions if node.op is Op.REDUCE and is_fusable(node))
        rows = {(node.operands[0].shape.size, fold_size(node)) for node in reductions if kept_minor_size(node) == 1}
        followed = _before_other_launches(computation)

        def split(original: Instruction, node: Instruction) -> Instruction | None:
            if node.op not in (Op.REDUCE, Op.DOT, Op.CONVOLUTION) or not is_fusable(node):
                return None
            if node.op is not Op.REDUCE:
                replacement = split_product(node, options, original in followed)
            else:
                replacement = split_reduce(
                    node, options.target, (node.operands[0].shape.size, kept_minor_size(node)) in rows
                )
            if replacement is None:
                return None
            note_fired(f"split_{node.op}")
            return build.inherit(replacement, node)

        return rebuild_from_originals(computation, split)

    return map_computations(module, with_split_folds, runs_launches)


def _before_other_launches(computation: Computation) -> set[Instruction]:
    """What goes, element for element, into a kernel of another kind than its own. That can add up parts for nothing."""
    found: set[Instruction] = set()
    for node in reversed(computation.instructions):
        is_passed_on = node in found and node.op.kind in (Kind.ELEMENTWISE, Kind.REINDEX)
        if is_passed_on or node.op in (Op.REDUCE, Op.DYNAMIC_UPDATE_SLICE):
            found.update(node.operands)
    return found


def _is_starved(node: Instruction, blocks: int, target: Target) -> bool:
    """Whether all multiprocessors would read the operands sooner than so few blocks do, by more than a launch."""
    size = sum(operand.shape.bytes for operand in node.operands)
    return cache_time(size / blocks - size / target.multiprocessors, target) > LAUNCH_US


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


def split_product(node: Instruction, options: Options, is_launch_free: bool) -> Instruction | None:
    """Split-K. It changes the order of the sum."""
    if timed := as_timed(node, options):
        return None if timed is node else timed
    if problem := lone_problem(node, options):
        even, penalty = _even_counts(node), _uneven_penalty(node)
        parts, _ = best_split(problem, options.target, is_launch_free, even, penalty)
        if penalty and parts > 1 and parts not in even:
            return _split_unevenly(node, parts)[1]
    else:
        parts = _parts_without_tensor_cores(node, options.target)
    return found[1] if parts > 1 and (found := _split(node, parts, options)) else None


def _even_counts(node: Instruction) -> tuple[int, ...]:
    if node.op is Op.CONVOLUTION:
        return tuple(sorted(even_cuts(node)))
    longest = max(folded_dims(node))
    return tuple(n for n in divisors(longest // math.gcd(longest, 8)) if longest >= 8 * n)


def _uneven_penalty(node: Instruction) -> float | None:
    """None unless k is one run in both operands' memory. Else its end would not be that of a box."""
    if node.op is not Op.DOT or node.any_operand(lambda operand: operand.op.kind is Kind.REINDEX):
        return None
    dot = node.attrs_as(Dot)
    if any(b != a + 1 for dims in (dot.lhs_contracting_dims, dot.rhs_contracting_dims) for a, b in pairwise(dims)):
        return None
    return PADDED_PROLOGUE if node.any_operand(lambda operand: operand.op.kind in (Kind.ELEMENTWISE, Kind.MOVE)) else 1


def as_timed(node: Instruction, options: Options) -> Instruction | None:
    """The product, whole or split, if a tuning record has timed it so. It then stays as it was."""
    timed = timed_products(options)
    if summary(node) in timed:
        return node
    for parts in sorted({size // node.shape.size for size in timed.values() if size % node.shape.size == 0} - {1}):
        other = split_by_features if node.op is Op.CONVOLUTION else _split_unevenly
        for found in (_split(node, parts, options), other(node, parts)):
            if found and summary(found[0]) in timed:
                return found[1]
    return None


def _split(node: Instruction, parts: int, options: Options) -> tuple[Instruction, Instruction] | None:
    if node.op is Op.DOT:
        return split_dot(node, parts)
    return split_convolution(node, parts, on_tensor_cores(Region.of_nodes((node,)), node, options))


def _parts_without_tensor_cores(node: Instruction, target: Target) -> int:
    """How many would fill the GPU."""
    matmul = Matmul.of(node)
    short, long = sorted((matmul.m, matmul.n))
    blocks = matmul.batch * ceil_div(short, 64) * ceil_div(long, 32)
    if short == 1 and kept_minor_size(node) > 1 and node.op is Op.CONVOLUTION:
        blocks = ceil_div(node.shape.size, COLUMN_TILE * NEIGHBOURS)
    elif short == 1 and kept_minor_size(node) == 1 and node.op is Op.DOT and node.shape.size >= target.multiprocessors:
        return 1  # A row reduction has a block for each result.
    if node.shape.dtype is DType.PRED or not _is_starved(node, blocks, target):
        return 1
    return min(power_of_two_above(3 * target.multiprocessors // (2 * blocks)), matmul.k // SHORTEST_PRODUCT_PART)


def _divided(x: Instruction, axis: int, parts: int, each: int) -> Instruction:
    dims = x.shape.dims
    padded = build.zero_padded(x, axis, high=parts * each - dims[axis])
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


def split_dot(node: Instruction, wanted: int) -> tuple[Instruction, Instruction]:
    """The product of all the parts, and their sum."""
    if max(folded_dims(node)) < 8 * wanted:
        node = _contracting_once(node)
    return _in_parts(node, *_parts(max(folded_dims(node)), wanted, 8))


def _split_unevenly(node: Instruction, parts: int) -> tuple[Instruction, Instruction]:
    return _in_parts(_contracting_once(node), parts, uneven_depth(fold_size(node), parts))


def _in_parts(node: Instruction, parts: int, each: int) -> tuple[Instruction, Instruction]:
    """The longest contracting dimension is cut, with zeros after its end."""
    dot, (lhs, rhs) = node.attrs_as(Dot), node.operands
    pair = max(zip(dot.lhs_contracting_dims, dot.rhs_contracting_dims), key=lambda pair: lhs.shape.dims[pair[0]])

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
    return partial, build.convert(build.reduce_sum(partial, [0]), node.shape.dtype)


SPLIT_FOLDS = Pass(
    "split-folds", split_folds, "Split long reductions and products that have too few results to fill the GPU"
)
