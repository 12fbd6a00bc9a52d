"""Reinterpreting memory: `bitcast` by its layouts, and `bitcast-convert` between widths."""

from functools import reduce
from operator import or_

from hlocc.ir import build
from hlocc.ir.dimensions import inverse
from hlocc.ir.dtypes import DType, integer_type
from hlocc.ir.graph import Instruction
from hlocc.ir.inference.elementwise import stored_bits
from hlocc.ir.ops import Op
from hlocc.ir.term import Term, stack
from hlocc.passes.legalise.driver import Expansions, expanding

expansions = Expansions()


@expansions.of(Op.BITCAST)
def bitcast(node: Instruction) -> Instruction:
    """Transpose to the operand's order in memory, reshape, and transpose from the result's order."""
    (operand,), old, new = node.operands, node.operands[0].shape, node.shape
    memory = Term(operand).transpose(reversed(old.minor_to_major))
    if old.size * stored_bits(old.dtype) != new.size * stored_bits(new.dtype):  # Narrow types, one to a byte.
        memory = _to_bits(memory).to(DType.U8) if old.dtype.bits < 8 else memory
        memory = _reinterpret(memory.reshape([memory.node.shape.size]), new.dtype if new.dtype.bits >= 8 else DType.U8)
        memory = _from_bits(memory.to(_unsigned(new.dtype)), new.dtype) if new.dtype.bits < 8 else memory
    elif old.dtype is not new.dtype:
        memory = _reinterpret(memory.reshape([old.size]), new.dtype)
    order = new.minor_to_major[::-1]
    result = memory.reshape(new.dims[d] for d in order).transpose(inverse(order))
    return Instruction(Op.COPY, (result.node,), shape=new)  # The next bitcast may read this layout.


@expansions.of(Op.BITCAST_CONVERT)
def bitcast_convert(node: Instruction) -> Instruction | None:
    x, dtype = Term(node.operands[0]), node.shape.dtype
    if _is_plain(x.dtype, dtype):
        return None
    rows = x if x.rank > node.shape.rank else x.reshape((*x.dims, 1))
    return Instruction(Op.COPY, (_reinterpret(rows, dtype).reshape(node.shape.dims).node,), shape=node.shape)


def _is_plain(old: DType, new: DType) -> bool:
    return old.bits == new.bits and all(dtype.is_integer or dtype.is_float for dtype in (old, new))


def _reinterpret(x: Term, dtype: DType) -> Term:
    """As NumPy's `view`: the last dimension grows or shrinks, and the low bits come first."""
    if x.dtype is dtype or _is_plain(x.dtype, dtype):
        return x.view(dtype)
    bits, word = _to_bits(x), _unsigned(dtype)
    *outer, length = bits.dims
    if bits.dtype.bits > word.bits:
        count = bits.dtype.bits // word.bits
        copies = bits.to(_at_least_a_byte(bits.dtype)).repeat(bits.rank, count)
        shifts = Term.iota(copies.dims, bits.rank, copies.dtype) * word.bits
        bits = (copies >> shifts).to(word).reshape((*outer, length * count))
    elif bits.dtype.bits < word.bits:
        count = word.bits // bits.dtype.bits
        groups = bits.to(_at_least_a_byte(word)).reshape((*outer, length // count, count))
        bits = reduce(or_, (groups.at(bits.rank, i) << i * bits.dtype.bits for i in range(count))).to(word)
    return _from_bits(bits, dtype)


def _unsigned(dtype: DType) -> DType:
    return integer_type(stored_bits(dtype.real), signed=False)


def _at_least_a_byte(word: DType) -> DType:
    return word if word.bits >= 8 else DType.U8


def _to_bits(x: Term) -> Term:
    if x.dtype.is_complex:
        x = stack([x.apply(Op.REAL), x.apply(Op.IMAG)], x.rank).reshape((*x.dims[:-1], 2 * x.dims[-1]))
    return x.to(DType.U8) if x.dtype is DType.PRED else x.view(_unsigned(x.dtype))


def _from_bits(bits: Term, dtype: DType) -> Term:
    if not dtype.is_complex:
        return bits.to(dtype) if dtype is DType.PRED else bits.view(dtype)
    parts = bits.view(dtype.real).reshape((*bits.dims[:-1], bits.dims[-1] // 2, 2))
    return Term(build.elementwise(Op.COMPLEX, parts.at(bits.rank, 0).node, parts.at(bits.rank, 1).node))


RESOLVE_BITCASTS = expanding(
    "resolve-bitcasts", expansions, "Turns reinterpretations of memory into transposes, reshapes and shifts."
)
