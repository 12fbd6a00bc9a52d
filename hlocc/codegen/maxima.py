"""A running maximum, by whose rise other totals are rescaled."""

from functools import reduce
from operator import and_, itemgetter

from hlocc.codegen.builder import Value
from hlocc.codegen.folds import FoldRegisters, shuffle
from hlocc.codegen.kernel import Kernel
from hlocc.codegen.scalar.exponential import LOG2E, quick_exp
from hlocc.codegen.scalar.floats import approximate, fma, intrinsic
from hlocc.codegen.tile import Point, Tile, each, points
from hlocc.index.expr import Level
from hlocc.ir.dtypes import DType
from hlocc.kernel.steps import PeekMaximum, Renew

# Up to here, scaling and shifting a score in one FMA changes its weight by less than TF32's rounding does.
MODERATE = 512.0


class RunningMaximum:
    def __init__(self, k: Kernel, total: FoldRegisters) -> None:
        self.k, self.total = k, total
        self._reference = each(k.builder.variable, self._now)
        self._shrinkage = each(lambda value: k.builder.variable(value.like(1.0)), self._now)
        self._peeked = self._now

    @property
    def _now(self) -> Tile[Value]:
        return each(itemgetter(0), self.total.totals)

    @property
    def shrinkage(self) -> Tile[Value]:
        return each(lambda variable: variable.value, self._shrinkage)

    def peek(self, step: PeekMaximum) -> None:
        k, before = self.k, self._now
        scores, (lanes,) = k.read(step.scores.node, step.scores.at), step.axis.at_level(Level.THREAD)

        def raised(row: Point) -> Value:
            top = reduce(_larger, [scores[{**row, **place}] for place in points(step.axis.at_level(Level.REGISTER))])
            for bit in range(lanes.size.bit_length() - 1):
                top = _larger(top, shuffle(top, "bfly", lanes.stride << bit))
            return _larger(before[row], top * step.scale)

        self._peeked = Tile.of(before.digits, raised)
        is_moderate = reduce(and_, [intrinsic("fabs", value) <= MODERATE for value in self._peeked.values])
        (in_all,) = k.builder.asm("vote.sync.all.pred $0, $1, -1;", [DType.PRED], is_moderate, ordered=True)
        k.indices.bind(step.flag, in_all.cast("zext", DType.S32))

    def renew(self, step: Renew) -> None:
        k = self.k
        if step.peek and step.exp:
            self.total.totals = each(lambda value: (value,), self._peeked)
            scores, factor = k.read(step.peek.scores.node, step.peek.scores.at), step.peek.scale * LOG2E
            shifts = each(lambda maximum: maximum * -LOG2E, self._peeked)
            k.know(step.exp, each(lambda x, shift: approximate("ex2", fma(x, factor, shift)), scores, shifts))
        now = self._now
        for reference, shrinkage, value in zip(self._reference.values, self._shrinkage.values, now.values):
            shrinkage.value, reference.value = quick_exp(reference.value - value), value
        k.know(step.maximum.fold, now)


def _larger(a: Value, b: Value) -> Value:
    return intrinsic("maximum", a, b)
