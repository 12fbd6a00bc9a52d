"""Rules for reductions."""

from hlocc.ir import build
from hlocc.ir.attrs import Dims, Windowed
from hlocc.ir.dimensions import others, places, squeezed, without_units
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.ir.queries import reducer_op
from hlocc.passes.driver import ELEMENTWISE, Context, rule, rule_in_context
from hlocc.passes.simplify.values import either_way, is_exactly, number, right_identity, same_constant


@rule(Op.REDUCE)
def reduce_one_element(node: Instruction) -> Instruction | None:
    """Applies the reducer once, elementwise. The initial value stays: `0 + x` is not `x` for -0."""
    [reducer], count = node.calls, len(node.operands) // 2
    inputs, initial = node.operands[:count], node.operands[count:]
    if inputs[0].shape.size == 0 or any(inputs[0].shape.dims[d] != 1 for d in node.attrs_as(Dims).dimensions):
        return None
    dims = node.shape.arrays()[0].dims
    arguments = [*(build.broadcast(x, dims) for x in initial), *(build.reshape(x, dims) for x in inputs)]
    if [x.shape.dtype for x in arguments] != [parameter.shape.dtype for parameter in reducer.parameters]:
        return None
    wide = dict(zip(reducer.parameters, arguments))
    for scalar in reducer.instructions:
        if scalar in wide or (scalar is reducer.root and scalar.op is Op.TUPLE):
            continue
        if not scalar.shape.is_scalar() or scalar.op not in (Op.CONSTANT, *ELEMENTWISE):
            return None
        if scalar.op is Op.CONSTANT:
            wide[scalar] = build.broadcast(scalar.replace(), dims)
        else:
            operands = tuple(wide[operand] for operand in scalar.operands)
            wide[scalar] = Instruction(scalar.op, operands, scalar.attrs, shape=scalar.shape.with_dims(dims))
    result = build.from_leaves(node.shape, [wide[scalar] for scalar in reducer.results])
    return result if result.shape.compatible(node.shape) else None


@rule(Op.REDUCE_WINDOW)
def whole_window(node: Instruction) -> Instruction | None:
    """Global pooling is a reduction, which can be split among many blocks."""
    window, count = node.attrs_as(Windowed).window, len(node.operands) // 2
    dims, results = node.operands[0].shape.dims, node.shape.arrays()
    for dim, size, result in zip(window, dims, results[0].dims):
        is_plain = (dim.pad_low, dim.pad_high, dim.base_dilation, dim.window_dilation) == (0, 0, 1, 1)
        if not is_plain or (dim.size, result) not in ((size, 1), (1, size)):
            return None
    reduced = [d for d, dim in enumerate(window) if dim.size > 1]
    total = build.reduce(node.operands[:count], node.operands[count:], reduced, node.calls[0])
    return build.from_leaves(node.shape, [build.reshape(x, results[0].dims) for x in build.elements(total)])


@rule(Op.ADD)
def zero_plus_sum(node: Instruction) -> Instruction | None:
    """Adding +0 changes only -0, which a sum that starts from +0 never is."""
    for total, zero in either_way(node):
        is_sum = total.op is Op.REDUCE and reducer_op(total.calls[0]) is Op.ADD
        if is_sum and is_exactly(zero, 0) and is_exactly(total.operands[1], 0):
            return total
    return None


@rule(Op.REDUCE)
def reduce_without_units(node: Instruction) -> Instruction | None:
    """Drops dimensions of size 1 from the input, if one of them is reduced or a reshape has just added them."""
    match node:
        case Instruction(_, [x, initial], Dims(reduced)) if 1 in x.shape.dims and node.shape.is_array:
            dims = squeezed(x.shape.dims)
            just_added = x.op is Op.RESHAPE and x.operands[0].shape.dims == dims
            if just_added or any(x.shape.dims[d] == 1 for d in reduced):
                operands, record = (build.reshape(x, dims), initial), Dims(without_units(reduced, x.shape.dims))
                smaller = node.replace(
                    operands=operands, attrs=record, shape=node.shape.with_dims(squeezed(node.shape.dims))
                )
                return build.reshape(smaller, node.shape.dims)
    return None


@rule(Op.REDUCE)
def reduce_of_transpose(node: Instruction) -> Instruction | None:
    """Transposes the small result instead."""
    match node:
        case Instruction(_, [Instruction(Op.TRANSPOSE, [x], Dims(order)), initial], Dims(reduced)):
            if reducer_op(node.calls[0]):
                direct = build.reduce(x, initial, sorted(order[d] for d in reduced), node.calls[0])
                return build.transpose(direct, places([order[d] for d in others(x.shape.rank, reduced)]))
    return None


@rule_in_context(Op.REDUCE)
def merge_reduces(node: Instruction, context: Context) -> Instruction | None:
    """Changes only the order. Narrow floats are left, as their partial results are rounded more than a sum is."""
    match node:
        case Instruction(_, [Instruction(Op.REDUCE, [x, start], Dims(first)) as inner, initial], Dims(second)):
            op, dtype = reducer_op(node.calls[0]), node.shape.dtype
            if op is None or op is not reducer_op(inner.calls[0]) or (dtype.is_float and dtype.bits < 32):
                return None
            neutral = number(start) is not None and number(start) == right_identity(op, dtype)
            if neutral and same_constant(start, initial) and context.has_one_use(inner):
                kept = others(x.shape.rank, first)
                return build.reduce(x, initial, sorted([*first, *(kept[d] for d in second)]), node.calls[0])
    return None
