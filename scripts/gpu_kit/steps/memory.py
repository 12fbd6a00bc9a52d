"""Whether the driver leaves a program as much memory as rematerialisation assumes."""

from collections.abc import Iterator
from contextlib import ExitStack, closing

import hlocc
from hlocc.compiler import verified_module
from hlocc.devices import default_memory_limit, needed_gpu, open_device
from hlocc.diagnostics import DeviceError, Source
from hlocc.program.signature import parameter_specs
from hlocc.tools.inputs import seeded_inputs
from scripts.gpu_kit.cases import Case, Failed, Figures, Setting
from scripts.gpu_kit.steps.smoke import RUNS, SAMPLES


def cases(setting: Setting) -> list[Case]:
    return [Case("default-limit", allocate_the_limit)]


def allocate_the_limit() -> Iterator[Figures]:
    """Beside the context, and the samples' kernels and graphs."""
    gpu = needed_gpu("the GPU kit")
    limit = default_memory_limit(gpu.arch) or 0
    with ExitStack() as loaded:
        for path in sorted(SAMPLES.glob("*.hlo")):
            run = loaded.enter_context(hlocc.compile(path.read_text()).open("cuda"))
            arrays = seeded_inputs(parameter_specs(verified_module(Source(path.name, path.read_text()))), 0)
            for _ in RUNS:
                run(arrays)
        device = loaded.enter_context(closing(open_device("cuda")))
        yield {"limit_bytes": limit, "driver_bytes": gpu.memory_bytes - device.free_bytes()}
        try:
            device.allocate(limit)
        except DeviceError as error:
            raise Failed(f"DRIVER_BYTES is too small, unless another process holds memory: {error}") from None
