"""The copy of one box between a tensor in global memory and shared memory."""

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hlocc.sim import findings, sanitizer
from hlocc.sim.access import SECTOR_BYTES
from hlocc.sim.memory import Window
from hlocc.sim.native.jit import Routine
from hlocc.sim.native.records import address_of
from hlocc.sim.state import Space, Status, Touch
from hlocc.sim.tensor_map import (
    DATA_TYPES,
    REDUCTIONS,
    TENSOR_MAP_ALIGNMENT,
    TENSOR_MAP_BYTES,
    box_chunks,
    box_elements,
    box_steps,
    decode_tensor_map,
)
from hlocc.sim.worker import Worker
from hlocc.support.tf32 import rounded_to_tf32
from hlocc.target import WARP_SIZE

CHUNK_BYTES = 16
BOX_ALIGNMENT = 128
_REDUCTION_LOCK = threading.Lock()  # Blocks on other host threads may reduce into the same elements.


class Box:
    """`touch` is what the copy does to global memory."""

    def __init__(
        self, worker: Worker, thread: int, shared: int, tensor_map: int, corner: Sequence[int], touch: Touch,
        reduction: str | None = None,
    ) -> None:  # fmt: skip
        self.worker, self.thread, self.touch, self.reduction = worker, thread, touch, reduction
        self.pc, self.issued = int(worker.block["pc"]), int(worker.block["now"])
        holder = worker.window_at(tensor_map)
        tensor = holder and decode_tensor_map(holder.part(tensor_map, TENSOR_MAP_BYTES).data.tobytes())
        self._require(tensor_map % TENSOR_MAP_ALIGNMENT == 0, "gives a tensor map that is not aligned to 64 bytes")
        if not tensor or len(tensor.dims) != len(corner):
            raise findings.finding(worker, "bad_copy", thread, f"gives no tensor map of rank {len(corner)}")
        self.dtype, self.rounds = DATA_TYPES[tensor.data_type], tensor.data_type == "TFLOAT32"
        self._require(not (self.rounds and touch.writes), "stores TFLOAT32, which the simulator only loads")
        self.fill = 0 if tensor.oob_fill == "NONE" else np.nan
        self.size = math.prod(map(len, box_steps(tensor))) * self.dtype.itemsize
        self._require(shared % BOX_ALIGNMENT == 0, "gives a shared address that is not aligned to 128 bytes")
        self._require(corner[0] * self.dtype.itemsize % CHUNK_BYTES == 0, "starts a box off a multiple of 16 bytes")
        self._require(not touch.writes or min(corner) >= 0, "stores a box with a negative coordinate")
        bitwise = reduction in ("and", "or", "xor")
        self._require(not (bitwise and "FLOAT" in tensor.data_type), f"reduces floats by .{reduction}")

        shared_touch = Touch.PROXY_READ if touch.writes else Touch.COPY
        self.shared = self._window(np.array([shared, shared + self.size - CHUNK_BYTES]), CHUNK_BYTES, shared_touch)
        self.chunks = box_chunks(tensor, shared, self.size // CHUNK_BYTES)
        self._window(self.chunks, CHUNK_BYTES, shared_touch)
        self.elements, self.inside = box_elements(tensor, corner)
        self.tensor = self._window(self.elements, self.dtype.itemsize, touch) if self.elements.size else None
        self._count()

    def start_load(self) -> None:
        values = np.full(len(self.inside), self.fill, self.dtype)
        if self.tensor:
            self._show(sanitizer.observe, self.tensor, self.elements, 0, self.dtype.itemsize, self.touch)
            values[self.inside] = _Scattered(self.tensor, self.elements, self.dtype).read()
        self.values = (rounded_to_tf32(values) if self.rounds else values).view(f"V{CHUNK_BYTES}")
        self._show(sanitizer.observe, self.shared, self.chunks, 0, CHUNK_BYTES, Touch.COPY)

    def end_load(self, agent: int) -> None:
        """`agent` is the thread that the sanitizer knows the copy as."""
        _Scattered(self.shared, self.chunks, self.values.dtype).write(self.values)
        self._show(sanitizer.land, self.shared, self.chunks, CHUNK_BYTES, thread=agent)

    def start_store(self) -> None:
        self._show(sanitizer.observe, self.shared, self.chunks, 0, CHUNK_BYTES, Touch.PROXY_READ)
        self.issued = int(self.worker.block["now"])

    def end_store(self) -> None:
        self._show(sanitizer.end_proxy_read, self.shared, self.chunks, self.issued)
        if not self.tensor:
            return
        values = _Scattered(self.shared, self.chunks, np.dtype(f"V{CHUNK_BYTES}")).read().view(self.dtype)[self.inside]
        destination = _Scattered(self.tensor, self.elements, self.dtype)
        with _REDUCTION_LOCK, np.errstate(all="ignore"):
            old, raw = destination.read(), f"u{self.dtype.itemsize}"
            unchanged = old.view(raw) == values.view(raw)
            self._show(sanitizer.observe, self.tensor, self.elements, unchanged, self.dtype.itemsize, self.touch)
            destination.write(REDUCTIONS[self.reduction](old, values) if self.reduction else values)

    def _require(self, condition: bool, otherwise: str) -> None:
        if not condition:
            raise findings.finding(self.worker, "bad_copy", self.thread, otherwise)

    def _window(self, addresses: NDArray[np.int64], width: int, touch: Touch) -> Window:
        """The one window that holds all of the addresses."""
        first, last = int(addresses.min()), int(addresses.max())
        space = Space.GLOBAL if touch is self.touch else Space.SHARED
        window = self.worker.window_at(first)
        if window and window.space is space and (window.writable or not touch.writes):
            if last + width <= window.end:
                return window
            first = last
        raise findings.bad_access(self.worker, Status.OUT_OF_BOUNDS, self.thread, first, width, touch)

    def _count(self) -> None:
        if self.worker.launch.options.profile:
            block, direction = self.worker.block, "written" if self.touch.writes else "read"
            block[f"global_bytes_{direction}"] += self.elements.size * self.dtype.itemsize
            for counter in (f"global_sectors_{direction}", "missed_sectors"):  # The copy engine bypasses the cache.
                block[counter] += np.unique(self.elements // SECTOR_BYTES).size

    def _show(
        self, check: Routine, window: Window, addresses: NDArray[np.int64], extra: ArrayLike, *choices: object,
        thread: int | None = None,
    ) -> None:  # fmt: skip
        """Call one of the sanitizer's routines for each address. `extra` is the routine's last native argument."""
        worker = self.worker
        if not worker.launch.options.sanitize:
            return
        worker.block["now"] += 1
        extras = np.full(len(addresses), extra, np.uint32)
        warp, region = worker.warp_address(self.thread // WARP_SIZE), worker.region_address(window)
        status = sanitizer.for_each_address.variant(check, *choices).from_python(
            warp, thread or self.thread, self.pc, region, address_of(addresses), address_of(extras), len(addresses)
        )
        if status:
            raise findings.explain(worker, Status(status))


class _Scattered:
    """Scattered elements of a window."""

    def __init__(self, window: Window, addresses: NDArray[np.int64], dtype: np.dtype[Any]) -> None:
        first, last = int(addresses.min()), int(addresses.max())
        self._elements = window.part(first, last + dtype.itemsize - first).data.view(dtype)
        self._indices = (addresses - first) // dtype.itemsize

    def read(self) -> NDArray[Any]:
        return self._elements[self._indices]

    def write(self, values: NDArray[Any]) -> None:
        self._elements[self._indices] = values
