"""Plans the kernel for a region's products: find its outline, choose its tiles, and write its steps.

Outline  What the region allows, whatever the tiles: its products (each `Held` in accumulators) and its outputs.
Problem  Only the sizes and types of that, with a `Feed` for each operand. Tiles are ranked once for each.
Tiles    One choice of sizes, warps and stages. With its problem, it is a `Tiling`.
Places   Which rows and columns each block, warp and thread then has.
"""

from collections.abc import Sequence
from dataclasses import replace

from hlocc.hardware.atoms import WIDEST_TILE
from hlocc.index.expr import ZERO
from hlocc.index.folds import FOLDS, Matmul
from hlocc.ir.attrs import Convolution
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Kind
from hlocc.options import Options
from hlocc.tiling.cost import instructions_of
from hlocc.tiling.precision import piece_count, tensor_type
from hlocc.tiling.products.block import plan_block
from hlocc.tiling.products.multiplier import NotBoxes
from hlocc.tiling.products.operands import probe
from hlocc.tiling.products.outline import Outline, find_outline
from hlocc.tiling.products.problem import Problem, ProductShape, Tiling
from hlocc.tiling.products.tiles import best_tiles, choices
from hlocc.tiling.region import Piece, Region
from hlocc.tiling.schedule import Part, Refusal

WORKS = (2, 8, 32)
SMALL_GROUP = 16  # Its inputs times its outputs. Tiles would be mostly padding, so FMA is faster.
CUTTING_INSTRUCTIONS = 3  # For each piece of an element.


def on_tensor_cores(region: Region, node: Instruction, options: Options) -> bool:
    if node.op.kind is not Kind.CONTRACTION or tensor_type(region, node, options) is None:
        return False
    matmul = Matmul.of(node)
    if _has_small_groups(node):
        return False
    return min(matmul.m, matmul.n) > 1 and max(matmul.m, matmul.n) >= 8 and matmul.k >= 8


def _has_small_groups(node: Instruction) -> bool:
    if not isinstance(conv := node.attrs, Convolution) or conv.feature_group_count == 1:
        return False
    outputs, inputs = (node.operands[1].shape.dims[d] for d in conv.dim_labels.rhs[:2])
    return outputs * inputs <= SMALL_GROUP * conv.feature_group_count


def plan_products(region: Region, pieces: Sequence[Piece], options: Options) -> Part | None:
    behind = set(region.behind(piece.node for piece in pieces))
    products = [node for node in region.nodes if node in behind and on_tensor_cores(region, node, options)]
    if not products:
        return None
    outline = find_outline(region, products, pieces)
    _check_prologues(outline)
    problem = problem_of(outline, options)
    if problem.needs_registers and best_tiles(problem, options.target)[0] is None:
        return None
    try:
        return _first_that_fits(outline, problem, options)
    except NotBoxes:
        return _first_that_fits(outline, replace(problem, boxed=False, raw_boxed=False), options)


def _first_that_fits(outline: Outline, problem: Problem, options: Options) -> Part:
    for tiles in choices(problem, options):
        part = plan_block(outline.with_images_minor() if tiles.by_tma else outline, Tiling(problem, tiles), options)
        if part.memory.bytes <= options.target.shared_bytes:
            return part
    raise Refusal(f"no tile of '{outline.lead.node.name}' has the registers and the shared memory for all that")


def _check_prologues(outline: Outline) -> None:
    region = outline.region
    for held in outline.products:
        matmul = Matmul.of(held.matmul.node)
        for operand, other_side in zip(matmul.node.operands, (matmul.n, matmul.m)):
            if other_side > WIDEST_TILE and operand not in outline.levels:
                for inner in region.behind([operand]):
                    if inner.op.kind in FOLDS and inner in region:
                        raise Refusal(f"'{inner.name}' would be computed again for each tile of '{matmul.node.name}'")


def problem_of(outline: Outline, options: Options) -> Problem:
    region, lead, mixing, span = outline.region, outline.lead, outline.mixing, outline.span
    shapes: list[ProductShape] = []
    staged: set[tuple[Instruction, bool]] = set()  # Operands, and whether they are on the left.
    for held in outline.products:
        matmul, level = held.matmul, outline.levels[held.matmul.node] - 1
        dtype = tensor_type(region, matmul.node, options)
        assert dtype
        if level and dtype.bits in (8, 64):
            bits = f"{dtype.bits} bits, which do not lie as the product before it leaves them"
            raise Refusal(f"'{matmul.node.name}' is in {bits}")
        left, right = matmul.left(ZERO, ZERO, ZERO).node, matmul.right(ZERO, ZERO, ZERO).node
        run = (span or (None if outline.is_local else mixing.run)) if held.is_lead else None
        shapes.append(
            ProductShape(
                held.size,
                None if level == 1 and matmul.k == span else matmul.k,
                None if level else probe(region, matmul, dtype),
                probe(region, matmul.transposed(), dtype, run),
                level,
                shares_left=(left, True) in staged and not level,
                shares_right=(right, False) in staged and level == 1 and dtype.bytes == 2,
                pieces=piece_count(matmul.node),
            )
        )
        if shapes[-1].pieces > 1 and not level:
            shapes[-1] = _cut_in_registers(shapes[-1], is_left=left.shape.dtype is DType.F32)
        staged |= {(left, True), (right, False)}

    if span:
        tiles = [output for output in outline.outputs if output.is_tile]
        results = [(output.anchor.size, output.piece.node.shape.dtype.bytes) for output in tiles]
        unit = span if any(output.anchor.is_lead for output in tiles) else 1
    else:
        results = [(None, held.matmul.node.shape.dtype.bytes) for held in outline.products]
        unit = mixing.period if outline.is_local else 1
    # What is fetched once for a block need not be a box, where there is a loop over the columns.
    feeds = [feed for shape in shapes for feed in (None if span else shape.left, shape.right) if feed]
    boxed = options.target.has_wgmma and all(feed.may_be_boxed for feed in feeds)
    return Problem(
        *(lead.batch, lead.m, lead.n, tuple(shapes), tuple(results), boxed),
        *(outline.sections, unit, span, outline.passes, outline.loaded_bytes, _work(outline)),
        raw_boxed=options.target.has_wgmma,
    )


def _cut_in_registers(shape: ProductShape, *, is_left: bool) -> ProductShape:
    """Only the operand that is to be cut into pieces may be in registers, and it must be."""
    assert shape.left
    feeds = [shape.left, shape.right]
    for side, feed in enumerate(feeds):
        is_cut = side != is_left
        raw = replace(feed.raw, work=feed.raw.work + CUTTING_INSTRUCTIONS * shape.pieces) if feed.raw else None
        feeds[side] = replace(feed, raw=raw if is_cut else None)
    return replace(shape, left=feeds[0], right=feeds[1])


def _work(outline: Outline) -> int:
    """In a few coarse steps, so that a growing epilogue seldom has its tilings ranked again."""
    total = sum(
        instructions_of(node) * node.operands[0].shape.size
        for node in outline.levels
        if node.op.kind is not Kind.CONTRACTION
    )
    return next((work for work in WORKS if total <= 2 * work * outline.lead.node.shape.size), WORKS[-1])
