"""An instruction's form (its opcode and the kinds of its operands), and what semantics use to read and write them.

The semantics of a family are a Python function of an `Op`. It is traced once for each form. A modifier or an operand
that it did not ask for is an error, so nothing in the PTX is silently ignored.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, TypeVar

from hlocc.sim import access
from hlocc.sim.native.control import leave, leave_if, propagate, when
from hlocc.sim.native.records import Array, load, store
from hlocc.sim.native.values import BOOL, S32, U32, U64, Type, Value, select, trailing_zeros
from hlocc.sim.ptx import Malformed
from hlocc.sim.state import ALL_LANES, Options, Space, Status, Step, Touch, Warp, lanes_of, mask_of, window_base
from hlocc.support.frozen import frozen
from hlocc.target import WARP_SIZE

T = TypeVar("T")
Semantics = Callable[["Op"], None]
Service = Callable[..., None]  # A method of `Requests`, called for each lane.


class Kind(Enum):
    REGISTER = auto()
    SPECIAL = auto()  # A register that cannot be written.
    LITERAL = auto()
    SINK = auto()
    LABEL = auto()
    GROUP = auto()
    ADDRESS = auto()  # Its parts are the base and any tensor coordinates.


class Shape(NamedTuple):
    """What a handler must know of an operand. Which register it is, the step's words say."""

    kind: Kind
    bits: int = 0
    negated: bool = False
    parts: tuple[Shape, ...] = ()
    value: int | None = None  # Of a literal, in the families that are compiled for their literals.


@dataclass(slots=True)
class Facts:
    """What tracing found out about a form."""

    widths: dict[int, int] = field(default_factory=dict)  # The bits read or written through each word.
    stores: list[tuple[Space, int]] = field(default_factory=list)  # The spaces that it writes, with the size.
    service: Service | None = None
    service_values: int = 0


@frozen
class Family:
    semantics: Semantics
    keeps_literals: bool
    capability: int


FAMILIES: dict[str, Family] = {}


def family(*names: str, literals: bool = False, since: int = 0) -> Callable[[Semantics], Semantics]:
    """Register the semantics of the opcodes that start with one of `names`, on targets from `since` on."""

    def register(semantics: Semantics) -> Semantics:
        FAMILIES.update(dict.fromkeys(names, Family(semantics, literals, since)))
        return semantics

    return register


class Operand:
    """One operand, for all lanes. Each leaf has one word in the step; address offsets follow all of those."""

    def __init__(self, op: Op, shape: Shape) -> None:
        self.op, self.shape = op, shape
        self.word = op.take_word() if shape.kind not in (Kind.GROUP, Kind.ADDRESS) else -1
        self._parts = [Operand(op, part) for part in shape.parts]

    def parts(self, *counts: int) -> list[Operand]:
        """The members of a vector or of `a|b`. A lone operand is a group of one."""
        parts = self._parts if self.shape.kind is Kind.GROUP else [self]
        if len(parts) not in counts:
            raise Malformed(f"an operand has {len(parts)} elements where it needs {' or '.join(map(str, counts))}")
        return parts

    def coordinates(self, rank: int) -> list[Operand]:
        if self.shape.kind is not Kind.ADDRESS or len(self._parts) != rank + 1:
            raise Malformed(f"expected an address in brackets{f' with {rank} coordinates' if rank else ''}")
        return self._parts[1:]

    def address(self, space: Space, rank: int = 0) -> Value:
        """The generic address that this stands for in `space`."""
        self.coordinates(rank)
        base = self._parts[0]
        offset = S32(self.op.words[self.op.offset_word(self)])
        if base.shape.bits == 32:
            return U64(base.read(U32) + U32(offset)) + window_base(space)
        return base.read(U64) + (U64(offset) + window_base(space))

    def literal(self, *allowed: int) -> int:
        value = self.shape.value
        if value is None or (allowed and value not in allowed):
            raise Malformed(f"an operand must be {' or '.join(map(str, allowed)) or 'an integer literal'}")
        return value

    def lanes(self, bits: int, writing: bool = False) -> Array:
        """Where the operand is kept. A register may be wider than the type, and those of up to 32 bits take 32."""
        kind, own_bits = self.shape.kind, self.shape.bits or bits
        if kind not in ((Kind.REGISTER, Kind.SINK) if writing else (Kind.REGISTER, Kind.SPECIAL, Kind.LITERAL)):
            raise Malformed(f"a {kind.name.lower()} cannot be a {'destination' if writing else 'source'} here")
        if own_bits < bits or (own_bits == 1) != (bits == 1) or (self.shape.negated and (writing or bits != 1)):
            raise Malformed(f"{_describe(own_bits)} is used where {_describe(bits)} is needed")
        self.op.facts.widths[self.word] = bits
        element = U64 if own_bits == 64 else U32
        return Array(element.times(WARP_SIZE), self.op.registers + U64(self.op.words[self.word]))

    def read(self, kind: Type) -> Value:
        home = self.lanes(kind.bits)
        if kind == BOOL:
            return lanes_of(home[0] ^ (ALL_LANES if self.shape.negated else 0))
        return kind.unsigned(home.read()).view(kind)

    def uniform(self, kind: Type) -> Value:
        """The value in the first active lane, of an operand that all must agree on."""
        lane = trailing_zeros(self.op.mask)
        return self.read(BOOL)[lane] if kind == BOOL else kind(self.lanes(kind.bits)[lane])

    def write(self, value: Value) -> None:
        """Set the active lanes. A signed value is sign-extended into a wider register."""
        home = self.lanes(value.type.bits, writing=True)
        value = value.type.times(WARP_SIZE)(value)
        if value.type.bits == 1:
            self.op.write_predicate(home.address, value)
            return
        new = home.type(value.view(value.type.unsigned) if value.type.kind == "float" else value)
        with when(self.op.mask == ALL_LANES):
            home.write(new)
        with when(self.op.mask != ALL_LANES):
            home.write(select(lanes_of(self.op.mask), new, home.read()))


def _describe(bits: int) -> str:
    return "a predicate" if bits == 1 else f"a {bits}-bit operand"


class Op:
    """An instruction while its handler is traced."""

    def __init__(
        self, name: str, modifiers: list[str], shapes: tuple[Shape, ...], options: Options, facts: Facts,
        warp: Warp, step: Step, mask: Value,
    ) -> None:  # fmt: skip
        self.name, self.modifiers, self.options, self.facts = name, modifiers, options, facts
        self.warp, self.step, self.mask = warp, step, mask
        self.block, self.registers, self.words = warp.block, warp.registers, Array(U32, step.operands)
        self._leaves = 0
        self._operands = [Operand(self, shape) for shape in shapes]
        self._asked = 0

    def take_word(self) -> int:
        self._leaves += 1
        return self._leaves - 1

    def offset_word(self, address: Operand) -> int:
        return self._leaves + [x for x in self._operands if x.shape.kind is Kind.ADDRESS].index(address)

    def __len__(self) -> int:
        return len(self._operands)

    def __getitem__(self, index: int) -> Operand:
        if index >= len(self):
            raise Malformed(f"it needs more than {len(self)} operands")
        self._asked = max(self._asked, index + 1)
        return self._operands[index]

    def sources(self, kind: Type, count: int) -> list[Value]:
        return [self[n + 1].read(kind) for n in range(count)]

    def option(self, *names: str) -> str | None:
        """Take the first modifier that is among `names`."""
        found = next((modifier for modifier in self.modifiers if modifier in names), None)
        if found:
            self.modifiers.remove(found)
        return found

    def flag(self, name: str) -> bool:
        return self.option(name) is not None

    def require(self, *names: str) -> str:
        if found := self.option(*names):
            return found
        raise Malformed(f"it needs {'one of ' * (len(names) > 1)}{' '.join(f'.{name}' for name in names)}")

    def choose(self, table: Mapping[str, T]) -> T:
        return table[self.require(*table)]

    def check_all_used(self) -> None:
        if self.modifiers:
            raise Malformed(f"the modifier .{self.modifiers[0]} is not supported here")
        if self._asked < len(self):
            raise Malformed(f"it takes {self._asked} operands, not {len(self)}")

    def write_predicate(self, address: Value, value: Value) -> None:
        store(address, (mask_of(value) & self.mask) | (load(U32, address) & ~self.mask))

    def converge(self, members: Value | int = ALL_LANES) -> None:
        """Go on only when all the members that have not exited are here."""
        leave_if((self.warp.alive & ~self.warp.active & members) != 0, Status.PARK)

    def locate(self, addresses: Value, spaces: Space, width: int, touch: Touch, mask: Value | None = None) -> Array:
        """Check an access of `width` bytes in each lane. Returns the host addresses."""
        if touch.writes:
            self.facts.stores.append((spaces, width))
        self.block.addresses.write(addresses)
        lanes = self.mask if mask is None else mask
        propagate(access.locate(self.warp, self.step, lanes, width, spaces, touch, self.options))
        return self.block.hosts

    def observe(self, lane: Value, width: int, touch: Touch, unchanged: Value | int = 0) -> None:
        if self.options.sanitize:
            access.observe_lane(self.warp, self.step, lane, width, touch, unchanged)

    def request(self, service: Service, *values: Value) -> None:
        """Have Python carry out the instruction, given these values for each lane."""
        self.facts.service, self.facts.service_values = service, len(values)
        for index, value in enumerate(values):
            self.block.request.part(index * WARP_SIZE, WARP_SIZE).write(value)
        leave(Status.REQUEST)
