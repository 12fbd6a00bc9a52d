"""A dot as two like halves, so that a rewrite need be written for only one."""

from hlocc.ir import build
from hlocc.ir.attrs import Dot, Ints
from hlocc.ir.dimensions import others
from hlocc.ir.graph import Instruction
from hlocc.support.frozen import frozen


@frozen
class Side:
    operand: Instruction
    batch: Ints
    contracting: Ints
    precision: str

    @property
    def free(self) -> Ints:
        return others(self.operand.shape.rank, self.batch + self.contracting)


def sides(dot: Instruction) -> tuple[Side, Side]:
    (lhs, rhs), record = dot.operands, dot.attrs_as(Dot)
    lhs_precision, rhs_precision, *_ = (*record.operand_precision, "default", "default")
    return (
        Side(lhs, record.lhs_batch_dims, record.lhs_contracting_dims, lhs_precision),
        Side(rhs, record.rhs_batch_dims, record.rhs_contracting_dims, rhs_precision),
    )


def dot_of(lhs: Side, rhs: Side, like: Instruction) -> Instruction:
    """The dot of two sides, with the result type, the algorithm and the labels of another."""
    precision = () if lhs.precision == rhs.precision == "default" else (lhs.precision, rhs.precision)
    record = Dot(lhs.batch, lhs.contracting, rhs.batch, rhs.contracting, precision, like.attrs_as(Dot).algorithm)
    return build.inherit(build.dot(lhs.operand, rhs.operand, record, like.shape.dtype), like)
