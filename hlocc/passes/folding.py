"""Constant folding, by the reference evaluator."""

from typing import Any

import numpy as np

from hlocc.ir import build
from hlocc.ir.attrs import Array
from hlocc.ir.graph import Instruction, post_order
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
SMALL_ELEMENTS = 256
LONGEST_RECIPE = 32  # Instructions.
_LAUNCHING = ops_of(Kind.REDUCTION, Kind.CONTRACTION) | {Op.SCATTER, Op.SCAN, Op.SORT, Op.GATHER}
_ON_THE_WAY = ops_of(Kind.ELEMENTWISE, Kind.REINDEX, Kind.MOVE) | {Op.IOTA}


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


@rule(*(_LAUNCHING | _ON_THE_WAY) - {Op.IOTA, Op.BROADCAST, Op.COPY})
def fold_small(node: Instruction) -> Instruction | None:
    """Small arrays made of constants, iotas and broadcasts, if they may take a launch or are loaded anyway."""
    is_table = node.op is Op.CONVERT and node.shape.dtype.is_float and node.shape.size <= FREE_ELEMENTS  # As `eye(3)`.
    if not (node.op in _LAUNCHING or is_table or node.any_operand(_is_stored)):
        return None
    recipe, seen = [node], {node}
    for step in recipe:
        is_small = all(leaf.is_array and 0 < leaf.size <= SMALL_ELEMENTS for _, leaf in step.shape.leaves())
        is_computable = step is node or step.op in _ON_THE_WAY or constant_array(step) is not None
        if not (is_small and is_computable and is_pure(step)) or len(recipe) > LONGEST_RECIPE:
            return None
        recipe += [operand for operand in dict.fromkeys(step.operands) if operand not in seen]
        seen.update(step.operands)
    values: dict[Instruction, Any] = {}
    for step in post_order([node], lambda step: step.operands):
        values[step] = evaluate_instruction(step, [values[operand] for operand in step.operands])
    constants = (build.constant(array, shape.dtype) for array, shape in zip(flatten(values[node]), node.shape.arrays()))
    return build.from_leaves(node.shape, constants)


def _is_stored(node: Instruction) -> bool:
    source = node.operands[0] if node.op is Op.BROADCAST else node
    return source.op is Op.CONSTANT and source.shape.size > 1


def _is_known(node: Instruction) -> bool:
    return constant_array(node) is not None or scalar_constant(node) is not None


def _value(node: Instruction) -> Array:
    array = constant_array(node)
    return np.broadcast_to(np.asarray(scalar_constant(node)), node.shape.dims) if array is None else array


FOLD_CONSTANTS = pass_of(
    "fold-constants", [uniform_constant, fold_uniform, fold, fold_small], "Evaluates operations on constants."
)
