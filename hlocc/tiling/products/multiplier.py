"""The steps that multiply: operands are staged in the outermost scope that they can be, and accumulators filled."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from hlocc.hardware.atoms import CP_ASYNC, FRAGMENT_BYTES, TMA, total_type
from hlocc.index.digits import ceil_div, loop_digit, register_digit
from hlocc.index.expr import ZERO, Digit, Expr, Within, digits_of
from hlocc.index.moves import Access
from hlocc.ir.dtypes import DType
from hlocc.ir.ops import Kind
from hlocc.kernel.layouts import RegisterLayout, TileLayout
from hlocc.kernel.steps import Clear, Compute, Fetch, Mma, Pack, Stage, Step, Steps, Take, steps_of
from hlocc.kernel.storage import Accumulator, Buffer, Fragments, Ring, SharedTile
from hlocc.tiling.products.boxes import find_boxes
from hlocc.tiling.products.dataflow import Held
from hlocc.tiling.products.masks import bounding, is_uniform
from hlocc.tiling.products.operands import Element, stage_by_threads
from hlocc.tiling.products.places import Places
from hlocc.tiling.products.problem import Feed, Raw
from hlocc.tiling.products.raw import held_position, held_row, loads_of, only_load
from hlocc.tiling.products.zeros import as_guards, zeroing
from hlocc.tiling.schedule import Reads, Refusal
from hlocc.tiling.trace import extents, trace

MOST_HOISTED = 16  # Registers.


class NotBoxes(Exception):
    """TMA cannot fetch an operand that a loop needs."""


@dataclass
class _Scope:
    """A loop, or the whole block."""

    digit: Digit | None
    ring: Ring | None
    assumed: tuple[Within, ...]  # Guards that hold in any trip that is taken.
    stages: dict[Buffer, Stage] = field(default_factory=dict)


class Multiplier:
    def __init__(self, places: Places) -> None:
        self.places, self.tiling, self.tiles = places, places.tiling, places.tiles
        self.shapes = dict(zip(places.outline.products, self.tiling.problem.products))
        self.staged: dict[Hashable, Stage] = {}
        self.reads: Reads = {}  # For operands that are worked out in registers.
        self._rings: dict[Digit | None, Ring] = {}
        self._scopes: list[_Scope] = []

    @contextmanager
    def scope(self, digit: Digit | None, assumed: tuple[Within, ...] = ()) -> Iterator[list[Step]]:
        """Gives a list for the scope's steps. The stages that they turn out to need are put at its start."""
        once, each_trip, each_step = self.tiling.ring_stages
        stages = once if digit is None else each_trip if digit is self.places.step else each_step
        ring = self._rings.setdefault(digit, Ring(f"per_{digit or 'block'}", stages, self.tiles.by_tma))
        self._scopes.append(_Scope(digit, ring if digit or self.tiles.by_tma else None, assumed))
        steps: list[Step] = []
        yield steps
        steps[:0] = sorted(self._scopes.pop().stages.values(), key=lambda stage: stage.copy is not TMA)

    def accumulator(self, held: Held) -> Accumulator:
        layout, dtype = self.places.layout(held.size), self.shapes[held].right.dtype
        width = self.tiling.instruction_columns(layout.columns, dtype)
        return Accumulator(held.matmul.node.name, total_type(dtype), layout, self.tiles.atom, width)

    def multiply(self, products: Iterable[Held]) -> Steps:
        """For products of staged operands. Those with the same k share a loop."""
        by_depth: dict[tuple[int, int], dict[Held, Accumulator]] = {}
        for held in products:
            key = held.matmul.k, self.tiling.depth(self.shapes[held])
            by_depth.setdefault(key, {})[held] = self.accumulator(held)
        steps: list[Step] = []
        for (k, depth), accumulators in by_depth.items():
            digit = loop_digit("k", ceil_div(k, depth))
            if digit.size == 1:
                steps += [self._mma(held, registers, ZERO, adds=False) for held, registers in accumulators.items()]
                continue
            margins = self._margins(list(accumulators), digit.expr * depth + register_digit("depth", depth).expr)
            with self.scope(digit, as_guards(list(filter(is_uniform, margins)))) as body:
                for held, registers in accumulators.items():
                    if raw := self.tiling.raw:
                        invariants, trip = self._from_registers(held, registers, raw, digit)
                        steps, body[:] = steps + invariants, trip
                    else:
                        body.append(self._mma(held, registers, digit.expr * depth))
            steps += self._shared_by_trips(body, digit)
            steps += [*map(Clear, accumulators.values()), *bounding(margins, digit).loop(digit, tuple(body), f"_k{k}")]
        for accumulators in by_depth.values():
            steps += [Take(registers, self.places.accumulated(held)) for held, registers in accumulators.items()]
        return tuple(steps)

    def _shared_by_trips(self, body: Sequence[Step], trip: Digit) -> list[Step]:
        """What a computed operand needs in every step of k, such as a row's mean, is worked out once."""
        region, found = self.places.outline.region, []

        def claim(access: Access) -> list[Access] | None:
            return None if access.node.op.kind is Kind.REINDEX or trip in digits_of(access.at) else []

        for stage in steps_of(Stage, body):
            if not stage.copy.is_asynchronous:
                own = digits_of(stage.value.at) - {trip}
                reads = trace(region, [stage.value], claim)
                found += [x for x in reads if x.node.op.kind is not Kind.REINDEX and x.at and digits_of(x.at) <= own]
        is_little = sum(extents(access.at)[0] for access in found) <= MOST_HOISTED
        return [Compute(tuple(found))] if found and is_little else []

    def _margins(self, products: Sequence[Held], position: Expr) -> list[Expr]:
        """Where any of these is negative, all their operands are zero."""
        places, found = self.places, []
        row = places.row(register_digit("row", self.tiles.m).expr)
        for held in products:
            column = places.column(held, register_digit("column", self.tiling.columns(held.size)).expr)
            for matmul, i in ((held.matmul, row), (held.matmul.transposed(), column)):
                zeroed = zeroing(places.outline.region, matmul.left(places.batch, i, position.within(matmul.k)))
                if not zeroed:
                    return []
                found.append(zeroed[1])
        return [margin for margin in found[0] if all(margin in margins for margins in found)]

    def _mma(self, held: Held, accumulator: Accumulator, first: Expr, *, adds: bool = True) -> Mma:
        places, shape, matmul = self.places, self.shapes[held], held.matmul
        assert shape.left

        def left(i: Expr, k: Expr) -> Access:
            return matmul.left(places.batch, places.row(i), (first + k).within(matmul.k))

        def right(j: Expr, k: Expr) -> Access:
            return matmul.right(places.batch, places.column(held, j), (first + k).within(matmul.k))

        depth, sections = self.tiling.depth(shape), places.outline.sections
        a = self._tile(f"{accumulator.name}.left", shape.left, self.tiles.m, depth, left)
        b = self._tile(f"{accumulator.name}.right", shape.right, self.tiling.columns(held.size), depth, right, sections)
        return Mma(accumulator, a, b, _needed_depth(depth, matmul.k, shape.right.dtype), adds)

    def _from_registers(
        self, held: Held, accumulator: Accumulator, raw: Raw, trip: Digit
    ) -> tuple[list[Step], list[Step]]:
        """The steps before the loop and those of a trip, where one operand is staged raw."""
        places, shape, matmul, region = self.places, self.shapes[held], held.matmul, self.places.outline.region
        layout, depth, dtype, name = accumulator.layout, self.tiles.k, shape.right.dtype, accumulator.name

        def operand(is_right: bool, i: Expr, k: Expr, packing: int = 1) -> Access:
            position = (trip.expr * (depth // packing) + k).within(matmul.k // packing) * packing
            if is_right:
                return matmul.right(places.batch, places.column(held, i), position)
            return matmul.left(places.batch, places.row(i), position)

        is_turned = self.tiles.is_turned
        fragments = Fragments(f"{name}.held", dtype, RegisterLayout(layout.rows, depth, layout.warps_m))
        i, k = held_row(layout, raw), held_position(fragments.layout, dtype)
        value = operand(is_turned, i, k)
        loads = [value.element] if raw.is_operand else loads_of(region, value)
        source = loads[0].node

        def staged(row: Expr, column: Expr) -> Access:
            i, k = (row, column) if raw.feed.k_major else (column, row)
            element = operand(is_turned, i * raw.along_side, k, raw.along_k)
            if load := element if raw.is_operand else only_load(region, element, source):
                return load
            raise Refusal(f"'{source.name}' is read at several places for one element of '{value.node.name}'")

        # Told that its columns are k, the tile gets the swizzle that TMA has.
        feed = replace(raw.feed, k_major=True)
        tile = self._tile(f"{name}.raw", feed, *raw.tile(layout.rows, depth), staged, is_exact=not raw.is_operand)
        place = i // raw.along_side, k // raw.along_k
        slot = tile.layout.slot(*(place if raw.feed.k_major else reversed(place)))
        other = shape.left if is_turned else shape.right
        assert other
        right = self._tile(f"{name}.shared", other, layout.columns, depth, partial(operand, not is_turned))

        fetches = [Fetch(load, tile.buffer, slot) for load in loads if load.node is source]
        others = [load for load in loads if load.node is not source]
        if not raw.is_operand:
            self.reads |= {x: needs for x, needs in trace(region, [value]).items() if x.node is not source}
        invariant = tuple(load for load in others if trip not in digits_of(load.at))
        varying = tuple(load for load in others if load not in invariant)
        pack = Pack(value, fragments, is_rounded=raw.is_operand and not tile.rounds)
        packs, mmas = in_pieces(pack, Mma(accumulator, fragments, right, depth), shape.pieces)
        loading: list[Step] = [Compute(varying)] if varying else []
        return [Compute(invariant)] if invariant else [], [*loading, *fetches, *packs, *mmas]

    def multiply_held(self, held: Held, accumulator: Accumulator, *, adds: bool) -> Mma:
        """For a product whose left operand is in registers."""
        places, shape, matmul = self.places, self.shapes[held], held.matmul
        dtype, layout = shape.right.dtype, places.layout(shape.k)

        def right(j: Expr, k: Expr) -> Access:
            if dtype is DType.F32:  # A thread holds columns 2i and 2i + 1, where TF32 wants i and i + 4.
                k = k // 8 * 8 + k % 4 * 2 + k // 4 % 2
            position = k.within(shape.k) if shape.k else places.position(k)
            return matmul.right(places.batch, places.column(held, j), position)

        b = self._tile(
            f"{accumulator.name}.right", shape.right, self.tiling.columns(held.size), self.tiling.depth(shape), right
        )
        return Mma(accumulator, Fragments(f"{accumulator.name}.left", dtype, layout), b, layout.columns, adds)

    def _tile(
        self, name: str, feed: Feed, side: int, depth: int, element: Element, sections: int = 1, is_exact: bool = False
    ) -> SharedTile:
        """An exact one is not rounded to TF32."""
        layout = TileLayout(feed.dtype, side, depth, feed.k_major)
        # What lies in each row and column of the buffer, whichever of them is k.
        row, column = register_digit("row", layout.rows).expr, register_digit("column", layout.columns).expr
        contents = element(row, column) if feed.k_major else element(column, row)
        digits = digits_of(contents.at) | digits_of(contents.guards)
        scope = next(x for x in reversed(self._scopes) if x.digit is None or x.digit in digits)
        key = contents.element, frozenset(contents.guards), feed.dtype, layout.swizzle, scope.digit, is_exact
        if key not in self.staged:
            stage = self._stage(name, layout, feed, element, sections, scope)
            self.staged[key] = replace(stage, rounds=False) if is_exact else stage
        stage = scope.stages[self.staged[key].buffer] = self.staged[key]
        return SharedTile(stage.buffer, layout, rounds=feed.dtype is DType.F32 and not stage.rounds)

    def _stage(self, name: str, layout: TileLayout, feed: Feed, element: Element, parts: int, scope: _Scope) -> Stage:
        region, tiles = self.places.outline.region, self.tiles
        boxes = find_boxes(region, layout, element, parts, scope.assumed) if tiles.by_tma else ()
        if tiles.by_tma and not boxes and scope.digit:
            raise NotBoxes
        ring = scope.ring if boxes or scope.digit else None
        buffer = Buffer(name, feed.dtype, layout.side * layout.depth, ring, layout.swizzle)
        stage = stage_by_threads(region, buffer, layout, feed, tiles.threads, element)
        if boxes:
            stage = replace(stage, copy=TMA, boxes=boxes, sources=(), inputs=())
        # What only mma.sync takes from a plain copy is rounded later, in the registers that it passes through anyway.
        rounds = feed.dtype is DType.F32 and (stage.copy is not CP_ASYNC or tiles.atom.is_asynchronous)
        return replace(stage, rounds=True) if rounds else stage


def in_pieces(pack: Pack, mma: Mma, count: int) -> tuple[list[Pack], list[Mma]]:
    """The steps for a left operand in registers that is multiplied in so many pieces."""
    packs, mmas = [replace(pack, is_cut=count > 1)], [mma]
    for piece in range(1, count):
        rest = replace(pack.fragments, name=pack.fragments.name + ".rest" * piece)
        packs.append(Pack(pack.value, rest, piece, is_cut=piece + 1 < count))
        mmas.append(replace(mma, left=rest, adds=True))
    return packs, mmas


def _needed_depth(depth: int, k: int, dtype: DType) -> int:
    """Past the end of k, a tile has only zeros."""
    unit = FRAGMENT_BYTES // dtype.bytes
    return min(depth, ceil_div(k, unit) * unit)
