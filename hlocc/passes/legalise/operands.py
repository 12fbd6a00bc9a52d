"""Makes explicit what XLA lets an instruction leave implicit: broadcasts of scalars, and conversions."""

from hlocc.ir import attrs, build
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Kind, Op, ops_of
from hlocc.passes.legalise.driver import Expansions, expanding
from hlocc.passes.legalise.types import holder

expansions = Expansions()

_ONE_TYPE = ops_of(Kind.ELEMENTWISE, Kind.REINDEX, Kind.MOVE) - {Op.BITCAST_CONVERT, Op.CONVERT, Op.STOCHASTIC_CONVERT}


def _remade(node: Instruction, operands: list[Instruction]) -> Instruction:
    return build.make(node.op, operands, node.attrs, calls=node.calls, like=node.shape)


@expansions.of(Op.CLAMP, Op.SELECT)
def with_scalars_broadcast(node: Instruction) -> Instruction | None:
    dims = node.shape.dims
    if all(x.shape.dims == dims for x in node.operands):
        return in_one_precision(node)
    whole = node.replace(
        operands=tuple(x if x.shape.dims else build.broadcast(x, dims) for x in node.operands), name=""
    )
    return in_one_precision(whole) or whole


@expansions.of(*_ONE_TYPE.difference(expansions), Op.TOPK)
def in_one_precision(node: Instruction) -> Instruction | None:
    """All floats become of a type that holds each of them and the result."""
    shapes = (node.shape.elements[0] if node.shape.elements else node.shape, *(x.shape for x in node.operands))
    floats = dict.fromkeys([shape.dtype for shape in shapes if shape.dtype.is_float])
    if len(floats) > 1:
        wide = holder(floats)
        return _remade(node, [build.convert(x, wide) if x.shape.dtype.is_float else x for x in node.operands])
    return in_own_precision(node) if node.operands[0].shape.dtype.is_complex else None


@expansions.of(Op.FFT)
def in_own_precision(node: Instruction) -> Instruction | None:
    """A real result of complex operands is first computed in the type of their parts."""
    exact = _remade(node, list(node.operands))
    return None if exact.shape.compatible(node.shape) else exact


@expansions.of(Op.CONVOLUTION, Op.DOT)
def contraction(node: Instruction) -> Instruction | None:
    lhs, rhs = node.operands
    if lhs.shape.dtype is rhs.shape.dtype:
        return None
    dtype = holder([lhs.shape.dtype, rhs.shape.dtype])
    return node.replace(operands=(build.convert(lhs, dtype), build.convert(rhs, dtype)), name="")


@expansions.of(Op.CONSTANT)
def tuple_constant(node: Instruction) -> Instruction | None:
    if node.shape.is_array:
        return None
    values = iter(node.attrs_as(attrs.Literal).arrays or ())

    def literal() -> attrs.Literal:
        value = next(values, None)
        return attrs.Literal(None if value is None else (value,))

    leaves = (
        Instruction(Op.CONSTANT, (), literal(), shape=leaf) if leaf.is_array else build.token()
        for _, leaf in node.shape.leaves()
    )
    return build.from_leaves(node.shape, leaves)


MATCH_OPERANDS = expanding(
    "match-operands", expansions, "Writes out implicit broadcasts and conversions; splits tuple constants."
)
