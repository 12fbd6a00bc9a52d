"""A concatenation of very many arrays becomes a concatenation of concatenations."""

from hlocc.ir import attrs, build
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.passes.legalise.driver import expanding

MAX_PARTS = 256  # A kernel could take more, but the time that LLVM needs grows much faster than their number.


def split(node: Instruction) -> Instruction | None:
    [axis], parts = node.attrs_as(attrs.Dims).dimensions, list(node.operands)
    if len(parts) <= MAX_PARTS:
        return None
    while len(parts) > MAX_PARTS:
        parts = [build.concatenate(parts[start : start + MAX_PARTS], axis) for start in range(0, len(parts), MAX_PARTS)]
    return build.concatenate(parts, axis)


FIT_CONCATENATES = expanding("fit-concatenates", {Op.CONCATENATE: split}, "Splits concatenations of very many arrays.")
