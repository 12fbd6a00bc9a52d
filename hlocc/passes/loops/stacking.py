"""A product that needs only one slice of a scan's input is done for all the slices at once."""

from dataclasses import replace

from hlocc.ir import build
from hlocc.ir.attrs import Dot
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.ir.queries import trip_count
from hlocc.ir.rewrite import rebuild
from hlocc.ir.term import Term
from hlocc.passes.driver import rule
from hlocc.passes.loops.state import WhileLoop

MAX_STACK_BYTES = 32 * 2**20


@rule(Op.WHILE)
def stack_products(node: Instruction) -> Instruction | None:
    """`xs[t] @ w` becomes `(xs @ w)[t]`, whose product does not change between trips and so is hoisted."""
    loop, trips = WhileLoop.of(node), trip_count(node)
    if loop is None or not trips or Op.DOT not in loop.body.ops:
        return None
    fixed = {read for read, index in loop.reads.items() if loop.is_invariant(index)}

    def stacked(product: Instruction) -> Instruction | None:
        match product:
            case Instruction(Op.DOT, [Instruction(Op.RESHAPE, [taken]) as x, w], Dot(lhs_batch_dims=()) as dot):
                if taken.op is not Op.DYNAMIC_SLICE or not fixed.issuperset([taken.operands[0], w]):
                    return None
                xs, place = taken.operands[:2]
                length, *rest = xs.shape.dims
                if taken.shape.dims != (1, *rest) or length > trips or length * product.shape.bytes > MAX_STACK_BYTES:
                    return None
                numbers = replace(dot, lhs_contracting_dims=tuple(d + 1 for d in dot.lhs_contracting_dims))
                products = build.dot(build.reshape(xs, (length, *x.shape.dims)), w, numbers, product.shape.dtype)
                return build.inherit(Term(products).at(0, Term(place)).node, product)
        return None

    body = rebuild(loop.body, stacked)
    return None if body is loop.body else node.replace(calls=(loop.condition, body))
