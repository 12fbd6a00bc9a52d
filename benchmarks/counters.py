"""How close the kernels are to the perfect ones that the cost model assumes. No GPU is involved.

At medium size (see export_medium.py), by the simulator's counters:
  bytes      over the kernels without a product, the sectors that miss a 256 KiB cache, against the model's bytes
  conflicts  in shared memory, in those kernels
  flops      the most that a kernel's tensor cores execute, against those of its dots and convolutions
At full size, by ptxas and the cost model:
  spills     bytes of spills and local memory
  blocks     the fewest of any launch that takes over 10 us

    python benchmarks/counters.py FOLDER [NAME...]
"""

import sys
from pathlib import Path

import numpy as np

from hlocc.compiler import Compilation
from hlocc.options import Options
from hlocc.runtime.executor import Executor
from hlocc.runtime.host import Host
from hlocc.sim.simulator import Simulator
from hlocc.tiling.cost import SECTOR_BYTES
from hlocc.tiling.metrics import estimate_us, flops, traffic_bytes
from hlocc.tools.ptxas import assemble
from hlocc.tools.sources import read_module

FULL = Path(__file__).parents[2] / "shared" / "workloads" / "full"
MULTIPROCESSORS = 4  # With so few, medium arrays get the schedules of full ones.
SMALLEST_BYTES = 64 * 1024  # A kernel that moves less is bound by its launch, not by memory.
MOST_BYTES, MOST_FLOPS, FEWEST_BLOCKS = 1.1, 1.25, 128


def compiled(path: Path, options: Options) -> Compilation:
    return Compilation(read_module(str(path)), options)


def simulated(folder: Path, name: str) -> tuple[float, int, float]:
    target = Options().target.with_multiprocessors(MULTIPROCESSORS)
    compilation = compiled(folder / f"{name}.hlo", Options(target=target, libraries=False))
    simulator = Simulator(profile=True, cores=1)
    with np.load(folder / f"{name}.npz") as arrays, Executor(compilation.executable, simulator) as executor:
        executor.run([arrays[f"arr_{i}"] for i in range(len(arrays.files))], Host())
    nodes = {launch.kernel: node for node, launch in compilation.kernels.launches.items()}
    launches = [(nodes[profile.kernel], profile) for profile in simulator.profiles]
    streaming = [(node, p) for node, p in launches if not flops(node) and traffic_bytes(node) >= SMALLEST_BYTES]
    return (
        max((p.missed_sectors * SECTOR_BYTES / traffic_bytes(node) for node, p in streaming), default=0),
        sum(p.bank_conflicts for _, p in streaming),
        max((p.tensor_flops / flops(node) for node, p in launches if flops(node)), default=0),
    )


def at_full_size(name: str) -> tuple[int, int]:
    compilation = compiled(FULL / f"{name}.hlo", Options(libraries=False))
    kernels = assemble(compilation.executable.ptx).kernels.values()
    long = [
        launch.grid[0]
        for node, launch in compilation.kernels.launches.items()
        if estimate_us(node, compilation.options) > 10
    ]
    return sum(kernel.spill_bytes + kernel.stack_bytes for kernel in kernels), min(long, default=0)


def main(folder: Path, names: list[str]) -> int:
    print(f"{'':20}{'bytes':>8}{'conflicts':>11}{'flops':>8}{'spills':>8}{'blocks':>8}")
    misses = 0
    for name in names or sorted(path.stem for path in folder.glob("*.hlo")):
        (touched, conflicts, executed), (spills, blocks) = simulated(folder, name), at_full_size(name)
        missed = touched > MOST_BYTES or conflicts or executed > MOST_FLOPS or spills or 0 < blocks < FEWEST_BLOCKS
        misses += bool(missed)
        figures = f"{touched:8.2f}{conflicts:11}{executed:8.2f}{spills:8}{blocks:8}"
        print(f"{name:20}{figures}{'  miss' * bool(missed)}", flush=True)
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
