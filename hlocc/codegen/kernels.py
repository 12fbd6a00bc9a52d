"""Fusions to kernels. Fusions of the same structure share one."""

import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from hlocc.codegen.builder import Builder
from hlocc.codegen.llvm import KernelSource, llvm_text, to_ptx
from hlocc.codegen.parts import emit_parts
from hlocc.diagnostics import CompileError
from hlocc.index.digits import ceil_div
from hlocc.index.expr import Level
from hlocc.ir.graph import Instruction
from hlocc.kernel.steps import Stage, View, steps_of
from hlocc.options import Options
from hlocc.program.thunks import TensorView
from hlocc.support.frozen import frozen
from hlocc.target import MAX_THREAD_REGISTERS, REGISTERS, WARPGROUP_SIZE, Dim3, Target
from hlocc.tiling.plan import Plan, plan_alike
from hlocc.tiling.region import Region
from hlocc.tiling.schedule import Refusal, Schedule, format_schedule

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
    launches: dict[Instruction, KernelLaunch]
    options: Options
    plans: dict[str, Plan]  # By the kernel's name.

    @property
    def distinct(self) -> int:
        return len(self.sources)

    def schedules(self) -> str:
        return "\n".join(format_schedule(name, plan.schedule) for name, plan in self.plans.items())

    def llvm(self) -> str:
        return llvm_text(self.sources)

    def ptx(self) -> str:
        return to_ptx(self.sources, self.options)


def generate(fusions: Mapping[Instruction, frozenset[int]], options: Options) -> Kernels:
    """Each fusion comes with the numbers of its weights: the operands that nothing in the program writes."""
    names: dict[KernelSource, str] = {}  # Different fusions may come to the same code.
    known: dict[Plan, KernelLaunch] = {}
    launches: dict[Instruction, KernelLaunch] = {}
    plans: dict[str, Plan] = {}
    planned = {fusion: _plan(fusion, options) for fusion in fusions}
    common: dict[Plan, frozenset[int]] = {}  # The weights of all the fusions that share a kernel.
    for fusion, plan in planned.items():
        common[plan] = common.get(plan, fusions[fusion]) & fusions[fusion]
    for fusion, plan in planned.items():
        if plan not in known:
            region, schedule = plan.region, plan.schedule
            parameters = len(region.inputs) + len(region.outputs)
            builder = Builder(options)
            weights = [region.inputs[number] for number in sorted(common[plan])]
            with _more_frames(FRAMES_PER_NODE * len(region.nodes)):
                views = tuple(_tensor_view(region, *entry) for entry in emit_parts(builder, region, schedule, weights))
            body = builder.body()
            # Warps can trade registers only if ptxas gives them all.
            greedy = "setmaxnreg" in body or _has_registers_to_spare(schedule, options.target)
            threads = schedule.threads if greedy or _needs_a_register_limit(schedule) else None
            least_blocks = 1 if greedy else 2 if _waits_for_indices(schedule) else None
            source = KernelSource("", parameters, threads, body, least_blocks, len(views))
            name = names.setdefault(source, f"k{len(names)}_{re.sub('[^A-Za-z0-9]+', '_', fusion.name)[:48]}")
            grid, block = (schedule.blocks, 1, 1), (schedule.threads, 1, 1)
            plans.setdefault(name, plan)
            known[plan] = KernelLaunch(name, grid, block, schedule.shared_bytes, views)
        launches[fusion] = known[plan]
    sources = tuple(replace(source, name=name) for source, name in names.items())
    return Kernels(sources, launches, options, plans)


def _plan(fusion: Instruction, options: Options) -> Plan:
    try:
        return plan_alike(fusion, options)
    except Refusal as refusal:
        raise CompileError(fusion.span, f"'{fusion.name}' cannot be compiled: {refusal}") from None


def _needs_a_register_limit(schedule: Schedule) -> bool:
    """Told the size of a block, ptxas keeps to the registers that it can have, but also spills to fit one more."""
    return schedule.threads * MAX_THREAD_REGISTERS > REGISTERS or any(part.tiling for part in schedule.parts)


def _waits_for_indices(schedule: Schedule) -> bool:
    """Whether a product gathers in each step of k, and has the registers for a second block to work meanwhile."""
    part, *others = schedule.parts
    tiling = part.tiling
    if others or not tiling or tiling.problem.span or tiling.raw or part.block_threads != 2 * WARPGROUP_SIZE:
        return False
    loads = (load for stage in steps_of(Stage, part.steps) for load in (*stage.sources, *stage.inputs))
    gathers = any(digit.level is Level.LOOP for load in loads for x in load.offset.lookups for digit in x.digits)
    return gathers and 2 * part.threads * (tiling.accumulator_registers + tiling.staging_registers) <= REGISTERS


def _has_registers_to_spare(schedule: Schedule, target: Target) -> bool:
    """Whether using fewer would bring no more blocks to a multiprocessor. ptxas, which cannot tell, spills for that."""
    by_grid = ceil_div(schedule.blocks, target.multiprocessors)
    blocks = min(by_grid, target.shared_bytes // max(schedule.shared_bytes, 1))
    return blocks == 1 or blocks * schedule.threads * MAX_THREAD_REGISTERS <= REGISTERS


@contextmanager
def _more_frames(count: int) -> Iterator[None]:
    """Only for a while: the limit is also what keeps parsers written in C, such as JSON's, from crashing."""
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + count)
    try:
        yield
    finally:
        sys.setrecursionlimit(limit)


def _tensor_view(region: Region, view: View, rounds: bool) -> TensorView:
    buffer = region.inputs.index(view.node) if view.output is None else len(region.inputs) + view.output
    return TensorView(buffer, view.node.shape.dtype.bytes, view.start, view.dims, view.strides, view.box, rounds)
