"""What the shape rules share: their table, and checks that say what was needed and what was found."""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

from hlocc.diagnostics import CompileError, Span
from hlocc.ir.attrs import Ints, WindowDim
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.ops import OpTable
from hlocc.ir.shapes import Shape

Rules = OpTable[Callable[[Instruction], Shape]]
Finding = Instruction | Computation | str


def fail(node: Instruction, needed: str, *found: Finding) -> NoReturn:
    message = f"'{node.op}' needs {needed}"
    if found:
        message += ", but " + " and ".join(map(_describe, found))
    culprits = [finding for finding in found if finding in node.operands and isinstance(finding, Instruction)]
    raise CompileError(_span_of_use(node, culprits[-1]) if culprits else node.span, message)


def need(condition: bool, node: Instruction, needed: str, *found: Finding) -> None:
    if not condition:
        fail(node, needed, *found)


def _describe(finding: Finding) -> str:
    if isinstance(finding, Instruction):
        return f"'{finding.name}' is {finding.shape.without_layout()}"
    if isinstance(finding, Computation):
        return f"'{finding.name}' is {_signature([p.shape for p in finding.parameters], finding.root.shape)}"
    return finding


def _signature(parameters: Iterable[Shape], result: Shape) -> str:
    return f"{Shape.tuple_of(parameters).without_layout()} -> {result.without_layout()}"


def _span_of_use(node: Instruction, operand: Instruction) -> Span | None:
    """Where the instruction's line names the operand; failing that, the instruction."""
    if node.span is None:
        return None
    use = re.compile(rf"[^\n]*?[(,\s](%?{re.escape(operand.name)})\s*[,)]")
    found = use.match(node.span.source.text, node.span.offset)
    return Span(node.span.source, found.start(1), len(found[1])) if found else node.span


def braces(numbers: Iterable[int]) -> str:
    return "{" + ",".join(map(str, numbers)) + "}"


def similar(a: DType, b: DType) -> bool:
    """Equal but for floating-point precision, which XLA lets most operations mix."""
    return a is b or (a.is_float and b.is_float)


def widest(dtypes: Iterable[DType]) -> DType:
    return max(dtypes, key=lambda dtype: dtype.bits)


def fits_loosely(a: Shape, b: Shape) -> bool:
    """Compatible but for floating-point precision."""
    if not similar(a.dtype, b.dtype) or a.dims != b.dims or len(a.elements) != len(b.elements):
        return False
    return all(map(fits_loosely, a.elements, b.elements))


def one_or_tuple(shapes: Sequence[Shape]) -> Shape:
    return shapes[0] if len(shapes) == 1 else Shape.tuple_of(shapes)


def arrays(node: Instruction, at_least: int = 0) -> tuple[Instruction, ...]:
    """The operands, which must be arrays."""
    if len(node.operands) < at_least:
        fail(node, f"at least {at_least} operand{'s' * (at_least > 1)}", f"it has {len(node.operands)}")
    for operand in node.operands:
        need(operand.shape.is_array, node, "arrays", operand)
    return node.operands


def declared_array(node: Instruction) -> Shape:
    need(node.shape.is_array, node, "an array as its result", node)
    return node.shape


def need_same_dims(node: Instruction, operands: Sequence[Instruction]) -> None:
    for operand in operands[1:]:
        need(operand.shape.dims == operands[0].shape.dims, node, "equal dimensions", operands[0], operand)


def common_type(node: Instruction, operands: Sequence[Instruction]) -> DType:
    dtype = operands[0].shape.dtype
    for operand in operands[1:]:
        if operand.shape.dtype is not dtype:
            need(similar(operand.shape.dtype, dtype), node, "equal element types", operands[0], operand)
            dtype = widest([dtype, operand.shape.dtype])
    return dtype


def need_dimensions(node: Instruction, key: str, dimensions: Ints, rank: int) -> None:
    """The numbers must be distinct dimensions of an array of that rank."""
    if len(set(dimensions)) != len(dimensions) or not all(0 <= d < rank for d in dimensions):
        fail(node, f"{key} to be distinct dimensions of a rank-{rank} array", f"they are {braces(dimensions)}")


def one_dimension(node: Instruction, dimensions: Ints, rank: int) -> int:
    if len(dimensions) != 1 or not 0 <= dimensions[0] < rank:
        fail(node, f"one dimension of a rank-{rank} array", f"dimensions={braces(dimensions)}")
    return dimensions[0]


def need_one_for_each_dimension(node: Instruction, what: str, count: int, operand: Instruction) -> None:
    if count != operand.shape.rank:
        fail(node, f"one {what} for each dimension", f"it has {count}", operand)


def need_signature(
    node: Instruction,
    callee: Computation,
    parameters: Sequence[Shape],
    result: Shape,
    fits: Callable[[Shape, Shape], bool] = Shape.compatible,
) -> None:
    found = [parameter.shape for parameter in callee.parameters]
    if len(found) != len(parameters) or not all(map(fits, [*found, callee.root.shape], [*parameters, result])):
        fail(node, f"a computation {_signature(parameters, result)}", callee)


def need_combiner(node: Instruction, callee: Computation, dtypes: Sequence[DType]) -> list[DType]:
    """The computation must make one set of scalars from two. Gives the types in which it does so."""
    scalars = [Shape(dtype) for dtype in dtypes]
    result = Shape.tuple_of(scalars) if callee.root.shape.is_tuple else one_or_tuple(scalars)
    need_signature(node, callee, scalars * 2, result, fits_loosely)
    return [leaf.dtype for leaf in callee.root.shape.arrays()]


def windowed_dims(node: Instruction, dims: Sequence[int], window: Sequence[WindowDim]) -> Ints:
    """How many places the window takes along each dimension."""
    if len(window) != len(dims):
        fail(node, f"a window of rank {len(dims)}", f"it has rank {len(window)}")
    places = []
    for size, w in zip(dims, window):
        positive = min(w.size, w.stride, w.base_dilation, w.window_dilation) > 0
        need(positive, node, "a window whose sizes, strides and dilations are positive")
        padded = _dilated(size, w.base_dilation) + w.pad_low + w.pad_high
        places.append(max(0, (padded - _dilated(w.size, w.window_dilation)) // w.stride + 1))
    return tuple(places)


def _dilated(size: int, dilation: int) -> int:
    return (size - 1) * dilation + 1 if size else 0
