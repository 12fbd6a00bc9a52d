"""Whether the tensor memory accelerator (TMA) can fetch an operand's tile, and through which view of an input."""

from collections.abc import Collection
from dataclasses import replace

from hlocc.index.digits import register_digit
from hlocc.index.expr import ZERO, Atom, Digit, Expr, Index, Within
from hlocc.ir.graph import Instruction
from hlocc.kernel.layouts import TileLayout
from hlocc.kernel.steps import Box, View
from hlocc.support.frozen import frozen
from hlocc.tiling.products.operands import Element, sources_of
from hlocc.tiling.region import Region

ALIGNMENT = 16  # In bytes: of a view's start, of its strides, and of where a box starts in a row.
MAX_RANK = 5
MAX_BOX_SIDE = 256
MAX_COORDINATE = 2**31 - 1


@frozen
class _Dimension:
    stride: int
    coordinate: Expr
    limit: int | None  # Where a guard ends it.


def find_boxes(
    region: Region, layout: TileLayout, element: Element, sections: int = 1, assumed: Collection[Within] = ()
) -> tuple[Box, ...]:
    """A box for each equal section of the tile's side, or none at all. The assumed guards hold wherever it is used."""
    side = layout.side // sections
    rows, columns = (side, layout.depth) if layout.k_major else (layout.depth, side)
    if columns % layout.panel_width or rows % 8 or rows > MAX_BOX_SIDE:
        return ()
    row, column = register_digit("box_row", rows), register_digit("box_column", layout.panel_width)
    panel = register_digit("panel", columns // layout.panel_width).expr * layout.panel_width

    def place(section: int, row: Expr, column: Expr) -> tuple[Expr, Expr]:
        i, k = (row, column) if layout.k_major else (column, row)
        return i + section * side, k

    boxes = []
    for section in range(sections):
        value = element(*place(section, row.expr, panel + column.expr))
        sources = sources_of(region, value) if value.node.shape.dtype is layout.dtype else None
        if not sources or len(sources) > 1:
            return ()
        guards = [guard for guard in sources[0].guards if guard not in assumed]
        if not (found := view_of(sources[0].node, sources[0].offset, guards, row, column)):
            return ()
        boxes.append(Box(*found, layout.slot(*place(section, ZERO, panel))))
    return tuple(boxes)


def view_of(
    node: Instruction, offset: Expr, guards: Collection[Within], row: Digit, column: Digit
) -> tuple[View, Index] | None:
    """The view of an array, and the corner, of which the offset is a box as the row and the column run."""
    width = node.shape.dtype.bytes
    dimensions = _dimensions(offset, {row, column})
    # Every guard must be the end of a dimension, so that zeros come exactly where one fails.
    ends = {atom for atom, _ in offset.terms if isinstance(atom, Within)}
    if ends != {*guards, *offset.guards} or not 2 <= len(dimensions) <= MAX_RANK:
        return None
    dims, box, corner = [], [], []
    for dimension in dimensions:
        coordinate = dimension.coordinate
        along = next((digit for digit in (column, row) if (digit, 1) in coordinate.terms), None)
        dims.append(min(dimension.limit or MAX_COORDINATE, coordinate.hi + 1))
        box.append(along)
        corner.append(coordinate - along.expr if along else coordinate)
    if box[0] is not column or [digit for digit in box if digit] != [column, row]:
        return None
    if any({row, column} & x.digits or max(-x.lo, x.hi + MAX_BOX_SIDE) > MAX_COORDINATE for x in corner):
        return None
    strides = tuple(dimension.stride for dimension in dimensions)
    steps = (offset.constant, *strides[1:], corner[0].constant, *(scale for _, scale in corner[0].terms))
    if strides[0] != 1 or any(step * width % ALIGNMENT for step in steps):
        return None
    last = offset.constant + sum((size - 1) * stride for size, stride in zip(dims, strides))
    if offset.constant < 0 or min(dims) < 1 or last >= node.shape.size:
        return None
    sides = tuple(digit.size if digit else 1 for digit in box)
    return View(node, offset.constant, tuple(dims), strides, sides), tuple(corner)


def _dimensions(offset: Expr, spanning: set[Atom]) -> list[_Dimension]:
    """Each guarded term of an offset is a dimension. Other terms join the one below them if they can."""
    dimensions: list[_Dimension] = []
    for atom, scale in sorted(offset.terms, key=lambda term: (abs(term[1]), term[0] not in spanning, -term[0].order)):
        below = dimensions[-1] if dimensions else None
        if isinstance(atom, Within):
            dimensions.append(_Dimension(scale, atom.value, atom.size))
        elif below and below.limit is None and scale % below.stride == 0 and scale > 0 and atom not in spanning:
            dimensions[-1] = replace(below, coordinate=below.coordinate + atom.expr * (scale // below.stride))
        else:
            dimensions.append(_Dimension(scale, atom.expr, None))
    return dimensions if all(dimension.stride > 0 for dimension in dimensions) else []
