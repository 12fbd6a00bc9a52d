"""Fusions to kernels. Fusions of the same structure share one."""

import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from hlocc.codegen.builder import Builder, Value
from hlocc.codegen.kernel import Kernel
from hlocc.codegen.llvm import KernelSource, llvm_text, to_ptx
from hlocc.codegen.memory import GlobalBuffer
from hlocc.codegen.steps import emit_steps
from hlocc.diagnostics import CompileError
from hlocc.frozen import frozen
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Instruction
from hlocc.options import Options
from hlocc.program.thunks import Dim3, TensorView
from hlocc.tiling.boxes import View
from hlocc.tiling.overwrite import can_share_buffer
from hlocc.tiling.plan import Plan, plan_alike
from hlocc.tiling.region import Region
from hlocc.tiling.schedule import Refusal, Schedule, writes_of

FRAMES_PER_NODE = 200  # `Kernel.read` recurses, as deep as a fusion is long. The fusion pass bounds that.


@frozen
class KernelLaunch:
    kernel: str
    grid: Dim3
    block: Dim3
    shared_bytes: int
    views: tuple[TensorView, ...] = ()


@frozen
class Kernels:
    sources: tuple[KernelSource, ...]
    launches: dict[Instruction, tuple[KernelLaunch, ...]]
    options: Options

    @property
    def distinct(self) -> int:
        return len(self.sources)

    def llvm(self) -> str:
        return llvm_text(self.sources)

    def ptx(self) -> str:
        return to_ptx(self.sources, self.options)


def generate(fusions: Sequence[Instruction], options: Options) -> Kernels:
    names: dict[KernelSource, str] = {}  # Different fusions may come to the same code.
    known: dict[Plan, KernelLaunch] = {}
    launches: dict[Instruction, tuple[KernelLaunch, ...]] = {}
    for fusion in fusions:
        try:
            plan = plan_alike(fusion, options)
        except Refusal as refusal:
            raise CompileError(fusion.span, f"'{fusion.name}' cannot be compiled: {refusal}") from None
        if plan not in known:
            region, schedule = plan.region, plan.schedule
            parameters = len(region.inputs) + len(region.outputs)
            with _more_frames(FRAMES_PER_NODE * len(region.nodes)):
                body, views = _body(region, schedule, options)
            min_blocks = 1 if "setmaxnreg" in body else None  # Warps can trade registers only if ptxas gives them all.
            source = KernelSource("", parameters, schedule.threads, body, min_blocks, len(views))
            name = names.setdefault(source, f"k{len(names)}_{re.sub('[^A-Za-z0-9]+', '_', fusion.name)[:48]}")
            grid, block = (schedule.blocks, 1, 1), (schedule.threads, 1, 1)
            known[plan] = KernelLaunch(name, grid, block, schedule.shared_bytes, views)
        launches[fusion] = (known[plan],)
    return Kernels(tuple(replace(source, name=name) for source, name in names.items()), launches, options)


@contextmanager
def _more_frames(count: int) -> Iterator[None]:
    """Only for a while: the limit is also what keeps parsers written in C, such as JSON's, from crashing."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + count)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def _body(region: Region, schedule: Schedule, options: Options) -> tuple[str, tuple[TensorView, ...]]:
    builder = Builder(options)
    pointers = (Value(builder, f"%p{i}", DType.S64) for i in range(len(region.inputs) + len(region.outputs)))

    def space(node: Instruction) -> str:
        is_written = any(can_share_buffer(region, schedule, output, node) for output in range(len(region.outputs)))
        return "global" if is_written else "global.nc"

    inputs = {node: GlobalBuffer(next(pointers), node.shape.dtype, space(node)) for node in region.inputs}
    outputs = [GlobalBuffer(next(pointers), node.shape.dtype) for node in region.outputs]
    block, first = builder.call("llvm.nvvm.read.ptx.sreg.ctaid.x", DType.S32), 0
    views: dict[View, int] = {}
    for part in schedule.parts:
        own = block - first
        is_ours = own.bitcast(DType.U32) < part.grid if len(schedule.parts) > 1 else builder.constant(True, DType.PRED)
        if part.kind == "loop" and all(write.value.node.shape.size == 1 for write in writes_of(part)):
            # A load of a lone element has no index to guard it, and would race with the store that updates it.
            is_ours &= builder.call("llvm.nvvm.read.ptx.sreg.tid.x", DType.S32) < 1
        with builder.when(is_ours):
            emit_steps(Kernel(builder, region, part, own, inputs, outputs, views), part.steps)
        first += part.grid
    return builder.body(), tuple(_tensor_view(region, view) for view in views)


def _tensor_view(region: Region, view: View) -> TensorView:
    read, width = region.inputs.index(view.node), view.node.shape.dtype.bytes
    return TensorView(read, width, view.start, view.dims, view.strides, view.box)
