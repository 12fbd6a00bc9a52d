"""wgmma needs the k of one f32 operand to run along memory. Where neither's does, as in `x.T @ g`, a copy may pay."""

from dataclasses import replace

from hlocc.ir import build
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction, Module
from hlocc.ir.ops import Op
from hlocc.ir.rewrite import map_computations, rebuild, runs_launches
from hlocc.options import Options
from hlocc.passes.dots import dot_of, sides
from hlocc.passes.manager import Pass, note_fired
from hlocc.passes.safety import is_regular
from hlocc.tiling.cost import IMPERFECTION, ideal_us
from hlocc.tiling.products.pricing import lone_problem, product_us


def transpose_operands(module: Module, options: Options) -> Module:
    def rewritten(node: Instruction) -> Instruction | None:
        if node.op is not Op.DOT or node.operands[0].shape.dtype is not DType.F32:
            return None
        problem = lone_problem(node, options)
        if not problem or not problem.boxed or any(feed.k_major for feed in problem.feeds):
            return None
        halves = list(sides(node))
        smaller = int(node.operands[1].shape.size < node.operands[0].shape.size)
        side = halves[smaller]
        order = (*side.batch, *side.free, *side.contracting)
        batch, contracting = (tuple(map(order.index, dims)) for dims in (side.batch, side.contracting))
        copy = build.inherit(build.transpose(side.operand, order), node)
        halves[smaller] = replace(side, operand=copy, batch=batch, contracting=contracting)
        other = dot_of(halves[0], halves[1], like=node)
        copying_us = ideal_us(2 * copy.shape.bytes, 0, options.target)
        if (1 + IMPERFECTION) * (product_us(other, options) + copying_us) >= product_us(node, options):
            return None
        note_fired("transposed")
        return other

    if not options.target.has_wgmma:
        return module
    return map_computations(module, lambda each: rebuild(each, rewritten) if is_regular(each) else each, runs_launches)


K_MINOR = Pass("k-minor", transpose_operands, "Transpose an operand of a large f32 dot, so that wgmma can read it")
