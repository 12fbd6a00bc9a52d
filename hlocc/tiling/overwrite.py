"""When a kernel can write an output over one of its inputs."""

from collections.abc import Iterable
from itertools import dropwhile, takewhile

from hlocc.index.expr import Level
from hlocc.index.folds import FOLDS
from hlocc.index.moves import Access
from hlocc.ir.graph import Instruction, post_order
from hlocc.support.memo import memo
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
    if replicated or write in last:
        return not replicated
    later = _loaded_after(part).get(write)
    return later is not None and all(read.offset is write.offset and read not in later for _, read in readers)


@memo
def _loaded_after(part: Part) -> dict[Write, set[Access]]:
    """For each write in the part's last sweep, what may be loaded once it has been stored."""
    match list(dropwhile(lambda step: isinstance(step, Write), reversed(part.steps))):
        case [Sweep(steps=steps, folds=folds), *_] if len(batch := _writes(steps)) == len(steps):
            known = {fold for step in part.steps if isinstance(step, Sweep) for fold in step.folds}
        case _:
            return {}

    def needs(access: Access) -> list[Access]:
        return [] if access in known else part.reads[access]

    # What the writes need is still in registers when the folds want it, unless a loop of its own loaded it.
    held = post_order(written(batch), lambda access: () if access.node.op.kind in FOLDS else part.reads[access])
    folded = post_order([need for fold in folds for need in part.reads[fold]], needs)
    return dict.fromkeys(batch, {*folded} - {*held} | {*post_order(written(_writes(part.steps)), needs)})


def _writes(steps: Iterable[Step]) -> list[Write]:
    return [step for step in steps if isinstance(step, Write)]


def _is_read_earlier_by_the_block(part: Part, read: Access, write: Write) -> bool:
    """Whether the element is in a row that this block alone writes, and the last sweep does not need it."""
    match part.steps:
        case [*_, Barrier(), Sweep(steps=steps)] if write in steps and read.at:
            late = written(_writes(steps))
        case _:
            return False
    if read in post_order(late, part.reads.__getitem__):
        return False
    length = read.node.shape.dims[-1]
    is_shared = any(digit.level is Level.BLOCK for digit in (write.offset % length).digits)
    return read.offset // length is write.offset // length and not is_shared


def _only_loops(step: Step) -> bool:
    return isinstance(step, Pipeline) or (isinstance(step, Sweep) and not step.folds)
