"""A syntax tree to a module: names are resolved, and instructions put together."""

import re
from dataclasses import dataclass, field

from hlocc.diagnostics import CompileError, Source, suggestion
from hlocc.ir.attrs import Parameter
from hlocc.ir.graph import Computation, Extras, Instruction, Module, post_order
from hlocc.ir.inference import infer
from hlocc.ir.limits import MAX_CALL_DEPTH, MAX_NESTING
from hlocc.ir.ops import OPS, Kind, Op
from hlocc.ir.shapes import TOKEN, Shape
from hlocc.ir.text.scanner import quoted
from hlocc.ir.text.values import ALIASES, INT
from hlocc.syntax.decoder import Decoder
from hlocc.syntax.legacy import modernise
from hlocc.syntax.spellings import SPELLINGS, Spelling
from hlocc.syntax.tree import Attribute, Block, File, Reference, Statement, Text

_HEADER_FIELDS = {
    "input_output_alias": ("aliases", ALIASES),
    "replica_count": ("replica_count", INT),
    "num_partitions": ("num_partitions", INT),
}
# The others may leave out their shape, which their operands and attributes settle.
_NEED_A_SHAPE = frozenset(
    {op for op in Op if op.kind in (Kind.SOURCE, Kind.ASYNC, Kind.EFFECT, Kind.COLLECTIVE)}
    | {Op.BITCAST, Op.BITCAST_CONVERT, Op.BROADCAST, Op.CONVERT, Op.CUSTOM_CALL, Op.DYNAMIC_RESHAPE, Op.RESHAPE}
    | {Op.RNG, Op.RNG_BIT_GENERATOR, Op.STOCHASTIC_CONVERT}
)
_NAME_IN_LIST = re.compile(r"[^\s,{}%]+")
_SUGGESTED_NAMES = 1000  # Looking through more would delay the message.


def build_module(file: File, source: Source) -> Module:
    return _Builder(source, file).module()


@dataclass(slots=True)
class _Scope:
    """A computation that is being built."""

    block: Block
    named: dict[str, Instruction] = field(default_factory=dict)
    instructions: dict[Instruction, None] = field(default_factory=dict)

    def add_with_helpers(self, node: Instruction) -> None:
        """Add the node, after whatever was made up for it."""

        def unseen(user: Instruction) -> list[Instruction]:
            return [other for other in user.operands + user.after if other not in self.instructions]

        self.instructions.update(dict.fromkeys(post_order([node], unseen)))

    def parameters(self) -> tuple[Instruction, ...]:
        def number(node: Instruction) -> int:
            return node.attrs_as(Parameter).number

        parameters = sorted((node for node in self.instructions if node.op is Op.PARAMETER), key=number)
        for expected, node in enumerate(parameters):
            if 0 <= number(node) < expected:
                raise CompileError(node.span, f"parameter number {number(node)} is used twice")
            if number(node) != expected:
                raise CompileError(node.span, f"this is parameter {number(node)}, but there is no parameter {expected}")
        return tuple(parameters)


class _Builder(Decoder):
    def __init__(self, source: Source, file: File) -> None:
        super().__init__(source)
        self.file = file
        self.computations: dict[str, Computation] = {}
        self.call_depths: dict[Computation, int] = {}

    def module(self) -> Module:
        header, tables, definitions = self.file
        for name, _, body, written in definitions:
            if name.text in self.computations:
                raise self.error(name, f"there is already a computation named '{name.text}'")
            self.computations[name.text] = self.computation(name, body, 0, self.extras(self.by_key(written)))
        marked = [definition.name for definition in definitions if definition.is_entry]
        if len(marked) > 1:
            raise self.error(marked[1], f"a module has one ENTRY, and '{marked[0].text}' is that already")
        entry = self.computations[(marked[0] if marked else definitions[-1].name).text]
        if header is None:
            return Module(entry.name, entry, tables=tables)

        attributes = self.by_key(header.attributes)
        signature = attributes.pop("entry_computation_layout", None)  # The printer derives it afresh.
        if signature and not marked:
            self.check_complete(self.text_of(signature), entry)
        fields = {
            name: self.value(attributes.pop(key), codec)
            for key, (name, codec) in _HEADER_FIELDS.items()
            if key in attributes
        }
        return Module(header.name.text, entry, extras=self.extras(attributes), tables=tables, **fields)

    def check_complete(self, signature: Text, last: Computation) -> None:
        """With no ENTRY the last computation is the entry, unless the text was cut off before the real one."""
        parameters = self.shape(signature.part(1, signature.text.find("->")))
        if not parameters.compatible(Shape.tuple_of(node.shape for node in last.parameters)):
            end = Text(" ", len(self.source.text.rstrip()))
            raise self.error(end, "unexpected end of input: the ENTRY computation that the header describes never came")

    def computation(self, name: Text, block: Block, depth: int, extras: Extras = ()) -> Computation:
        scope = _Scope(block)
        roots = [statement.name for statement in block if statement.is_root]
        if len(roots) > 1:
            raise self.error(roots[1], f"a computation has one ROOT, and '{roots[0].text}' is that already")
        for statement in block:
            if statement.name.text in scope.named:
                first = next(other.name for other in block if other.name.text == statement.name.text)
                raise self.error(statement.name, f"'{first.text}' is already defined, on line {self.span(first).line}")
            scope.named[statement.name.text] = self.instruction(statement, scope, depth)
        root = scope.named[(roots[0] if roots else block[-1].name).text]
        computation = Computation(name.text, scope.parameters(), root, tuple(scope.instructions), extras)
        if self.call_depth(computation) > MAX_CALL_DEPTH:
            raise self.error(name, f"calls of computations nest deeper than the limit of {MAX_CALL_DEPTH}")
        return computation

    def call_depth(self, computation: Computation) -> int:
        if computation not in self.call_depths:
            callees = [callee for node in computation.instructions for callee in node.calls]
            self.call_depths[computation] = 1 + max(map(self.call_depth, callees), default=0)
        return self.call_depths[computation]

    def instruction(self, statement: Statement, scope: _Scope, depth: int) -> Instruction:
        """`depth` counts the instructions that this one is written inside."""
        opcode = statement.operation.opcode
        if depth > MAX_NESTING:
            raise self.error(statement.name, f"instructions nest deeper than the limit of {MAX_NESTING}")
        spelling = SPELLINGS.get(opcode.text)
        if spelling is None:
            raise self.error(opcode, f"unknown opcode {quoted(opcode.text)}{suggestion(opcode.text.lower(), OPS)}")
        written = self.as_written(statement, spelling, scope, depth)
        if statement.shape is None:
            written = self.with_inferred_shape(written, opcode)
        node = modernise(written)
        self.check_arity(node, opcode)
        if spelling.expand:
            node = spelling.expand(node)
        if node is written:
            scope.instructions[node] = None
        else:
            scope.add_with_helpers(node)
        return node

    def as_written(self, statement: Statement, spelling: Spelling, scope: _Scope, depth: int) -> Instruction:
        name, _, written_shape, (opcode, arguments, value), written_attributes = statement
        op = spelling.op
        if written_shape is None and (op in _NEED_A_SHAPE or spelling.expand):
            raise self.error(opcode, f"'{opcode.text}' needs the shape of its result before it")
        shape = self.shape(written_shape) if written_shape else TOKEN
        operands = tuple([self.operand(argument, scope, depth) for argument in arguments])
        attributes = self.by_key(written_attributes, op)
        for key, text in spelling.implied:
            attributes[key] = Attribute(Text(key, opcode.offset), Text(text, opcode.offset))
        after: tuple[Instruction, ...] = ()
        if predecessors := attributes.pop("control-predecessors", None):
            after = tuple(self.defined(other, scope) for other in self.names(predecessors))
        calls = self.callees(spelling, opcode, attributes, depth) if op.value.calls else ()
        record = self.leaf(op, value, shape) if value else self.record(op, opcode, attributes)
        extras, span = self.extras(attributes), self.span(name)
        return Instruction(
            op, operands, record, shape=shape, calls=calls, name=name.text, span=span, extras=extras, after=after
        )

    def with_inferred_shape(self, node: Instruction, opcode: Text) -> Instruction:
        self.check_arity(node, opcode)
        # A dot or a convolution may have a result of any type; unwritten, it is that of the wider operand.
        widest = max((operand.shape for operand in node.operands), key=lambda shape: shape.dtype.bits, default=TOKEN)
        return node.replace(shape=infer(node.replace(shape=widest)))

    def check_arity(self, node: Instruction, opcode: Text) -> None:
        arity = node.op.arity
        if arity is not None and arity != len(node.operands):
            wanted = f"{arity} operand{'' if arity == 1 else 's'}"
            raise self.error(opcode, f"'{opcode.text}' takes {wanted}, but has {len(node.operands)}")

    def operand(self, argument: Reference | Statement, scope: _Scope, depth: int) -> Instruction:
        if isinstance(argument, Statement):
            return self.instruction(argument, scope, depth + 1)
        node = self.defined(argument.name, scope)
        if argument.shape:
            shape = self.shape(argument.shape)
            if shape is not node.shape and not shape.compatible(node.shape):
                raise self.error(argument.shape, f"'{argument.name.text}' is {node.shape}, not {shape}")
        return node

    def defined(self, name: Text, scope: _Scope) -> Instruction:
        if node := scope.named.get(name.text):
            return node
        raise self.undefined(name, "instruction", [statement.name for statement in scope.block])

    def callee(self, name: Text) -> Computation:
        if computation := self.computations.get(name.text):
            return computation
        raise self.undefined(name, "computation", [definition.name for definition in self.file.definitions])

    def undefined(self, name: Text, kind: str, definitions: list[Text]) -> CompileError:
        definition = next((other for other in definitions if other.text == name.text), None)
        if definition is None:
            earlier = [other.text for other in definitions if other.offset < name.offset][-_SUGGESTED_NAMES:]
            return self.error(
                name, f"there is no {kind} named {quoted(name.text)} here{suggestion(name.text, earlier)}"
            )
        if definition.offset < name.offset:
            return self.error(name, f"the {kind} '{name.text}' uses itself, which is a cycle")
        return self.error(
            name,
            f"the {kind} '{name.text}' is used before its definition on line {self.span(definition).line}; "
            "each must come before its users, so there can be no cycle",
        )

    def names(self, attribute: Attribute) -> list[Text]:
        value = self.text_of(attribute)
        return [value.part(*match.span()) for match in _NAME_IN_LIST.finditer(value.text)]

    def callees(
        self, spelling: Spelling, opcode: Text, attributes: dict[str, Attribute], depth: int
    ) -> tuple[Computation, ...]:
        keys = spelling.op.value.calls
        if spelling.op is Op.CONDITIONAL and keys[0] not in attributes:
            keys = ("true_computation", "false_computation")
        found: list[Computation] = []
        for key in keys:
            attribute = attributes.pop(key, None)
            if attribute is None:
                if not spelling.callee_optional:
                    raise self.missing(opcode, key, attributes)
            elif isinstance(attribute.value, list):
                found.append(self.computation(attribute.key, attribute.value, depth + 1))
            else:
                names = self.names(attribute)
                if len(names) != 1 and not key.endswith("_computations"):
                    raise self.error(attribute.value, f"'{key}' needs the name of one computation")
                if not names and not spelling.callee_optional:
                    raise self.error(attribute.value, f"'{key}' needs at least one computation")
                found += map(self.callee, names)
        return tuple(found)
