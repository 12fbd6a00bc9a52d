"""Stretches of thunks that need nothing of the host are recorded, and from then on replayed: on a GPU, as a graph.

A stretch runs thunk by thunk the first time, and is recorded when it comes round again. So a program that runs once
pays only for recording its loops, and whatever a device does on first use is over before any recording starts. A
loop of unknown length or a conditional is recorded at once, if the device can decide it: the host then never waits.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial

from hlocc.program import thunks
from hlocc.program.thunks import Thunk
from hlocc.runtime.device import Device
from hlocc.runtime.memory import MOST_LAYOUTS, is_staged
from hlocc.support.frozen import frozen

MOST_STEPS = 2048  # In one recording. A longer counted loop replays one recording of many trips again and again.
NODE_STEPS = 3  # A conditional node, and the kernels that give it its value.

Block = Sequence[Thunk]
_CHOICES = thunks.While, thunks.Conditional


@frozen(eq=False)
class _Stretch:
    thunks: Block
    steps: int


@dataclass(slots=True)
class _Recordings:
    """Those for one layout of memory, by stretch and number of trips."""

    seen: set[tuple[_Stretch, int]] = field(default_factory=set)
    replays: dict[tuple[_Stretch, int], Callable[[], None]] = field(default_factory=dict)
    cleanup: ExitStack = field(default_factory=ExitStack)


class Replayer:
    """`step` runs one thunk, and hands the blocks inside it back to `execute`.

    `at_edge` is called as a recording starts and after each replay, since no kernel overlaps one across those.
    """

    def __init__(
        self,
        device: Device,
        step: Callable[[Thunk], None],
        at_edge: Callable[[], None],
        *,
        device_decides: bool = False,
    ) -> None:
        self._at_edge = at_edge
        self._device, self._step, self._device_decides = device, step, device_decides
        self.is_recording = False
        self._choices: dict[int, _Stretch] = {}  # Each alone, by its identity.
        self._parts: dict[int, list[_Stretch | Thunk]] = {}  # By the identity of the block.
        self._layouts: dict[Hashable, _Recordings] = {}  # The one in use comes last.
        self._current = _Recordings()
        self._in_stretch = False

    def use(self, layout: Hashable) -> bool:
        """Returns whether it is new."""
        known = self._layouts.pop(layout, None)
        self._current = self._layouts[layout] = known or _Recordings()
        if len(self._layouts) > MOST_LAYOUTS:
            self._layouts.pop(next(iter(self._layouts))).cleanup.close()
        return known is None

    def close(self) -> None:
        while self._layouts:
            self._layouts.popitem()[1].cleanup.close()

    def execute(self, block: Block, trips: int = 1) -> None:
        if self._in_stretch:
            self._run(block, trips)
            return
        if id(block) not in self._parts:
            self._parts[id(block)] = list(_split(block, self._device_decides))
        match self._parts[id(block)]:
            case [_Stretch() as whole]:
                together = MOST_STEPS // whole.steps
                for done in range(0, trips, together):
                    self._replay(whole, min(together, trips - done))
            case [_, *_] as parts:
                for _ in range(trips):
                    for part in parts:
                        if isinstance(part, _Stretch):
                            self._replay(part, 1)
                        else:
                            self._step(part)

    def _replay(self, stretch: _Stretch, trips: int, *, at_once: bool = False) -> None:
        known, key = self._current, (stretch, trips)
        work = partial(self._run, stretch.thunks, trips)
        if (at_once or key in known.seen) and key not in known.replays:
            self.is_recording = True
            self._at_edge()
            try:
                known.replays[key] = known.cleanup.enter_context(self._device.record(work))
            finally:
                self.is_recording = False
        known.seen.add(key)
        if key in known.replays:
            known.replays[key]()
            self._at_edge()
        else:
            work()

    def _run(self, block: Block, trips: int) -> None:
        outer, self._in_stretch = self._in_stretch, True
        try:
            for _ in range(trips if block else 0):
                for thunk in block:
                    if isinstance(thunk, _CHOICES) and not self.is_recording:
                        self._replay(self._choices.setdefault(id(thunk), _Stretch([thunk], 1)), 1, at_once=True)
                    else:
                        self._step(thunk)
        finally:
            self._in_stretch = outer


def never_waits(block: Block) -> bool:
    """Whether the host can ask for all its work at once, on a GPU."""
    return all(isinstance(x, thunks.Repeat) or _steps(x, device_decides=True) <= MOST_STEPS for x in thunks.walk(block))


def can_be_node(thunk: Thunk) -> bool:
    """Whether it is a choice that a recording can hold."""
    return isinstance(thunk, _CHOICES) and _steps(thunk, device_decides=True) <= MOST_STEPS


def _split(block: Block, device_decides: bool) -> Iterator[_Stretch | Thunk]:
    """The longest stretches, and the thunks that can be in none."""
    members: list[Thunk] = []
    total = 0
    for thunk in block:
        steps = _steps(thunk, device_decides)
        if members and total + steps > MOST_STEPS:
            yield _Stretch(members, total)
            members, total = [], 0
        if steps > MOST_STEPS:
            yield thunk
        else:
            members.append(thunk)
            total += steps
    if members:
        yield _Stretch(members, total)


def _steps(thunk: Thunk, device_decides: bool) -> int:
    """How much it adds to a recording: more than any can hold, if it needs the host."""
    match thunk:
        case thunks.Launch() | thunks.Copy() | thunks.Memset() | thunks.Fft() | thunks.Gemm():
            return 1
        case thunks.Upload() if is_staged(thunk):
            return 1
        case thunks.Repeat():
            return max(1, thunk.trips * sum(_steps(inner, device_decides) for inner in thunk.body))
        case thunks.While() | thunks.Conditional() if device_decides:
            # A library may add kinds of node that a conditional one cannot hold.
            if not any(isinstance(inner, thunks.Fft | thunks.Gemm) for inner in thunks.walk([thunk])):
                blocks = (*thunks.blocks(thunk), thunk.condition if isinstance(thunk, thunks.While) else ())
                return NODE_STEPS + sum(_steps(inner, device_decides) for block in blocks for inner in block)
    return MOST_STEPS + 1
