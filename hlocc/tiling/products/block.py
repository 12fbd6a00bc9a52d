"""A block's steps: whatever its outputs need is multiplied or folded first, in the accumulators' layout.

For `softmax(q @ k) @ v`, the output needs the second product and the sum. They fold the lead columns together with the
maximum, so all three get one loop. Its terms need the first product, which is therefore multiplied in each trip.
"""

from collections.abc import Iterable, Iterator, Sequence

from hlocc.index.digits import loop_digit
from hlocc.index.expr import Expr, digits_of, unguarded
from hlocc.index.folds import Axis, fold_accesses
from hlocc.index.moves import Access
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import post_order
from hlocc.ir.ops import Op
from hlocc.ir.queries import groups_sharing_k
from hlocc.kernel.steps import (
    Accumulate,
    Assume,
    Clear,
    Compute,
    Pack,
    PeekMaximum,
    Persist,
    PingPong,
    Reduce,
    Renew,
    Rescale,
    Stage,
    Step,
    Steps,
    Take,
    When,
)
from hlocc.kernel.storage import Accumulator, Fragments, Ring, Total
from hlocc.options import Options
from hlocc.tiling.precision import piece_count
from hlocc.tiling.products.box_writes import epilogue_by_tma
from hlocc.tiling.products.dataflow import Dataflow
from hlocc.tiling.products.epilogues import from_accumulators, through_shared_memory
from hlocc.tiling.products.masks import Masking, find_masking, lowest
from hlocc.tiling.products.multiplier import Multiplier, in_pieces
from hlocc.tiling.products.operands import sources_of
from hlocc.tiling.products.outline import Outline
from hlocc.tiling.products.places import Places
from hlocc.tiling.products.problem import Tiling
from hlocc.tiling.products.softmax import ScoreTile, is_sum, is_weight
from hlocc.tiling.reducer import reduce_and_take
from hlocc.tiling.region import Region
from hlocc.tiling.schedule import Part
from hlocc.tiling.trace import extents, trace

MOST_EARLY_REGISTERS = 48
MOST_BESIDE_SOFTMAX = 152  # Those and the accumulators, where a tile of weights is held as well.
MODERATE = loop_digit("moderate", 2)


def plan_block(outline: Outline, tiling: Tiling, options: Options) -> Part:
    places, tiles = Places(outline, tiling), tiling.tiles
    multiplier = Multiplier(places)
    skipped = 0.0
    with multiplier.scope(None) as steps:
        if outline.span:
            epilogue, roots = from_accumulators(places, options.target)
            folder = _Folder(multiplier, roots)
            steps += [*folder.provide(folder.dataflow.frontier(roots)), *epilogue]
            reads, skipped = folder.dataflow.reads, min(folder.skipped, default=0)
        else:
            epilogue, reads = epilogue_by_tma(places) or through_shared_memory(places, options.target)
            steps += [*multiplier.multiply(outline.products), *epilogue]
            skipped = 1 - 1 / groups_sharing_k(outline.lead.node)
    reads = reads | multiplier.reads | trace(outline.region, _staged_reads(outline.region, multiplier.staged.values()))
    grid = min(tiling.blocks, options.target.multiprocessors) if tiles.is_persistent else None
    body = (Persist(grid, tuple(steps)),) if grid else tuple(steps)
    return Part(_title(outline), tiling.blocks, tiles.threads, body, reads, tiling, resident=grid, skipped=skipped)


def _staged_reads(region: Region, stages: Iterable[Stage]) -> Iterator[Access]:
    """An asynchronous copy computes nothing but addresses and guards."""
    for stage in stages:
        sources = sources_of(region, stage.value) if stage.copy.is_asynchronous else None
        for source in sources or [stage.value]:
            yield source
            yield from (Access(lookup.node, lookup.at) for guard in source.guards for lookup in guard.lookups)


def _title(outline: Outline) -> str:
    if any(map(is_weight, outline.levels)):
        return "attention"
    if max(outline.levels.values()) > 1:
        return "matmul chain"
    return "matmul and reduction" if outline.span else "matmul"


class _Folder:
    def __init__(self, multiplier: Multiplier, roots: Sequence[Access]) -> None:
        self.multiplier, self.places, self.outline = multiplier, multiplier.places, multiplier.places.outline
        outline, self.frame = self.outline, self.places.frame
        nodes = [held.matmul.node for held in outline.products]
        self.dataflow = Dataflow(outline.region, self.frame, outline.lead, nodes, outline.levels, roots)
        self.phases = self.dataflow.phases(outline.softmax)
        self.known: set[Access] = set()
        self.skipped: list[float] = []  # By each loop so far.

    def provide(self, wanted: Sequence[Access]) -> Iterator[Step]:
        """Steps after which these products and folds are known."""
        for access in wanted:
            if access in self.phases and access not in self.known:
                yield from self._fold(self.phases[access])
        products = [access for access in wanted if access not in self.known]
        yield from self.multiplier.multiply(self.dataflow.held[access] for access in products)
        self.known.update(products)

    def _fold(self, folds: Sequence[Access]) -> Iterator[Step]:
        dataflow, step = self.dataflow, self.places.step
        axis, terms = dataflow.folds[folds[0]], [need for fold in folds for need in dataflow.reads[fold]]
        sources = [access for access in dataflow.frontier(terms) if access not in folds]
        each_trip = [access for access in sources if step in digits_of(access.at)]
        yield from self.provide([access for access in sources if access not in each_trip])

        phase = _FoldGroup(self.multiplier, dataflow, folds, is_loop=step.size > 1 and step in axis.digits)
        yield from map(Clear, phase.totals)
        if phase.is_loop:
            masking = self._masking(folds, each_trip)
            with self.multiplier.scope(step) as body:
                if self.places.tiles.is_ping_pong and phase.accumulators:
                    body.append(PingPong(Ring("turns", 1, has_mbarriers=True)))
                multiplying = self.multiplier.multiply(dataflow.held[access] for access in each_trip)
                started = len(multiplying) - len(each_trip)  # The rest take the results.
                body += [*multiplying[:started], *self._early_loads(terms), *multiplying[started:]]
                body += phase.trip(masking)
            yield from map(Clear, phase.accumulators.values())
            yield from self._invariants(terms, folds)
            self.skipped.append(masking.skipped(step.size))
            yield from masking.loop(step, tuple(body), str(len(self.skipped)))
        else:
            yield from phase.trip(Masking())
        yield from phase.ending()
        self.known.update(folds)

    def _invariants(self, terms: Sequence[Access], folds: Sequence[Access]) -> Steps:
        """What is the same in every trip is computed once."""
        dataflow, of_rows = self.dataflow, digits_of([self.frame.batch, self.frame.row, self.frame.group])

        def is_invariant(access: Access) -> bool:
            return digits_of(access.at) <= of_rows and set(folds).isdisjoint(dataflow.frontier([access]))

        def needs(access: Access) -> Sequence[Access]:
            is_leaf = access in dataflow.held or access in dataflow.folds or is_invariant(access)
            return () if is_leaf else dataflow.reads[access]

        invariants = tuple(filter(is_invariant, post_order(terms, needs)))
        return (Compute(invariants),) if invariants else ()

    def _early_loads(self, terms: Sequence[Access]) -> Steps:
        """What a trip loads for each column is asked for while the tensor cores work, as far as registers allow."""
        dataflow, region, along = self.dataflow, self.outline.region, self.frame.lead.position.digits
        of_columns = along | digits_of([self.frame.batch, self.frame.group])
        room = MOST_EARLY_REGISTERS
        if self.outline.softmax:
            room = min(room, MOST_BESIDE_SOFTMAX - self.places.tiling.accumulator_registers)
        loads, registers = [], 0
        for access in post_order(
            terms, lambda x: () if x in dataflow.held or x in dataflow.folds else dataflow.reads[x]
        ):
            digits = digits_of(access.at)
            if access.node not in region and digits <= of_columns and not digits.isdisjoint(along):
                registers += extents(access.at)[0] * access.node.shape.dtype.bytes // 4
                loads += [access] * (registers <= room)
        return (Compute(tuple(loads)),) if loads else ()

    def _masking(self, folds: Sequence[Access], scores: Sequence[Access]) -> Masking:
        """Only attention may skip trips, since a term of zero does not make a product of zero if the other is NaN."""
        frame, softmax, region = self.frame, self.outline.softmax, self.outline.region
        softmax = softmax if softmax and any(fold.node is softmax.maximum for fold in folds) else None
        sums = [fold for fold in folds if not (softmax and fold.node is softmax.maximum)]
        terms = tuple(_term(self.dataflow, fold).node for fold in sums)
        at = frame.batch, frame.row, frame.lead.position
        is_attention = any(map(is_weight, region.behind(terms))) and all(access.at == at for access in scores)
        if softmax and not all(fold.node in softmax.proportional for fold in sums):
            return Masking()
        if not (is_attention and all(is_sum(fold.node) and _term(self.dataflow, fold).at == at for fold in sums)):
            return Masking()
        dots = tuple(access.node for access in scores)
        tile = ScoreTile(at, dots[0].shape.dims, dots, self.outline.levels, terms, softmax)
        return find_masking(region, tile, self.places.step)


def _term(dataflow: Dataflow, fold: Access) -> Access:
    """What a fold takes from the products before it."""
    frame, axis = dataflow.frame, dataflow.folds[fold]
    if held := dataflow.held.get(fold):
        return held.matmul.left(frame.batch, frame.row, axis.position)
    return fold_accesses(fold.node, fold.at, axis.position)[0]


class _FoldGroup:
    """Folds that are done together: totals in scalar registers, and products in accumulators."""

    def __init__(self, multiplier: Multiplier, dataflow: Dataflow, folds: Sequence[Access], is_loop: bool) -> None:
        self.multiplier, self.dataflow, self.is_loop = multiplier, dataflow, is_loop
        self.axis: Axis = dataflow.folds[folds[0]]
        self.accumulators = {x: multiplier.accumulator(dataflow.held[x]) for x in folds if x in dataflow.held}
        softmax = multiplier.places.outline.softmax
        self.maximum = next((Total(x, True) for x in folds if softmax and x.node is softmax.maximum), None)
        self.softmax = softmax if self.maximum else None
        others = [x for x in folds if x not in self.accumulators and not (self.maximum and x == self.maximum.fold)]
        self.others = [Total(fold, starts_at_initial=False) for fold in others]

    @property
    def totals(self) -> list[Total]:
        return [self.maximum, *self.others] if self.maximum else self.others

    def trip(self, masking: Masking) -> Iterator[Step]:
        """What follows the products of staged operands."""
        mmas, operands = [], []
        for fold, accumulator in self.accumulators.items():
            held, term = self.dataflow.held[fold], _term(self.dataflow, fold)
            mmas.append(self.multiplier.multiply_held(held, accumulator, adds=self.is_loop))
            operands.append(_unrounded(term, mmas[-1].right.layout.dtype))
        weighing = self._weigh(masking, tuple(operands))
        yield from weighing
        if weighing and isinstance(weighing[-1], When):
            operands = [operand.element for operand in operands]  # It has masked them.
        for fold, accumulator in self.accumulators.items():
            yield from self._rescale(fold, accumulator)
        products = []
        for fold, mma, operand in zip(self.accumulators, mmas, operands):
            assert isinstance(mma.left, Fragments)
            packs, mmas_of_pieces = in_pieces(Pack(operand, mma.left), mma, piece_count(fold.node))
            yield from packs
            products += mmas_of_pieces
        yield from products

    def _weigh(self, masking: Masking, operands: tuple[Access, ...]) -> Steps:
        """The totals take in the trip's terms. A trip that no mask or edge cuts has a quicker way."""
        to_edge = lowest(unguarded(self.axis.position) * -1 + (self.axis.size - 1))
        margins: list[Expr] = [*masking.margins, *[to_edge] * (to_edge.lo < 0)]
        peek = None
        if self.maximum and masking.scaled:
            dot, scale = masking.scaled
            at = _term(self.dataflow, self.maximum.fold).at
            peek = PeekMaximum(self.maximum, Access(dot, at), scale, self.axis, MODERATE)
            margins.append(MODERATE.expr - 1)
        general = tuple(self._fold_terms(None))
        if not margins or any(margin.hi < 0 for margin in margins):
            return (*general, Compute(tuple(operand.element for operand in operands))) if operands else general
        branches = When(
            tuple(margins), (Assume(self.axis.guards, masking.outcomes), *self._fold_terms(peek)), general, operands
        )
        return (peek, branches) if peek else (branches,)

    def _fold_terms(self, peek: PeekMaximum | None) -> Iterator[Step]:
        if self.maximum and self.softmax and peek:
            yield Renew(self.maximum, peek, Access(self.softmax.exp, peek.scores.at))
        elif self.maximum:
            yield Accumulate(self.maximum, self.axis)
            yield Reduce(self.maximum, self.axis.digits[-2])
            yield Renew(self.maximum)
        for total in self.others:
            yield from self._rescale(total.fold, total)
            yield Accumulate(total, self.axis)

    def _rescale(self, fold: Access, registers: Accumulator | Total) -> Iterator[Step]:
        if self.is_loop and self.maximum and self.softmax and fold.node in self.softmax.proportional:
            yield Rescale(registers, self.maximum)

    def ending(self) -> Iterator[Step]:
        if self.maximum:
            yield Take(self.maximum, self.maximum.fold)
        yield from reduce_and_take(self.others, self.axis, self.multiplier.tiles.threads)
        yield from (Take(accumulator, fold) for fold, accumulator in self.accumulators.items())


def _unrounded(term: Access, dtype: DType) -> Access:
    """A last rounding to the operand's type is left to `Pack`, which does two at a time."""
    node = term.node
    is_rounding = node.op is Op.CONVERT and node.shape.dtype is dtype and node.operands[0].shape.dtype is DType.F32
    return Access(node.operands[0], term.at, term.guards) if is_rounding else term
