"""Keeps a consumer's tensor cores busy, by putting off the end of each trip until the next has started its products.

Where a trip ends in a product of what it has computed, as attention's does:

for j in 0..n:               s = q k[0]; p = f(s)
  s = q k[j]                 for j in 1..n:
  p = f(s)           ->        s = q k[j]; o += p v[j - 1]
  o += p v[j]                  p = f(s)    (while the second product runs)
                             o += p v[n - 1]

It knows such loops by the ending that `specialise` gives them: a product, a wait for it, and the stage's release.
"""

from collections.abc import Iterator
from dataclasses import replace

from hlocc.kernel.steps import (
    Compute,
    Fetch,
    Loop,
    Mma,
    PeekMaximum,
    Signal,
    Step,
    Steps,
    Take,
    WaitMma,
    When,
    with_bodies,
)
from hlocc.kernel.storage import Fragments


def overlap(steps: Steps) -> Steps:
    result: list[Step] = []
    for step in steps:
        match step := with_bodies(step, overlap):
            case Loop() if any(isinstance(inner, Fetch) for inner in step.steps):
                result.append(step)  # Its next operand needs the same registers. The other warpgroup fills the gap.
            case Loop(steps=[*_, Mma() as last, WaitMma(), Signal() as release]):
                is_chained = isinstance(last.left, Fragments)
                result += _rotated(step, release) if is_chained else _released_late(step, release)
            case _:
                result.append(step)
    return tuple(result)


def _released_late(loop: Loop, release: Signal) -> Steps:
    """A trip waits only for the products of the trip before."""
    work = loop.steps[:-2]
    is_not_first = (loop.digit.expr - loop.first - 1).within(loop.digit.size).guards
    ending = WaitMma(sum(isinstance(step, Mma) for step in work)), replace(release, lag=1, guards=is_not_first)
    has_trips = (loop.stop - loop.first - 1).within(loop.digit.size).guards
    return replace(loop, steps=work + ending), WaitMma(0), replace(release, guards=has_trips)


def _rotated(loop: Loop, release: Signal) -> Steps:
    work = loop.steps[:-2]
    started = next(i for i, step in enumerate(work) if isinstance(step, Take | Compute))
    computed = 1 + max(i for i, step in enumerate(work) if not isinstance(step, Mma))
    head, middle, tail = work[:started], work[started:computed], work[computed:]
    late = [_a_trip_late(step, release) for step in tail]
    steps = (
        replace(loop, steps=(*head, *_without_fast_paths(middle)), end=loop.first + 1),
        replace(loop, steps=(*head, *late, *middle, WaitMma(0), replace(release, lag=1)), first=loop.first + 1),
        *tail,
        WaitMma(0),
        release,
    )
    is_not_empty = loop.stop - loop.first - 1
    return steps if is_not_empty.lo >= 0 else (When((is_not_empty,), steps),)


def _a_trip_late(step: Step, release: Signal) -> Step:
    assert isinstance(step, Mma)
    return replace(step, right=replace(step.right, lag=1)) if step.right.buffer.ring is release.ring else step


def _without_fast_paths(steps: Steps) -> Iterator[Step]:
    """For one trip they are not worth their code."""
    for step in steps:
        if isinstance(step, When):
            yield When((), step.otherwise, results=step.results)
        elif not isinstance(step, PeekMaximum):
            yield step
