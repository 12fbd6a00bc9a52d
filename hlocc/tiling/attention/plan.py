"""The schedule of an attention kernel: its tiles, its loop, and how its totals reach the outputs."""

import math
from collections.abc import Sequence

from hlocc.index.digits import hardware_digits, number, only_first, register_digit
from hlocc.index.expr import Index, Level, digits_of, guards_of
from hlocc.index.moves import Access
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Kind
from hlocc.options import Options
from hlocc.support.frozen import frozen
from hlocc.target import WARP_SIZE, Target
from hlocc.tiling.attention.chain import Chain, find_chain
from hlocc.tiling.attention.masks import Masking, find_masking
from hlocc.tiling.attention.operands import Operands, find_feeds, place_operands
from hlocc.tiling.attention.tiles import MOST_ROWS, QUAD, WARP_ROWS, Tiles, candidates, own_column, padded
from hlocc.tiling.boxes import ring_bytes
from hlocc.tiling.cost import LOAD_LATENCY_US
from hlocc.tiling.epilogues import follow
from hlocc.tiling.loops import VECTOR_BYTES
from hlocc.tiling.operands import PANEL_BYTES
from hlocc.tiling.region import Piece, Region
from hlocc.tiling.schedule import Fetch, Part, Refusal, Stash, Step, Write
from hlocc.tiling.tiles import ROW_PADDING, SLOWDOWN, Engine
from hlocc.tiling.trace import trace, written

MOST_STAGING_REGISTERS = 64


@frozen
class Attention(Step):
    """Step along the columns and fold the scores into totals. Then each warp stashes its rows and writes them."""

    chain: Chain
    tiles: Tiles
    operands: Operands
    masking: Masking
    invariants: tuple[Access, ...]  # What the loop needs that is the same in every step.
    stashes: tuple[Stash, ...]
    writes: tuple[Step, ...]
    mbarriers: int  # Where they are in shared memory.

    @property
    def inner(self) -> tuple[Step, ...]:
        return *self.stashes, *self.writes


def plan_attention(region: Region, pieces: Sequence[Piece], options: Options) -> Part | None:
    chain = find_chain(region, [piece.node for piece in pieces])
    if chain is None:
        return None
    pieces = [piece for piece in pieces if not set(chain.scores).isdisjoint(region.behind([piece.node]))]
    _check_company(region, chain, pieces)
    feeds = find_feeds(region, chain, options)
    for tiles in candidates(chain, options.target):
        operands = place_operands(region, chain, feeds, tiles)
        if not _can_feed(operands, tiles):
            continue
        stashes, writes, results_end = _epilogue(region, chain, tiles, pieces)
        end = max(results_end, operands.resident_bytes + tiles.stages * operands.stage_bytes)
        shared_bytes = end + ring_bytes(tiles.stages + 1) * tiles.specialised
        if shared_bytes <= options.target.shared_bytes:
            masking = find_masking(region, chain, tiles.score_index, tiles.step)
            step = Attention(chain, tiles, operands, masking, _invariants(region, chain, tiles), stashes, writes, end)
            return _part(region, step, shared_bytes, options)
    raise Refusal(f"the heads of the attention '{chain.scores[0].name}' are too large for a block")


def _check_company(region: Region, chain: Chain, pieces: Sequence[Piece]) -> None:
    dots = chain.scores + chain.products
    for node in region.behind(piece.node for piece in pieces):
        if node.op.kind is Kind.CONTRACTION and node in region and node not in dots:
            raise Refusal(f"'{node.name}' and the attention '{dots[0].name}' each need the tensor cores")
    for node in region.behind(dot.operands[1] for dot in dots):
        if node in region and node.op.kind is Kind.REDUCTION:
            raise Refusal(f"'{node.name}' would hold up each step of the attention '{dots[0].name}'")
        if node in region and node.op.kind is Kind.ELEMENTWISE and chain.dims[1] > MOST_ROWS:
            raise Refusal(f"'{node.name}' would be computed again for each band of rows of '{dots[0].name}'")


def _can_feed(operands: Operands, tiles: Tiles) -> bool:
    if tiles.specialised:
        is_narrow = all(transfer.staging.layout.dtype.bytes == 2 for transfer in operands.transfers)
        return is_narrow and all(transfer.boxes for transfer in operands.streamed)
    slow = [transfer.staging.layout for transfer in operands.streamed if not transfer.staging.sources]
    held = max((layout.side * layout.depth // tiles.threads for layout in slow), default=0)
    return held <= MOST_STAGING_REGISTERS or tiles.columns == WARP_ROWS


def _places(chain: Chain, tiles: Tiles) -> dict[Instruction, Index]:
    """The index at which the threads hold each dot and each statistic."""
    return (
        dict.fromkeys(chain.scores, tiles.score_index)
        | {product: tiles.product_index(product.shape.dims[2]) for product in chain.products}
        | dict.fromkeys(chain.statistics, tiles.row_index)
    )


def _epilogue(
    region: Region, chain: Chain, tiles: Tiles, pieces: Sequence[Piece]
) -> tuple[tuple[Stash, ...], tuple[Step, ...], int]:
    """The steps before and after the threads meet, and where the shared memory that they use ends."""
    places = _places(chain, tiles)
    reached = {total: follow(region, total, places[total]) for total in chain.totals}
    stashes: list[Stash] = []
    writes: list[Step] = []
    base = 0
    for piece in pieces:
        total = next((x for x in chain.totals if piece.node in reached[x] and piece.size == x.shape.size), None)
        if total is None:
            raise Refusal(f"'{piece.node.name}' does not lie as the results of the attention before it do")
        at = reached[total][piece.node]
        if total in chain.statistics:
            writes.append(piece.write(at, (*guards_of(tiles.row_index), *only_first(QUAD))))
            continue
        width = total.shape.dims[2]
        pitch = padded(width) + ROW_PADDING
        slot = tiles.own_row * pitch + own_column(tiles.accumulated(width))
        stashes.append(Stash(Access(piece.node, at), base, slot))
        row, column = _along_rows(tiles, width, piece.node.shape.dtype.bytes)
        place = tiles.batch, tiles.row(row), column
        write = piece.write(follow(region, total, place)[piece.node], guards_of(place))
        writes += [Fetch(write.value.element, base, row * pitch + column), write]
        base += tiles.rows * pitch * piece.node.shape.dtype.bytes
    return tuple(stashes), tuple(writes), base


def _along_rows(tiles: Tiles, width: int, element_bytes: int) -> Index:
    """A warp's rows of a result, spread over its lanes as global memory likes."""
    vector = math.gcd(VECTOR_BYTES // element_bytes, ROW_PADDING, width)
    lanes = math.gcd(padded(width) // vector, WARP_SIZE)
    line, lane = hardware_digits(Level.THREAD, line=WARP_SIZE // lanes, lane=lanes)
    row = number(register_digit("down", WARP_ROWS // line.size), line)
    # Short rows that one pass of shared memory serves are so far apart that their paddings add up to a row.
    together, apart = PANEL_BYTES // (padded(width) * element_bytes), padded(width) // ROW_PADDING
    if together > 1:
        row = row // (together * apart) * (together * apart) + row % together * apart + row // together % apart
    across = register_digit("across", padded(width) // (lanes * vector))
    return tiles.warp_row + row, number(across, lane, register_digit("vector", vector)).within(width)


def _invariants(region: Region, chain: Chain, tiles: Tiles) -> tuple[Access, ...]:
    def is_invariant(access: Access) -> bool:
        return digits_of(access.at) <= digits_of(tiles.row_index) and access.node not in chain.totals

    terms = [Access(total.operands[0], tiles.score_index) for total in chain.totals]
    reads = trace(region, terms, lambda x: [] if x.node in chain.scores + chain.totals or is_invariant(x) else None)
    return tuple(filter(is_invariant, reads))


def _part(region: Region, step: Attention, shared_bytes: int, options: Options) -> Part:
    chain, tiles = step.chain, step.tiles
    places = _places(chain, tiles)
    staged = [transfer.staging.value for transfer in step.operands.transfers]

    def claim(access: Access) -> list[Access] | None:
        if access.node not in places:
            return None
        if access.at != places[access.node]:
            raise Refusal(f"'{access.node.name}' is needed outside the tile of attention that computes it")
        return [] if access.node in chain.scores else [Access(access.node.operands[0], tiles.score_index)]

    stashed = {stash.value.node for stash in step.stashes}
    needed = [x for x in written(w for w in step.writes if isinstance(w, Write)) if x.node not in stashed]
    reads = trace(region, [*staged, *(stash.value for stash in step.stashes), *needed], claim)
    finishers = tiles.warps * WARP_SIZE * tiles.specialised  # One warpgroup's softmax hides behind the other's dots.
    us = _loop_us(step, options.target)
    return Part("attention", tiles.blocks, tiles.threads, (step,), reads, shared_bytes, us, True, finishers=finishers)


def _loop_us(step: Attention, target: Target) -> float:
    """How long a block multiplies, or waits for tiles that pass through registers, if it skips no step."""
    tiles, operands = step.tiles, step.operands
    dots = step.chain.scores + step.chain.products
    feature_bytes = sum(dot.operands[1].shape.dims[2] * operands.matrices[dot, 1].layout.dtype.bytes for dot in dots)
    us = tiles.rows * tiles.columns * feature_bytes * target.multiprocessors / target.tensor_flops_per_us
    if not tiles.specialised:
        us *= SLOWDOWN[Engine.MMA] if target.has_wgmma else 1
        us += LOAD_LATENCY_US * sum(not transfer.staging.sources for transfer in operands.streamed)
    return us * tiles.step.size
