"""Finding the fastest way to run each product of a module, by timing the likely ones on the GPU."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from hlocc.compiler import Compilation
from hlocc.diagnostics import DeviceError
from hlocc.ir import build
from hlocc.ir.attrs import Array
from hlocc.ir.graph import Instruction, Module
from hlocc.ir.ops import Op
from hlocc.ir.queries import CUBLAS, is_marked
from hlocc.lowering.launches import launching
from hlocc.options import TIMED, Options
from hlocc.passes.fusion import WRAP
from hlocc.passes.gemms import TUNED_CUBLAS, can_split_off_gemm
from hlocc.program.signature import parameter_specs
from hlocc.program.tuning import Entry
from hlocc.runtime.cuda.driver import GpuFault
from hlocc.runtime.cuda.gpus import Gpu
from hlocc.support.frozen import frozen
from hlocc.tiling import tuning
from hlocc.tiling.plan import plan_fusion
from hlocc.tiling.tuning import LIBRARY, contractions, fusion_key, products_of, tilings
from hlocc.tools.inputs import seeded_inputs
from hlocc.tools.measure import Timing, default_tolerance, deviation, time_program

MOST_TILINGS = 8  # Besides the cost model's.
RUNS = 9
LEAST_GAIN = 1.02  # A smaller one may be noise, and the cost model's choice stays.
UNTUNED = "untuned"  # The choice that changes nothing.


class _Lowering(Compilation):
    """Of a module that is already fused."""

    @cached_property
    def optimised(self) -> Module:
        return self._run_passes([TUNED_CUBLAS, WRAP])


@frozen
class Tuner:
    options: Options  # Fusions that have a usable choice in `tuned` are left alone.
    gpu: Gpu
    progress: Callable[[str], None]
    warn: Callable[[str], None]

    def tune(self, module: Module) -> Iterator[Entry]:
        """An entry for each distinct fusion, as soon as it is timed."""
        known = dict(self.options.tuned)
        untuned = replace(self.options, tuned=tuple(pair for pair in known.items() if pair[1] == TIMED))
        launches = launching(Compilation(module, untuned, progress=self.progress).optimised.entry)
        fusions = [node for node, _ in launches if node.op is Op.FUSION and not is_marked(node, CUBLAS)]
        distinct = {fusion_key(fusion, untuned): fusion for fusion in fusions if contractions(fusion)}
        for done, (key, fusion) in enumerate(distinct.items()):
            schedule = plan_fusion(fusion, untuned)[1]
            library = [LIBRARY] * can_split_off_gemm(fusion)
            if known.get(key) in (UNTUNED, *library, *tilings(schedule, untuned)):
                continue
            chosen = {str(product.tiles) for product in products_of(schedule)}
            others = [tiling for tiling in tilings(schedule, untuned) if tiling not in chosen][:MOST_TILINGS]
            if candidates := others + library * untuned.libraries:
                self.progress(f"tuning {done + 1} of {len(distinct)}")
                yield from self._fastest(fusion, key, candidates)

    def _fastest(self, fusion: Instruction, key: str, candidates: list[str]) -> Iterator[Entry]:
        """One entry. After a kernel's fault it has the best so far, so that the next process goes on from there."""

        def alone(*operands: Instruction) -> Instruction:
            return fusion.replace(operands=operands, after=())

        module = Module("tuning", build.computation("main", [x.shape for x in fusion.operands], alone))
        arrays, summary = _signed_inputs(module), tuning.summary(contractions(fusion)[0])
        seen: set[str] = set()

        def timed(choice: str) -> Timing | None:
            """None if the choice makes no program that is new."""
            executable = _Lowering(module, replace(self.options, tuned=((key, choice),))).executable
            if executable.ptx in seen:
                return None
            seen.add(executable.ptx)
            return time_program(executable, arrays, self.gpu, RUNS)

        baseline = timed(UNTUNED)
        assert baseline
        times, tolerance = {}, default_tolerance(module, self.options)
        fault = None
        for choice in candidates:
            try:
                timing = timed(choice)
            except GpuFault as error:
                fault = DeviceError(f"tuning ends, since '{choice}' faulted for {summary}: {error}")
                break
            except DeviceError as error:
                self.warn(f"not trying '{choice}' for {summary}: {error}")
                continue
            if timing and (apart := deviation(timing.results, baseline.results)) > tolerance:
                self.warn(f"rejecting '{choice}' for {summary}: it deviates by {apart:.2g} from the untuned result")
            elif timing and timing.median_us * LEAST_GAIN < baseline.median_us:
                times[choice] = timing.median_us
        times[UNTUNED] = baseline.median_us
        best = min(times, key=times.__getitem__)
        nanoseconds = round(1000 * times[best]), round(1000 * baseline.median_us)
        yield Entry(self.options.target.arch, self.gpu.name, key, best, summary, *nanoseconds)
        if fault:
            raise fault


def _signed_inputs(module: Module) -> list[Array]:
    """A term that is missing from a long sum shows far more if the terms have both signs."""
    generator, specs = np.random.default_rng(0), parameter_specs(module)
    return [
        np.where(generator.integers(2, size=array.shape, dtype=bool), array, -array)
        if spec.dtype.is_float and sum(size > 1 for size in spec.dims) > 1
        else array
        for spec, array in zip(specs, seeded_inputs(specs, 0))
    ]
