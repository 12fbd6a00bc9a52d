"""A thunk for each launch, loop and conditional of a schedule."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, cast

from hlocc.codegen.kernels import KernelLaunch
from hlocc.diagnostics import InternalError
from hlocc.ir import attrs
from hlocc.ir.graph import Computation, Instruction, Module
from hlocc.ir.library_calls import library_routine
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import CUBLAS, constant_array, is_marked
from hlocc.ir.ranks import Ranks
from hlocc.lowering.buffers import Buffers
from hlocc.lowering.collectives import thunk_among_ranks
from hlocc.lowering.dataflow import Dataflow
from hlocc.lowering.gemms import gemm_thunk
from hlocc.lowering.launches import is_launch, memset_byte, repeated_byte
from hlocc.lowering.obstacles import elided_constants
from hlocc.lowering.schedule import Schedule, counted_trips
from hlocc.options import Options
from hlocc.program import thunks
from hlocc.program.executable import Executable
from hlocc.program.signature import array_specs
from hlocc.program.thunks import BufferSlice, DeviceArray, Thunk
from hlocc.support.frozen import frozen


def emit_executable(
    source: Module, schedule: Schedule, buffers: Buffers, kernels: Mapping[Instruction, KernelLaunch], options: Options
) -> Executable:
    """The executable without its PTX. Parameters keep the names that they have in `source`."""
    entry = schedule.module.entry
    emitter = _Emitter(schedule, buffers, kernels, options, schedule.chains[entry].flow)
    parameters = [emitter.arrays(node, given.name) for node, given in zip(entry.parameters, source.entry.parameters)]
    return Executable(
        name=source.name,
        arch=options.target.arch,
        parameters=tuple(array for arrays in parameters for array in arrays),
        results=emitter.arrays(entry.root, "result"),
        allocations=buffers.allocations,
        thunks=emitter.thunks(),
        elided=tuple(node.name or "constant" for node in elided_constants(schedule.module)),
        replica_count=schedule.module.replica_count,
        num_partitions=schedule.module.num_partitions,
        dependent_launch=options.kernels_overlap and bool(kernels),
    )


@frozen
class _Emitter:
    schedule: Schedule
    buffers: Buffers
    kernels: Mapping[Instruction, KernelLaunch]
    options: Options
    flow: Dataflow

    def thunks(self) -> tuple[Thunk, ...]:
        nodes = self.flow.computation.instructions
        others = (Op.WHILE, Op.CONDITIONAL, Op.ASYNC_DONE)
        return tuple(self._thunk(node) for node in nodes if is_launch(node) or node.op in others)

    def arrays(self, node: Instruction, name: str = "") -> tuple[DeviceArray, ...]:
        return tuple(map(DeviceArray, array_specs(name or self.schedule.names[node], node.shape), self._slices(node)))

    def _slices(self, *nodes: Instruction) -> tuple[BufferSlice, ...]:
        """One for each array, depth first."""
        pairs = (pair for node in nodes for pair in zip(node.shape.leaves(), self.flow.leaves(node)))
        return tuple(self.buffers.slice(leaf) for (_, shape), leaf in pairs if shape.is_array)

    def _inside(self, computation: Computation) -> "_Emitter":
        return replace(self, flow=self.schedule.chains[computation].flow)

    def _thunk(self, node: Instruction) -> Thunk:
        label = self.schedule.names[node]
        match node.op:
            case Op.FUSION if not is_marked(node, CUBLAS):
                return self._fusion(node, label)
            case Op.COPY:
                return self._copy(node, label)
            case Op.WHILE:
                return self._loop(node, label)
            case Op.ASYNC_DONE:
                return thunks.Wait(label, self.schedule.names[node.operands[0]])
            case Op.CONDITIONAL:
                branches = tuple(self._inside(branch).thunks() for branch in node.calls)
                return thunks.Conditional(label, self._slices(node.operands[0])[0], branches)
        operands = tuple(array for operand in node.operands for array in self.arrays(operand))
        results = self.arrays(node)
        match node:
            case Instruction(Op.FUSION):
                return gemm_thunk(node, label, operands, results[0], self.options)
            case Instruction(Op.INFEED):
                return thunks.Infeed(label, results)
            case Instruction(Op.OUTFEED):
                return thunks.Outfeed(label, operands)
            case Instruction(attrs=attrs.RngState(delta)):
                return thunks.RngState(label, results[0].buffer, delta % 2**64)
            case Instruction(attrs=attrs.Fft(kind, lengths)):
                return thunks.Fft(label, cast(Any, kind), len(lengths), operands[0], results[0])
            case Instruction() if routine := library_routine(node):
                return thunks.LibraryCall(label, "cusolver", routine, operands, results)
            case Instruction(attrs=attrs.CustomCall(target)):
                return thunks.HostCall(label, target, operands, results)
            case Instruction(op) if op.kind in (Kind.COLLECTIVE, Kind.EFFECT, Kind.ASYNC):
                return thunk_among_ranks(node, label, Ranks.of(self.schedule.module), operands, results)
        raise InternalError(f"'{label}' is a '{node.op}' outside any fusion, and no thunk runs that")

    def _fusion(self, node: Instruction, label: str) -> Thunk:
        writes = self._slices(node)
        if (byte := memset_byte(node)) is not None:
            return thunks.Memset(label, writes[0], byte)
        reads = self._slices(*node.operands)
        launch = self.kernels[node]
        return thunks.Launch(
            label, launch.kernel, launch.grid, launch.block, reads, writes, launch.shared_bytes, launch.views
        )

    def _copy(self, node: Instruction, label: str) -> Thunk:
        (destination,), (source,) = self._slices(node), self.flow.leaves(node.operands[0])
        if source and (array := constant_array(source.node)) is not None:
            if (byte := repeated_byte(array)) is not None:
                return thunks.Memset(label, destination, byte)
            if source not in self.buffers.slices:
                return thunks.Upload(label, destination, array.tobytes())
        return thunks.Copy(label, destination, self.buffers.slice(source))

    def _loop(self, node: Instruction, label: str) -> Thunk:
        condition, body = map(self._inside, node.calls)
        if (trips := counted_trips(node)) is not None:
            return thunks.Repeat(label, trips, body.thunks() if trips else ())
        return thunks.While(label, condition.thunks(), condition._slices(node.calls[0].root)[0], body.thunks())
