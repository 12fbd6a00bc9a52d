"""Products of f32 activations and quantised weights, in full precision and on tensor cores.

TF32 may not be used if the weights are widened in the product's own kernel, and widening them in memory moves nine
times their bytes. But an f32 is exactly the sum of three bf16 pieces, and the products of those are exact.
"""

from dataclasses import replace

from hlocc.index.folds import Matmul
from hlocc.ir import build
from hlocc.ir.attrs import Dot
from hlocc.ir.dtypes import DType, holds
from hlocc.ir.graph import Instruction, Module, post_order
from hlocc.ir.ops import Kind, Op
from hlocc.ir.rewrite import map_computations, rebuild, runs_launches
from hlocc.ir.term import Term, stack
from hlocc.options import Options
from hlocc.passes.dots import Side, sides
from hlocc.passes.manager import Pass, note_fired
from hlocc.passes.safety import is_regular
from hlocc.target import Target
from hlocc.tiling.cost import LAUNCH_US
from hlocc.tiling.precision import IN_NINE_PIECES

PIECES = 3
UPPER_HALF = 0xFFFF0000
MOVES = (Op.CONCATENATE, Op.DYNAMIC_SLICE, Op.GATHER)


def in_pieces(module: Module, options: Options) -> Module:
    def rewritten(node: Instruction) -> Instruction | None:
        if node.op is not Op.DOT or node.attrs_as(Dot).algorithm not in ("", "unset"):
            return None
        if any(x.shape.dtype is not DType.F32 for x in (node, *node.operands)):
            return None
        weights = int(node.operands[1].shape.size >= node.operands[0].shape.size)
        if not _is_quantised(node.operands[weights]):
            return None
        passes = PIECES if _is_exact(node.operands[weights]) else PIECES**2
        if not _pays(node, weights, passes, options.target):
            return None
        note_fired(f"in_{passes}_passes")
        return build.inherit(_product(node, weights, is_exact=passes == PIECES), node)

    return map_computations(module, lambda each: rebuild(each, rewritten) if is_regular(each) else each, runs_launches)


def _sources(node: Instruction) -> tuple[Instruction, ...]:
    """The operands whose elements it only moves."""
    if node.op.kind is Kind.REINDEX or node.op in MOVES:
        return node.operands if node.op is Op.CONCATENATE else node.operands[:1]
    return ()


def _widens_a_byte(node: Instruction) -> bool:
    """An infinite weight times a piece of zero would give NaN."""
    if node.op is not Op.CONVERT:
        return False
    narrow = node.operands[0].shape.dtype
    return narrow.bits <= 8 and holds(DType.BF16, narrow) and (not narrow.is_float or "fn" in narrow.spelling)


def _is_quantised(operand: Instruction) -> bool:
    def behind(node: Instruction) -> tuple[Instruction, ...]:
        is_whole = node.shape.dtype is DType.F32 and node.op is not Op.BROADCAST
        return (node.operands if node.op.kind is Kind.ELEMENTWISE else _sources(node)) if is_whole else ()

    return any(_widens_a_byte(node) and node.shape.dtype is DType.F32 for node in post_order([operand], behind))


def _is_exact(operand: Instruction) -> bool:
    """Whether bf16 holds it. Scaled weights need pieces of their own."""
    return all(_sources(node) or _widens_a_byte(node) for node in post_order([operand], _sources))


def _pays(dot: Instruction, weights: int, passes: int, target: Target) -> bool:
    matmul = Matmul.of(dot)
    size, others = (dot.operands[side].shape.size for side in (weights, 1 - weights))
    if min(matmul.m, matmul.n) == 1 or PIECES * DType.BF16.bytes * others > DType.F32.bytes * size:
        return False  # A vector needs no tensor cores, and the pieces should not take more memory than is saved.
    flops = 2 * dot.shape.size * matmul.k
    pass_us, reading_us = flops / target.tensor_flops_per_us, size / target.bytes_per_us
    if flops / target.scalar_flops_per_us < reading_us + 2 * LAUNCH_US:
        return False
    return passes == PIECES or passes * pass_us < 9 * reading_us + 2 * pass_us


def _pieces(x: Term) -> Term:
    """Along a new first dimension. They are cut off, since rounding could overflow. An infinity leaves nothing."""
    pieces = []
    for _ in range(PIECES - 1):
        pieces.append((x.view(DType.U32) & UPPER_HALF).view(DType.F32))
        x = (x - pieces[-1]).where(~x.equals(pieces[-1]), 0)
    return stack((piece.to(DType.BF16) for piece in (*pieces, x)), 0)


def _after_first(side: Side, operand: Term, *, is_contracted: bool) -> Side:
    batch, contracting = (tuple(d + 1 for d in dims) for dims in (side.batch, side.contracting))
    return replace(side, operand=operand.node, batch=batch, contracting=(0,) * is_contracted + contracting)


def _product(dot: Instruction, weights: int, *, is_exact: bool) -> Instruction:
    """The pieces are more rows, to be added up afterwards, unless that moves more than reading the weights again."""
    halves, other = list(sides(dot)), 1 - weights
    narrow = Term(dot.operands[weights]).to(DType.BF16 if is_exact else DType.F32)
    are_rows = 2 * PIECES * dot.shape.bytes < (PIECES - 1) * narrow.node.shape.size
    halves[other] = _after_first(halves[other], _pieces(Term(dot.operands[other])), is_contracted=not are_rows)
    if are_rows:
        halves[weights] = replace(halves[weights], operand=narrow.node)
    else:
        halves[weights] = _after_first(halves[weights], narrow.repeat(0, PIECES), is_contracted=True)
    numbers = Dot(halves[0].batch, halves[0].contracting, halves[1].batch, halves[1].contracting)
    numbers = numbers if is_exact else replace(numbers, algorithm=IN_NINE_PIECES)
    product = build.inherit(build.dot(halves[0].operand, halves[1].operand, numbers, DType.F32), dot)
    return build.reduce_sum(product, [len(halves[0].batch) + other * len(halves[0].free)]) if are_rows else product


BF16_PIECES = Pass("bf16-pieces", in_pieces, "Multiply f32 by quantised weights exactly, as three bf16 pieces")
