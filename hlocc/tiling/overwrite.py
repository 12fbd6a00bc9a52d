"""When a kernel can write an output over one of its inputs."""

from collections import defaultdict
from itertools import count, groupby

from hlocc.index.expr import Level, digits_of
from hlocc.index.folds import FOLDS
from hlocc.index.moves import Access
from hlocc.ir.graph import Instruction, post_order
from hlocc.kernel.steps import Barrier, Steps, When, Write, steps_of
from hlocc.support.memo import memo
from hlocc.tiling.region import Region
from hlocc.tiling.schedule import Part, Schedule


def can_share_buffer(region: Region, schedule: Schedule, output: int, source: Instruction) -> bool:
    """Whether an output must or may be given an input's buffer."""
    if output in schedule.in_place:
        return schedule.in_place[output] is source
    fits = source.shape.bytes == region.outputs[output].shape.bytes and source not in schedule.in_place.values()
    return fits and is_safe_to_overwrite(region, schedule, output, source)


def is_safe_to_overwrite(region: Region, schedule: Schedule, output: int, source: Instruction) -> bool:
    """Whether each element of the input is read only before it is written, by the writer or by its block."""
    if schedule.overwritable is not None:
        return (output, source) in schedule.overwritable
    readers, writers = schedule.readers[source], schedule.writers[output]
    if not readers:
        return True
    if len(writers) != 1 or source.shape.dtype.bytes != region.outputs[output].shape.dtype.bytes:
        return False
    ((part, write),) = writers
    low, high = write.offset.lo, write.offset.hi
    readers = [(reader, read) for reader, read in readers if low <= read.offset.hi and read.offset.lo <= high]
    if not readers:  # As where one row is made of another.
        return True
    if any(reader is not part for reader, _ in readers):
        return False
    others = [read for _, read in readers if read.offset is not write.offset]
    if not all(_is_in_a_row_of_the_block(read, write) for read in others) or _is_read_by_several(part, write):
        return False
    timeline = _timeline(part)
    written = timeline.writes[write]
    # Other threads' reads must have been done by the last barrier.
    settled = max((time for time in timeline.barriers if time < written), default=0)
    for _, read in readers:
        last = timeline.last_loads.get(read, 0)
        if last >= (settled if read in others else written):
            return False
    return True


def _is_in_a_row_of_the_block(read: Access, write: Write) -> bool:
    """Whether the element is in the row that is being written, all of which is this block's."""
    length = read.node.shape.dims[-1] if read.at else 1
    is_shared = any(digit.level is Level.BLOCK for digit in (write.offset % length).digits)
    return length > 1 and read.offset // length is write.offset // length and not is_shared


def _is_read_by_several(part: Part, write: Write) -> bool:
    """Whether a guard picks one of several threads that all have the element, and so have all read for it."""
    picking = {digit for digit in digits_of(write.value.guards) if digit.level is Level.THREAD} - write.offset.digits
    picked_earlier = digits_of(
        margin for when in steps_of(When, part.steps) if write in when.steps for margin in when.margins
    )
    return not picking <= picked_earlier


class _Timeline:
    """The order in which a thread loads and stores. The passes only ever move a load earlier."""

    def __init__(self, part: Part) -> None:
        self.last_loads: dict[Access, int] = defaultdict(int)
        self.writes: dict[Write, int] = {}
        self.barriers: list[int] = []
        self._reads, self._clock = part.reads, count(1)
        self._go_through(part.steps, set(), is_outermost=True)

    def _go_through(self, steps: Steps, known: set[Access], *, is_outermost: bool = False) -> None:
        """As the generator does. What a loop or a branch computes is not known after it."""
        for is_write, group in groupby(steps, lambda step: isinstance(step, Write)):
            batch = list(group)
            if is_write:
                self._compute([need for write in batch for need in write.needs], known)
            for step in batch:
                if isinstance(step, Write):
                    self.writes[step] = next(self._clock)
                    continue
                if isinstance(step, Barrier) and is_outermost:
                    self.barriers.append(next(self._clock))
                for body in (step.steps, step.otherwise) if isinstance(step, When) else (step.inner,):
                    self._go_through(body, set(known))
                self._compute(list(step.needs), set(known) if isinstance(step, When) else known)
                known.update(step.gives)

    def _compute(self, roots: list[Access], known: set[Access]) -> None:
        now = next(self._clock)

        def needs(access: Access) -> list[Access]:
            return [need for need in self._reads.get(access, ()) if need not in known]

        wanted = [root for root in roots if root not in known]
        self.last_loads.update(dict.fromkeys(post_order(wanted, needs), now))
        # A thread folds alone in a loop, and keeps nothing from inside that.
        known.update(post_order(wanted, lambda access: () if access.node.op.kind in FOLDS else needs(access)))


_timeline = memo(_Timeline)
