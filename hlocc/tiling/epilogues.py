"""Which outputs can be written from a product's tiles, and where each element of a tile goes."""

from collections.abc import Iterable, Sequence

from hlocc.index.digits import hardware_digits
from hlocc.index.expr import Expr, Index, Level, Within, step_of
from hlocc.index.folds import Matmul
from hlocc.index.moves import reshaped
from hlocc.ir.attrs import Dims, Slice
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Kind, Op
from hlocc.support.frozen import frozen
from hlocc.tiling.cost import instructions_of
from hlocc.tiling.region import Piece, Region
from hlocc.tiling.schedule import Write

FEW_STREAMS = 3  # Arrays of the outputs' size, the product's sections among them.
LITTLE_WORK = 16  # Instructions for each element.


@frozen
class Epilogue:
    """The product's columns may be in equal sections that meet in the outputs, as the gates of an LSTM do.

    A block then computes the same columns of every section.
    """

    region: Region
    matmul: Matmul  # Turned so that its columns run along the outputs' memory.
    sections: int
    pieces: tuple[Piece, ...]

    @property
    def width(self) -> int:
        return self.matmul.n // self.sections

    @property
    def waits_for_loads(self) -> bool:
        """Whether it has few loads and little arithmetic for each element, and so little to do during a load."""
        behind = set(self.region.behind(piece.node for piece in self.pieces))
        own = behind.difference(self.region.behind([self.matmul.node]))
        whole = [x for x in own if x.shape.size >= self.pieces[0].size]
        streams = self.sections + sum(x not in self.region for x in whole)
        return streams <= FEW_STREAMS and (streams > self.sections or sum(map(instructions_of, whole)) <= LITTLE_WORK)

    def writes(self, batch: Expr, row: Expr, column: Expr, guards: Iterable[Within] = ()) -> list[Write]:
        at = follow(self.region, self.matmul.node, self.matmul.result_index(batch, row, column))
        return [piece.write(at[piece.node], guards) for piece in self.pieces]


def find_epilogue(region: Region, node: Instruction, pieces: Sequence[Piece]) -> Epilogue | None:
    matmul = Matmul.of(node)
    for sections in (1, 2, 4):
        if matmul.n % sections:
            break
        batch, row, column = hardware_digits(Level.BLOCK, batch=matmul.batch, row=matmul.m, column=matmul.n // sections)
        at = follow(region, node, matmul.result_index(batch.expr, row.expr, column.expr))
        taken = tuple(piece for piece in pieces if piece.node in at and piece.size * sections == node.shape.size)
        if taken:
            offset = taken[0].write(at[taken[0].node]).offset
            rows_are_minor = step_of(offset, row) == 1
            return Epilogue(
                region, matmul.transposed() if rows_are_minor and sections == 1 else matmul, sections, taken
            )
    return None


def follow(region: Region, start: Instruction, index: Index) -> dict[Instruction, Index]:
    """An index in each node that the start reaches through one-to-one operations. Distinct indices stay distinct."""
    at = {start: index}
    for node in region.nodes[region.position[start] + 1 :]:
        source = next((operand for operand in node.operands if operand in at), None)
        if source is None:
            continue
        match node.op, node.attrs:
            case op, _ if op.kind is Kind.ELEMENTWISE:
                at[node] = at[source]
            case Op.RESHAPE, _:
                at[node] = reshaped(at[source], source.shape.dims, node.shape.dims)
            case Op.TRANSPOSE, Dims(order):
                at[node] = tuple(at[source][d] for d in order)
            case Op.SLICE, Slice() if all(i.hi < size for i, size in zip(at[source], node.shape.dims)):
                at[node] = at[source]  # The same place in another section.
    return at
