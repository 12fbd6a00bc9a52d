"""A complex dot as one real dot, which tensor cores can take.

A row (ar, ai, ...) of one operand, times the rows (br, -bi, ...) and (bi, br, ...) of the other, gives the real and the
imaginary part. These are the four products that the complex dot has, so only the order of the sums changes, and that
c64 becomes f32, which may be rounded to TF32.
"""

from hlocc.ir import build
from hlocc.ir.attrs import Dot
from hlocc.ir.graph import Computation, Instruction, Module
from hlocc.ir.ops import Op
from hlocc.ir.rewrite import map_computations, rebuild, runs_launches
from hlocc.ir.term import Term, stack
from hlocc.options import Options
from hlocc.passes.dots import Side, sides
from hlocc.passes.manager import Pass
from hlocc.passes.safety import is_regular
from hlocc.tiling.cost import LAUNCH_US, estimate
from hlocc.tiling.plan import plan
from hlocc.tiling.products.pricing import lone_problem, product_us
from hlocc.tiling.region import Region


def expand_complex_dots(module: Module, options: Options) -> Module:
    def expanded(computation: Computation) -> Computation:
        return rebuild(computation, lambda node: _expanded(node, options)) if is_regular(computation) else computation

    return map_computations(module, expanded, runs_launches)


def _expanded(node: Instruction, options: Options) -> Instruction | None:
    if node.op is not Op.DOT or not node.shape.dtype.is_complex:
        return None
    lhs, rhs = sides(node)
    is_swapped = lhs.operand.shape.size < rhs.operand.shape.size  # The smaller operand is the one that is doubled.
    kept, doubled = (rhs, lhs) if is_swapped else (lhs, rhs)
    (ar, ai), (br, bi) = _parts(kept), _parts(doubled)
    (batch, m, k), n = ar.dims, br.dims[1]
    left = stack([ar, ai], 3).reshape((batch, m, 2 * k))
    right = stack([stack([br, -bi], 3), stack([bi, br], 3)], 2).reshape((batch, 2 * n, 2 * k))
    record = node.attrs_as(Dot)
    numbers = Dot((0,), (2,), (0,), (2,), record.operand_precision, record.algorithm)
    product = build.inherit(build.dot(left.node, right.node, numbers, node.shape.dtype.real), node)
    if not _is_faster(product, node, options):
        return None
    pairs = Term(product).reshape((batch, m, n, 2))
    result = pairs.at(3, 0).apply(Op.COMPLEX, pairs.at(3, 1))
    return (result.transpose((0, 2, 1)) if is_swapped else result).reshape(node.shape.dims).node


def _parts(side: Side) -> tuple[Term, Term]:
    """The real and the imaginary one, along the batch, the free dimensions and the contracted ones."""
    x = Term(side.operand).grouped(side.batch, side.free, side.contracting)
    return x.apply(Op.REAL), x.apply(Op.IMAG)


def _is_faster(real: Instruction, original: Instruction, options: Options) -> bool:
    """Even if a launch of its own must write the operands."""
    if not lone_problem(real, options):
        return False
    region, target = Region.of_nodes((original,)), options.target
    moved = sum(operand.shape.bytes for operand in (*original.operands, *real.operands))
    real_us = product_us(real, options) + LAUNCH_US + moved / target.bytes_per_us
    return real_us < estimate(region, plan(region, options), target).us


COMPLEX_DOTS = Pass("complex-dots", expand_complex_dots, "Makes real dots of complex ones, for the tensor cores.")
