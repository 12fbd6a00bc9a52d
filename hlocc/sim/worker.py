"""One host thread's share of a launch: the memory of a block, laid out for the native code."""

import math
import threading
from dataclasses import field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlocc.runtime.device import KernelCall
from hlocc.sim.kernel import Kernel
from hlocc.sim.memory import Window, host_bytes
from hlocc.sim.overlap import Hazard, Running, worst_conflict
from hlocc.sim.state import (
    BARRIERS,
    QUEUE_LENGTH,
    SHARED_START,
    SLOT_BYTES,
    SPECIAL_REGISTERS,
    TIMED_BLOCKS,
    WINDOWS,
    Barrier,
    Block,
    Cell,
    Copy,
    MatrixRead,
    Options,
    Region,
    RegisterUse,
    Space,
    Warp,
)
from hlocc.support.frozen import frozen
from hlocc.target import WARP_SIZE

CACHE_LINE = 64


@frozen
class Launch:
    """What all workers have in common."""

    kernel: Kernel
    call: KernelCall
    options: Options
    windows: list[Window]  # All but shared and local memory.
    grains: dict[Space, int]  # The bytes that the sanitizer can treat as one, since no store is narrower.
    backwards: bool
    interrupted: threading.Event
    running: list[Running]  # What earlier kernels may still use.
    next_block: NDArray[np.uint64] = field(default_factory=lambda: np.zeros(1, np.uint64))


def block_bytes(kernel: Kernel, call: KernelCall) -> int:
    """What a worker holds for the registers and local memory of a block."""
    return -(-math.prod(call.block) // WARP_SIZE) * (len(kernel.registers) + WARP_SIZE * kernel.local_bytes)


class Worker:
    """It owns every array that the native records point at.

    Addresses come from `ctypes`: for an array of records, `__array_interface__` swallows exceptions, Ctrl-C among them.
    """

    def __init__(self, launch: Launch) -> None:
        self.launch, kernel, call = launch, launch.kernel, launch.call
        self._arrays: list[NDArray[Any]] = []
        threads = math.prod(call.block)
        warps = -(-threads // WARP_SIZE)

        shared = host_bytes(kernel.static_shared_bytes + call.shared_bytes)
        local = host_bytes(kernel.local_bytes * warps * WARP_SIZE)[: kernel.local_bytes]
        self.windows = [
            Window("shared memory", Space.SHARED, WINDOWS[Space.SHARED] + SHARED_START, shared, True),
            Window("local memory", Space.LOCAL, WINDOWS[Space.LOCAL], local, True),
            *launch.windows,
        ]
        self.regions = np.array([self._region(window) for window in self.windows], Region.dtype)
        self.barriers = Barrier.zeros(BARRIERS)
        self.registers = _initial_registers(kernel, call, warps)
        self.start_times = np.zeros(min(math.prod(call.grid), TIMED_BLOCKS + 1) * launch.options.sanitize, np.uint32)

        blocks = Block.zeros(1)
        self.block, self.address = blocks[0], blocks.ctypes.data
        self.warps = Warp.zeros(warps)
        self._link_warps()
        pointed_at = {
            "code": kernel.steps,
            "regions": self.regions,
            "barriers": self.barriers,
            "warps": self.warps,
            "next_index": launch.next_block,
        }
        for name, array in pointed_at.items():
            self.block[name] = array.ctypes.data
        self.block["start_times"] = self.start_times.ctypes.data if launch.options.sanitize else 0
        self.block["grid"], self.block["threads"], self.block["region_count"] = call.grid, threads, len(self.regions)
        self.block["backwards"] = launch.backwards
        self.block["has_requests"] = any(
            name.startswith(("mbarrier", "cp.async.bulk", "cp.reduce")) for name in kernel.families
        )

    def _keep(self, array: NDArray[Any]) -> int:
        self._arrays.append(array)
        return array.ctypes.data

    def _region(self, window: Window) -> tuple[int, ...]:
        size, grain = len(window.data), self.launch.grains.get(window.space, 1)
        can_race = self.launch.options.sanitize and window.writable and window.space is not Space.LOCAL
        cells = self._keep(Cell.zeros(size // grain + 2)) if can_race else 0
        written = 0 if window.written is None else window.written.ctypes.data
        stride = size if window.space is Space.LOCAL else 0
        host = window.data.ctypes.data
        conflicts = (worst_conflict(self.launch.running, window, writing) for writing in (False, True))
        hazards = (conflict.hazard if conflict else Hazard.NONE for conflict in conflicts)
        shift = grain.bit_length() - 1
        return window.start, size, host, stride, written, cells, shift, window.space, window.writable, *hazards

    def _link_warps(self) -> None:
        families, indices = self.launch.kernel.families, np.arange(len(self.warps))
        self.warps["block"], self.warps["index"] = self.address, indices
        rows = {"registers": self.registers}
        if "cp.async" in families:
            rows["copies"] = np.empty((len(indices), QUEUE_LENGTH * WARP_SIZE), Copy.dtype)
        if self.watches_accumulators:
            rows["matrix_reads"] = np.empty((len(indices), QUEUE_LENGTH), MatrixRead.dtype)
            rows["register_uses"] = np.zeros((len(indices), self.registers.shape[1] // SLOT_BYTES), RegisterUse.dtype)
        for name, array in rows.items():
            self.warps[name] = self._keep(array) + indices * array.strides[0]

    @property
    def watches_accumulators(self) -> bool:
        return self.launch.options.sanitize and "wgmma.mma_async" in self.launch.kernel.families

    def warp_address(self, index: int) -> int:
        return self.warps.ctypes.data + index * Warp.dtype.itemsize

    def region_address(self, window: Window) -> int:
        index = next(n for n, candidate in enumerate(self.windows) if candidate is window)
        return self.regions.ctypes.data + index * Region.dtype.itemsize

    def window_at(self, address: int) -> Window | None:
        return next((window for window in self.windows if window.start <= address < window.end), None)


def _initial_registers(kernel: Kernel, call: KernelCall, warps: int) -> NDArray[np.uint8]:
    size = warps * len(kernel.registers)
    memory = np.empty(size + CACHE_LINE, np.uint8)
    registers = memory[-memory.ctypes.data % CACHE_LINE :][:size].reshape(warps, -1)
    registers[:] = kernel.registers

    thread = np.arange(warps * WARP_SIZE).reshape(warps, WARP_SIZE)
    x, y, _ = call.block
    lane = thread[0]
    own = 1 << lane
    values: dict[str, Any] = {
        **{f"%nctaid.{axis}": size for axis, size in zip("xyz", call.grid)},
        **{f"%ntid.{axis}": size for axis, size in zip("xyz", call.block)},
        **{"%tid.x": thread % x, "%tid.y": thread // x % y, "%tid.z": thread // (x * y)},
        **{"%laneid": lane, "%warpid": thread // WARP_SIZE, "%dynamic_smem_size": call.shared_bytes},
        **{"%lanemask_eq": own, "%lanemask_lt": own - 1, "%lanemask_le": 2 * own - 1},
        **{"%lanemask_gt": -2 * own, "%lanemask_ge": -own},
    }
    slots = registers.view(np.uint32).reshape(warps, -1, WARP_SIZE)
    for name, value in values.items():
        slots[:, SPECIAL_REGISTERS.index(name)] = value
    return registers
