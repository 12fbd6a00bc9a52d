"""Applies a scatter's updates: plainly, atomically, through a block's bins, or run by run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial, reduce
from operator import and_, itemgetter

from hlocc.codegen.atomics import Atomic, emit_atomics
from hlocc.codegen.builder import Value
from hlocc.codegen.folds import Values, call, shuffle
from hlocc.codegen.indices import choose
from hlocc.codegen.kernel import Kernel
from hlocc.codegen.memory import Address, Addressable, barrier, load, store
from hlocc.codegen.scalar.convert import convert
from hlocc.codegen.scalar.elementwise import apply
from hlocc.codegen.tile import Tile, each, points
from hlocc.index.digits import ceil_div, hardware_digits, loop_digit, register_digit
from hlocc.index.expr import ZERO, Expr, Index, Level
from hlocc.index.folds import Axis, identity
from hlocc.index.scatters import ScatterOperands
from hlocc.ir.dtypes import DType, integer_type
from hlocc.ir.ops import Op
from hlocc.ir.queries import reducer_op
from hlocc.tiling.scatters import Bins, Method, Spread, Update


@dataclass
class _Row:
    """A thread's part of one row of the updates."""

    destination: Value  # -1 if it has none.
    address: Address
    values: list[Value]
    is_due: Value  # Whether it is this row that takes them to memory.


def emit_update(k: Kernel, step: Update) -> None:
    if step.bins:
        _apply_through_bins(k, step, step.bins)
    elif step.method is Method.ATOMIC:
        (write,) = step.writes.values()
        _apply_atomically(k, step, k.outputs[write.output], write.offset)
    elif step.method is Method.UNIQUE:
        _store(k, step, _combined(k, step, _targets(k, step), step.at))
    else:
        _apply_run(k, step)


def _targets(k: Kernel, step: Update) -> Tile[Values]:
    write = next(iter(step.writes.values()))
    sources = (k.region.input_behind(target) for target in ScatterOperands.of(step.node).targets)
    tiles = [load(k.indices, k.inputs[source], write.offset, write.value.guards) for source in sources if source]
    return each(lambda *values: values, *tiles)


def _combined(k: Kernel, step: Update, current: Tile[Values], at: Index) -> Tile[Values]:
    updates = [k.read(update, at) for update in ScatterOperands.of(step.node).updates]
    return each(lambda old, *new: call(step.node.calls[0], old + new), current, *updates)


def _store(k: Kernel, step: Update, values: Tile[Values]) -> None:
    for position, write in step.writes.items():
        store(k.indices, k.outputs[write.output], write.offset, each(itemgetter(position), values), write.value.guards)


def _apply_atomically(k: Kernel, step: Update, buffer: Addressable, offset: Expr) -> None:
    """Of neighbouring rows that meet, only the last goes to memory, with the total of them all."""
    spread, (write,), op = step.spread, step.writes.values(), _operation(step)
    updates = each(partial(convert, dtype=buffer.dtype), k.read(step.node.operands[-1], step.at))
    atomics = []
    for apart in range(spread.apart.size):
        rows: list[_Row] = []
        for together in range(spread.together.size):
            point = {spread.apart: apart, spread.together: together}
            is_valid = k.builder.constant(True, DType.PRED) & k.indices.holds(write.value.guards, point)
            destination = is_valid.select(k.indices.value(write.offset, point), -1)
            values = [updates[{**point, spread.vector: i}] for i in range(spread.vector.size)]
            if rows:
                meets = destination.eq(rows[-1].destination)
                values = _joined(op, meets, rows[-1].values, values)
                rows[-1].is_due &= ~meets
            rows.append(_Row(destination, buffer.address(k.indices, offset, point), values, is_valid))
        if step.joins_lanes:
            _join_lanes(k, op, spread, rows[-1])
        atomics += [Atomic(row.is_due, row.address, row.values) for row in rows]
    emit_atomics(op, buffer.space, atomics)


def _operation(step: Update) -> Op:
    op = reducer_op(step.node.calls[0])
    assert op, "only plain operations have atomics"
    return op


def _joined(op: Op, meets: Value, earlier: list[Value], later: list[Value]) -> list[Value]:
    return [meets.select(apply(op, a, b), b) for a, b in zip(earlier, later)]


def _join_lanes(k: Kernel, op: Op, spread: Spread, row: _Row) -> None:
    """A segmented scan of each thread's last row. It is right whether or not the ids are sorted."""
    stride, count = spread.row.stride, spread.rows_in_warp
    place = k.indices.value(spread.row.expr % count, {})
    row.is_due &= place.eq(count - 1) | shuffle(row.destination, "down", stride).ne(row.destination)
    reaches_back = (place > 0) & shuffle(row.destination, "up", stride).eq(row.destination)
    for level in range(count.bit_length() - 1):
        earlier = [shuffle(value, "up", stride << level) for value in row.values]
        row.values = _joined(op, reaches_back, earlier, row.values)
        reaches_back &= shuffle(reaches_back, "up", stride << level)


def _apply_through_bins(k: Kernel, step: Update, bins: Bins) -> None:
    spread, (write,), op = step.spread, step.writes.values(), _operation(step)
    shared, output, neutral = k.shared.buffer(bins.buffer), k.outputs[write.output], identity(step.node)
    assert neutral is not None
    empty = k.builder.constant(neutral, shared.dtype)
    with _each_of(k, bins.buffer.size) as slot:
        store(k.indices, shared, slot, Tile((), [empty]), slot.guards)
    barrier(k.builder)
    with k.indices.each(spread.sweep):
        own_bin = write.offset - spread.batch.expr * bins.size
        _apply_atomically(k, step, shared, own_bin * bins.copies + spread.row.expr % bins.copies)
    barrier(k.builder)
    with _each_of(k, bins.size) as position:
        copies = load(
            k.indices, shared, position * bins.copies + register_digit("copy", bins.copies).expr, position.guards
        )
        total, bits = reduce(partial(apply, op), copies.values), integer_type(shared.dtype.bits, signed=False)
        is_due = total.bitcast(bits).ne(empty.bitcast(bits)) & k.indices.holds(position.guards, {})
        address = output.address(k.indices, spread.batch.expr * bins.size + position, {})
        emit_atomics(op, output.space, [Atomic(is_due, address, [convert(total, output.dtype)])])


@contextmanager
def _each_of(k: Kernel, count: int) -> Iterator[Expr]:
    """The block's threads go through so many positions."""
    turn = loop_digit("turn", ceil_div(count, k.threads))
    with k.indices.each(turn):
        yield Axis((turn, *hardware_digits(Level.THREAD, thread=k.threads)), count).position


def _apply_run(k: Kernel, step: Update) -> None:
    builder, indices = k.builder, ScatterOperands.of(step.node).indices
    rows, components = indices.shape.dims
    true, false = (builder.constant(flag, DType.PRED) for flag in (True, False))

    def is_in_our_run(row: Expr) -> Value:
        row = row.within(rows)
        pairs = ([k.read(indices, (i, ZERO + c)).values[0] for i in (row, step.at[0])] for c in range(components))
        return choose(k.indices.holds(row.guards, {}), reduce(and_, (a.eq(b) for a, b in pairs), true), false)

    guards = next(iter(step.writes.values())).value.guards
    with builder.when(choose(k.indices.holds(guards, {}), ~is_in_our_run(step.at[0] - 1), false)):
        totals = each(lambda values: [builder.variable(value) for value in values], _targets(k, step))
        going, later = builder.variable(true), builder.variable(builder.constant(0, DType.S32))

        def current() -> Tile[Values]:
            return each(lambda variables: tuple(variable.value for variable in variables), totals)

        with builder.repeat_while(going):
            k.indices.bind(step.later, later.value)
            combined = _combined(k, step, current(), step.later_at)
            for point in points(totals.digits):
                for variable, value in zip(totals[point], combined[point]):
                    variable.value = value
            going.value = is_in_our_run(step.at[0] + step.later.expr + 1)
            later.value += 1
        _store(k, step, current())
