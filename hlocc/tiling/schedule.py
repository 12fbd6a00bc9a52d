"""A planned kernel: parts that run side by side, each a list of steps of the kernel language."""

from collections import defaultdict
from functools import cached_property

from hlocc.index.folds import Axis
from hlocc.index.moves import Access
from hlocc.ir.graph import Instruction
from hlocc.kernel.allocate import SharedMemory, allocate
from hlocc.kernel.lower import lowerings
from hlocc.kernel.printer import INDENT, format_memory, format_steps
from hlocc.kernel.steps import Steps, When, Write, flattened, steps_of
from hlocc.support.frozen import frozen
from hlocc.tiling.products.problem import Tiling

Reads = dict[Access, list[Access]]  # Each element that a thread computes or loads, and those it needs for that.


class Refusal(Exception):
    """Why some instructions cannot be one kernel, in words that a user can act on."""


@frozen(eq=False, slots=False)
class Part:
    """Blocks that compute some of a kernel's outputs."""

    title: str  # Only for people: "loop", "row reduction", ...
    blocks: int
    threads: int  # That take the steps. Roles that the passes split off get more.
    steps: Steps  # As planned, with no waits.
    reads: Reads
    tiling: Tiling | None = None  # If it uses tensor cores.
    instructions: int = 0  # What each thread executes that `reads` does not show.
    resident: int | None = None  # If given, at most so many blocks are launched, and its steps loop over the rest.
    serial_us: float = 0  # Of updates that wait for each other, which `reads` does not show either.
    window: Axis | None = None  # The positions of its one fold, if `reads` has only the run that they cover.
    skipped: float = 0  # The share of its loops' trips that a mask saves, as far as is known before it runs.

    @property
    def grid(self) -> int:
        return min(self.blocks, self.resident or self.blocks)

    @property
    def block_threads(self) -> int:
        return self.tiling.tiles.block_threads if self.tiling else self.threads

    @cached_property
    def memory(self) -> SharedMemory:
        return allocate(self.steps)

    @cached_property
    def writes(self) -> list[Write]:
        return steps_of(Write, self.steps)

    @property
    def only_writes(self) -> bool:
        """Whether each thread works alone, so that any size of block would do."""
        return all(isinstance(step, Write | When) for step in flattened(self.steps))

    @cached_property
    def lowered(self) -> Steps:
        """The steps that are emitted."""
        *_, (_, steps) = lowerings(self.steps, self.threads, self.memory)
        return steps


@frozen(slots=False)
class Schedule:
    parts: tuple[Part, ...]
    in_place: dict[int, Instruction]  # The outputs that must have an input's buffer, since only a part is written.
    overwritable: frozenset[tuple[int, Instruction]] | None = None  # Output and input, if the planner says which.

    @property
    def blocks(self) -> int:
        return sum(part.grid for part in self.parts)

    @property
    def threads(self) -> int:
        return self.parts[0].block_threads

    @property
    def shared_bytes(self) -> int:
        return max(part.memory.bytes for part in self.parts)

    @cached_property
    def readers(self) -> dict[Instruction, list[tuple[Part, Access]]]:
        readers = defaultdict(list)
        for part in self.parts:
            for access in part.reads:
                readers[access.node].append((part, access))
        return readers

    @cached_property
    def writers(self) -> dict[int, list[tuple[Part, Write]]]:
        """By output."""
        writers = defaultdict(list)
        for part in self.parts:
            for write in part.writes:
                writers[write.output].append((part, write))
        return writers


def format_schedule(name: str, schedule: Schedule) -> str:
    """The text of `--emit schedule`, for one kernel."""
    sizes = f"{schedule.blocks} blocks of {schedule.threads} threads, {schedule.shared_bytes} bytes of shared memory"
    lines = [f"kernel {name}: {sizes}"]
    for part in schedule.parts:
        lines.append(
            f"{INDENT}part {part.title}, {part.blocks} blocks{f', {part.tiling.tiles}' if part.tiling else ''}:"
        )
        lines += [2 * INDENT + line for line in (*format_memory(part.memory), *format_steps(part.lowered))]
    return "\n".join(lines) + "\n"
