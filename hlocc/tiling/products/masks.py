"""Which trips along a softmax's columns, or along k, add nothing to the totals, and which need no masking."""

import itertools
from collections.abc import Callable, Iterable, Iterator

from hlocc.index.digits import loop_digit
from hlocc.index.expr import ZERO, Atom, Digit, Expr, Level, Term, combination, digits_of, evaluate
from hlocc.index.moves import Access
from hlocc.ir.graph import Instruction
from hlocc.kernel.steps import Let, Loop, Step, Steps
from hlocc.support.frozen import frozen
from hlocc.tiling.products.prover import Prover, common
from hlocc.tiling.products.softmax import ScoreTile
from hlocc.tiling.region import Region

SAMPLES = 16  # Of each block digit.


@frozen
class Masking:
    """All expressions are the same for every thread of a block."""

    starts: tuple[Expr, ...] = ()  # Trips before the greatest of these add nothing,
    ends: tuple[Expr, ...] = ()  # and nor do those from the least of these on.
    margins: tuple[Expr, ...] = ()  # A trip is clear if none of these is negative.
    outcomes: tuple[tuple[Access, bool], ...] = ()  # Of comparisons, in a clear trip.
    scaled: tuple[Instruction, float] | None = None  # If the logits are then merely a dot times a positive number.

    def loop(self, step: Digit, body: Steps, name: str) -> Iterator[Step]:
        """Digits of one name and size are the same digit, so each loop's bounds need a name of their own."""
        first, end = loop_digit(f"first{name}", step.size + 1), None
        if self.starts:
            yield Let(first, "max", self.starts)
        if self.starts or self.ends:
            end = loop_digit(f"end{name}", step.size + 1)
            yield Let(end, "min", self.ends or (ZERO + step.size,))
        yield Loop(step, body, first.expr if self.starts else ZERO, end.expr if end else None)

    def skipped(self, trips: int) -> float:
        """The share of the trips, over a sample of the blocks. Bounds that depend on data count for nothing."""
        starts, ends = ([bound for bound in bounds if not bound.lookups] for bounds in (self.starts, self.ends))
        digits = sorted(digits_of([*starts, *ends]), key=lambda digit: digit.name)
        taken = []
        for values in itertools.product(*map(_sample, digits)):
            point = tuple(zip(digits, values))
            first = max([0, *(evaluate(start, point) for start in starts)])
            taken.append(max(min([trips, *(evaluate(end, point) for end in ends)]) - first, 0))
        return 1 - sum(taken) / (trips * len(taken))


def _sample(digit: Digit) -> list[int]:
    count = min(digit.size, SAMPLES)
    return [(2 * i + 1) * digit.size // (2 * count) for i in range(count)]


def find_masking(region: Region, scores: ScoreTile, step: Digit) -> Masking:
    prover, at, softmax = Prover(region, scores), scores.at, scores.softmax
    terms = [softmax.exp] if softmax else scores.terms
    found = [prover.support(Access(term, at), 0) if prover.can_follow(term) else () for term in terms]
    bounds = bounding(dict.fromkeys(test.margin for test in common(found)), step)
    exact = [test for tests in found for test in tests if test.exact and lowest(test.margin).hi >= 0]
    margins = [lowest(test.margin) for test in exact]
    outcomes = {test.comparison: test.outcome for test in exact}
    logits = softmax.logits if softmax and prover.can_follow(softmax.logits) else None
    return Masking(
        bounds.starts,
        bounds.ends,
        tuple(dict.fromkeys(margin for margin in margins if margin.lo < 0)),
        tuple(outcomes.items()),
        prover.scaled(Access(logits, at), outcomes) if logits else None,
    )


def bounding(margins: Iterable[Expr], step: Digit) -> Masking:
    """It leaves out the trips in which one of the margins is negative for all threads."""
    starts, ends = [], []
    for margin in margins:
        highest = _extreme(margin, max, lambda atom: atom is step or is_uniform(atom))
        slope = dict(highest.terms).get(step, 0)
        offset = highest - step.expr * slope
        if slope > 0:
            starts.append((offset * -1 + (slope - 1)) // slope)
        else:
            ends.append(offset // -slope + 1 if slope else (offset + 1) * step.size)
    return Masking(tuple(x for x in starts if x.hi > 0), tuple(x for x in ends if x.lo < step.size))


def lowest(margin: Expr) -> Expr:
    """Among the threads of a block, in one trip."""
    return _extreme(margin, min, lambda atom: is_uniform(atom, Level.LOOP))


def is_uniform(term: Term, *levels: Level) -> bool:
    return all(digit.level is Level.BLOCK or digit.level in levels for digit in term.digits)


def _extreme(value: Expr, pick: Callable[[int, int], int], keep: Callable[[Atom], bool]) -> Expr:
    """A bound on the value, in terms of the atoms to keep."""
    rest = sum(pick(scale * atom.lo, scale * atom.hi) for atom, scale in value.terms if not keep(atom))
    return combination([(atom.expr, scale) for atom, scale in value.terms if keep(atom)], value.constant + rest)
