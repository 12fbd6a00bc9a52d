"""Applying a computation on scalars to each element of arrays."""

import math
from collections.abc import Sequence

from hlocc.ir import attrs, build
from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.ops import Kind, Op, ops_of
from hlocc.ir.rewrite import instantiate
from hlocc.ir.term import Term
from hlocc.passes.legalise.driver import converted, zeros

_PASSING_ON = {Op.DYNAMIC_SLICE: 0, Op.DYNAMIC_UPDATE_SLICE: 1, Op.CONCATENATE: 0, Op.GATHER: 0, Op.OPT_BARRIER: 0}
_PASSING_ON |= dict.fromkeys(ops_of(Kind.REINDEX), 0)  # The operand that is the result, if all have size 1.
_STRAIGHT = {*_PASSING_ON, Op.PARAMETER, Op.CONSTANT, Op.IOTA, Op.TUPLE, Op.GET_TUPLE_ELEMENT, Op.CONDITIONAL}
_STRAIGHT |= ops_of(Kind.ELEMENTWISE)


def is_straight_line(computation: Computation) -> bool:
    """Whether it can be written as elementwise operations on scalars."""
    return all(
        node.op in _STRAIGHT
        and all(leaf.is_effective_scalar() for _, leaf in node.shape.leaves())
        and not (isinstance(node.attrs, attrs.Literal) and node.attrs.arrays is None)
        and all(map(is_straight_line, node.calls))
        for node in computation.instructions
    )


def map_elements(computation: Computation, arrays: Sequence[Instruction]) -> list[Instruction]:
    """The computation's results at each position. The arrays, of equal dimensions, are converted as it needs."""
    dims = arrays[0].shape.dims
    arguments = [build.convert(x, p.shape.dtype) for x, p in zip(arrays, computation.parameters)]
    if not is_straight_line(computation):
        return _one_at_a_time(computation, arguments)
    results = build.leaves(_all_at_once(computation, arguments))
    return [x if x.shape.dims == dims else build.broadcast(x, dims) for x in results]


def _all_at_once(computation: Computation, arguments: Sequence[Instruction]) -> Instruction:
    """What does not depend on the arguments stays a scalar."""
    new = dict(zip(computation.parameters, arguments))
    for node in computation.instructions:
        if node not in new:
            new[node] = build.inherit(_vectorised(node, [new[operand] for operand in node.operands]), node)
    return new[computation.root]


def _vectorised(node: Instruction, operands: list[Instruction]) -> Instruction:
    match node:
        case Instruction(Op.CONSTANT, _, attrs.Literal(values)) if values is not None:
            scalars = (build.constant(v.reshape(()), leaf.dtype) for v, leaf in zip(values, node.shape.arrays()))
            return build.from_leaves(node.shape, scalars)
        case Instruction(Op.IOTA):
            return build.constant(0, node.shape.dtype)
        case Instruction(Op.TUPLE):
            return build.tuple_(operands)
        case Instruction(Op.GET_TUPLE_ELEMENT, _, attrs.TupleIndex(index)):
            return build.element(operands[0], index)
        case Instruction(Op.CONDITIONAL):
            return _all_branches(node, Term(operands[0]), operands[1:])
        case Instruction(op) if op in _PASSING_ON:
            return operands[_PASSING_ON[op]]
    dims = max((x.shape.dims for x in operands), key=len)
    operands = [x if x.shape.dims == dims else build.broadcast(x, dims) for x in operands]
    return Instruction(node.op, tuple(operands), node.attrs, shape=node.shape.with_dims(dims))


def _all_branches(node: Instruction, selector: Term, arguments: list[Instruction]) -> Instruction:
    *others, chosen = (build.leaves(_all_at_once(branch, [x])) for branch, x in zip(node.calls, arguments))
    for number, results in enumerate(others):
        taken = selector.equals(number) if selector.dtype.is_integer else selector
        chosen = [build.select(taken.node, ours, theirs) for ours, theirs in zip(results, chosen)]
    return build.from_leaves(node.shape, chosen)


def _one_at_a_time(computation: Computation, arguments: Sequence[Instruction]) -> list[Instruction]:
    """For a computation with a loop or an array inside."""
    dims, shapes = arguments[0].shape.dims, computation.root.shape.arrays()
    size = math.prod(dims)
    results = [zeros(shape.with_dims([size])) for shape in shapes]

    def step(i: Instruction, *state: Instruction) -> list[Instruction]:
        outputs, inputs = state[: len(shapes)], state[len(shapes) :]
        values = build.leaves(call(computation, [Term(x).at(0, Term(i)).node for x in inputs]))
        return [*(Term(out).updated(0, Term(i), Term(value)).node for out, value in zip(outputs, values)), *inputs]

    if size:
        results = build.for_loop("map", size, results + [build.reshape(x, [size]) for x in arguments], step)
    return [build.reshape(x, dims) for x in results[: len(shapes)]]


def call(computation: Computation, arguments: Sequence[Instruction]) -> Instruction:
    """The computation's result, inlined."""
    arguments = [converted(x, parameter.shape) for x, parameter in zip(arguments, computation.parameters)]
    new = instantiate(computation, arguments)
    if not computation.effects:
        return new[computation.root]
    everything = build.tuple_(new[node] for node in (*computation.effects, computation.root))
    return build.elements(build.make(Op.OPT_BARRIER, [everything]))[-1]  # It keeps the effects that nothing uses.
