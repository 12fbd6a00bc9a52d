"""Running and timing HLO text with the XLA inside JAX."""

import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from hlocc import private_jax
from hlocc.diagnostics import DeviceError
from hlocc.ir.attrs import Array

WARM_UPS = 2


@contextmanager
def _calling_xla() -> Iterator[None]:
    import jax

    try:
        with jax.enable_x64():  # Or 64-bit arrays would be narrowed.
            yield
    except DeviceError:
        raise
    except Exception as error:  # JAX's errors share no base class.
        raise DeviceError(f"XLA failed: {type(error).__name__}: {error}".partition("\n")[0]) from error


class Xla:
    """Every failure, an absent JAX included, is a `DeviceError`."""

    def __init__(self, platform: str = "cuda") -> None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Or JAX takes most of the GPU's memory.
        try:
            import jax

            self._device: Any = jax.devices(platform)[0]
        except (ImportError, RuntimeError) as error:
            raise DeviceError(f"JAX with the back end '{platform}' was not found ({error})") from None
        self.version: str = jax.__version__

    def time(
        self, text: str, arrays: Sequence[Array], runs: int, before_each: Callable[[], None]
    ) -> tuple[list[Array], list[float]]:
        """The results of the first run, and for each timed run the microseconds during which the device was busy."""
        program = XlaProgram(self._compile(text), self._device, arrays)
        return program.results(), program.profiled_us(runs, before_each)

    def compile(self, text: str) -> bytes:
        """For `load`, which another process may call."""
        with _calling_xla():
            return bytes(self._compile(text).serialize())

    def load(self, compiled: bytes, arrays: Sequence[Array]) -> "XlaProgram":
        with _calling_xla():
            executable = self._device.client.deserialize_executable(compiled, *self._placement())
        return XlaProgram(executable, self._device, arrays)

    @_calling_xla()
    def _compile(self, text: str) -> Any:
        """JAX compiles only StableHLO, so the text goes through XLA's own converter."""
        from jax.extend.mlir import hlo_to_stablehlo, ir
        from jax.interpreters.mlir import make_ir_context

        copies = []

        def note_copy(operation: Any) -> Any:
            if operation.name == "mhlo.copy":
                copies.append(operation)
            return ir.WalkResult.ADVANCE

        with make_ir_context():
            module = ir.Module.parse(hlo_to_stablehlo(private_jax.proto_of(private_jax.module_of_text(text))))
        module.operation.walk(note_copy)
        for copy in copies:  # StableHLO has none, and XLA inserts those that it needs.
            copy.results[0].replace_all_uses_with(copy.operands[0])
            copy.erase()
        return self._device.client.compile_and_load(module, *self._placement())

    def _placement(self) -> tuple[Any, Any]:
        """The devices and the options of a program for this one device."""
        from jax.extend.backend import get_compile_options

        return private_jax.device_list([self._device]), get_compile_options(1, 1)


class XlaProgram:
    """An executable with its inputs."""

    def __init__(self, executable: Any, device: Any, arrays: Sequence[Array]) -> None:
        self._executable, self._device, self._arrays = executable, device, arrays
        self._held: list[Any] = [None] * len(arrays)

    @_calling_xla()
    def results(self) -> list[Array]:
        return [np.array(result) for result in self._run(self._arguments())]

    @_calling_xla()
    def profiled_us(self, runs: int, before_each: Callable[[], None]) -> list[float]:
        """How long the device was busy."""
        import jax

        times = []
        for arguments in self._timed_runs(runs, before_each):
            with tempfile.TemporaryDirectory() as folder:
                with jax.profiler.trace(folder):
                    self._run(arguments)
                (path,) = Path(folder).rglob("*.xplane.pb")
                times.append(busy_us(jax.profiler.ProfileData.from_file(str(path)).planes))
        return times

    @_calling_xla()
    def clocked_us(self, runs: int, before_each: Callable[[], None]) -> list[float]:
        """By the host's clock, so with the dispatch and the wait. It needs no profiler."""
        times = []
        for arguments in self._timed_runs(runs, before_each):
            started = time.perf_counter()
            self._run(arguments)
            times.append(1e6 * (time.perf_counter() - started))
        return times

    def _timed_runs(self, runs: int, before_each: Callable[[], None]) -> Iterator[Any]:
        """The arguments of each."""
        for _ in range(WARM_UPS):
            self._run(self._arguments())
        for _ in range(runs):
            arguments = self._arguments()
            before_each()
            yield arguments

    def _run(self, arguments: Any) -> Any:
        import jax

        return jax.block_until_ready(self._executable.execute(arguments))

    def _arguments(self) -> Any:
        import jax

        for i, array in enumerate(self._arrays):
            if self._held[i] is None or self._held[i].is_deleted():  # It was donated.
                self._held[i] = jax.device_put(array.copy(), self._device)
        return jax.block_until_ready(self._held)


def busy_us(planes: Iterable[Any]) -> float:
    """How long a profile shows some kernel or copy running: on a GPU's streams or, without one, on the CPU."""
    planes = list(planes)
    if gpus := [plane for plane in planes if plane.name.startswith("/device:GPU")]:
        events = [e for plane in gpus for line in plane.lines if line.name.startswith("Stream") for e in line.events]
    else:
        events = [e for plane in planes for line in plane.lines for e in line.events if "hlo_op" in dict(e.stats)]
    if not events:
        raise DeviceError("JAX's profiler saw no work on the device")
    busy = reached = 0.0
    for start, end in sorted((event.start_ns, event.start_ns + event.duration_ns) for event in events):
        busy += max(end - max(start, reached), 0)
        reached = max(reached, end)
    return busy / 1000
