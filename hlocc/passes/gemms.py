"""Dots for cuBLASLt. Each becomes a marked fusion that says what the one library call computes.

Its operands and its result have rank 3, with a batch dimension that is not the minor one. It holds a dot, then perhaps
a multiplication by a constant, then perhaps a transpose.
"""

import math
from dataclasses import replace

from hlocc.ir import build
from hlocc.ir.attrs import Dims, Dot, Fusion, Ints
from hlocc.ir.dimensions import inverse
from hlocc.ir.dtypes import GEMM_TYPES, DType
from hlocc.ir.graph import Computation, Instruction, Module
from hlocc.ir.ops import Op
from hlocc.ir.queries import CUBLAS, is_marked, marked, scalar_constant
from hlocc.ir.rewrite import instantiate, map_computations, rebuild, relinked, runs_launches
from hlocc.options import Options
from hlocc.passes.dots import Side, dot_of, sides
from hlocc.passes.fusion import fuse
from hlocc.passes.fusion.groups import is_fusable
from hlocc.passes.manager import Pass
from hlocc.support.frozen import frozen
from hlocc.tiling.tuning import LIBRARY, contractions, recorded_choice

MOST_ELEMENTS = 2**31 - 1  # Of an array, so that every size and stride suits the library.

Groups = tuple[Ints, Ints, Ints]  # The dimensions that make up the batch and the two of the matrix.


@frozen
class _LibraryProduct:
    """`alpha` times a dot, with its dimensions in the given order."""

    dot: Instruction
    order: Ints
    alpha: float = 1.0

    @property
    def groups(self) -> Groups:
        lhs, _ = sides(self.dot)
        places = inverse(self.order)
        rows, columns = len(lhs.batch), len(lhs.batch) + len(lhs.free)
        return places[:rows], places[rows:columns], places[columns:]

    @property
    def arrangement(self) -> Ints | None:
        return _arrangement(tuple(self.dot.shape.dims[d] for d in self.order), self.groups)


def suits_cublas(node: Instruction) -> bool:
    if node.op is not Op.DOT or not is_fusable(node) or node.attrs_as(Dot).algorithm not in ("", "unset"):
        return False
    lhs, rhs = (operand.shape for operand in node.operands)
    has_types = lhs.dtype is rhs.dtype and node.shape.dtype in GEMM_TYPES.get(lhs.dtype, ())
    return has_types and max(lhs.size, rhs.size, node.shape.size) <= MOST_ELEMENTS


def with_gemms(computation: Computation, options: Options) -> Computation:
    products: dict[Instruction, _LibraryProduct] = {}  # By the last instruction that each takes in.
    for node in computation.instructions:
        if suits_cublas(node):
            products[node] = _LibraryProduct(node, tuple(range(node.shape.rank)))
        for x in node.operands:
            is_private = x in products and computation.users[x] == [node] and x is not computation.root
            if is_private and (longer := _taking_in(products[x], x, node, options)):
                del products[x]
                products[node] = longer
    if not products:
        return computation
    new: dict[Instruction, Instruction] = {}
    for node in computation.instructions:
        new[node] = relinked(node, new)
        if product := products.get(node):
            new[node] = _call(product, new[product.dot], node)
    effects = [new[node] for node in computation.effects]
    return computation.ending_in(new[computation.root], effects)


def _taking_in(
    product: _LibraryProduct, value: Instruction, user: Instruction, options: Options
) -> _LibraryProduct | None:
    if user.op is Op.TRANSPOSE:
        moved = replace(product, order=tuple(product.order[d] for d in user.attrs_as(Dims).dimensions))
        return moved if moved.arrangement else None
    if user.op is not Op.MULTIPLY or product.alpha != 1:
        return None
    factor = scalar_constant(user.operands[user.operands[0] is value])
    if factor is None or not math.isfinite(alpha := float(factor)) or not alpha:  # At 0 the library drops NaNs.
        return None
    # The library scales the sum before it rounds that to the result's type, and the program after.
    dtype = user.shape.dtype
    is_exact = dtype.bits >= 32 or (dtype is DType.BF16 and abs(math.frexp(alpha)[0]) == 0.5)
    return replace(product, alpha=alpha) if is_exact or options.fast_math else None


def _arrangement(dims: Ints, groups: Groups) -> Ints | None:
    """The groups from major to minor, if a row-major array is a batch of matrices as it stands."""
    long = [[d for d in group if dims[d] > 1] for group in groups]
    order = sorted(range(3), key=lambda g: long[g][0] if long[g] else len(dims) if g else -1)
    flattened = [d for g in order for d in long[g]]
    return tuple(order) if flattened == sorted(flattened) and order[-1] != 0 else None


def _as_matrices(side: Side) -> Side:
    """Of rank 3, and read through its transposes if possible."""
    groups: Groups = side.batch, side.free, side.contracting
    views = [(side.operand, groups)]
    while views[-1][0].op is Op.TRANSPOSE:
        x, (batch, free, contracting) = views[-1]
        moved = x.attrs_as(Dims).dimensions
        batch, free, contracting = (tuple(moved[d] for d in group) for group in (batch, free, contracting))
        views.append((x.operands[0], (batch, free, contracting)))
    sizes = [math.prod(side.operand.shape.dims[d] for d in group) for group in groups]
    for x, its_groups in reversed(views):
        if order := _arrangement(x.shape.dims, its_groups):
            break
    else:
        x, order = build.transpose(side.operand, [d for group in groups for d in group]), (0, 1, 2)
    return Side(build.reshape(x, [sizes[g] for g in order]), (order.index(0),), (order.index(2),), side.precision)


def _call(product: _LibraryProduct, dot: Instruction, last: Instruction) -> Instruction:
    """`dot` is the product's, with its operands as they now are."""
    lhs, rhs = map(_as_matrices, sides(dot))

    def body(a: Instruction, b: Instruction) -> Instruction:
        result = dot_of(replace(lhs, operand=a), replace(rhs, operand=b), dot)
        if product.alpha != 1:
            result = build.elementwise(Op.MULTIPLY, result, build.full(product.alpha, result.shape))
        return build.transpose(result, product.arrangement or ())

    operands = [lhs.operand, rhs.operand]
    fused = build.computation(f"{dot.name}.gemm", [x.shape for x in operands], body)
    call = marked(build.fusion(operands, fused, Fusion("kCustom")), CUBLAS)
    return build.inherit(build.reshape(call, last.shape.dims), last)


def call_cublas(module: Module, options: Options) -> Module:
    if not (options.cublas and options.libraries):
        return module
    return map_computations(module, lambda computation: with_gemms(computation, options), runs_launches)


def can_split_off_gemm(fusion: Instruction) -> bool:
    is_plain = not is_marked(fusion, CUBLAS) and not fusion.attrs_as(Fusion).output_to_operand_aliasing
    return is_plain and [suits_cublas(node) for node in contractions(fusion)] == [True]


def call_tuned_cublas(module: Module, options: Options) -> Module:
    def split(node: Instruction) -> Instruction | None:
        """The library call, between kernels for whatever was fused before and after the dot."""
        if node.op is not Op.FUSION or recorded_choice(node, options) != LIBRARY or not can_split_off_gemm(node):
            return None
        parts = fuse(Module(node.name, with_gemms(node.calls[0], options)), options).entry
        return instantiate(parts, node.operands)[parts.root]

    if not (options.tuned and options.libraries):
        return module
    return map_computations(module, lambda computation: rebuild(computation, split), runs_launches)


TUNED_CUBLAS = Pass("tuned-cublas", call_tuned_cublas, "Hands a dot to cuBLASLt where the tuning record says so.")
CALL_CUBLAS = Pass("cublas", call_cublas, "With --cublas, hands dots to cuBLASLt with their transposes and factors.")
