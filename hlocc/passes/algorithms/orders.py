"""Orders without ties. An entry is an element's keys and its position, which decides where the keys do not."""

from collections.abc import Hashable, Sequence
from typing import Protocol

from hlocc.ir import attrs, build
from hlocc.ir.dtypes import DType, integer_type
from hlocc.ir.graph import Computation, Instruction, post_order
from hlocc.ir.ops import Op
from hlocc.ir.queries import operation_key
from hlocc.ir.term import Term
from hlocc.passes.legalise.mapping import map_elements
from hlocc.support.frozen import frozen

Entry = Sequence[Term]  # Scalars, or arrays of them.


class Order(Protocol):
    """Positions from the line's length up are padding, and come last whatever their keys."""

    def entry(self, keys: Sequence[Term], position: Term) -> Entry: ...

    def position(self, entry: Entry) -> Term: ...

    def last(self, like: Entry) -> Entry:
        """A scalar entry that precedes no other."""

    def precedes(self, a: Entry, b: Entry) -> Term: ...


@frozen
class PairedOrder:
    """For any comparator: an entry is several arrays."""

    comparator: Computation
    length: int

    def entry(self, keys: Sequence[Term], position: Term) -> Entry:
        return [*keys, position]

    def position(self, entry: Entry) -> Term:
        return entry[-1]

    def last(self, like: Entry) -> Entry:
        return [*(key.lift(0) for key in like[:-1]), like[-1].lift(2**31 - 1)]

    def precedes(self, a: Entry, b: Entry) -> Term:
        is_earlier, is_padding = a[-1] < b[-1], a[-1].apply(Op.MAXIMUM, b[-1]) >= self.length
        later_first = [z.node for x, y in zip(a[:-1], b[:-1]) for z in (y.where(is_earlier, x), x.where(is_earlier, y))]
        (overtakes,) = map_elements(self.comparator, later_first)
        return is_earlier ^ (Term(overtakes) & ~is_padding)


@frozen
class Key:
    """The number by which a comparator orders its sides, where that is all it does."""

    function: Computation
    descending: bool

    @property
    def bits(self) -> int:
        return max(self.function.root.shape.dtype.bits, 8)

    def rank(self, arrays: Sequence[Term], bits: int) -> Term:
        """Unsigned integers of that width, which rise in the comparator's order."""
        (key,) = map_elements(self.function, [x.node for x in arrays])
        rank = _rank(Term(key), bits).view(integer_type(bits, signed=False))
        return ~rank if self.descending else rank


@frozen
class PackedOrder:
    """For a key of up to 32 bits: an entry is one integer, with the key on top."""

    key: Key
    length: int

    @property
    def half(self) -> int:
        """Bits in each of the two parts."""
        return 16 if self.key.bits <= 16 and self.length <= 1 << 15 else 32

    def entry(self, keys: Sequence[Term], position: Term) -> Entry:
        half, whole = (integer_type(bits, signed=False) for bits in (self.half, 2 * self.half))
        rank = self.key.rank(keys, self.half).where(position < self.length, 2**self.half - 1)
        return [rank.to(whole) << self.half | position.to(half).to(whole)]

    def position(self, entry: Entry) -> Term:
        return entry[0].to(integer_type(self.half, signed=False)).to(DType.S32)

    def last(self, like: Entry) -> Entry:
        return [like[0].lift(4**self.half - 1)]

    def precedes(self, a: Entry, b: Entry) -> Term:
        return a[0] < b[0]


def _rank(x: Term, bits: int) -> Term:
    """A signed integer whose bits, read as unsigned, are in the same order as the numbers."""
    signed, top = integer_type(bits, signed=True), -1 << bits - 1
    if x.dtype.is_float:
        pattern = x.view(integer_type(x.dtype.bits, signed=True)).to(signed)
        return pattern ^ (pattern >> bits - 1 | top)
    return x.to(signed) ^ top if x.dtype.is_signed else x.to(signed)


def order_of(comparator: Computation, length: int) -> Order:
    key = key_of(comparator)
    return PackedOrder(key, length) if key and key.bits <= 32 else PairedOrder(comparator, length)


def key_of(comparator: Computation) -> Key | None:
    root = comparator.root
    match root.attrs:
        case attrs.Comparison("LT" | "GT" as direction, is_total) if _are_mirrored(*root.operands):
            dtype = root.operands[0].shape.dtype
            if dtype is DType.PRED or dtype.is_integer or (is_total and dtype.is_float and dtype.bits >= 16):
                return Key(build.extracted("key", comparator.parameters[::2], root.operands[0]), direction == "GT")
    return None


def _are_mirrored(left: Instruction, right: Instruction) -> bool:
    """Whether they are the same function, of a comparator's even and of its odd parameters."""
    forms: dict[Hashable, int] = {}

    def form_of(root: Instruction, side: int) -> int:
        form: dict[Instruction, int] = {}
        for node in post_order([root], lambda node: node.operands):
            key: Hashable = operation_key(node), *(form[operand] for operand in node.operands)
            if isinstance(node.attrs, attrs.Parameter):
                key = node.attrs.number // 2 if node.attrs.number % 2 == side else (node, side)
            form[node] = forms.setdefault(key, len(forms))
        return form[root]

    return form_of(left, 0) == form_of(right, 1)
