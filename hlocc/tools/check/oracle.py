"""Whether results are the reference's, but for rounding.

No fixed tolerance fits both one exact addition and twelve layers in bf16. So where results differ, the reference is
run again with noise, and what that does to each result is what rounding may do.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from hlocc.ir.attrs import Array
from hlocc.options import Options
from hlocc.reference.numbers import type_of
from hlocc.support.frozen import frozen
from hlocc.tools.check.cases import Case, Endless, step_limit
from hlocc.tools.check.noise import Noise
from hlocc.tools.compare import Tolerance, difference, epsilon, first_true, is_inexact, mismatches, widened

SAMPLES = 8  # The most noisy runs.
MARGIN = 3  # A result may be off by so many times what any of them was.


class Mismatch(NamedTuple):
    result: int
    text: str
    at: tuple[int, ...] | None = None


@frozen
class _Allowance:
    tolerance: Tolerance
    flips: int = 0  # How many values may differ outright: an argmax at a near tie, say.

    def widened_to(self, noisy: Array, want: Array) -> "_Allowance":
        tolerance = self.tolerance
        if is_inexact(type_of(want)):
            with np.errstate(all="ignore"):
                errors = np.asarray(abs(widened(noisy) - widened(want)))
            spread = float(errors[np.isfinite(errors)].max(initial=0))
            tolerance = Tolerance(tolerance.rtol, max(tolerance.atol or 0, MARGIN * spread))
        return _Allowance(tolerance, max(self.flips, MARGIN * int(mismatches(noisy, want, tolerance).sum())))


class Oracle:
    def __init__(self, case: Case, options: Options, chosen: Tolerance | None = None) -> None:
        """A tolerance that the user has chosen holds for every result."""
        self._case, self._options = case, options
        self._want, self._steps = case.counted()
        self._allowances = [_Allowance(chosen or _last_place(want)) for want in self._want]
        self._seeds = iter(range(0 if chosen else SAMPLES))

    def mismatch(self, results: Sequence[Array]) -> Mismatch | None:
        if len(results) != len(self._want):
            return Mismatch(0, f"there are {len(results)} arrays, not {len(self._want)}")
        while (found := self._first_mismatch(results)) and (seed := next(self._seeds, None)) is not None:
            with suppress(Endless):
                self._sample(seed)
        return found

    def _first_mismatch(self, results: Sequence[Array]) -> Mismatch | None:
        for i, (got, want, allowance) in enumerate(zip(results, self._want, self._allowances)):
            if text := difference(got, want, allowance.tolerance):
                if (got.dtype, got.shape) != (want.dtype, want.shape):
                    return Mismatch(i, text)
                if (bad := mismatches(got, want, allowance.tolerance)).sum() > allowance.flips:
                    return Mismatch(i, text, first_true(bad))
        return None

    def _sample(self, seed: int) -> None:
        noisy = self._case.evaluate(step_limit(self._steps), Noise(self._options, seed))
        if len(noisy) == len(self._want):
            self._allowances = list(map(_Allowance.widened_to, self._allowances, noisy, self._want))


def _last_place(want: Array) -> Tolerance:
    dtype = type_of(want)
    return Tolerance(epsilon(dtype) if is_inexact(dtype) else 0, 0)
