"""Scatters whose updates may meet, and cannot be applied atomically, get their updates sorted by destination."""

import math
from dataclasses import replace

from hlocc.index.folds import accumulator_types
from hlocc.index.scatters import ScatterOperands, window_dims, window_sizes
from hlocc.ir import build
from hlocc.ir.attrs import Scatter
from hlocc.ir.dimensions import is_rising
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction, Module
from hlocc.ir.ops import Op
from hlocc.ir.queries import covers_target, reducer_op, scalar_constant
from hlocc.ir.rewrite import map_computations, rebuild, runs_launches
from hlocc.ir.shapes import Shape
from hlocc.ir.term import Term, concatenate, stack
from hlocc.options import Options
from hlocc.passes.algorithms.scans import Scanner
from hlocc.passes.fusion.groups import is_fusable
from hlocc.passes.legalise.mapping import map_elements
from hlocc.passes.manager import Pass, note_fired
from hlocc.target import Target
from hlocc.tiling.cost import ideal_us
from hlocc.tiling.scatters import is_in_runs, serial_run_us, unsorted_method

SCAN_LAUNCHES = 4  # Of a long scan, with what finds the runs.


def prepare_scatters(module: Module, options: Options) -> Module:
    def prepare(node: Instruction) -> Instruction | None:
        if node.op is not Op.SCATTER or not is_fusable(node) or covers_target(node):
            return None
        if _is_one_hot(node):
            note_fired("one_hot_to_select")
            return build.inherit(one_hot_to_select(node), node)
        if unsorted_method(node, options):
            return None
        prepared = node
        if not is_in_runs(node):
            note_fired("sort_updates")
            prepared = sort_updates(node)
        if _has_long_runs(prepared, options.target):
            note_fired("scan_runs")
            prepared = scan_runs(prepared, options.target)
        return None if prepared is node else build.inherit(prepared, node)

    return map_computations(module, lambda computation: rebuild(computation, prepare), runs_launches)


def _starts(node: Instruction) -> dict[int, Term]:
    """For each dimension of the targets that is indexed, an s64 array of the starts, shaped as the batch."""
    numbers = node.attrs_as(Scatter)
    indices = Term(ScatterOperands.of(node).indices).to(DType.S64)  # A huge u64 turns negative: still out of bounds.
    return {
        d: indices.at(numbers.index_vector_dim, i) if numbers.index_vector_dim < indices.rank else indices
        for i, d in enumerate(numbers.scatter_dims_to_operand_dims)
    }


def _batch_dims(node: Instruction) -> dict[int, int]:
    """For each batching dimension of the targets, its place in the batch."""
    numbers = node.attrs_as(Scatter)
    places = (d - (d > numbers.index_vector_dim) for d in numbers.scatter_indices_batching_dims)
    return dict(zip(numbers.input_batching_dims, places))


def _is_one_hot(node: Instruction) -> bool:
    """Whether one element goes into each row of a constant array, as in the gradient of `take_along_axis`."""
    (targets, _, updates), batching = ScatterOperands.of(node), _batch_dims(node)
    in_order = is_rising(list(batching)) and is_rising(list(batching.values()))
    if len(targets) > 1 or scalar_constant(targets[0]) is None or not in_order:
        return False
    rows = math.prod(targets[0].shape.dims[d] for d in batching)
    indexed = len(batching) + len(node.attrs_as(Scatter).scatter_dims_to_operand_dims)
    return updates[0].shape.size == rows and indexed == targets[0].shape.rank


def one_hot_to_select(node: Instruction) -> Instruction:
    """It then fuses into its users, and the array is never written."""
    (target,), _, (update,) = ScatterOperands.of(node)
    dims, batch = target.shape.dims, list(_batch_dims(node))
    rows = update.shape.with_dims(dims[d] for d in batch)
    pair = [build.full(scalar_constant(target), rows), build.reshape(update, rows.dims)]
    (combined,) = map_elements(node.calls[0], pair)
    hit = Term.constant(True, DType.PRED)
    for d, start in _starts(node).items():
        start = start.apply(Op.MAXIMUM, -1).apply(Op.MINIMUM, dims[d]).to(_index_type(dims[d]))
        hit &= Term.iota(dims, d, start.dtype).equals(start.reshape(rows.dims).broadcast(dims, batch))
    return Term(combined).broadcast(dims, batch).where(hit, Term(target)).node


def _index_type(size: int) -> DType:
    return DType.S32 if size < 2**31 else DType.S64


def sort_updates(node: Instruction) -> Instruction:
    """The same scatter over rows sorted by a flat destination. The sort is stable, so updates apply in their order."""
    numbers, (targets, _, updates) = node.attrs_as(Scatter), ScatterOperands.of(node)
    dims, window, sizes = targets[0].shape.dims, window_dims(node), window_sizes(node)
    starts, batching = _starts(node), _batch_dims(node)
    indexed = sorted([*starts, *batching])
    # Windows could overlap along an indexed dimension, so their elements there become rows of their own.
    spread = [window[d] for d in indexed if d in window]
    batch = [d for d in range(updates[0].shape.rank) if d not in numbers.update_window_dims]
    kept = [d for d in numbers.update_window_dims if d not in spread]
    grid = Shape(DType.S64, tuple(updates[0].shape.dims[d] for d in batch + spread))

    key, valid = Term(build.full(0, grid)), Term.constant(True, DType.PRED)
    for d in indexed:
        if d in batching:
            place = Term.iota(grid.dims, batching[d], DType.S64)
        else:
            place = starts[d].broadcast(grid.dims, range(len(batch)))
            valid &= (place >= 0) & (place <= dims[d] - sizes[d])
        if d in window:
            place += Term.iota(grid.dims, len(batch) + spread.index(window[d]), DType.S64)
        key = key * dims[d] + place
    places = math.prod(dims[d] for d in indexed)
    key = key.where(valid, -1).reshape([grid.size]).to(_index_type(places))
    order = Term.iota([grid.size], 0, _index_type(grid.size))
    types = [Shape(x.dtype) for x in (key, key, order, order)]
    # A radix sort takes a pass for each byte of what is compared.
    narrow = next(dtype for dtype in (DType.S8, DType.S16, DType.S32, DType.S64) if places < 2 ** (dtype.bits - 1))
    by_key = build.computation("by_destination", types, lambda a, b, *_: (Term(a).to(narrow) < Term(b).to(narrow)).node)
    key, order = map(Term, build.elements(build.sort([key.node, order.node], 0, by_key)))

    # The indexed dimensions of the targets are not neighbours in general, so the key is taken apart again.
    strides = [math.prod(dims[d] for d in indexed[i + 1 :]) for i in range(len(indexed))]
    vectors = stack((key.where(key < 0, key / stride % dims[d]) for d, stride in zip(indexed, strides)), 1)
    rows = [build.transpose(x, batch + spread + kept) for x in updates]
    rows = [build.take(build.reshape(x, [grid.size, *x.shape.dims[grid.rank :]]), order.node, 0) for x in rows]
    inserted = tuple(d for d in range(len(dims)) if d in indexed or d not in window)
    in_runs = Scatter(tuple(range(1, len(kept) + 1)), inserted, tuple(indexed), 1, indices_are_sorted=True)
    return build.scatter(targets, vectors.node, rows, in_runs, node.calls[0])


def _has_long_runs(node: Instruction, target: Target) -> bool:
    """Whether a thread would take longer over its run than a scan takes over all, and the updates may be regrouped."""
    scan_us = SCAN_LAUNCHES * ideal_us(2 * node.operands[-1].shape.bytes, 0, target)
    return reducer_op(node.calls[0]) is not None and serial_run_us(node) > scan_us


def scan_runs(node: Instruction, target: Target) -> Instruction:
    """A scatter in runs, as a segmented scan and a scatter of each run's last row. The order is the same every time."""
    (result,), indices, (updates,) = ScatterOperands.of(node)
    op, vectors, rows = reducer_op(node.calls[0]), Term(indices).to(DType.S64), updates.shape.dims[0]
    assert op
    dtype = accumulator_types(node)[0]

    def join(starts: Instruction, value: Instruction, started: Instruction, total: Instruction) -> Instruction:
        total = build.select(starts, value, build.elementwise(op, total, value))
        return build.tuple_([build.elementwise(Op.OR, starts, started), total])

    differs = (~vectors.slice(0, 1, rows).equals(vectors.slice(0, 0, rows - 1))).reduce(Op.OR, False, [1])
    edge = differs.lift(True).broadcast([1])
    starts, ends = concatenate([edge, differs], 0), concatenate([differs, edge], 0)
    inputs = [starts.broadcast(updates.shape.dims, [0]), Term(updates).to(dtype)]
    scanner = Scanner(build.computation("within_run", [Shape(DType.PRED), Shape(dtype)] * 2, join), 0, False)
    _, totals = scanner.scan(inputs, [x.lift(0).broadcast(x.dims[1:]) for x in inputs], target)
    last_rows = vectors.where(ends.broadcast(vectors.dims, [0]), -1)
    numbers = replace(node.attrs_as(Scatter), indices_are_sorted=False, unique_indices=True)
    return build.scatter([result], last_rows.node, [totals.to(updates.shape.dtype).node], numbers, node.calls[0])


PREPARE_SCATTERS = Pass("prepare-scatters", prepare_scatters, "Sorts the updates of scatters that cannot use atomics.")
