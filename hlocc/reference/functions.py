"""Reducers, comparators and combiners, as functions of whole arrays."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from hlocc.ir.attrs import Array, Literal, TupleIndex
from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.ops import Op
from hlocc.reference.elementwise import ELEMENTWISE_OPS, elementwise
from hlocc.reference.numbers import convert
from hlocc.reference.values import Value, flatten, unflatten
from hlocc.support.frozen import frozen

Combine = Callable[..., Sequence[Array]]

_SCALAR_IDENTITIES = {Op.BITCAST, Op.BROADCAST, Op.COPY, Op.RESHAPE, Op.REVERSE, Op.SLICE, Op.TRANSPOSE}
_PLUMBING = {Op.PARAMETER, Op.CONSTANT, Op.TUPLE, Op.GET_TUPLE_ELEMENT, Op.CALL, Op.FUSION, Op.MAP}


@frozen(slots=False)
class Function:
    """A computation that an instruction applies. Calling it applies it to each element of equally shaped arrays."""

    computation: Computation
    run: Callable[[Computation, Sequence[Value]], Value]  # Evaluates it as written.

    def __call__(self, *arrays: Array) -> list[Array]:
        dims = arrays[0].shape
        arrays = tuple(convert(np.asarray(x), p.shape.dtype) for x, p in zip(arrays, self.computation.parameters))
        if self._is_elementwise:
            results = flatten(_run_elementwise(self.computation, arrays))
            return [x if x.shape == dims else np.broadcast_to(x, dims) for x in results]
        # A body with loops or arrays of its own has no meaning but on scalars.
        results = [np.empty(dims, shape.dtype.numpy) for shape in self.computation.root.shape.arrays()]
        for at in np.ndindex(dims):
            for result, element in zip(results, self.once(*(np.asarray(x[at]) for x in arrays))):
                result[at] = element
        return results

    def once(self, *arrays: Array) -> list[Array]:
        return flatten(self.run(self.computation, arrays))

    @cached_property
    def _is_elementwise(self) -> bool:
        return _is_elementwise(self.computation)

    @property
    def is_float_sum(self) -> bool:
        """Whether all that it gives is the sum of its two parameters, which may then be kept in a wider type."""
        parameters = self.computation.parameters
        return (
            len(parameters) == 2
            and parameters[0].shape.dtype.real.is_float
            and all(node.op is Op.ADD and set(node.operands) == set(parameters) for node in self.computation.results)
        )


def _is_elementwise(computation: Computation) -> bool:
    return all(map(_acts_on_scalars, computation.instructions))


def _acts_on_scalars(node: Instruction) -> bool:
    if any(shape.size != 1 for shape in node.shape.arrays()):
        return False
    if node.op in _SCALAR_IDENTITIES:
        return node.shape.dtype is node.operands[0].shape.dtype
    if node.op is Op.BITCAST_CONVERT:
        return node.shape.rank == node.operands[0].shape.rank
    return node.op in ELEMENTWISE_OPS or (node.op in _PLUMBING and all(map(_is_elementwise, node.calls)))


def _run_elementwise(computation: Computation, arguments: Sequence[Value]) -> Value:
    values: dict[Instruction, Value] = dict(zip(computation.parameters, arguments))
    for node in computation.instructions:
        operands = tuple(values[operand] for operand in node.operands)
        match node.attrs, operands:
            case _ if node.op in ELEMENTWISE_OPS:
                values[node] = elementwise(node, flatten(operands))
            case _ if node.op in _SCALAR_IDENTITIES:
                values[node] = operands[0]
            case _ if node.op is Op.TUPLE:
                values[node] = operands
            case _ if node.calls:
                values[node] = _run_elementwise(node.calls[0], operands)
            case TupleIndex(index), [tuple(elements)]:
                values[node] = elements[index]
            case Literal(tuple(arrays)), _:
                values[node] = unflatten(node.shape, (array.reshape(()) for array in arrays))
    return values[computation.root]
