"""The figures of `hlocc bench`. The fields of these records are the keys of its JSON."""

import statistics
from collections.abc import Sequence

import numpy as np

from hlocc.compiler import Compilation
from hlocc.diagnostics import DeviceError
from hlocc.hardware.atoms import tensor_rate
from hlocc.ir.attrs import Array
from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.ir.printer import format_module
from hlocc.lowering.launches import launching
from hlocc.options import Options
from hlocc.runtime.cuda.gpus import Gpu
from hlocc.support.frozen import frozen
from hlocc.tiling import metrics
from hlocc.tiling.precision import tensor_type
from hlocc.tiling.region import Region
from hlocc.tiling.tuning import contractions
from hlocc.tools.measure import Timing, cache_flusher, deviation, time_launches, time_program
from hlocc.tools.xla import Xla

MOST_PROFILED_RUNS = 5  # A profile costs far more than the run that it watches.
EVENT_RESOLUTION_US = 0.5


@frozen
class KernelFigures:
    name: str
    runs: int  # In one run of the program. A loop of unknown length counts as one trip.
    us: float  # For all of those, as are the bytes and the flops.
    bytes: int
    flops: int
    share_of_bandwidth: float  # Of the measured copy's.
    share_of_peak: float  # Of the architecture's nominal rate for the type.


@frozen
class XlaFigures:
    median_us: float
    speedup: float  # XLA's time over hlocc's.
    deviation: float | None  # None if no bound covers it.
    tolerance: float
    agrees: bool


@frozen
class Figures:
    file: str
    median_us: float
    min_us: float
    max_us: float
    has_nan: bool
    kernels: list[KernelFigures]
    xla: XlaFigures | None
    xla_problem: str | None  # Why it was not timed.


@frozen
class Bench:
    gpu: Gpu
    bytes_per_us: float
    xla: Xla | str  # Or why there is none.
    runs: int

    def measure(self, file: str, compilation: Compilation, arrays: Sequence[Array], tolerance: float) -> Figures:
        compilation.progress(f"timing {file}")
        timing = time_program(compilation.executable, arrays, self.gpu, self.runs)
        kernels = self._kernels(compilation, arrays)
        has_nan = any(bool((result != result).any()) for result in timing.results)
        compilation.progress(f"timing {file} with XLA")
        try:
            xla, problem = self._beside_xla(format_module(compilation.module), arrays, timing, tolerance), None
        except DeviceError as error:
            xla, problem = None, str(error)
        return Figures(
            file, timing.median_us, min(timing.times_us), max(timing.times_us), has_nan, kernels, xla, problem
        )

    def _kernels(self, compilation: Compilation, arrays: Sequence[Array]) -> list[KernelFigures]:
        times = time_launches(compilation.executable, arrays, self.gpu, min(self.runs, MOST_PROFILED_RUNS))
        kernels = []
        for node, runs in launching(compilation.schedule.module.entry):
            name = compilation.schedule.names[node]
            if us := times.get(name):
                traffic, flops = runs * metrics.traffic_bytes(node), runs * metrics.flops(node)
                shares = traffic / us / self.bytes_per_us, flops / us / _peak(node, compilation.options)
                kernels.append(KernelFigures(name, runs, us, traffic, flops, *shares))
        return sorted(kernels, key=lambda kernel: -kernel.us)

    def _beside_xla(self, text: str, arrays: Sequence[Array], ours: Timing, tolerance: float) -> XlaFigures:
        if isinstance(self.xla, str):
            raise DeviceError(self.xla)
        with cache_flusher(self.gpu) as flush:
            results, times = self.xla.time(text, arrays, min(self.runs, MOST_PROFILED_RUNS), flush)
        median, apart = statistics.median(times), deviation(ours.results, results)
        speedup = median / max(ours.median_us, EVENT_RESOLUTION_US)
        return XlaFigures(median, speedup, apart if np.isfinite(apart) else None, tolerance, apart <= tolerance)


def _peak(node: Instruction, options: Options) -> float:
    """Flops in a microsecond, on the unit that its first product may use."""
    products = contractions(node) if node.op is Op.FUSION else []
    dtype = tensor_type(Region.of_fusion(node), products[0], options) if products else None
    target = options.target
    return tensor_rate(dtype, target) if dtype else target.scalar_flops_per_us
