"""The instruction graph. It is immutable, and nodes are equal only to themselves."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import field, fields, replace
from functools import cached_property
from itertools import count
from operator import attrgetter
from typing import Any, TypeVar

from hlocc.diagnostics import Span
from hlocc.ir.attrs import NO_ATTRS, Alias, Attrs, CustomCall
from hlocc.ir.ops import Kind, Op, ops_of
from hlocc.ir.shapes import Shape
from hlocc.support.frozen import frozen

A = TypeVar("A", bound=Attrs)
T = TypeVar("T")
Extras = tuple[tuple[str, str], ...]  # Attributes with no typed record, such as metadata: key and text as written.

_ACTING = ops_of(Kind.EFFECT) | {Op.CUSTOM_CALL}


@frozen(eq=False)
class Instruction:
    op: Op
    operands: tuple["Instruction", ...]
    attrs: Attrs = NO_ATTRS
    shape: Shape = field(kw_only=True)
    calls: tuple["Computation", ...] = field(default=(), kw_only=True)
    name: str = field(default="", kw_only=True)  # Need not be unique: the printer sees to that.
    span: Span | None = field(default=None, kw_only=True)
    extras: Extras = field(default=(), kw_only=True)
    after: tuple["Instruction", ...] = field(default=(), kw_only=True)  # Control predecessors.

    def replace(self, **changes: Any) -> "Instruction":
        return Instruction(**{**dict(zip(_FIELDS, _values(self))), **changes})

    def with_inputs(self, operands: tuple["Instruction", ...], after: tuple["Instruction", ...] = ()) -> "Instruction":
        """Every pass makes these by the thousand, and `replace` takes twice as long."""
        return Instruction(
            self.op,
            operands,
            self.attrs,
            shape=self.shape,
            calls=self.calls,
            name=self.name,
            span=self.span,
            extras=self.extras,
            after=after,
        )

    def label_once(self, name: str, span: Span | None, extras: Extras) -> None:
        """The only change that any record allows: a new, nameless instruction gets its labels (`build.inherit`)."""
        assert not self.name
        for label, value in (("name", name), ("span", span), ("extras", extras)):
            object.__setattr__(self, label, value)

    def attrs_as(self, record: type[A]) -> A:
        assert isinstance(self.attrs, record), f"{self} has no {record.__name__}"
        return self.attrs

    def extra(self, key: str) -> str | None:
        return next((text for name, text in self.extras if name == key), None)

    def with_extra(self, key: str, text: str) -> "Instruction":
        return self.replace(extras=(*(pair for pair in self.extras if pair[0] != key), (key, text)))

    def any_operand(self, predicate: Callable[["Instruction"], bool]) -> bool:
        return any(map(predicate, self.operands))

    @property
    def has_effect(self) -> bool:
        """Whether it must run, once and in order, even if nothing uses its result."""
        if self.op in _ACTING and (not isinstance(self.attrs, CustomCall) or self.attrs.custom_call_has_side_effect):
            return True
        return bool(self.calls) and any(callee.effects for callee in self.calls)

    def __repr__(self) -> str:
        return f"{self.name} = {self.shape} {self.op}({', '.join(operand.name for operand in self.operands)})"


_FIELDS = [each.name for each in fields(Instruction)]
_values = attrgetter(*_FIELDS)


@frozen(eq=False, slots=False)
class Computation:
    name: str
    parameters: tuple[Instruction, ...]  # By number.
    root: Instruction
    instructions: tuple[Instruction, ...]  # Operands before users. In a scheduled module, the order of execution.
    extras: Extras = ()

    @staticmethod
    def of(
        name: str, parameters: Sequence[Instruction], root: Instruction, effects: Iterable[Instruction] = ()
    ) -> "Computation":
        """The computation of all that the root and the effects need. Effects keep their order."""
        return Computation(name, tuple(parameters), root, tuple(post_order([*parameters, *effects, root], _inputs)))

    def ending_in(self, root: Instruction, effects: Iterable[Instruction]) -> "Computation":
        """The same name and parameters, with all that another root and other effects need."""
        instructions = tuple(post_order([*self.parameters, *effects, root], _inputs))
        return Computation(self.name, self.parameters, root, instructions, self.extras)

    @cached_property
    def ops(self) -> frozenset[Op]:
        return frozenset([node.op for node in self.instructions])

    @cached_property
    def position(self) -> dict[Instruction, int]:
        return dict(zip(self.instructions, count()))

    @cached_property
    def callers(self) -> list[Instruction]:
        return [node for node in self.instructions if node.calls]

    @cached_property
    def effects(self) -> tuple[Instruction, ...]:
        candidates = self.callers if self.ops.isdisjoint(_ACTING) else self.instructions
        return tuple([node for node in candidates if (node.calls or node.op in _ACTING) and node.has_effect])

    @cached_property
    def users(self) -> dict[Instruction, list[Instruction]]:
        """The distinct users of each instruction, in order."""
        users: dict[Instruction, list[Instruction]] = {node: [] for node in self.instructions}
        for node in self.instructions:
            for operand in node.operands if len(node.operands) < 2 else dict.fromkeys(node.operands):
                users[operand].append(node)
        return users

    @property
    def results(self) -> tuple[Instruction, ...]:
        """The elements of a root tuple, or else the root."""
        return self.root.operands if self.root.op is Op.TUPLE else (self.root,)

    def __repr__(self) -> str:
        return f"<computation {self.name}>"


@frozen(eq=False, slots=False)
class Module:
    name: str
    entry: Computation
    aliases: tuple[Alias, ...] = ()  # `input_output_alias`
    replica_count: int = 1
    num_partitions: int = 1
    extras: Extras = ()  # The rest of the header.
    tables: str = ""  # `FileNames` to `StackFrames`, as written.

    @cached_property
    def computations(self) -> tuple[Computation, ...]:
        """All that the entry reaches, callees before callers."""
        return tuple(post_order([self.entry], lambda c: [callee for node in c.callers for callee in node.calls]))

    def replace(self, **changes: Any) -> "Module":
        return replace(self, **changes)

    def __repr__(self) -> str:
        return f"<module {self.name}>"


def _inputs(node: Instruction) -> tuple[Instruction, ...]:
    return node.operands + node.after


def post_order(roots: Iterable[T], inputs: Callable[[T], Iterable[T]]) -> list[T]:
    """Everything that the roots reach, each after its inputs. It does not recurse: real chains are thousands deep."""
    order: list[T] = []
    seen: set[T] = set()
    path: list[tuple[T, Iterator[T]]] = []  # Each item that waits for its inputs, and what comes after it.
    pending = iter(roots)
    while True:
        for item in pending:
            if item not in seen:
                seen.add(item)
                if needed := inputs(item):
                    path.append((item, pending))
                    pending = iter(needed)
                    break
                order.append(item)
        else:
            if not path:
                return order
            item, pending = path.pop()
            order.append(item)
