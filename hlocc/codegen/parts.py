"""A kernel's body: its parts side by side in the grid. Parts that differ only in their buffers share their code."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from itertools import takewhile

from hlocc.codegen.builder import Builder, Value
from hlocc.codegen.kernel import Kernel, TensorMaps
from hlocc.codegen.memory import GlobalBuffer
from hlocc.codegen.prologue import await_earlier_kernel, prefetch_tensor_maps, prefetch_weights
from hlocc.codegen.steps import StepEmitter
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.kernel.steps import Accumulate, Barrier, Custom, Fetch, InitRing, ProxyFence, Stage, WriteBoxes, steps_of
from hlocc.kernel.verifier import verify
from hlocc.support.frozen import frozen
from hlocc.tiling.overwrite import can_share_buffer
from hlocc.tiling.region import Region
from hlocc.tiling.schedule import Part, Schedule
from hlocc.tiling.trace import written

Port = Instruction | int  # An input, or the number of an output.

MOST_SHARED_PORTS = 16  # Shared code holds its pointers in registers.


@frozen
class _Placed:
    part: Part
    ports: tuple[Port, ...] = ()  # In the order in which its code meets them.


def emit_parts(builder: Builder, region: Region, schedule: Schedule, weights: Collection[Instruction]) -> TensorMaps:
    """Returns what the kernel's tensor maps must describe. `weights` are the inputs that no kernel writes."""
    buffers = _buffers(builder, region, schedule, weights)
    block, first = builder.call("llvm.nvvm.read.ptx.sreg.ctaid.x", DType.S32), 0
    tensor_maps: TensorMaps = {}
    if builder.options.kernels_overlap:
        prefetch_weights(block, region, schedule, {node: buffers[node] for node in weights})
    for twins in _twins(region, schedule.parts):
        part, own = twins[0].part, block - first
        is_ours = builder.constant(True, DType.PRED)
        if len(twins) < len(schedule.parts):
            is_ours = own.bitcast(DType.U32) < len(twins) * part.grid
        verify(part.lowered, part.block_threads, part.memory, builder.options.target)
        with builder.when(is_ours):
            chosen = buffers
            if len(twins) > 1:
                chosen, own = buffers | _choose_buffers(own, twins, buffers), own.in_ring(part.grid)
            inputs = {node: chosen[node] for node in region.inputs}
            outputs = [chosen[output] for output in range(len(region.outputs))]
            _emit_part(Kernel(builder, region, part, own, inputs, outputs, tensor_maps), part)
        first += len(twins) * part.grid
    return tensor_maps


def _emit_part(kernel: Kernel, part: Part) -> None:
    emitter, builder, maps = StepEmitter(kernel, part.lowered), kernel.builder, kernel.tensor_maps
    setup = list(takewhile(lambda step: isinstance(step, InitRing | ProxyFence | Barrier), part.lowered))
    views = dict.fromkeys((box.view, stage.rounds) for stage in steps_of(Stage, part.lowered) for box in stage.boxes)
    views |= dict.fromkeys((write.box.view, False) for write in steps_of(WriteBoxes, part.lowered))
    prefetch_tensor_maps(builder, [maps.setdefault(view, len(maps)) for view in views])
    emitter.emit(setup)
    if builder.options.kernels_overlap:
        await_earlier_kernel(builder)
    emitter.emit(part.lowered[len(setup) :])


def _buffers(
    builder: Builder, region: Region, schedule: Schedule, weights: Collection[Instruction]
) -> dict[Port, GlobalBuffer]:
    pointers = (Value(builder, f"%p{i}", DType.S64) for i in range(len(region.inputs) + len(region.outputs)))
    buffers: dict[Port, GlobalBuffer] = {}
    for node in region.inputs:
        if builder.options.kernels_overlap:  # ptxas may move a load of what is read-only above the wait.
            is_written = node not in weights
        else:
            is_written = any(can_share_buffer(region, schedule, output, node) for output in range(len(region.outputs)))
        buffers[node] = GlobalBuffer(next(pointers), node.shape.dtype, read_only=not is_written)
    return buffers | {i: GlobalBuffer(next(pointers), node.shape.dtype) for i, node in enumerate(region.outputs)}


def _twins(region: Region, parts: Sequence[Part]) -> list[list[_Placed]]:
    """The parts in groups that compute the same from their ports, at the same indices."""
    twins: dict[Hashable, list[_Placed]] = defaultdict(list)
    for number, part in enumerate(parts):
        writes = part.writes
        own = region.cone(tuple(access.node for access in written(writes)))
        ports: tuple[Port, ...] = (*own.inputs, *dict.fromkeys(write.output for write in writes))
        if len(ports) > MOST_SHARED_PORTS or part.tiling or steps_of(Custom, part.steps):
            twins[number].append(_Placed(part))
            continue
        places = tuple(
            (ports.index(write.output), write.offset, write.value.at, write.value.guards) for write in writes
        )
        axes = tuple(step.axis for step in steps_of(Accumulate, part.steps))
        slots = tuple(step.slot for step in steps_of(Fetch, part.steps))
        twins[part.blocks, own.key, places, axes, slots].append(_Placed(part, ports))
    return list(twins.values())


def _choose_buffers(
    block: Value, twins: Sequence[_Placed], buffers: Mapping[Port, GlobalBuffer]
) -> dict[Port, GlobalBuffer]:
    """The first twin's ports, pointing at the buffers of the twin that the block belongs to."""
    builder, grid = block.builder, twins[0].part.grid
    varying = [ports for ports in zip(*(twin.ports for twin in twins)) if len(set(ports)) > 1]
    pointers = [builder.variable(buffers[ports[0]].pointer) for ports in varying]

    def search(low: int, high: int) -> None:
        if (middle := (low + high) // 2) > low:
            builder.either(block < middle * grid, lambda: search(low, middle), lambda: search(middle, high))
        else:
            for pointer, ports in zip(pointers, varying):
                pointer.value = buffers[ports[low]].pointer

    search(0, len(twins))
    return {
        ports[0]: GlobalBuffer(pointer.value, buffers[ports[0]].dtype, all(buffers[port].read_only for port in ports))
        for pointer, ports in zip(pointers, varying)
    }
