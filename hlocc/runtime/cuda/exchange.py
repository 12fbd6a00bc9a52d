"""Runs that take the caller's GPU arrays where they are, and leave their results on the GPU."""

import weakref
from collections.abc import Sequence
from itertools import product
from typing import Any

from hlocc.diagnostics import InputError
from hlocc.program.signature import check_count
from hlocc.runtime.buffers import Buffer
from hlocc.runtime.cuda.arrays import Borrowed, GpuArray, borrow
from hlocc.runtime.cuda.device import CudaDevice
from hlocc.runtime.device import is_on_gpu
from hlocc.runtime.executor import Executor
from hlocc.runtime.host import Host


class Exchange:
    def __init__(self, executor: Executor, device: CudaDevice, device_results: bool) -> None:
        self._executor, self._device, self._device_results = executor, device, device_results
        self._specs = [parameter.spec for parameter in executor.executable.parameters]
        self._donated = set(executor.donations.values())
        self._handed_out: weakref.WeakSet[Buffer] = weakref.WeakSet()
        self._is_shared = False  # Whether another library, whose streams we do not know, has had any of the memory.

    def close(self) -> None:
        """Results that are still held outlive the device."""
        self._executor.parameters, self._executor.result_buffers = {}, []
        for buffer in self._executor.pool.live_buffers():
            if buffer in self._handed_out:
                weakref.finalize(buffer, self._device.disown(buffer.address)).atexit = False

    def run(self, arrays: Sequence[Any], host: Host) -> list[Any]:
        executor = self._executor
        executor.check_ready(host)
        check_count(arrays, self._specs, "input")
        if self._is_shared:
            self._device.synchronize()  # Whoever let go of an earlier result may have work on it still under way.
        given = [self._buffer(array, i) if is_on_gpu(array) else array for i, array in enumerate(arrays)]
        self._check_apart([executor.parameters.get(i) if array is None else array for i, array in enumerate(given)])
        executor.prepare(given, host)
        executor.execute(host)
        if not self._device_results:
            return executor.results()
        self._handed_out.update(executor.result_buffers)
        pairs = zip(executor.result_buffers, executor.executable.results)
        exchange = weakref.ref(self)  # A result must not keep the program's other arrays alive.

        def on_export() -> None:
            if alive := exchange():
                alive._is_shared = True

        return [GpuArray(buffer, result.spec, self._device.gpu.ordinal, on_export) for buffer, result in pairs]

    def _buffer(self, array: object, i: int) -> Buffer:
        buffer = borrow(array, self._specs[i], f"input {i}", self._device.gpu.ordinal)
        if not isinstance(buffer, Borrowed):
            return buffer
        if not self._is_shared:
            self._is_shared = True
            self._device.synchronize()
        if buffer.is_writable or i not in self._donated:
            return buffer
        copy = self._executor.pool.take(buffer.size, buffer.contents)
        self._device.copy(copy.address, buffer.address, buffer.size)
        return copy

    def _check_apart(self, inputs: list[Any]) -> None:
        held = {i: buffer for i, buffer in enumerate(inputs) if isinstance(buffer, Buffer)}
        for i, other in product(sorted(self._donated & held.keys()), held):
            if i != other and held[i].overlaps(held[other]):
                raise InputError(f"input {i} is donated, so it is overwritten, but it shares memory with input {other}")
