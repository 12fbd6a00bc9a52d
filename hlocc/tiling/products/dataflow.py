"""Which products and folds a block computes together, where it holds them, and what each has to wait for."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from hlocc.index.expr import Expr, digits_of
from hlocc.index.folds import FOLDS, Axis, Matmul, fold_needs, fold_size
from hlocc.index.moves import Access
from hlocc.ir.graph import Instruction, post_order
from hlocc.support.frozen import frozen
from hlocc.tiling.products.softmax import Softmax
from hlocc.tiling.region import Region
from hlocc.tiling.schedule import Refusal
from hlocc.tiling.trace import trace


@frozen
class Frame:
    """Where a thread is in the products' results."""

    batch: Expr
    row: Expr
    group: Expr  # Which span of the lead columns.
    lead: Axis  # Along that span.
    whole: Callable[[int], Axis]  # Along other columns, given their number.

    @property
    def column(self) -> Expr:
        return self.group * self.lead.size + self.lead.position


@frozen
class Held:
    """A product, turned so that its rows are the block's."""

    matmul: Matmul
    is_lead: bool

    @property
    def size(self) -> int | None:
        """As `ProductShape.n`."""
        return None if self.is_lead else self.matmul.n

    def column(self, frame: Frame) -> Expr:
        return frame.column if self.is_lead else frame.whole(self.matmul.n).position

    def element(self, frame: Frame) -> Access:
        return Access(self.matmul.node, self.matmul.result_index(frame.batch, frame.row, self.column(frame)))


class Dataflow:
    """`levels` has all that is computed from products: how many of them in a chain lie behind each, itself included."""

    def __init__(
        self,
        region: Region,
        frame: Frame,
        lead: Matmul,
        products: Sequence[Instruction],
        levels: Mapping[Instruction, int],
        roots: Iterable[Access],
    ) -> None:
        self.frame, self._lead, self._products, self._levels = frame, lead, products, levels
        self.held: dict[Access, Held] = {}
        self.folds: dict[Access, Axis] = {}  # Reductions, and products of what other products give.
        self.reads = trace(region, roots, self._claim)

    def _claim(self, access: Access) -> list[Access] | None:
        node, frame = access.node, self.frame
        if node in self._products:
            self.held[access] = held = self._locate(access)
            if self._levels[node] == 1:
                return []
            self.folds[access] = axis = self._axis(node)
            term = held.matmul.left(frame.batch, frame.row, axis.position)
            if term.node not in self._levels:
                raise Refusal(f"'{node.name}' folds the rows of the product before it, which other blocks have")
            return [term]
        if node.op.kind in FOLDS and node in self._levels:
            if not digits_of(access.at) <= digits_of([frame.batch, frame.row, frame.group]):
                raise Refusal(f"'{node.name}' folds a product across the tiles that compute it")
            self.folds[access] = self._axis(node)
            return fold_needs(access, self.folds[access])
        return None

    def _axis(self, fold: Instruction) -> Axis:
        is_first = all(self._levels.get(operand, 0) <= 1 for operand in fold.operands)
        size = fold_size(fold)
        return self.frame.lead if is_first and size == self.frame.lead.size else self.frame.whole(size)

    def _locate(self, access: Access) -> Held:
        natural, lead = Matmul.of(access.node), self._lead
        for matmul in (natural, natural.transposed()):
            if (matmul.batch, matmul.m) == (lead.batch, lead.m):
                may_lead = matmul.n == lead.n and self._levels[access.node] == 1
                for held in [Held(matmul, True)] * may_lead + [Held(matmul, False)]:
                    if held.element(self.frame) == access:
                        return held
        raise Refusal(f"the result of '{access.node.name}' is needed outside the tile that computes it")

    def frontier(self, roots: Iterable[Access]) -> list[Access]:
        """The products and folds that the roots are computed from directly."""

        def is_shared(access: Access) -> bool:
            return access in self.held or access in self.folds

        elements = [root.element for root in roots]
        return list(filter(is_shared, post_order(elements, lambda x: () if is_shared(x) else self.reads[x])))

    def phases(self, softmax: Softmax | None) -> dict[Access, list[Access]]:
        """For each fold, those that are done in the same pass along the same axis."""
        waits = {fold: [x for x in self.frontier(self.reads[fold]) if x in self.folds] for fold in self.folds}
        depth: dict[Access, int] = {}
        for fold in post_order(self.folds, waits.__getitem__):
            is_online = softmax is not None and fold.node in softmax.proportional
            depth[fold] = 0
            for earlier in waits[fold]:
                runs_along = softmax and is_online and earlier.node is softmax.maximum
                is_together = runs_along and self.folds[earlier] == self.folds[fold]
                depth[fold] = max(depth[fold], depth[earlier] + (not is_together))
        together: dict[tuple[Axis, int], list[Access]] = {}
        for fold in depth:
            together.setdefault((self.folds[fold], depth[fold]), []).append(fold)
        return {fold: together[self.folds[fold], depth[fold]] for fold in depth}
