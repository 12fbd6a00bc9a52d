"""Which steps of attention's loop add nothing to the totals, and which need no masking."""

from collections.abc import Callable, Mapping

from hlocc.index.expr import Atom, Digit, Expr, Index, Level, combination, unguarded
from hlocc.index.moves import Access
from hlocc.ir.graph import Instruction
from hlocc.support.frozen import frozen
from hlocc.tiling.attention.chain import Chain
from hlocc.tiling.attention.prover import Prover, common
from hlocc.tiling.region import Region


@frozen
class Masking:
    """All expressions are the same for every thread of a block."""

    starts: tuple[Expr, ...]  # Steps before the greatest of these add nothing,
    ends: tuple[Expr, ...]  # and nor do those from the least of these on.
    margins: tuple[Expr, ...]  # A step is clear if none of these is negative.
    outcomes: Mapping[Access, bool]  # Of comparisons, in a clear step.
    scaled: tuple[Instruction, float] | None  # If in a clear step the logits are merely a dot times a positive number.


def find_masking(region: Region, chain: Chain, at: Index, step: Digit) -> Masking:
    prover = Prover(region, chain)
    terms = [chain.softmax.exp] if chain.softmax else [total.operands[0] for total in chain.totals]
    found = [prover.support(Access(term, at), 0) if prover.can_follow(term) else () for term in terms]
    starts, ends = [], []
    for margin in dict.fromkeys(test.margin for test in common(found)):
        highest = _extreme(margin, max, lambda atom: atom is step or _is_uniform(atom))
        slope = dict(highest.terms).get(step, 0)
        offset = highest - step.expr * slope
        if slope > 0:
            starts.append((offset * -1 + (slope - 1)) // slope)
        else:
            ends.append(offset // -slope + 1 if slope else (offset + 1) * step.size)

    def lowest(margin: Expr) -> Expr:
        return _extreme(margin, min, lambda atom: _is_uniform(atom, Level.LOOP))

    exact = [test for tests in found for test in tests if test.exact and lowest(test.margin).hi >= 0]
    margins = [lowest(test.margin) for test in exact] + [lowest(unguarded(at[2]) * -1 + (chain.dims[2] - 1))]
    outcomes = {test.comparison: test.outcome for test in exact}
    logits = chain.softmax.logits if chain.softmax and prover.can_follow(chain.softmax.logits) else None
    return Masking(
        tuple(start for start in starts if start.hi > 0),
        tuple(end for end in ends if end.lo < step.size),
        tuple(dict.fromkeys(margin for margin in margins if margin.lo < 0)),
        outcomes,
        prover.scaled(Access(logits, at), outcomes) if logits else None,
    )


def _is_uniform(atom: Atom, *levels: Level) -> bool:
    return all(digit.level is Level.BLOCK or digit.level in levels for digit in atom.digits)


def _extreme(value: Expr, pick: Callable[[int, int], int], keep: Callable[[Atom], bool]) -> Expr:
    """A bound on the value, in terms of the atoms to keep."""
    rest = sum(pick(scale * atom.lo, scale * atom.hi) for atom, scale in value.terms if not keep(atom))
    return combination([(atom.expr, scale) for atom, scale in value.terms if keep(atom)], value.constant + rest)
