"""Applies a scatter's updates: plainly, atomically, or run by run."""

from functools import reduce
from operator import and_, itemgetter

from hlocc.codegen.builder import Value
from hlocc.codegen.folds import Values, call
from hlocc.codegen.indices import choose
from hlocc.codegen.kernel import Kernel
from hlocc.codegen.memory import Address, load, predicated, store
from hlocc.codegen.scalar.convert import unpack
from hlocc.codegen.tile import Tile, each, points, registers
from hlocc.index.expr import ZERO, Expr, Index
from hlocc.index.scatters import ScatterOperands
from hlocc.ir.dtypes import DType
from hlocc.ir.ops import Op
from hlocc.ir.queries import reducer_op
from hlocc.tiling.scatters import ATOMICS, Method, Update


def emit_update(k: Kernel, step: Update) -> None:
    if step.method is Method.ATOMIC:
        _apply_atomically(k, step)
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


def _apply_atomically(k: Kernel, step: Update) -> None:
    (write,), op = step.writes.values(), reducer_op(step.node.calls[0])
    assert op
    updates, buffer = k.read(step.node.operands[-1], step.at), k.outputs[write.output]
    dtype = buffer.dtype.real
    if dtype.is_float:
        suffix = f"noftz.{dtype}" if dtype.bits == 16 else str(dtype)
    else:
        suffix = {Op.ADD: f"u{dtype.bits}", Op.MINIMUM: str(dtype), Op.MAXIMUM: str(dtype)}.get(op, f"b{dtype.bits}")
    for point in points(registers([*step.at, *write.value.guards])):
        if (condition := k.indices.holds(write.value.guards, point)) is not False:
            address, value = buffer.address(k.indices, write.offset, point), updates[point]
            for i, part in enumerate(unpack(value) if value.dtype.is_complex else [value]):
                place = Address(address.register, address.immediate + i * dtype.bytes).text(0)
                predicated(condition, f"red.global.{ATOMICS[op]}.{suffix} {place}, $1;", [], address.register, part)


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
