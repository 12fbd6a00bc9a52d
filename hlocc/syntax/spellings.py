"""What each written opcode stands for: itself, an old name of another, or a shorthand for several instructions."""

from collections.abc import Callable

from hlocc.diagnostics import CompileError
from hlocc.ir import attrs
from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.ops import OPS, Kind, Op
from hlocc.ir.text.values import INTS
from hlocc.support.frozen import frozen
from hlocc.syntax.legacy import helper

_OLD_COMPARISONS = {
    "equal-to": "EQ",
    "not-equal-to": "NE",
    "less-than": "LT",
    "less-than-or-equal-to": "LE",
    "greater-than": "GT",
    "greater-than-or-equal-to": "GE",
}
# Written on `foo-start`, the first belong to the start, and the second to both it and the `foo` inside.
_START_KEYS = ("async_execution_thread", "sharding")
_SHARED_KEYS = ("backend_config", "frontend_attributes", "metadata")


@frozen
class Spelling:
    op: Op  # It is read with this opcode's operands and attributes.
    expand: Callable[[Instruction], Instruction] | None = None
    implied: tuple[tuple[str, str], ...] = ()  # Attributes.
    callee_optional: bool = False


def _async_start(node: Instruction) -> Instruction:
    """`foo-start` is an `async-start` of a computation that holds only `foo`."""
    if len(node.shape.elements) < 2:
        raise CompileError(node.span, f"'{node.op}-start' needs the shape ((operands), result, ...)")
    parameters = [helper(node, Op.PARAMETER, [], x.shape, attrs.Parameter(i)) for i, x in enumerate(node.operands)]
    inner = node.replace(
        operands=tuple(parameters),
        shape=node.shape.elements[1],
        name=f"{node.name}.wrapped",
        extras=tuple(pair for pair in node.extras if pair[0] not in _START_KEYS),
        after=(),
    )
    return node.replace(
        op=Op.ASYNC_START,
        attrs=attrs.NO_ATTRS,
        calls=(Computation.of("async_wrapped", parameters, inner),),
        extras=tuple(pair for pair in node.extras if pair[0] in _START_KEYS + _SHARED_KEYS),
    )


def _shuffle(node: Instruction) -> Instruction:
    """Its one mode rotates: along each dimension, the element at the shift comes first."""
    (value,), dimensions = node.operands, node.attrs_as(attrs.Dims).dimensions
    dims = value.shape.dims
    try:
        shifts = dict(zip(dimensions, INTS.read(node.extra("shifts") or ""), strict=True))
    except ValueError:
        shifts = {}
    if node.extra("mode") != "rotate" or len(shifts.keys() & range(len(dims))) != len(dimensions):
        raise CompileError(
            node.span, "'shuffle' needs mode=rotate, distinct dimensions of its operand, and a shift each"
        )

    def part(whole: Instruction, dimension: int, kept: range) -> Instruction:
        ranges = tuple(kept if d == dimension else range(size) for d, size in enumerate(dims))
        return helper(node, Op.SLICE, [whole], whole.shape.with_dims(map(len, ranges)), attrs.Slice(ranges))

    for d, shift in shifts.items():
        first = shift % max(dims[d], 1)
        parts = [part(value, d, range(first, dims[d])), part(value, d, range(first))]
        value = helper(node, Op.CONCATENATE, parts, value.shape, attrs.Dims((d,)))
    extras = tuple(pair for pair in node.extras if pair[0] not in ("mode", "shifts"))
    return node.replace(op=Op.COPY, operands=(value,), attrs=attrs.NO_ATTRS, extras=extras)


def _collective_reduce(node: Instruction) -> Instruction:
    """Only the root's result is defined, so all may have it, and who the root is does not matter."""
    operands = node.operands[:-1] if node.extra("has_dynamic_root") == "true" else node.operands
    return node.replace(operands=operands, extras=tuple(pair for pair in node.extras if pair[0] != "has_dynamic_root"))


_WRAPPABLE = [op for op in Op if op.kind not in (Kind.SOURCE, Kind.ASYNC, Kind.EFFECT)]

SPELLINGS = (
    {f"{op}-start": Spelling(op, _async_start, callee_optional=op is Op.CUSTOM_CALL) for op in _WRAPPABLE}
    | {f"{op}-update": Spelling(Op.ASYNC_UPDATE) for op in _WRAPPABLE}
    | {f"{op}-done": Spelling(Op.ASYNC_DONE) for op in _WRAPPABLE}
    | {spelling: Spelling(op, callee_optional=op in (Op.CUSTOM_CALL, Op.SORT)) for spelling, op in OPS.items()}
    | {old: Spelling(Op.COMPARE, implied=(("direction", new),)) for old, new in _OLD_COMPARISONS.items()}
    | {
        "collective-reduce": Spelling(Op.ALL_REDUCE, _collective_reduce),
        "collective-reduce-start": Spelling(Op.ALL_REDUCE, lambda node: _async_start(_collective_reduce(node))),
        "collective-reduce-done": Spelling(Op.ASYNC_DONE),
        "cross-replica-sum": Spelling(Op.ALL_REDUCE, callee_optional=True),
        "dot-general": Spelling(Op.DOT),
        "generate-token": Spelling(Op.AFTER_ALL),
        "shuffle": Spelling(Op.REVERSE, _shuffle),
        "tuple-select": Spelling(Op.SELECT),
    }
)
