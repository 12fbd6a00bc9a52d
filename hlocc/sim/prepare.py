"""From the text of a kernel to its table of steps. Names become offsets and addresses, and calls are inlined."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlocc.sim import ptx
from hlocc.sim.forms import FAMILIES, Facts, Kind, Shape
from hlocc.sim.handlers import family_name, handler
from hlocc.sim.kernel import Kernel, aligned, parameter_offsets
from hlocc.sim.native.records import address_of
from hlocc.sim.ptx import Malformed
from hlocc.sim.state import (
    ALL_LANES,
    FIRST_FREE_SLOT,
    POISON,
    SHARED_START,
    SINK_SLOT,
    SLOT_BYTES,
    SPECIAL_REGISTERS,
    WINDOWS,
    Options,
    Space,
    Step,
)
from hlocc.support.frozen import frozen
from hlocc.target import WARP_SIZE, Target

MAX_STEPS = 1 << 20
MAX_SLOTS = 1 << 21  # For registers and literals.
MAX_CALLS = 1 << 12
MAX_NESTING = 100  # Of braces and calls together.
WIDEST_ACCESS = 16
DYNAMIC_SHARED = -1  # Stands for its address until the size of the static part is known.


@dataclass(slots=True, eq=False)
class _Label:
    pc: int = 0


class _Symbol(NamedTuple):
    address: int
    offset: int = 0


class _Leaf(NamedTuple):
    """What a name or a literal stands for."""

    shape: Shape
    word: int | _Label | _Symbol | ptx.Literal


_LITERAL, _LABEL = Shape(Kind.LITERAL), Shape(Kind.LABEL)
_PREDEFINED = {name: _Leaf(Shape(Kind.SPECIAL, 32), n * SLOT_BYTES) for n, name in enumerate(SPECIAL_REGISTERS)}
_PREDEFINED["_"] = _Leaf(Shape(Kind.SINK), SINK_SLOT)
_NUMBERED = re.compile(r"(.*?)(0|[1-9]\d{0,8})")


@dataclass(slots=True)
class _Names:
    outer: _Names | None
    known: dict[str, _Leaf] = field(default_factory=dict)
    tables: dict[str, list[str]] = field(default_factory=dict)
    ranges: dict[str, ptx.Declaration] = field(default_factory=dict)  # `%r<9>` gets its slots as they are used.


@frozen
class _Frame:
    callers: tuple[str, ...]
    end: _Label | None  # Where `ret` goes. In the kernel itself it exits.


def prepare(
    module: ptx.Module, function: ptx.Function, target: Target, addresses: Mapping[str, int], options: Options
) -> Kernel:
    """`addresses` says where the module's global and constant variables are."""
    return _Builder(module, function, target, addresses, options).build()


class _Builder:
    def __init__(
        self, module: ptx.Module, function: ptx.Function, target: Target, addresses: Mapping[str, int], options: Options
    ) -> None:
        self.module, self.function, self.target = module, function, target
        self.addresses, self.options = addresses, options
        self.top = _Names(None, dict(_PREDEFINED))
        self.register_bytes, self.local_bytes, self.calls = FIRST_FREE_SLOT, 0, 0
        self.shared_end, self.dynamic_alignment = SHARED_START, 1
        self.literals: dict[tuple[int | _Symbol, int], int] = {}
        self.words: list[int | _Label] = []
        self.steps: list[tuple[int, ...]] = []
        self.offsets: list[int] = []
        self.facts: list[Facts] = []
        self.families: set[str] = set()
        self.always = self._literal_slot(1, 1)

    def build(self) -> Kernel:
        function, names = self.function, _Names(self.top)
        for parameter, offset in zip(function.parameters, parameter_offsets(function)):
            names.known[parameter.name] = _Leaf(_LITERAL, _Symbol(offset))
        self._scope(self.module.body(function), names, _Frame((function.name,), None), 0)
        self._emit(ptx.Instruction(function.offset, None, "exit", ()), names)

        self.shared_end = aligned(self.shared_end, self.dynamic_alignment)
        words = np.array([word.pc if isinstance(word, _Label) else word for word in self.words], np.uint32)
        steps = np.array(self.steps, Step.dtype)
        steps["operands"] += address_of(words)
        stores = {store for facts in self.facts for store in facts.stores}
        narrowest = {
            space: min((width for spaces, width in stores if space in spaces), default=WIDEST_ACCESS)
            for space in (Space.GLOBAL, Space.SHARED)
        }
        return Kernel(
            self.module, function, steps, words, self.offsets, self.facts, self._initial_registers(),
            self.shared_end - SHARED_START, aligned(self.local_bytes, WIDEST_ACCESS),
            frozenset(self.top.known.keys() & self.addresses.keys()), frozenset(self.families), narrowest,
        )  # fmt: skip

    def _initial_registers(self) -> NDArray[np.uint8]:
        registers = np.full(self.register_bytes, POISON, np.uint8)
        for (value, bits), slot in self.literals.items():
            if isinstance(value, _Symbol):
                value = (self.shared_end if value.address == DYNAMIC_SHARED else value.address) + value.offset
            size = 8 if bits == 64 else 4
            pattern = (ALL_LANES if value else 0) if bits == 1 else value % (1 << bits)
            registers[slot : slot + size * WARP_SIZE].view(f"u{size}")[:] = pattern
        return registers

    def _scope(self, scope: ptx.Scope, outer: _Names, frame: _Frame, depth: int) -> None:
        if depth > MAX_NESTING:
            raise self.module.error(scope.offset, f"braces and calls nest more than {MAX_NESTING} deep")
        labels = {item: _Label() for item in scope.items if isinstance(item, str)}
        names = _Names(outer, {name: _Leaf(_LABEL, label) for name, label in labels.items()}, scope.tables)
        for item in scope.items:
            if isinstance(item, ptx.Instruction):
                try:
                    self._instruction(item, names, frame, depth)
                except Malformed as problem:
                    raise self.module.error(item.offset, f"'{item.opcode}': {problem}", len(item.opcode)) from None
            elif isinstance(item, str):
                labels[item].pc = len(self.steps)
            elif isinstance(item, ptx.Scope):
                self._scope(item, names, frame, depth + 1)
            elif item.count is not None and item.space == "reg":
                names.ranges[item.name] = item
            else:
                names.known[item.name] = self._allocate(item)

    def _instruction(self, instruction: ptx.Instruction, names: _Names, frame: _Frame, depth: int) -> None:
        if instruction.opcode in ("call", "call.uni"):
            self._inline(instruction, names, frame, depth)
        elif instruction.opcode in ("brx.idx", "brx.idx.uni"):
            self._jump_by_table(instruction, names)
        elif instruction.opcode in ("ret", "ret.uni") and frame.end:
            self._jump(instruction.offset, instruction.guard, frame.end, names)
        else:
            self._emit(instruction, names)

    def _jump(self, offset: int, guard: ptx.Name | None, label: _Label, names: _Names) -> None:
        jump = ptx.Instruction(offset, guard, "bra", (ptx.Name(""),))
        self._emit(jump, _Names(names, {"": _Leaf(_LABEL, label)}))

    def _skip_unless_guard(self, instruction: ptx.Instruction, names: _Names) -> _Label:
        """For an instruction that becomes several steps. The caller places the label after them."""
        end = _Label()
        if guard := instruction.guard:
            self._jump(instruction.offset, ptx.Name(guard.text, not guard.negated), end, names)
        return end

    def _jump_by_table(self, branch: ptx.Instruction, outer: _Names) -> None:
        """It becomes a chain of comparisons that ends in a trap."""
        match branch.operands:
            case (index, ptx.Name(table)) if table in outer.tables:
                end, chosen = self._skip_unless_guard(branch, outer), ptx.Name("")
            case _:
                raise Malformed("it needs an index and a .branchtargets list of the same scope")
        names = _Names(outer, {chosen.text: _Leaf(Shape(Kind.REGISTER, 1), self._slot(1))})
        for number, label in enumerate(outer.tables[table]):
            self._emit(ptx.Instruction(branch.offset, None, "setp.eq.u32", (chosen, index, ptx.Literal(number))), names)
            self._emit(ptx.Instruction(branch.offset, chosen, "bra", (ptx.Name(label),)), names)
        self._emit(ptx.Instruction(branch.offset, None, "trap", ()), names)
        end.pc = len(self.steps)

    def _inline(self, call: ptx.Instruction, names: _Names, frame: _Frame, depth: int) -> None:
        """The callee's parameters become other names for the caller's `.param` variables."""
        named = [operand for operand in call.operands if isinstance(operand, ptx.Name)]
        callee = self.module.functions.get(named[0].text) if len(named) == 1 else None
        if callee is None or callee.is_kernel:
            raise Malformed("only a function that this module defines can be called")
        if callee.name in frame.callers:
            raise Malformed("the simulator does not run recursive calls")
        given = [part for operand in call.operands if isinstance(operand, ptx.Group) for part in operand.parts]
        leaves = [self._leaf(part, names, False) for part in given]
        formal = callee.results + callee.parameters
        if len(leaves) != len(formal) or not all(isinstance(leaf.word, _Symbol) for leaf in leaves):
            raise Malformed(f"'{callee.name}' needs {len(formal)} .param variables for its results and arguments")
        self.calls += 1
        if self.calls > MAX_CALLS:
            raise Malformed(f"the kernel makes more than {MAX_CALLS} calls once they are inlined")
        end = self._skip_unless_guard(call, names)
        inner = _Names(self.top, {parameter.name: leaf for parameter, leaf in zip(formal, leaves)})
        self._scope(self.module.body(callee), inner, _Frame((*frame.callers, callee.name), end), depth + 1)
        end.pc = len(self.steps)

    def _emit(self, instruction: ptx.Instruction, names: _Names) -> None:
        name = family_name(instruction.opcode)
        family = FAMILIES[name]
        if self.target.capability < family.capability or (name.startswith("wgmma") and self.module.target != "sm_90a"):
            raise Malformed(f"the target {self.module.target} does not have this instruction")
        if len(self.steps) >= MAX_STEPS:
            raise Malformed(f"the kernel has more than {MAX_STEPS} instructions once its calls are inlined")
        leaves: list[_Leaf] = []
        shapes = tuple([self._shape(x, names, family.keeps_literals, leaves) for x in instruction.operands])
        code = handler(instruction.opcode, shapes, self.options)

        first_word = len(self.words)
        for index, (_, word) in enumerate(leaves):
            if isinstance(word, ptx.Literal | _Symbol):
                bits = code.facts.widths.get(index, 64)
                word = self._literal_slot(word if isinstance(word, _Symbol) else word.encoded(bits), bits)
            self.words.append(word)
        self.words += [x.offset % (1 << 32) for x in instruction.operands if isinstance(x, ptx.Address)]

        guard, negation = self._guard(instruction.guard, names)
        is_move = name == "mov" and [shape.kind for shape in shapes] == [Kind.REGISTER] * 2
        watched = 0 if name in ("bra", "wgmma.mma_async") else len(leaves)
        self.steps.append((code.address, 4 * first_word, guard, negation, len(self.steps), 0, watched, is_move))
        self.offsets.append(instruction.offset)
        self.facts.append(code.facts)
        self.families.add(name)

    def _guard(self, guard: ptx.Name | None, names: _Names) -> tuple[int, int]:
        if guard is None:
            return self.always, 0
        shape, slot = self._find(guard.text, names)
        if shape.bits != 1 or not isinstance(slot, int):
            raise Malformed(f"its guard '{guard.text}' is not a predicate")
        return slot, ALL_LANES if guard.negated else 0

    def _shape(self, operand: ptx.Operand, names: _Names, keep_literals: bool, leaves: list[_Leaf]) -> Shape:
        if isinstance(operand, ptx.Name | ptx.Literal):
            leaves.append(self._leaf(operand, names, keep_literals))
            return leaves[-1].shape
        if isinstance(operand, ptx.Group):
            return Shape(Kind.GROUP, parts=tuple([self._shape(x, names, False, leaves) for x in operand.parts]))
        parts = (operand.base, *operand.coordinates)
        return Shape(Kind.ADDRESS, parts=tuple([self._shape(x, names, False, leaves) for x in parts]))

    def _leaf(self, atom: ptx.Name | ptx.Literal, names: _Names, keep_literals: bool) -> _Leaf:
        if isinstance(atom, ptx.Literal):
            return _Leaf(Shape(Kind.LITERAL, value=atom.value) if keep_literals else _LITERAL, atom)
        leaf = self._find(atom.text, names)
        if atom.offset:
            if not isinstance(leaf.word, _Symbol):
                raise Malformed(f"only a variable can have an offset here, and '{atom.text}' is not one")
            return _Leaf(leaf.shape, _Symbol(leaf.word.address, atom.offset))
        return _Leaf(leaf.shape._replace(negated=True), leaf.word) if atom.negated else leaf

    def _find(self, name: str, innermost: _Names) -> _Leaf:
        names: _Names | None = innermost
        while names:
            if leaf := names.known.get(name):
                return leaf
            if names.ranges and (numbered := _NUMBERED.fullmatch(name)):
                declared = names.ranges.get(numbered[1])
                if declared and int(numbered[2]) < (declared.count or 0):
                    return names.known.setdefault(name, self._allocate(declared))
            names = names.outer
        if name not in self.module.variables:
            raise Malformed(f"'{name}' is not declared")
        placed = _Leaf(_LITERAL, _Symbol(self.addresses[name])) if name in self.addresses else None
        return self.top.known.setdefault(name, placed or self._allocate(self.module.variables[name]))

    def _allocate(self, declared: ptx.Declaration) -> _Leaf:
        if declared.space == "reg":
            return _Leaf(Shape(Kind.REGISTER, declared.bits), self._slot(declared.bits))
        if declared.space == "shared" and declared.size == 0:
            self.dynamic_alignment = max(self.dynamic_alignment, declared.alignment)
            address = DYNAMIC_SHARED
        elif declared.space == "shared":
            address = aligned(self.shared_end, declared.alignment)
            self.shared_end = address + declared.size
        elif declared.space in ("local", "param"):
            address = aligned(self.local_bytes, declared.alignment)
            self.local_bytes = address + declared.size
            address += WINDOWS[Space.LOCAL] - WINDOWS[Space.PARAM] if declared.space == "param" else 0
        else:
            raise self.module.error(declared.offset, f"a .{declared.space} variable must be declared outside functions")
        return _Leaf(_LITERAL, _Symbol(address))

    def _slot(self, bits: int) -> int:
        slot = self.register_bytes
        if slot >= MAX_SLOTS * SLOT_BYTES:
            raise self.module.error(self.function.offset, f"the kernel has more than {MAX_SLOTS} registers")
        self.register_bytes += SLOT_BYTES * (2 if bits == 64 else 1)
        return slot

    def _literal_slot(self, value: int | _Symbol, bits: int) -> int:
        """Literals live in registers that nothing writes, so handlers need not tell the two apart."""
        if (value, bits) not in self.literals:
            self.literals[value, bits] = self._slot(bits)
        return self.literals[value, bits]
