"""Elements as the untyped words that loads, stores and shuffles move."""

from collections.abc import Sequence
from functools import reduce

from hlocc.codegen.builder import Builder, Lane, Value, llvm_type
from hlocc.codegen.scalar.convert import pack, unpack
from hlocc.codegen.scalar.pairs import lane_of, pair_type
from hlocc.ir.dtypes import DType

WORD_TYPES = {1: DType.U16, 2: DType.U16, 4: DType.U32}  # By bytes. PTX has no 8-bit registers.


def word_layout(size: int) -> tuple[DType, int]:
    """The type and the number of the words that hold so many bytes."""
    return WORD_TYPES[min(size, 4)], max(size // 4, 1)


def to_words(values: Sequence[Value]) -> list[Value]:
    builder, dtype = values[0].builder, values[0].dtype
    if dtype.is_complex:
        return to_words([part for value in values for part in unpack(value)])
    if dtype.bytes == 8:
        return [half for value in values for half in _elements(value, DType.U32, 2)]
    word, count = word_layout(dtype.bytes * len(values))
    share = len(values) // count
    groups = [values[i * share : (i + 1) * share] for i in range(count)]
    if dtype.bytes > 1:
        return [_vector(builder, group, word) for group in groups]
    return [reduce(Value.__or__, (x.cast("zext", word) << 8 * i for i, x in enumerate(group))) for group in groups]


def from_words(words: Sequence[Value], dtype: DType, count: int) -> list[Value]:
    if dtype.is_complex:
        parts = from_words(words, dtype.real, 2 * count)
        return [pack(real, imaginary) for real, imaginary in zip(parts[::2], parts[1::2])]
    if dtype.bytes == 8:
        return [_vector(words[0].builder, pair, dtype) for pair in zip(words[::2], words[1::2])]
    share = count // len(words)
    if share == 2 and dtype in (DType.F16, DType.BF16):
        like = words[0].builder.constant(0.0, dtype)
        pairs = [like.builder.define(f"bitcast {word} to {pair_type(like)}") for word in words]
        return [lane_of(pair, position, like) for pair in pairs for position in (0, 1)]
    if dtype.bytes > 1:
        return [value for word in words for value in _elements(word, dtype, share)]
    shifted = [word >> 8 * i for word in words for i in range(share)]
    return [(x & 0xFF).ne(0) if dtype is DType.PRED else x.cast("trunc", dtype) for x in shifted]


def _vector(builder: Builder, values: Sequence[Value], dtype: DType) -> Value:
    """The values side by side, as one of a wider type."""
    if len(values) == 1:
        return values[0].bitcast(dtype)
    kind, vector = f"<{len(values)} x {llvm_type(values[0].dtype)}>", "poison"
    if (first := values[0].lane) and [value.lane for value in values] == [Lane(first.pair, 0), Lane(first.pair, 1)]:
        vector = first.pair
    else:
        for i, value in enumerate(values):
            vector = builder.define(f"insertelement {kind} {vector}, {value}, i32 {i}")
    return builder.emit(f"bitcast {kind} {vector} to {llvm_type(dtype)}", dtype)


def _elements(value: Value, dtype: DType, count: int) -> list[Value]:
    if count == 1:
        return [value.bitcast(dtype)]
    kind = f"<{count} x {llvm_type(dtype)}>"
    vector = value.builder.define(f"bitcast {value} to {kind}")
    return [value.builder.emit(f"extractelement {kind} {vector}, i32 {i}", dtype) for i in range(count)]


def operand_list(start: int, count: int, *, braces: bool = False) -> str:
    """Operands of inline PTX. One alone has no braces unless they are asked for."""
    names = ", ".join(f"${i}" for i in range(start, start + count))
    return names if count == 1 and not braces else f"{{{names}}}"
