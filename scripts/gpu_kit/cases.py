"""What a step is made of."""

from collections.abc import Callable, Iterator
from dataclasses import field
from pathlib import Path
from typing import Any

from hlocc.support.frozen import frozen

ROOT = Path(__file__).resolve().parents[2]
PASSED, FAILED, NOT_RUN = "passed", "failed", "not run"

Figures = dict[str, Any]
# It runs in another process, so it must pickle. The figures that it yields are kept even if it then fails or dies.
Work = Callable[[], Iterator[Figures] | None]


class Failed(Exception):
    """A wrong result. The message says it all, so no traceback is logged."""


class NotRun(Exception):
    """Something that is needed is absent from this machine."""


@frozen
class Setting:
    shared: Path  # The shared test data. It may be absent.
    scratch: Path  # Empty at the start of a run.
    rehearsal: bool

    def data(self, name: str) -> Path:
        if not (self.shared / name).exists():
            raise NotRun(f"the shared test data lacks {name}")
        return self.shared / name


@frozen
class Case:
    name: str
    work: Work
    ahead: tuple[Work, ...] = ()  # Compilations for a timed case, which are done early and side by side.


@frozen
class Step:
    name: str
    cases: Callable[[Setting], list[Case]]  # The most valuable first.
    seconds: float = 90  # The limit for each case.
    timed: bool = False  # Whether each case has the GPU to itself.
    need: float = 1.0  # The fraction of its cases that must pass.
    rehearsed: int = 3  # How many of them a rehearsal takes.


@frozen
class Outcome:
    status: str
    message: str = ""
    seconds: float = 0.0
    figures: Figures = field(default_factory=dict)
    output: str = ""


@frozen(eq=False)
class Task:
    """A case, or a piece of its work ahead, as a worker takes it."""

    step: str
    case: str
    work: Work
    seconds: float
    timed: bool = False
    is_ahead: bool = False
