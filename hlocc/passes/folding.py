"""Constant folding, by the reference evaluator."""

import numpy as np

from hlocc.ir import build
from hlocc.ir.attrs import Array
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Kind, Op, ops_of
from hlocc.ir.queries import constant_array, scalar_constant
from hlocc.passes.driver import ELEMENTWISE, pass_of, rule
from hlocc.passes.safety import is_pure
from hlocc.reference.evaluator import evaluate_instruction
from hlocc.reference.values import flatten

# The most elements that an operand or a result may have: constants are stored in the program's text.
MAX_ELEMENTS = {
    Kind.ELEMENTWISE: 65_536,
    Kind.REINDEX: 65_536,
    Kind.MOVE: 65_536,
    Kind.REDUCTION: 1024,
    Kind.CONTRACTION: 1024,
}
FREE_ELEMENTS = 16  # A result this small is worth having even if it is larger than the constants that it is made of.


@rule(Op.CONSTANT)
def uniform_constant(node: Instruction) -> Instruction | None:
    """An array of one value, bit for bit, is a broadcast, which kernels need not load."""
    array = constant_array(node)
    if array is None or array.size == 1:
        return None
    first = array.reshape(-1)[:1]
    return build.full(first.reshape(()), node.shape) if array.tobytes() == first.tobytes() * array.size else None


@rule(*ELEMENTWISE)
def fold_uniform(node: Instruction) -> Instruction | None:
    """An operation on broadcast constants is evaluated once, and its result broadcast."""
    if not node.shape.is_array or node.any_operand(lambda x: x.shape.dims != node.shape.dims):
        return None
    values = [scalar_constant(operand) for operand in node.operands]
    if any(value is None for value in values):
        return None
    scalars = tuple(build.constant(value, x.shape.dtype) for value, x in zip(values, node.operands))
    result = evaluate_instruction(node.replace(operands=scalars, shape=node.shape.with_dims(())), values)
    return build.full(result, node.shape)


@rule(*(ops_of(*MAX_ELEMENTS) - {Op.BROADCAST, Op.COPY}))
def fold(node: Instruction) -> Instruction | None:
    if not all(map(_is_known, node.operands)) or not is_pure(node):
        return None
    results = [leaf for _, leaf in node.shape.leaves()]
    shapes = [*results, *(operand.shape for operand in node.operands)]
    if not all(shape.is_array and 0 < shape.size <= MAX_ELEMENTS[node.op.kind] for shape in shapes):
        return None
    stored = sum(operand.shape.size for operand in node.operands if operand.op is Op.CONSTANT)
    if results[0].size > max(stored, FREE_ELEMENTS):
        return None
    arrays = flatten(evaluate_instruction(node, [_value(operand) for operand in node.operands]))
    constants = (build.constant(array, shape.dtype) for array, shape in zip(arrays, results))
    return build.from_leaves(node.shape, constants)


def _is_known(node: Instruction) -> bool:
    return constant_array(node) is not None or scalar_constant(node) is not None


def _value(node: Instruction) -> Array:
    array = constant_array(node)
    return np.broadcast_to(np.asarray(scalar_constant(node)), node.shape.dims) if array is None else array


FOLD_CONSTANTS = pass_of("fold-constants", [uniform_constant, fold_uniform, fold], "Evaluates operations on constants.")
