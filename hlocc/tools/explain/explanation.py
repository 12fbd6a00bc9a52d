"""All that is known of a compilation, worked out when first asked for. The three forms of the report read it."""

import re
import warnings
from collections.abc import Collection
from dataclasses import asdict
from functools import cached_property
from typing import Any

from hlocc.codegen.llvm import to_ptx
from hlocc.compiler import Compilation
from hlocc.diagnostics import InternalError
from hlocc.hardware.occupancy import Occupancy, occupancy
from hlocc.ir.graph import Computation
from hlocc.ir.metadata import HOW_TO_GET_LINES, has_source_lines
from hlocc.passes.fusion.components import Components
from hlocc.passes.fusion.reasons import Reasons
from hlocc.support.frozen import frozen
from hlocc.tools import ptxas
from hlocc.tools.explain.boundaries import Boundary, describe_boundary
from hlocc.tools.explain.labels import Labels
from hlocc.tools.explain.launches import Kernel, Launch, describe_launches
from hlocc.tools.explain.memory import Memory, describe_memory
from hlocc.tools.reporting import instruction_count, printable


@frozen(eq=False, slots=False)
class Explanation:
    compilation: Compilation

    @cached_property
    def labels(self) -> Labels:
        return Labels(self.compilation.module, self.compilation.schedule.module)

    @cached_property
    def launches(self) -> list[Launch]:
        return describe_launches(self.compilation, self.labels)

    @cached_property
    def memory(self) -> Memory:
        return describe_memory(self.compilation.schedule, self.compilation.buffers, self.labels)

    @cached_property
    def components(self) -> dict[Computation, Components]:
        """Of each computation that runs, under its printed name."""
        times = self.compilation.buffers.times
        running = [computation for computation in self.compilation.schedule.chains if computation.root in times]
        return {renamed: Components(renamed) for renamed in map(self.labels.computations.__getitem__, running)}

    @cached_property
    def boundaries(self) -> list[Boundary]:
        all_components, reasons = self.components.values(), Reasons(self.compilation.options)
        self.compilation.progress("asking why kernels were not fused")
        launches, target = {launch.name: launch for launch in self.launches}, self.compilation.options.target
        separations = (separation for components in all_components for separation in reasons.separations(components))
        return [describe_boundary(separation, launches, self.labels, target) for separation in separations]

    @cached_property
    def hint(self) -> str | None:
        return None if has_source_lines(self.compilation.module) else HOW_TO_GET_LINES

    @cached_property
    def summary(self) -> dict[str, Any]:
        """Bytes, flops and time are totals over every run of every launch."""
        launches, module = self.launches, self.compilation.module
        return {
            "module": printable(module.name),
            "arch": self.compilation.options.target.arch,
            "instructions": instruction_count(module),
            "launches": len(launches),
            "distinct_kernels": self.compilation.kernels.distinct,
            "cost_model_us": round(sum(launch.total_us for launch in launches), 1),
            "traffic_bytes": sum(launch.runs * launch.traffic_bytes for launch in launches),
            "communicated_bytes": sum(launch.runs * launch.communicated_bytes for launch in launches),
            "flops": sum(launch.runs * launch.flops for launch in launches),
        }

    @cached_property
    def ptx(self) -> str:
        return self.compilation.kernels.ptx()

    def kernel_ptx(self) -> dict[str, str]:
        """Each kernel's own text."""
        _, *entries = re.split(r"^(?=\.visible \.entry )", self.ptx, flags=re.MULTILINE)
        return {source.name: entry.rstrip() for source, entry in zip(self.compilation.kernels.sources, entries)}

    def resources(self, kernels: Collection[str]) -> dict[str, ptxas.Resources]:
        """Empty without ptxas. Only the kernels that are asked about are compiled."""
        sources = [source for source in self.compilation.kernels.sources if source.name in kernels]
        if not sources or not ptxas.find_tool("ptxas"):
            return {}
        self.compilation.progress("counting registers")
        ptx = (
            self.ptx if len(sources) == self.compilation.kernels.distinct else to_ptx(sources, self.compilation.options)
        )
        try:
            return ptxas.assemble(ptx).kernels
        except InternalError as error:  # It may be too old for the architecture. The rest of the report still holds.
            warnings.warn(f"registers are not shown, since {error}", stacklevel=1)
            return {}

    def occupancy(self, kernel: Kernel, used: ptxas.Resources) -> Occupancy:
        target = self.compilation.options.target
        return occupancy(kernel.blocks, kernel.threads, used.registers, kernel.shared_bytes, target)

    def as_json(self) -> dict[str, Any]:
        memory, resources = self.memory, self.resources({source.name for source in self.compilation.kernels.sources})
        launches = [asdict(launch) for launch in self.launches]
        for launch, row in zip(self.launches, launches):
            for kernel, figures in zip(launch.kernels, row["kernels"]):
                used = resources.get(kernel.name)
                resident = used and self.occupancy(kernel, used)
                figures |= {
                    "registers": used and used.registers,
                    "spill_bytes": used and used.spill_bytes,
                    "resident_blocks": resident and resident.blocks,
                    "occupancy": resident and resident.share,
                    "occupancy_limit": resident and resident.limit,
                }
        return {
            "summary": self.summary,
            "launches": launches,
            "not_fused": [asdict(boundary) for boundary in self.boundaries],
            "memory": {
                "allocated_bytes": memory.allocated_bytes,
                "peak_bytes": max(memory.live_bytes),
                "peak_step": memory.peak_step,
                "at_peak": [asdict(buffer) for buffer in memory.at_peak],
                "by_source": [dict(zip(("source", "bytes", "buffers"), row)) for row in memory.by_source()],
                "steps": [{"name": name, "live_bytes": size} for name, size in zip(memory.steps, memory.live_bytes)],
            },
        }
