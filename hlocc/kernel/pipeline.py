"""The pipeliner for operands that the multiplying threads fetch themselves. With three stages:

for k in 0..n:                   for early in 0..2:
  stage a[k]             ->        stage a[early]; commit
  mma a                          for k in 0..n:
                                   wait until 1 group is pending; barrier
                                   stage a[k + 2] where a[k - 1] was
                                   mma a; commit
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from hlocc.hardware.atoms import CP_ASYNC
from hlocc.index.digits import loop_digit
from hlocc.index.expr import Expr, Within, substituted
from hlocc.index.moves import Access
from hlocc.kernel.steps import (
    Advance,
    Barrier,
    CommitCopies,
    Compute,
    Fetch,
    Let,
    Loop,
    Mma,
    ProxyFence,
    Round,
    Stage,
    Step,
    Steps,
    WaitCopies,
    WaitMma,
    steps_of,
    with_bodies,
)
from hlocc.kernel.storage import Buffer


def pipeline(steps: Steps, threads: int) -> Steps:
    """Gives each operand that threads fetch its waits, and fetches those of a loop some trips ahead."""
    mmas = steps_of(Mma, steps)
    if not mmas:
        return steps
    operands = {buffer for mma in mmas for buffer in mma.loads}
    operands |= {stage.buffer for stage in steps_of(Stage, steps) if stage.copy is CP_ASYNC}
    operands |= {x.buffer for x in steps_of(Fetch, steps) if x.buffer.ring and not x.buffer.ring.has_mbarriers}
    return _Pipeliner(operands, threads, mmas[0].accumulator.atom.is_asynchronous).body(steps)


class _Pipeliner:
    def __init__(self, operands: set[Buffer], threads: int, is_asynchronous: bool) -> None:
        self.operands, self.threads, self.is_asynchronous = operands, threads, is_asynchronous

    def _fetches(self, steps: Steps) -> list[Stage]:
        stages = (step for step in steps if isinstance(step, Stage))
        return [stage for stage in stages if stage.buffer in self.operands and not stage.copy.uses_mbarrier]

    def body(self, steps: Steps) -> Steps:
        once = [stage for stage in self._fetches(steps) if not stage.buffer.ring]
        result: list[Step] = []
        for step in steps:
            step = with_bodies(step, self.body)
            if isinstance(step, Loop) and (stages := self._fetches(step.steps)):
                result += self._pipelined(step, stages)
                continue
            result.append(step)
            if once and step is once[-1] and not _are_covered(once, steps):
                result += [CommitCopies()] * _any_copies(once)
                result += self._arrival(once, pending=0)
        return tuple(result)

    def _arrival(self, stages: Sequence[Stage], pending: int) -> Iterator[Step]:
        """After these, the tiles can be multiplied."""
        if _any_copies(stages):
            yield WaitCopies(pending)
        yield from (Round(stage) for stage in stages if stage.rounds and stage.copy is CP_ASYNC)
        if self.is_asynchronous:
            yield ProxyFence()
        yield Barrier(self.threads)

    def _pipelined(self, loop: Loop, stages: list[Stage]) -> Iterator[Step]:
        ring = stages[0].buffer.ring
        assert ring
        ahead, commit = ring.stages - 1, [CommitCopies()] * _any_copies(stages)
        early = loop_digit("early", ahead)
        naming, first_tiles = _for_trip(stages, loop, loop.first + early.expr)
        yield Loop(early, (Advance(ring), naming, *first_tiles, *commit))
        yield Advance(ring)  # Past the stage that is still empty, so that the next is the first again.

        naming, later = _for_trip(stages, loop, loop.digit.expr + ahead)
        later = [replace(stage, lag=1) for stage in later]
        copies = [stage for stage in later if stage.copy is CP_ASYNC]
        computed = [stage for stage in later if stage.copy is not CP_ASYNC]
        loading = [Compute(stage.inputs) for stage in computed if stage.inputs]
        work = [step for step in loop.steps if step not in stages]
        body = [Advance(ring), naming, *self._arrival(stages, pending=ahead - 1)]
        if self.is_asynchronous:
            # The last trip's products may still be reading their stage, until every warp has waited for them.
            own = sum(isinstance(step, Mma) for step in work)
            body += [*loading, *work, WaitMma(own), Barrier(self.threads), *copies]
        else:
            body += [*copies, *loading, *work]
        yield replace(loop, steps=(*body, *commit, *computed))
        if self.is_asynchronous:
            yield WaitMma(0)
        if commit:
            yield WaitCopies(0)
        yield Barrier(self.threads)


def _any_copies(stages: Sequence[Stage]) -> bool:
    return any(stage.copy is CP_ASYNC for stage in stages)


def _are_covered(once: Sequence[Stage], steps: Steps) -> bool:
    """Whether the first product waits for a later group of copies anyway."""
    copied = {stage.buffer for stage in steps_of(Stage, steps) if stage.copy is CP_ASYNC and stage.buffer.ring}
    needs_rounding = any(stage.rounds and stage.copy is CP_ASYNC for stage in once)
    return not needs_rounding and not copied.isdisjoint(steps_of(Mma, steps)[0].loads)


def _for_trip(stages: Sequence[Stage], loop: Loop, trip: Expr) -> tuple[Let, list[Stage]]:
    """The stages as they are in another trip, and the step that names it.

    Past the last trip, nothing is copied. What is computed is the last tile again, which is cheaper than guarding it.
    """
    fetched = loop_digit(f"next_{loop.digit.name}", loop.digit.size)
    exists = (loop.stop - trip - 1).within(loop.digit.size).guards

    def moved(value: Expr) -> Expr:
        return substituted(value, loop.digit, fetched.expr)

    def element(access: Access) -> Access:
        guards = tuple(Within.of(moved(guard.value), guard.size) for guard in access.guards)
        return Access(access.node, tuple(map(moved, access.at)), guards)

    return Let(fetched, "min", (trip,)), [
        replace(
            stage,
            value=element(stage.value),
            guards=stage.guards + exists if stage.copy is CP_ASYNC else stage.guards,
            sources=tuple(map(element, stage.sources)),
            inputs=tuple(map(element, stage.inputs)),
        )
        for stage in stages
    ]
