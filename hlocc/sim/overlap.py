"""Programmatic dependent launch. Kernels run in turn here, so the sanitizer is told what a GPU might still be running.

A dependent kernel may start once every block of the one before has exited or run `griddepcontrol.launch_dependents`.
Its own `griddepcontrol.wait` ends when that kernel has. Still earlier ones have ended by then only if that one waited.
"""

from collections.abc import Sequence
from enum import IntEnum, auto

from hlocc.sim.memory import Window
from hlocc.support.frozen import frozen


class Hazard(IntEnum):
    """For how long an earlier kernel's access may conflict."""

    NONE = 0
    UNTIL_WAIT = auto()
    THROUGHOUT = auto()


@frozen
class Running:
    """A range that an earlier kernel may still use."""

    kernel: str
    start: int
    end: int
    is_written: bool
    hazard: Hazard

    def conflicts(self, window: Window, writing: bool) -> bool:
        return (writing or self.is_written) and max(self.start, window.start) < min(self.end, window.end)


def worst_conflict(running: Sequence[Running], window: Window, writing: bool) -> Running | None:
    return max((x for x in running if x.conflicts(window, writing)), key=lambda x: x.hazard, default=None)


def still_running(
    earlier: Sequence[Running], kernel: str, windows: Sequence[Window], *, waited: bool, released_early: bool
) -> list[Running]:
    """When the next kernel starts. `released_early` says that a warp let it start before waiting."""
    running = [Running(kernel, x.start, x.end, x.writable, Hazard.UNTIL_WAIT) for x in windows]
    for x in earlier:
        if x.hazard is Hazard.THROUGHOUT or not waited:
            running.append(Running(x.kernel, x.start, x.end, x.is_written, Hazard.THROUGHOUT))
        elif released_early:
            running.append(x)
    return list(dict.fromkeys(running))
