"""Works out from the instructions of a mask where it can let a score through, as inequalities on indices."""

import math
from collections.abc import Iterable, Mapping
from functools import cache

from hlocc.index.digits import ceil_div, hardware_digits
from hlocc.index.expr import ZERO, Level
from hlocc.index.moves import Access
from hlocc.ir.attrs import Comparison, Dims
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.tiling.products.comparisons import Comparisons, Inequality
from hlocc.tiling.products.softmax import ScoreTile
from hlocc.tiling.region import Region

MASKING_FILL = -1e7  # Lower logits are masked, in a row that is known to have others: -1e9 is, at any usual scale.
LONGEST_ANALYSIS = 160  # Instructions. The analysis recurses.


Tests = tuple[Inequality, ...]


def common(groups: Iterable[Tests]) -> Tests:
    first, *others = groups
    return tuple(test for test in first if all(test in other for other in others))


class Prover(Comparisons):
    def __init__(self, region: Region, scores: ScoreTile) -> None:
        super().__init__(region)
        self.scores = scores
        # Graphs share their parts, so the walks remember what they have found.
        self.support = cache(self._support)
        self.is_unmasked, self.is_always = cache(self._is_unmasked), cache(self._is_always)

    def can_follow(self, node: Instruction) -> bool:
        behind = set(self.region.behind([node])) - set(self.region.behind(self.scores.dots))
        return len(behind) <= LONGEST_ANALYSIS

    def _support(self, access: Access, blank: float) -> Tests:
        """Tests that pass wherever the element is not blank, and perhaps elsewhere too.

        `blank` is 0 for a weight or a false pred, 1 for a true pred, and for a logit the level at which it is masked.
        """
        op, access, operands = self.operation(access)

        def is_blank(x: Access) -> bool:
            return self.constant(x) <= blank if blank < 0 else self.constant(x) == blank

        def either(*parts: Access) -> Tests:
            return tuple(dict.fromkeys(test for part in parts for test in self.support(part, blank)))

        is_pred = access.node.shape.dtype is DType.PRED
        match op, operands:
            case Op.SELECT, [flag, kept, other] if is_blank(other):
                return self.support(flag, 0) + either(kept)
            case Op.SELECT, [flag, other, kept] if is_blank(other):
                return self.support(flag, 1) + either(kept)
            case Op.SELECT, [_, *branches]:
                return common(map(either, branches))
            case Op.NOT, [x] if is_pred:
                return self.support(x, 1 - blank)
            case Op.AND | Op.OR, _ if is_pred:
                return either(*operands) if (op is Op.OR) == blank else common(map(either, operands))
            case Op.COMPARE, [x, limit] if x.node in self.scores.weights:
                is_large = access.node.attrs_as(Comparison).direction[0] == "G" and self.constant(limit) > 0
                return either(x) if is_large and blank == 0 else ()
            case Op.COMPARE, _:
                return self._test(access, *operands, outcome=not blank)
            case Op.CONVERT, [x] if blank == 0 or (blank < 0 and x.node.shape.dtype.is_float):
                return either(x) if blank == 0 or access.node.shape.dtype.bits >= 16 else ()
            case Op.MULTIPLY | Op.NEGATE, _ if blank == 0:  # A mask that merely multiplies keeps an empty row's NaN.
                return either(*(x for x in operands if x.node in self.scores.weights))
            case Op.DIVIDE, [x, _] if blank == 0:
                return either(x)
            case Op.ADD | Op.SUBTRACT, _ if blank == 0:
                return common(map(either, operands))
            case Op.EXP, [x] if blank == 0:
                return self._exp_support(access.node, x)
            case Op.ADD, _ if blank < 0:
                return either(*operands)
            case Op.MULTIPLY | Op.DIVIDE, _ if blank < 0 and (scaled := self._scale(op, *operands)):
                return self.support(scaled[0], blank / scaled[1])
        return ()

    def _scale(self, op: Op, a: Access, b: Access) -> tuple[Access, float] | None:
        """The operand and the factor, of a product with a positive constant."""
        if 0 < (factor := self.constant(b)) < math.inf:
            return a, factor if op is Op.MULTIPLY else 1 / factor
        return (b, factor) if op is Op.MULTIPLY and 0 < (factor := self.constant(a)) < math.inf else None

    def _exp_support(self, exp: Instruction, shifted: Access) -> Tests:
        """In a row that is masked throughout, the weights are NaN or all alike, unless the maximum stays finite."""
        op, _, operands = self.operation(shifted)
        if op is not Op.SUBTRACT:
            return ()
        logits, shift = operands
        if self._has_no_empty_row(logits.node, shift.node):
            return self.support(logits, MASKING_FILL)
        return self.support(logits, -math.inf) if self.scores.softmax and exp is self.scores.softmax.exp else ()

    def _has_no_empty_row(self, logits: Instruction, shift: Instruction) -> bool:
        """Whether the first or last position of every row, or that on a diagonal, is certain to be unmasked."""
        if shift.op is not Op.BROADCAST or logits.shape.dims != self.scores.dims:
            return False
        along = next((d for d in (2, 1) if d not in shift.attrs_as(Dims).dimensions), None)
        if along is None:
            return False
        rows, length = self.scores.dims[3 - along], self.scores.dims[along]
        batch, row = (digit.expr for digit in hardware_digits(Level.BLOCK, batch=self.scores.dims[0], row=rows))
        diagonal = row + (length - rows) if rows <= length else row // ceil_div(rows, length)
        places = [(batch, row, i) if along == 2 else (batch, i, row) for i in (ZERO, ZERO + (length - 1), diagonal)]
        return any(self.is_unmasked(Access(logits, place)) for place in places)

    def _is_unmasked(self, access: Access) -> bool:
        """Whether a logit is made only of dots, positions and moderate constants. Other data might mask it."""
        op, access, operands = self.operation(access)
        if op is Op.SELECT:
            flag, chosen, other = operands
            branches = (True, chosen), (False, other)
            return any(self.is_always(flag, outcome) and self.is_unmasked(x) for outcome, x in branches)
        if op is Op.CONSTANT:
            return abs(self.constant(access)) < -MASKING_FILL
        if op in (Op.DOT, Op.IOTA):
            return True
        if op is Op.CLAMP:
            return all(map(self.is_unmasked, operands[::2]))
        return bool(operands) and op is not Op.LOG and all(map(self.is_unmasked, operands))

    def _is_always(self, flag: Access, outcome: bool, known: tuple[tuple[Access, bool], ...] = ()) -> bool:
        """Whether a pred has the outcome, given that the known comparisons have the one that is asked of them."""
        op, flag, operands = self.operation(flag)
        match op:
            case Op.NOT:
                return self.is_always(operands[0], not outcome, known)
            case Op.AND | Op.OR:
                parts = (self.is_always(operand, outcome, known) for operand in operands)
                return all(parts) if (op is Op.AND) == outcome else any(parts)
            case Op.COMPARE if (direction := flag.node.attrs_as(Comparison).direction) in ("EQ", "NE"):
                # Its tests are those of what it compares, and are only necessary. A pred as a number can be followed.
                source = self._pred_behind(operands[0]) if self.constant(operands[1]) == 0 else None
                return source is not None and self.is_always(source, outcome == (direction == "NE"), known)
            case Op.COMPARE:
                tests = self._test(flag, *operands, outcome=outcome)
                return any(test.exact and (test.margin.lo >= 0 or (flag, outcome) in known) for test in tests)
        return self.constant(flag) == outcome

    def _pred_behind(self, number: Access) -> Access | None:
        op, _, sources = self.operation(number)
        while op is Op.CONVERT:
            if sources[0].node.shape.dtype is DType.PRED:
                return sources[0]
            op, _, sources = self.operation(sources[0])
        return sources[0] if op is Op.SELECT and list(map(self.constant, sources[1:])) == [1, 0] else None

    def scaled(self, logits: Access, outcomes: Mapping[Access, bool]) -> tuple[Instruction, float] | None:
        known, factor = tuple(outcomes.items()), 1.0
        while logits.node not in self.scores.dots:
            op, _, operands = self.operation(logits)
            if op in (Op.MULTIPLY, Op.DIVIDE) and (scaled := self._scale(op, *operands)):
                logits, factor = scaled[0], factor * scaled[1]
            elif op is Op.SELECT and self.is_always(operands[0], True, known):
                logits = operands[1]
            elif op is Op.SELECT and self.is_always(operands[0], False, known):
                logits = operands[2]
            else:
                return None
        return logits.node, factor

    def _test(self, comparison: Access, a: Access, b: Access, *, outcome: bool) -> Tests:
        direction = comparison.node.attrs_as(Comparison).direction
        if direction in ("EQ", "NE"):
            return self.support(a, 0) if self.constant(b) == 0 and (direction == "NE") == outcome else ()
        found = self.inequality(comparison, a, b, outcome=outcome)
        return (found,) if found else ()
