"""What a kernel does while the one before it may still be running: programmatic dependent launch.

Every thread waits before its first load or store, and only then lets the next kernel start. So at most two kernels
overlap, and the later touches no buffer until the earlier has ended: reusing a buffer is as safe as it was.
"""

from collections.abc import Mapping

from hlocc.codegen.builder import Builder, Value
from hlocc.codegen.memory import GlobalBuffer, predicated
from hlocc.codegen.roles import thread_index
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.tiling.metrics import fractions_read
from hlocc.tiling.region import Region
from hlocc.tiling.schedule import Schedule

LINE_BYTES = 128
MOST_PREFETCHED = 4  # Weights of one kernel.


def prefetch_weights(
    block: Value, region: Region, schedule: Schedule, weights: Mapping[Instruction, GlobalBuffer]
) -> None:
    """Each thread of the first blocks brings one line of each weight into L2, from the weight's start on."""
    if not 0 < len(weights) < len(region.inputs):  # A kernel with no other input seldom follows another.
        return
    builder, fractions = block.builder, fractions_read(region)
    whole = [node for node in weights if fractions[node] >= 1 and node.shape.bytes >= LINE_BYTES]
    first_wave = min(schedule.blocks, builder.options.target.multiprocessors)
    with builder.when(block < first_wave):
        line = block * schedule.threads + thread_index(builder)
        for node in sorted(whole, key=lambda node: -node.shape.bytes)[:MOST_PREFETCHED]:
            lines = node.shape.bytes // LINE_BYTES
            address = weights[node].pointer + (line * LINE_BYTES).resize(DType.S64)
            predicated(lines >= first_wave * schedule.threads or line < lines, "prefetch.global.L2 [$0];", [], address)


def prefetch_tensor_maps(builder: Builder, numbers: list[int]) -> None:
    if numbers:
        with builder.when(thread_index(builder).eq(0)):
            for number in numbers:
                address = builder.emit(f"ptrtoint ptr %map{number} to i64", DType.S64)
                builder.asm("prefetch.tensormap [$0];", [], address, ordered=True)


def await_earlier_kernel(builder: Builder) -> None:
    builder.asm("griddepcontrol.wait;", [], ordered=True)
    builder.asm("griddepcontrol.launch_dependents;", [], ordered=True)
