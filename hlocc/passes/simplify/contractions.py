"""Rules that fold transposes into the dimension numbers of dots and convolutions."""

from dataclasses import replace

from hlocc.ir import build
from hlocc.ir.attrs import Convolution, Dims, Ints
from hlocc.ir.dimensions import is_rising
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.passes.dots import Side, dot_of, sides
from hlocc.passes.driver import Context, rule, rule_in_context


@rule(Op.DOT)
def transposed_dot_operand(node: Instruction) -> Instruction | None:
    lhs, rhs = sides(node)
    direct = _untransposed(lhs), _untransposed(rhs)
    return None if direct == (lhs, rhs) else dot_of(*direct, like=node)


def _untransposed(side: Side) -> Side:
    match side.operand:
        case Instruction(Op.TRANSPOSE, [x], Dims(order)) if is_rising(_pick(order, side.free)):
            return Side(x, _pick(order, side.batch), _pick(order, side.contracting), side.precision)
    return side


@rule_in_context(Op.TRANSPOSE)
def transposed_dot_result(node: Instruction, context: Context) -> Instruction | None:
    """Reorders the batch dimensions as wanted, and swaps the operands if the left one has the wanted last dimension.

    Any transpose that is left then keeps rows whole, so the dot can write its result in place of it.
    """
    [dot], order = node.operands, node.attrs_as(Dims).dimensions
    if dot.op is not Op.DOT or not context.has_one_use(dot):
        return None
    lhs, rhs = sides(dot)
    batch = tuple(d for d in order if d < len(lhs.batch))
    left = range(len(batch), len(batch) + len(lhs.free))
    right = range(left.stop, dot.shape.rank)
    swap = bool(right) and order[-1] in left
    if not swap and is_rising(batch):
        return None
    lhs, rhs = replace(lhs, batch=_pick(lhs.batch, batch)), replace(rhs, batch=_pick(rhs.batch, batch))
    made = (*batch, *right, *left) if swap else (*batch, *left, *right)
    reordered = dot_of(rhs, lhs, like=dot) if swap else dot_of(lhs, rhs, like=dot)
    return build.transpose(reordered, [made.index(d) for d in order])


@rule(Op.CONVOLUTION)
def transposed_convolution_operand(node: Instruction) -> Instruction | None:
    lhs, rhs = node.operands
    record = node.attrs_as(Convolution)
    labels = record.dim_labels
    if lhs.op is Op.TRANSPOSE:
        lhs, labels = lhs.operands[0], replace(labels, lhs=_pick(lhs.attrs_as(Dims).dimensions, labels.lhs))
    elif rhs.op is Op.TRANSPOSE:
        rhs, labels = rhs.operands[0], replace(labels, rhs=_pick(rhs.attrs_as(Dims).dimensions, labels.rhs))
    else:
        return None
    return node.replace(operands=(lhs, rhs), attrs=replace(record, dim_labels=labels))


@rule_in_context(Op.TRANSPOSE)
def transposed_convolution_result(node: Instruction, context: Context) -> Instruction | None:
    match node:
        case Instruction(_, [Instruction(Op.CONVOLUTION, _, Convolution(labels) as record) as inner], Dims(order)):
            if context.has_one_use(inner):
                labels = replace(labels, result=tuple(order.index(d) for d in labels.result))
                return inner.replace(attrs=replace(record, dim_labels=labels), shape=node.shape)
    return None


def _pick(values: Ints, positions: Ints) -> Ints:
    return tuple(values[position] for position in positions)
