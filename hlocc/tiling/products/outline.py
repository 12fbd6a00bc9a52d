"""What a region's products allow, whatever their tiles: the rows that they share, and what becomes of their columns."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from hlocc.hardware.atoms import WIDEST_TILE
from hlocc.index.digits import hardware_digits, loop_digit
from hlocc.index.expr import Expr, Index, Level, digits_of, evaluate, step_of
from hlocc.index.folds import FOLDS, Axis, Matmul, fold_size
from hlocc.index.moves import Access
from hlocc.ir.attrs import Slice
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.support.frozen import frozen
from hlocc.tiling.products.dataflow import Dataflow, Frame, Held
from hlocc.tiling.products.follow import follow, split_by_fold
from hlocc.tiling.products.softmax import Softmax, find_softmax
from hlocc.tiling.region import Piece, Region
from hlocc.tiling.schedule import Refusal
from hlocc.tiling.trace import trace


@frozen
class Output:
    piece: Piece
    anchor: Held  # The product from which its index follows.
    is_tile: bool = True  # Else it has an element for each row and span.
    is_transposed: bool = False  # Whether its memory runs along the rows.


@frozen
class Mixing:
    """Columns that meet in the outputs: `count` runs of `run`, side by side, and the same again until the end.

    The gates of an LSTM are four runs that take all the columns. A rotary embedding has two runs in each head.
    """

    count: int = 1
    run: int = 1
    shrinks: bool = False  # Whether the outputs have an element for each column of one run, rather than of all.

    @property
    def period(self) -> int:
        return self.count * self.run

    def first_column(self, output_column: Expr) -> Expr:
        if not self.shrinks:
            return output_column
        return output_column // self.run * self.period + output_column % self.run


@frozen
class Outline:
    region: Region
    lead: Matmul
    products: tuple[Held, ...]  # In the order of the region.
    levels: Mapping[Instruction, int]  # As `Dataflow` takes them.
    outputs: tuple[Output, ...]
    mixing: Mixing = Mixing()
    span: int | None = None  # As in `Problem`.
    passes: int = 1
    loaded_bytes: int = 0
    softmax: Softmax | None = None

    @property
    def is_local(self) -> bool:
        """Whether the columns that meet are near enough for a tile to take them as they lie."""
        mixing = self.mixing
        return not mixing.shrinks or (mixing.period < self.lead.n and mixing.period <= WIDEST_TILE)

    @property
    def sections(self) -> int:
        return 1 if self.is_local else self.mixing.count

    def with_images_minor(self) -> "Outline":
        """One pixel of many images is a box. A run of pixels, which wraps at the image's edge, is not."""
        if self.lead.node.op is not Op.CONVOLUTION or len(self.products) > 1 or self.span:
            return self
        held = Held(replace(self.lead, images_minor=True), is_lead=True)
        outputs = tuple(replace(output, anchor=held) for output in self.outputs)
        return replace(self, lead=held.matmul, products=(held,), outputs=outputs)


def find_outline(region: Region, products: Sequence[Instruction], pieces: Sequence[Piece]) -> Outline:
    levels: dict[Instruction, int] = {}
    for node in region.behind(piece.node for piece in pieces):
        if node in region and (level := max([levels.get(x, 0) for x in node.operands], default=0) + (node in products)):
            levels[node] = level
    matmul = Matmul.of(products[0])
    batch, row, column = _anywhere(matmul.batch, matmul.m, matmul.n)
    at = follow(region, matmul.node, matmul.result_index(batch, row, column))
    fold = next((x for x in levels if x.op.kind in FOLDS and x.any_operand(levels.__contains__)), None)
    if fold is None:
        return _tiled(region, matmul, products, levels, pieces, at)
    source = next((operand for operand in fold.operands if operand in at), None)
    if source and fold.op in (Op.REDUCE, Op.DOT):
        folded = digits_of(split_by_fold(fold, source, at[source])[1])
        for lead, along in ((matmul, column), (matmul.transposed(), row)):
            if folded == along.digits and lead.n % fold_size(fold) == 0:
                return _folded(region, lead, fold_size(fold), products, levels, pieces)
    raise Refusal(f"'{fold.name}' folds the result of '{matmul.node.name}' across the tiles that compute it")


def _anywhere(batch: int, rows: int, columns: int) -> Index:
    return tuple(digit.expr for digit in hardware_digits(Level.BLOCK, batch=batch, row=rows, column=columns))


def _whole(size: int) -> Axis:
    return Axis((loop_digit("column", size),), size)


def _tiled(
    region: Region,
    matmul: Matmul,
    products: Sequence[Instruction],
    levels: Mapping[Instruction, int],
    pieces: Sequence[Piece],
    reached: Mapping[Instruction, Index],
) -> Outline:
    """Nothing is folded, so blocks share out the columns too."""
    found = _mixing(matmul, reached, levels)
    for mixing in (found, replace(found, shrinks=True)):
        count = mixing.count if mixing.shrinks else 1
        batch, row, column = _anywhere(matmul.batch, matmul.m, matmul.n // count)
        place = batch, row, mixing.first_column(column)
        at = follow(region, matmul.node, matmul.result_index(*place)) if mixing.shrinks else reached
        if taken := [piece for piece in pieces if piece.node in at and piece.size * count == matmul.node.shape.size]:
            break
    else:
        raise Refusal(f"the result of '{matmul.node.name}' is repeated or moved across the tiles that compute it")

    anchors = {matmul: at}
    if len(products) > 1:
        roots = [Access(piece.node, at[piece.node]) for piece in taken]
        others = _companions(region, matmul, products, roots, place, mixing)
        anchors |= {other: follow(region, other.node, other.result_index(*place)) for other in others}
    (row_digit,) = row.digits or [None]
    is_turned = row_digit and mixing.count == 1 and step_of(taken[0].write(at[taken[0].node]).offset, row_digit) == 1
    held = {x: Held(x.transposed() if is_turned else x, is_lead=True) for x in anchors}
    outputs = []
    for piece in pieces:
        anchor = next((x for x in anchors if piece.node in anchors[x]), None)
        if anchor and piece.size == taken[0].size:
            outputs.append(Output(piece, held[anchor]))
    return Outline(region, held[matmul].matmul, tuple(held.values()), levels, tuple(outputs), mixing)


def _mixing(matmul: Matmul, reached: Mapping[Instruction, Index], levels: Mapping[Instruction, int]) -> Mixing:
    """From the first slice that takes an equal share of the columns."""
    (column,) = _anywhere(matmul.batch, matmul.m, matmul.n)[2].digits or [None]
    for node in levels:
        if not (isinstance(node.attrs, Slice) and column and (source := node.operands[0]) in reached):
            continue
        for i, whole, part, taken in zip(reached[source], source.shape.dims, node.shape.dims, node.attrs.slice):
            if part < whole and whole % part == 0 and i.digits == {column}:
                strides = (n for n in range(1, matmul.n // whole + 1) if matmul.n % (n * whole) == 0)
                stride = next((n for n in strides if evaluate(i, ((column, n),)) == 1), None)
                if stride:
                    return Mixing(whole // part, stride * (part if taken.step == 1 else 1))
    return Mixing()


def _companions(
    region: Region,
    lead: Matmul,
    products: Sequence[Instruction],
    roots: Sequence[Access],
    place: Index,
    mixing: Mixing,
) -> Iterator[Matmul]:
    """The other products that the roots need, each turned to lie as the lead does."""
    batch, row, column = place
    reads = trace(region, roots, lambda access: [] if access.node in products else None)
    for node in products[1:]:
        natural, wanted = Matmul.of(node), {access.at for access in reads if access.node is node}
        columns = [column + section * mixing.run for section in range(mixing.count if mixing.shrinks else 1)]
        for matmul in (natural, natural.transposed()) if wanted else ():
            is_alike = (matmul.batch, matmul.m, matmul.n) == (lead.batch, lead.m, lead.n)
            if is_alike and wanted <= {matmul.result_index(batch, row, x) for x in columns}:
                yield matmul
                break
        else:
            if wanted:
                raise Refusal(f"'{lead.node.name}' and '{node.name}' cannot have the same tiles")


def _folded(
    region: Region,
    lead: Matmul,
    span: int,
    products: Sequence[Instruction],
    levels: Mapping[Instruction, int],
    pieces: Sequence[Piece],
) -> Outline:
    """A block has whole spans of some rows."""
    batch, row, group = _anywhere(lead.batch, lead.m, lead.n // span)
    frame = Frame(batch, row, group, Axis((loop_digit("position", span),), span), _whole)
    anchors = [Held(lead, is_lead=True)]
    for node in products:
        if levels[node] > 1:
            anchors.append(_chained(node, lead, span, levels))
    anchors[:0] = [Held(x, is_lead=True) for x in map(Matmul.of, products[1:]) if _lies_as(x, lead, levels)]
    reached = {anchor: follow(region, anchor.matmul.node, anchor.element(frame).at) for anchor in reversed(anchors)}
    outputs, roots = [], []
    for piece in pieces:
        for anchor, at in reached.items():
            if piece.node in at and (output := _output(piece, anchor, at[piece.node], frame, lead, span)):
                outputs.append(output)
                roots.append(Access(piece.node, at[piece.node]))
                break
    if not outputs:
        raise Refusal(f"what follows '{lead.node.name}' does not lie as its tiles do")
    if span > WIDEST_TILE and any(output.is_tile and output.anchor.is_lead for output in outputs):
        raise Refusal(f"'{lead.node.name}' is both kept and folded, and a tile takes at most {WIDEST_TILE} columns")

    dataflow, softmax = Dataflow(region, frame, lead, products, levels, roots), find_softmax(region)
    sizes = [held.size or 0 for held in dataflow.held.values()]
    if max(sizes + [axis.size for axis in dataflow.folds.values() if axis != frame.lead]) > WIDEST_TILE:
        raise Refusal(f"'{lead.node.name}' would be computed again for each tile of what follows it")
    passes = len({phase[0] for fold, phase in dataflow.phases(softmax).items() if dataflow.folds[fold] == frame.lead})
    everywhere = digits_of([row, frame.lead.position])
    loads = [x for x in dataflow.reads if x.node not in region and digits_of(x.at) >= everywhere]
    held = sorted(dataflow.held.values(), key=lambda held: region.position[held.matmul.node])
    # Narrow elements share a register only if they are neighbours in memory. Others are loaded an array at a time.
    (position,) = frame.lead.digits
    unpaired = [4 - x.node.shape.dtype.bytes for x in loads if step_of(x.offset, position) != 1]
    loaded_bytes = sum(load.node.shape.dtype.bytes for load in loads) + max([0, *unpaired])
    return Outline(region, lead, tuple(held), levels, tuple(outputs), Mixing(), span, passes, loaded_bytes, softmax)


def _lies_as(other: Matmul, lead: Matmul, levels: Mapping[Instruction, int]) -> bool:
    """Whether what follows only from the other product has the lead's rows and columns."""
    is_alike = (other.batch, other.m, other.n) == (lead.batch, lead.m, lead.n)
    return is_alike and levels[other.node] == 1 and not lead.swapped


def _chained(node: Instruction, lead: Matmul, span: int, levels: Mapping[Instruction, int]) -> Held:
    is_left, is_right = (operand in levels for operand in node.operands)
    matmul = Matmul.of(node) if is_left else Matmul.of(node).transposed()
    if is_left == is_right or node.op is not Op.DOT or (matmul.batch, matmul.m, span) != (lead.batch, lead.m, lead.n):
        raise Refusal(f"'{node.name}' does not keep the rows of '{lead.node.name}', which it multiplies")
    if matmul.n > WIDEST_TILE:
        raise Refusal(f"'{lead.node.name}' would be computed again for each tile of '{node.name}'")
    return Held(matmul, is_lead=False)


def _output(piece: Piece, anchor: Held, at: Index, frame: Frame, lead: Matmul, span: int) -> Output | None:
    """None unless the anchor's tiles cover the piece."""
    along = frame.lead if anchor.is_lead else frame.whole(anchor.matmul.n)
    if along.position.digits.isdisjoint(digits_of(at)):
        return Output(piece, anchor, is_tile=False) if piece.size * span == lead.node.shape.size else None
    if piece.size != anchor.matmul.node.shape.size:
        return None
    (row,) = frame.row.digits
    return Output(piece, anchor, is_transposed=step_of(piece.write(at).offset, row) == 1)
