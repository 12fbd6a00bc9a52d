"""What the simulator says when it stops a kernel."""

from collections.abc import Iterator

import numpy as np

from hlocc.diagnostics import DeviceError, Error, LaunchError, SanitizerError, Span
from hlocc.sim.memory import Window
from hlocc.sim.overlap import Hazard, worst_conflict
from hlocc.sim.sanitizer import UNKNOWN_PC, Manner, Stamp
from hlocc.sim.state import BARRIERS, TIMED_BLOCKS, WINDOWS, Space, Status, Touch
from hlocc.sim.worker import Worker
from hlocc.target import MAX_BLOCK_THREADS, WARP_SIZE

MOST_WARPS_LISTED = 8


def bits_of(mask: int) -> list[int]:
    return [position for position in range(mask.bit_length()) if mask >> position & 1]


def current_thread(worker: Worker) -> int:
    """The first of the threads that were running when the native code returned."""
    return int(worker.block["turn"]) * WARP_SIZE + bits_of(int(worker.block["mask"]))[0]


def finding(worker: Worker, kind: str, thread: int, what: str) -> SanitizerError:
    """`what` says what `thread` does at the current instruction."""
    return SanitizerError(kind, _report(worker, thread, what))


def explain(worker: Worker, status: Status) -> Error:
    """The error for a status that the native code returned."""
    block = worker.block
    thread, address, width = (int(block[f"fault_{name}"]) for name in ("thread", "address", "width"))
    match status:
        case Status.DEADLOCK:
            waits = list(_waits(worker))
            listed = "; ".join(waits[:MOST_WARPS_LISTED]) + "; and more" * (len(waits) > MOST_WARPS_LISTED)
            return SanitizerError("barrier_deadlock", f"{_kernel(worker)}, {_block(worker)} can never go on: {listed}")
        case Status.TRAP:
            return DeviceError(_report(worker, current_thread(worker), "traps"))
        case Status.BAD_DESCRIPTOR:
            what = "gives a descriptor with a base offset, which the simulator does not support"
            return LaunchError(_report(worker, current_thread(worker), what))
        case Status.BAD_BARRIER:
            what = (
                f"arrives at barrier {address} for {width or 'all'} threads; there are {BARRIERS} barriers, and "
                "warps must arrive once each, with the same count, a multiple of 32"
            )
            return finding(worker, "bad_barrier", current_thread(worker), what)
        case Status.BAD_MEMBER_MASK:
            return finding(worker, "bad_member_mask", thread, "is not in its own member mask")
        case Status.BAD_COPY_SIZE:
            return finding(worker, "bad_copy", thread, "gives a source size that is larger than the copy")
        case Status.ACCUMULATOR_IN_FLIGHT:
            what = "uses a register that a wgmma in flight accumulates into, or takes A from"
            return finding(worker, "accumulator_in_flight", current_thread(worker), what)
        case Status.NO_WGMMA_FENCE:
            what = "issues a wgmma with no wgmma.fence since its registers were used"
            return finding(worker, "missing_wgmma_fence", current_thread(worker), what)
        case _:
            return bad_access(worker, status, thread, address, width, Touch(int(block["fault_touch"])))


def bad_access(worker: Worker, status: Status, thread: int, address: int, width: int, touch: Touch) -> SanitizerError:
    window = min(worker.windows, key=lambda window: max(window.start - address, address - window.end + 1))
    space = _space_name(address, window)
    access = f"{'writes' if touch.writes else 'reads'} {width} bytes at {_place(address, window)}"
    earlier = Stamp(int(worker.block["fault_stamp"]))
    match status:
        case Status.MISALIGNED:
            kind = f"misaligned_{'vector_' * (width > 8)}{'store' if touch.writes else 'load'}"
            what = f"{access}, an address that is {address % width} modulo {width}"
        case Status.OUT_OF_BOUNDS:
            kind, what = f"{space}_oob_{'write' if touch.writes else 'read'}", access
            if window.start <= address <= window.end - width:
                read_only = touch.writes and not window.writable
                what += ", which it may only read" if read_only else ", which is not in the instruction's state space"
        case Status.UNWRITTEN:
            kind, what = f"uninitialised_{space}_read", f"{access}, which nothing has written"
        case Status.STALE:
            kind = "stale_read"
            what = f"{access} through the non-coherent cache, after {_who(worker, earlier)} wrote them"
        case Status.TOO_EARLY:
            kind, why = _too_early(worker, window, touch)
            what = f"{access} {why}"
        case Status.NO_PROXY_FENCE:
            kind = "missing_proxy_fence"
            what = (
                f"{access} through the async proxy, with no fence.proxy.async since {_who(worker, earlier)} wrote them"
            )
        case Status.IN_FLIGHT if earlier.manner == Manner.IN_FLIGHT:
            kind, what = "async_hazard", f"{access} while a copy to them by {_who(worker, earlier)} is in flight"
        case Status.IN_FLIGHT:
            kind = "async_hazard"
            what = (
                f"ends an asynchronous read of {_place(address, window)}, which {_who(worker, earlier)} has overwritten"
            )
        case _:
            kind = f"{space}_race"
            what = f"{access}, and nothing orders that after the access by {_who(worker, earlier)}"
    return finding(worker, kind, thread, what)


def _too_early(worker: Worker, window: Window, touch: Touch) -> tuple[str, str]:
    """The kind of finding, and its cause."""
    running = worst_conflict(worker.launch.running, window, touch.writes)
    assert running
    other = f"kernel '{running.kernel}' may still {'write' if running.is_written else 'read'} them"
    if running.hazard is Hazard.THROUGHOUT:
        return "missing_dependency_wait", f"while {other}: a kernel between the two has no griddepcontrol.wait"
    if touch is Touch.CACHED_READ:
        return "stale_read", f"through the non-coherent cache, which griddepcontrol.wait does not order, and {other}"
    return "missing_dependency_wait", f"before griddepcontrol.wait, while {other}"


def _space_name(address: int, nearest: Window) -> str:
    for space, base in WINDOWS.items():
        if abs(address - base) <= 1 << 33:
            return str(space.name).lower()
    return str(nearest.space.name).lower() if abs(address - nearest.start) < 1 << 32 else "global"


def _place(address: int, window: Window) -> str:
    if abs(address - window.start) > (1 << 33) + len(window.data):
        return f"address {address:#x}, far from any buffer of the launch"
    size = f"{len(window.data)} bytes" + " for each thread" * (window.space is Space.LOCAL)
    return f"offset {address - window.start} of {window.name} ({size})"


def _kernel(worker: Worker) -> str:
    call = worker.launch.call
    return f"kernel '{call.kernel}'" + (f" for '{call.label}'" if call.label else "")


def _block(worker: Worker, index: int | None = None) -> str:
    index = int(worker.block["index"]) if index is None else index
    x, y, _ = worker.launch.call.grid
    return f"block ({index % x}, {index // x % y}, {index // (x * y)})"


def _span(worker: Worker, pc: int) -> Span:
    kernel = worker.launch.kernel
    return Span(kernel.module.source, kernel.offsets[pc])


def _report(worker: Worker, thread: int, what: str) -> str:
    span = _span(worker, int(worker.block["pc"]))
    excerpt = span.report("").splitlines()[1].strip()
    return f"{_kernel(worker)}, PTX line {span.line}: thread {thread} of {_block(worker)} {what}\n    {excerpt}"


def _who(worker: Worker, stamp: Stamp[int]) -> str:
    who = f"thread {stamp.thread}" if stamp.thread < MAX_BLOCK_THREADS else "a bulk copy"
    if stamp.time < worker.block["started"]:
        times = worker.start_times[: min(int(worker.block["index"]), TIMED_BLOCKS)]
        index = int(np.searchsorted(times, stamp.time, "right")) - 1
        who += f" of {_block(worker, index) if index < TIMED_BLOCKS - 1 else 'an earlier block'}"
    return who if stamp.pc == UNKNOWN_PC else f"{who} at PTX line {_span(worker, stamp.pc).line}"


def _waits(worker: Worker) -> Iterator[str]:
    for index, warp in enumerate(worker.warps):
        lanes = bits_of(int(warp["alive"]))
        for pc in sorted({int(pc) for pc in warp["pcs"][lanes]}):
            threads = [index * WARP_SIZE + lane for lane in lanes if warp["pcs"][lane] == pc]
            numbers = [n for n, barrier in enumerate(worker.barriers) if barrier["waiting"] >> index & 1]
            who = f"thread {threads[0]} waits" if len(threads) == 1 else f"threads {threads[0]} to {threads[-1]} wait"
            yield f"{who} at PTX line {_span(worker, pc).line}" + (f" on barrier {numbers[0]}" if numbers else "")
