"""Timing a program on the GPU, and judging whether two ways to run it agree."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial

import numpy as np

from hlocc.ir.attrs import Array
from hlocc.ir.dtypes import DType
from hlocc.ir.graph import Module
from hlocc.ir.ops import Kind
from hlocc.options import Options
from hlocc.program.executable import Executable
from hlocc.runtime.cuda.device import CudaDevice
from hlocc.runtime.cuda.gpus import Gpu
from hlocc.runtime.executor import Executor
from hlocc.runtime.host import Host
from hlocc.support.frozen import frozen
from hlocc.tools.compare import BY_NUMPY_NAME, SUM_TOLERANCES, epsilon

WARM_UPS = 3  # After the first run. The first of them records the graphs.
COPIED_CACHES = 8  # The size of the copy that measures the bandwidth, as a multiple of L2's.
ROUNDINGS = 4  # How many units in the last place of the narrowest type two right results may be apart.


@frozen
class Timing:
    results: list[Array]  # Of the first run: later ones start from what it left in donated arrays.
    times_us: list[float]

    @property
    def median_us(self) -> float:
        return statistics.median(self.times_us)


def time_program(executable: Executable, arrays: Sequence[Array], gpu: Gpu, runs: int) -> Timing:
    """Between two events, from a cold cache, with the arrays on the device."""
    device, host = CudaDevice(gpu), Host()
    with Executor(executable, device) as executor:
        results = executor.run(arrays, host)
        times = [device.time(partial(executor.enqueue, host)) for _ in range(WARM_UPS + runs)]
    return Timing(results, times[WARM_UPS:])


def time_launches(executable: Executable, arrays: Sequence[Array], gpu: Gpu, runs: int) -> dict[str, float]:
    """For each instruction, the median over runs of the time of all its launches, each alone on a cold cache."""
    device, host = CudaDevice(gpu, profile=True), Host()
    totals: dict[str, list[float]] = defaultdict(lambda: [0.0] * runs)
    with Executor(executable, device) as executor:
        executor.prepare(arrays, host)
        executor.execute(host)  # The driver loads each kernel when it is first launched.
        for run in range(runs):
            device.times.clear()
            executor.execute(host)
            for time in device.times:
                totals[time.label][run] += time.microseconds
    return {label: statistics.median(times) for label, times in totals.items()}


def copy_bandwidth(gpu: Gpu, runs: int) -> float:
    """Bytes read and written in a microsecond, by a large copy."""
    with closing(CudaDevice(gpu)) as device:
        size = COPIED_CACHES * device.cache_bytes
    return 2 * size / statistics.median(time_copy(gpu, size, runs))


def time_copy(gpu: Gpu, size: int, runs: int) -> list[float]:
    """The driver's own copy of so many bytes, timed as a program is."""
    with closing(CudaDevice(gpu)) as device:
        source, destination = device.allocate(size), device.allocate(size)
        times = [device.time(partial(device.copy, destination, source, size)) for _ in range(WARM_UPS + runs)]
    return times[WARM_UPS:]


@contextmanager
def cache_flusher(gpu: Gpu) -> Iterator[Callable[[], None]]:
    """Gives a function that empties L2 and waits, so that another library's work can be timed from a cold cache."""
    with closing(CudaDevice(gpu)) as device:

        def flush() -> None:
            device.flush_cache()
            device.synchronize()

        yield flush


def default_tolerance(module: Module, options: Options) -> float:
    """For `deviation`. It follows the narrowest float that the module computes in, 16 bits at the least."""
    nodes = [node for computation in module.computations for node in computation.instructions]
    types = {array.dtype.real for node in nodes for array in node.shape.arrays() if array.dtype.real.is_float}
    if options.tf32 and any(x.op.kind is Kind.CONTRACTION and x.shape.dtype.real is DType.F32 for x in nodes):
        types.add(DType.F16)  # TF32 has its precision.
    types = {dtype if dtype.bits >= 16 else DType.BF16 for dtype in types}
    bounds = (SUM_TOLERANCES.get(dtype) or ROUNDINGS * epsilon(dtype) for dtype in types)
    return max(bounds, default=0.0)


def deviation(results: Iterable[Array], expected: Iterable[Array]) -> float:
    """The most that any result has of `max|got - want| / max|want|`.

    It is infinite where shapes or integers differ, or where a NaN or an infinity is in one only.
    """
    results, expected = list(results), list(expected)
    return max(map(_deviation, results, expected), default=0.0) if len(results) == len(expected) else np.inf


def _deviation(got: Array, want: Array) -> float:
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return np.inf
    dtype = BY_NUMPY_NAME[got.dtype.name]
    if not dtype.real.is_float:
        return 0.0 if np.array_equal(got, want) else np.inf
    if dtype.bits < 32:
        got, want = got.astype(np.float32), want.astype(np.float32)
    finite = np.isfinite(got) & np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return np.inf
    with np.errstate(all="ignore"):
        error = np.max(abs(got - want), where=finite, initial=0)
        return float(error and error / np.max(abs(want), where=finite, initial=0))
