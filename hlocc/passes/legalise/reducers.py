"""Makes each reducer, comparator and combiner plain scalar code in the types of the arrays that it is applied to."""

from collections.abc import Sequence

from hlocc.ir import build
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.ops import Kind, Op
from hlocc.ir.shapes import Shape
from hlocc.passes.legalise.driver import Expansions, expanding, packed_like
from hlocc.passes.legalise.mapping import is_straight_line, map_elements
from hlocc.passes.legalise.opaque_reducers import BY_MAPPING

expansions = Expansions()


def is_plain(computation: Computation) -> bool:
    """Whether it holds only scalar parameters, constants and elementwise operations, and a root tuple of several."""
    return all(
        (node.op.kind in (Kind.SOURCE, Kind.ELEMENTWISE) and node.shape.is_scalar())
        or (node is computation.root and node.op is Op.TUPLE and len(node.operands) > 1)
        for node in computation.instructions
    )


def _types(nodes: Sequence[Instruction]) -> list[DType]:
    return [node.shape.dtype for node in nodes]


def _plain(computation: Computation, parameters: list[DType], results: list[DType]) -> Computation:
    if is_plain(computation) and (_types(computation.parameters), _types(computation.results)) == (parameters, results):
        return computation

    def body(*scalars: Instruction) -> Instruction:
        return build.one_or_tuple(list(map(build.convert, map_elements(computation, scalars), results)))

    return build.computation(computation.name, map(Shape, parameters), body)


@expansions.of(Op.REDUCE, Op.REDUCE_WINDOW, Op.SCATTER, Op.SORT)
def with_plain_computation(node: Instruction) -> Instruction | None:
    (callee,), operands, count = node.calls, list(node.operands), len(node.shape.arrays())
    if node.op is Op.SORT:
        dtypes = _types(operands)
        parameters, results = [dtype for dtype in dtypes for _ in range(2)], [DType.PRED]
    else:
        # A scatter leaves most elements alone, so it keeps their type. A reduction works in its reducer's.
        dtypes = _types(operands[:count]) if node.op is Op.SCATTER else [s.dtype for s in callee.root.shape.arrays()]
        parameters, results = dtypes * 2, dtypes
        operands[:count] = map(build.convert, operands[:count], dtypes)
        operands[-count:] = map(build.convert, operands[-count:], dtypes)
    if not is_plain(callee) and not is_straight_line(callee):
        return packed_like(node.shape, BY_MAPPING[node.op](node.replace(operands=tuple(operands))))
    plain = _plain(callee, parameters, results)
    if plain is callee and tuple(operands) == node.operands and [s.dtype for s in node.shape.arrays()] == dtypes:
        return None
    return build.make(node.op, operands, node.attrs, calls=[plain])


@expansions.of(Op.ALL_REDUCE, Op.REDUCE_SCATTER)
def collective(node: Instruction) -> Instruction | None:
    """The reducer keeps its own type, which may be wider than an operand's."""
    (callee,), dtype = node.calls, node.calls[0].root.shape.arrays()[0].dtype
    if not is_straight_line(callee) or (plain := _plain(callee, [dtype] * 2, [dtype])) is callee:
        return None
    return node.replace(calls=(plain,))


@expansions.of(Op.MAP)
def map_(node: Instruction) -> Instruction:
    return map_elements(node.calls[0], node.operands)[0]


FLATTEN_REDUCERS = expanding(
    "flatten-reducers", expansions, "Expands map; makes reducers, comparators and combiners plain scalar code."
)
