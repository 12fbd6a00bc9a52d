"""When a kernel can write an output over one of its inputs."""

from itertools import dropwhile, takewhile

from hlocc.index.expr import Level
from hlocc.index.folds import FOLDS
from hlocc.index.moves import Access
from hlocc.ir.graph import Instruction, post_order
from hlocc.tiling.products import Pipeline
from hlocc.tiling.region import Region
from hlocc.tiling.schedule import Barrier, Part, Schedule, Step, Sweep, Write, flattened
from hlocc.tiling.trace import written


def can_share_buffer(region: Region, schedule: Schedule, output: int, source: Instruction) -> bool:
    """Whether an output must or may be given an input's buffer."""
    if output in schedule.in_place:
        return schedule.in_place[output] is source
    fits = source.shape.bytes == region.outputs[output].shape.bytes and source not in schedule.in_place.values()
    return fits and is_safe_to_overwrite(region, schedule, output, source)


def is_safe_to_overwrite(region: Region, schedule: Schedule, output: int, source: Instruction) -> bool:
    """Whether each element of the input is read only before it is written, by the writer or by its block."""
    readers, writers = schedule.readers[source], schedule.writers[output]
    if not readers:
        return True
    if len(writers) != 1 or source.shape.dtype.bytes != region.outputs[output].shape.dtype.bytes:
        return False
    ((part, write),) = writers
    for reader, read in readers:
        if reader is not part or not (read.offset is write.offset or _is_read_earlier_by_the_block(part, read, write)):
            return False
    steps = [step for step in flattened(part.steps) if not _only_loops(step)]
    last = takewhile(lambda step: isinstance(step, Write), reversed(steps))
    threads = {digit for guard in write.value.guards for digit in guard.digits if digit.level is Level.THREAD}
    replicated = part.kind != "loop" and not threads <= write.offset.digits  # Several threads read what one writes.
    return not replicated and (write in last or _is_done_with(part, write, {read for _, read in readers}))


def _is_done_with(part: Part, write: Write, reads: set[Access]) -> bool:
    """Whether the write is in a sweep that folds, and by then has these reads in registers for the last time."""
    match list(dropwhile(lambda step: write not in step.inner, part.steps)):
        case [Sweep(steps=batch, folds=folds), *later] if all(isinstance(step, Write) for step in (*batch, *later)):
            made, late = (written(step for step in steps if isinstance(step, Write)) for steps in (batch, later))
        case _:
            return False
    held = set(post_order(made, lambda access: () if access.node.op.kind in FOLDS else part.reads[access]))
    known = {fold for step in part.steps if isinstance(step, Sweep) for fold in step.folds}

    def needs(access: Access) -> list[Access]:
        return [] if access in known else part.reads[access]

    folded = post_order([need for fold in folds for need in part.reads[fold]], needs)
    in_place = all(read.offset is write.offset for read in reads)
    return in_place and reads.intersection(folded) <= held and reads.isdisjoint(post_order(late, needs))


def _is_read_earlier_by_the_block(part: Part, read: Access, write: Write) -> bool:
    """Whether the element is in a row that this block alone writes, and the last sweep does not need it."""
    match part.steps:
        case [*_, Barrier(), Sweep(steps=steps)] if write in steps and read.at:
            late = written(step for step in steps if isinstance(step, Write))
        case _:
            return False
    if read in post_order(late, part.reads.__getitem__):
        return False
    length = read.node.shape.dims[-1]
    is_shared = any(digit.level is Level.BLOCK for digit in (write.offset % length).digits)
    return read.offset // length is write.offset // length and not is_shared


def _only_loops(step: Step) -> bool:
    return isinstance(step, Pipeline) or (isinstance(step, Sweep) and not step.folds)
