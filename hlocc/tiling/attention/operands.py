"""Where attention's matrices lie in shared memory, and how they get there."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from hlocc.index.expr import Expr
from hlocc.index.folds import Matmul
from hlocc.index.moves import Access
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.options import Options
from hlocc.support.frozen import frozen
from hlocc.tiling.attention.chain import Chain
from hlocc.tiling.attention.tiles import Tiles, padded
from hlocc.tiling.boxes import Box, find_boxes
from hlocc.tiling.operands import Feed, Staging, TileLayout, probe, stage
from hlocc.tiling.precision import tensor_type
from hlocc.tiling.region import Region
from hlocc.tiling.schedule import Refusal

Side = tuple[Instruction, int]  # A dot, and the number of one of its operands.


class Matrix(NamedTuple):
    layout: TileLayout
    offset: int  # In bytes, among the resident tiles or in a stage.


@frozen
class Transfer:
    offset: int
    staging: Staging
    boxes: tuple[Box, ...]  # For TMA, which then does the staging's work.


@frozen
class Operands:
    """Shared memory holds the rows' tiles throughout, and after them a ring of stages with the columns' tiles."""

    resident: tuple[Transfer, ...]
    streamed: tuple[Transfer, ...]
    matrices: Mapping[Side, Matrix]

    @property
    def resident_bytes(self) -> int:
        return _bytes(self.resident)

    @property
    def stage_bytes(self) -> int:
        return _bytes(self.streamed)

    @property
    def transfers(self) -> tuple[Transfer, ...]:
        return self.resident + self.streamed


def _bytes(transfers: Iterable[Transfer]) -> int:
    return sum(transfer.staging.layout.bytes for transfer in transfers)


def find_feeds(region: Region, chain: Chain, options: Options) -> dict[Side, Feed]:
    feeds = {}
    for dot in chain.scores + chain.products:
        dtype, matmul = tensor_type(region, dot, options), Matmul.of(dot)
        if dtype not in (DType.BF16, DType.F16, DType.F32):
            raise Refusal(f"'{dot.name}' cannot run on tensor cores in bf16, f16 or tf32")
        if dot in chain.scores:
            feeds[dot, 0] = probe(region, matmul, dtype)
        feeds[dot, 1] = probe(region, matmul.transposed(), dtype)
    return feeds


def place_operands(region: Region, chain: Chain, feeds: Mapping[Side, Feed], tiles: Tiles) -> Operands:
    resident: list[Transfer] = []
    streamed: list[Transfer] = []
    matrices: dict[Side, Matrix] = {}

    def bring(side: Side, among: list[Transfer], size: int, depth: int, at: Callable[[Expr, Expr], Access]) -> None:
        staging = stage(region, f"operand{len(matrices)}", feeds[side], size, depth, tiles.threads, at)
        matrices[side] = Matrix(staging.layout, _bytes(among))
        boxes = find_boxes(region, staging.layout, at) if tiles.specialised else ()
        among.append(Transfer(_bytes(among), staging, boxes))

    def of_rows(node: Instruction, row: Expr, feature: Expr) -> Access:
        return _element(node, tiles.batch, tiles.row(row), feature)

    def of_columns(node: Instruction, column: Expr, feature: Expr) -> Access:
        return _element(node, tiles.batch, tiles.column(tiles.ahead, column), feature)

    def mixed(node: Instruction, dtype: DType, feature: Expr, k: Expr) -> Access:
        # A thread holds the weights of columns 2i and 2i + 1, where a TF32 instruction wants those of i and i + 4.
        return of_columns(node, k // 8 * 8 + k % 4 * 2 + k // 4 % 2 if dtype is DType.F32 else k, feature)

    for dot in chain.scores:
        left, right = dot.operands
        bring((dot, 0), resident, tiles.rows, padded(left.shape.dims[2]), partial(of_rows, left))
        bring((dot, 1), streamed, tiles.columns, padded(left.shape.dims[2]), partial(of_columns, right))
    for dot in chain.products:
        node, dtype = dot.operands[1], feeds[dot, 1].dtype
        same = [matrices[x, 1] for x in chain.scores if x.operands[1] is node and feeds[x, 1].dtype is dtype]
        if same and dtype is not DType.F32:
            layout, offset = same[0]
            turned = replace(layout, side=layout.depth, depth=layout.side, k_major=not layout.k_major)
            matrices[dot, 1] = Matrix(turned, offset)
        else:
            bring((dot, 1), streamed, padded(node.shape.dims[2]), tiles.columns, partial(mixed, node, dtype))
    return Operands(tuple(resident), tuple(streamed), matrices)


def _element(node: Instruction, batch: Expr, position: Expr, feature: Expr) -> Access:
    feature = feature.within(node.shape.dims[2])
    return Access(node, (batch, position, feature), tuple(dict.fromkeys(position.guards + feature.guards)))
