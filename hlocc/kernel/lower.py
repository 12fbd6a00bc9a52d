"""The passes that take a planner's steps, which have no waits, to those that are emitted."""

from collections.abc import Iterator

from hlocc.kernel.allocate import SharedMemory
from hlocc.kernel.drain import drain
from hlocc.kernel.overlap import overlap
from hlocc.kernel.ping_pong import ping_pong
from hlocc.kernel.pipeline import pipeline
from hlocc.kernel.specialise import specialise
from hlocc.kernel.steps import Steps
from hlocc.kernel.synchronise import place_barriers, wait_for_products


def lowerings(steps: Steps, threads: int, memory: SharedMemory) -> Iterator[tuple[str, Steps]]:
    """The steps as planned and after each pass, by name. `threads` are those that take the planned steps."""
    yield "plan", steps
    yield "pipeline", (steps := pipeline(steps, threads))
    yield "specialise", (steps := specialise(steps, threads))
    yield "overlap", (steps := overlap(steps))
    yield "ping-pong", (steps := ping_pong(steps))
    yield "wait", (steps := wait_for_products(steps, memory))
    yield "drain", (steps := drain(steps, memory))
    yield "barriers", place_barriers(steps, threads, memory)
