"""Atomic updates of global or shared memory, for the operations that `tiling.scatters.has_atomic` accepts."""

from collections.abc import Sequence
from typing import NamedTuple

from hlocc.codegen.builder import Value
from hlocc.codegen.indices import Condition
from hlocc.codegen.memory import Address, predicated
from hlocc.codegen.scalar.convert import unpack
from hlocc.codegen.scalar.elementwise import apply
from hlocc.codegen.words import operand_list, to_words
from hlocc.ir.dtypes import DType, integer_type
from hlocc.ir.ops import Op
from hlocc.tiling.scatters import ATOMICS, EXTREMES, atomic_bytes

SCOPES = {"global": "gpu", "shared": "cta"}


class Atomic(NamedTuple):
    condition: Value
    address: Address
    values: Sequence[Value]  # Neighbours in memory, aligned as a whole. Only sums of floats have several.


def emit_atomics(op: Op, space: str, atomics: Sequence[Atomic]) -> None:
    if not atomics:
        return
    dtype = atomics[0].values[0].dtype
    if op in EXTREMES and (dtype.is_float or dtype.bits == 16):
        # All look before any writes, so that the loads overlap. Most then find that they would change nothing.
        for atomic, seen in [(atomic, _look(space, atomic)) for atomic in atomics]:
            (_extreme_by_swapping if dtype.bits == 16 else _extreme_of_bits)(op, space, atomic, seen)
        return
    for condition, address, values in atomics:
        if dtype.is_integer:
            kind = str(dtype) if op in EXTREMES else f"{'u' if op is Op.ADD else 'b'}{dtype.bits}"
            _reduce(condition, f"{space}.{ATOMICS[op]}.{kind}", address, values)
        else:
            _add_floats(condition, space, address, values)


def count_off(condition: Condition, address: Address, amount: Value) -> Value:
    """Add to a counter in shared memory, and give what it held. That is arbitrary where the condition fails."""
    text = f"atom.shared.add.u32 $0, {address.text(2)}, $1;"
    return predicated(condition, text, [DType.S32], amount, address.register, tied=1)[0]


def _reduce(condition: Value, form: str, address: Address, words: Sequence[Value]) -> None:
    text = f"red.{form} {address.text(0)}, {operand_list(1, len(words))};"
    predicated(condition, text, [], address.register, *words)


def _add_floats(condition: Value, space: str, address: Address, values: Sequence[Value]) -> None:
    parts = [part for value in values for part in (unpack(value) if value.dtype.is_complex else [value])]
    dtype = parts[0].dtype
    width = min(atomic_bytes(Op.ADD, dtype, condition.builder.options.target) // dtype.bytes, len(parts))
    for first in range(0, len(parts), width):
        words, kind = parts[first : first + width], str(dtype)
        if dtype.bits == 16 and width > 1:
            words, kind = to_words(words), f"{dtype}x2"
        form = f"{space}.add{'.noftz' * (dtype.bits == 16)}{f'.v{len(words)}' * (len(words) > 1)}.{kind}"
        _reduce(condition, form, Address(address.register, address.immediate + first * dtype.bytes), words)


def _bits(value: Value) -> Value:
    return value.bitcast(integer_type(value.dtype.bits, signed=True))


def _look(space: str, atomic: Atomic) -> Value:
    """What is there now. It is the update itself where the condition fails."""
    condition, address, (value,) = atomic
    text = f"ld.relaxed.{SCOPES[space]}.{space}.b{value.dtype.bits} $0, {address.text(2)};"
    (bits,) = predicated(condition, text, [_bits(value).dtype], _bits(value), address.register, tied=1)
    return bits.bitcast(value.dtype)


def _would_change(op: Op, seen: Value, value: Value) -> Value:
    """Nothing replaces a NaN, so one of either sign that was there from the start stays."""
    differs = _bits(apply(op, seen, value)).ne(_bits(seen))
    return differs & seen.eq(seen) if seen.dtype.is_float else differs


def _extreme_of_bits(op: Op, space: str, atomic: Atomic, seen: Value) -> None:
    """Positive floats are ordered as signed integers are, and negative ones as unsigned integers in reverse.

    That puts -0 below +0. A NaN is written as the pattern that wins in both orders.
    """
    condition, address, (value,) = atomic
    width, opposite = value.dtype.bits, Op.MINIMUM if op is Op.MAXIMUM else Op.MAXIMUM
    bits = value.eq(value).select(_bits(value), 2 ** (width - 1) - 1 if op is Op.MAXIMUM else -1)
    condition &= _would_change(op, seen, value)
    _reduce(condition & (bits >= 0), f"{space}.{ATOMICS[op]}.s{width}", address, [bits])
    _reduce(condition & (bits < 0), f"{space}.{ATOMICS[opposite]}.u{width}", address, [bits])


def _extreme_by_swapping(op: Op, space: str, atomic: Atomic, seen: Value) -> None:
    condition, address, (value,) = atomic
    builder = value.builder
    current, going = builder.variable(seen), builder.variable(condition & _would_change(op, seen, value))
    with builder.repeat_while(going):
        expected = current.value
        wanted = apply(op, expected, value)
        if value.dtype.is_float:  # One NaN for all, so that the order does not show.
            wanted = wanted.eq(wanted).select(wanted, float("nan"))
        text = f"atom.{space}.cas.b16 $0, {address.text(1)}, $2, $3;"
        (found,) = builder.asm(text, [DType.S16], address.register, _bits(expected), _bits(wanted), ordered=True)
        current.value = found.bitcast(value.dtype)
        going.value = found.ne(_bits(expected)) & _would_change(op, current.value, value)
