"""The instructions whose value follows from their operands alone."""

from collections.abc import Callable, Sequence

import numpy as np

from hlocc.ir.attrs import Array, Cholesky, Literal, TopK, TriangularSolve, TupleIndex
from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.ops import Op
from hlocc.reference import contractions, movement, numerical, random, reductions
from hlocc.reference.elementwise import ELEMENTWISE_OPS, elementwise
from hlocc.reference.functions import Function
from hlocc.reference.numbers import convert
from hlocc.reference.values import Value, flatten, unflatten

# A rule takes the instruction, a `Function` for each computation that it calls, and its operands. It gives the array
# or the arrays of the result, in any type that rounds to the result's.
ARRAY_RULES: dict[Op, Callable[..., Array | Sequence[Array]]] = {
    **dict.fromkeys(ELEMENTWISE_OPS, lambda node, *operands: elementwise(node, operands)),
    Op.BATCH_NORM_GRAD: numerical.batch_norm_grad,
    Op.BATCH_NORM_INFERENCE: numerical.batch_norm_inference,
    Op.BATCH_NORM_TRAINING: numerical.batch_norm_training,
    Op.BITCAST: movement.bitcast,
    Op.BROADCAST: movement.broadcast,
    Op.CHOLESKY: lambda node, a: numerical.cholesky(a, node.attrs_as(Cholesky).lower),
    Op.CONCATENATE: movement.concatenate,
    Op.CONSTANT: lambda node: node.attrs_as(Literal).arrays,
    Op.CONVOLUTION: contractions.convolution,
    Op.COPY: lambda _, *arrays: arrays,
    Op.DOT: contractions.dot,
    Op.DYNAMIC_RESHAPE: movement.dynamic_reshape,
    Op.DYNAMIC_SLICE: movement.dynamic_slice,
    Op.DYNAMIC_UPDATE_SLICE: movement.dynamic_update_slice,
    Op.FFT: numerical.fft,
    Op.GATHER: movement.gather,
    Op.GET_DIMENSION_SIZE: movement.get_dimension_size,
    Op.IOTA: movement.iota,
    Op.MAP: reductions.map_,
    Op.PAD: movement.pad,
    Op.RAGGED_DOT: contractions.ragged_dot,
    Op.REDUCE: reductions.reduce,
    Op.REDUCE_WINDOW: reductions.reduce_window,
    Op.RESHAPE: movement.reshape,
    Op.REVERSE: movement.reverse,
    Op.RNG_BIT_GENERATOR: random.rng_bit_generator,
    Op.SCALED_DOT: contractions.scaled_dot,
    Op.SCAN: reductions.scan,
    Op.SCATTER: reductions.scatter,
    Op.SELECT_AND_SCATTER: reductions.select_and_scatter,
    Op.SET_DIMENSION_SIZE: movement.set_dimension_size,
    Op.SLICE: movement.slice_,
    Op.SORT: reductions.sort,
    Op.TOPK: lambda node, x: reductions.top_k(x, node.attrs_as(TopK)),
    Op.TRANSPOSE: movement.transpose,
    Op.TRIANGULAR_SOLVE: lambda node, a, b: numerical.triangular_solve(a, b, node.attrs_as(TriangularSolve)),
}

# A rule takes the instruction and its operands' values.
STRUCTURE_RULES: dict[Op, Callable[..., Value]] = {
    Op.ADD_DEPENDENCY: lambda _, value, token: value,
    Op.AFTER_ALL: lambda _, *tokens: None,
    Op.COPY_DONE: lambda _, started: started[0],
    Op.COPY_START: lambda _, value: (value, value, np.zeros((), np.uint32)),
    Op.DOMAIN: lambda _, value: value,
    Op.GET_TUPLE_ELEMENT: lambda node, elements: elements[node.attrs_as(TupleIndex).index],
    Op.OPT_BARRIER: lambda _, value: value,
    Op.TUPLE: lambda _, *elements: elements,
}


def apply_rule(
    node: Instruction, operands: Sequence[Value], run: Callable[[Computation, Sequence[Value]], Value]
) -> Value:
    if node.op in STRUCTURE_RULES:
        return STRUCTURE_RULES[node.op](node, *operands)
    if node.op is Op.SELECT and node.shape.is_tuple:
        return operands[1] if operands[0] else operands[2]
    functions = [Function(callee, run) for callee in node.calls]
    return as_result(node, ARRAY_RULES[node.op](node, *functions, *flatten(tuple(operands))))


def as_result(node: Instruction, arrays: Array | Sequence[Array]) -> Value:
    """The arrays in the types and the tuples of the instruction's shape."""
    if not isinstance(arrays, Sequence):
        arrays = [arrays]
    return unflatten(node.shape, (convert(np.asarray(x), leaf.dtype) for x, leaf in zip(arrays, node.shape.arrays())))
