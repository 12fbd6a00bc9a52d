"""What an executable must satisfy, so that running it touches nothing outside its allocations."""

import math
from collections.abc import Iterator
from dataclasses import fields

from hlocc.ir.dtypes import GEMM_TYPES, DType
from hlocc.ir.library_calls import result_shapes
from hlocc.ir.shapes import Shape
from hlocc.program.codec import Malformed
from hlocc.program.collectives import fits_ranks, waits_match
from hlocc.program.executable import Executable
from hlocc.program.thunks import (
    BufferSlice,
    Conditional,
    Copy,
    DeviceArray,
    Fft,
    Gemm,
    Launch,
    LibraryCall,
    Memset,
    RngState,
    TensorView,
    Thunk,
    Upload,
    While,
    blocks,
)
from hlocc.target import MAX_BLOCK_THREADS, MAX_GRID, TARGETS

MAX_RANK = 64  # NumPy's.
MAX_BYTES = 2**62
MAX_NESTING = 200


def validate(executable: Executable) -> None:
    _require(executable.arch in TARGETS, f"the architecture {executable.arch!r:.60} is unknown")
    can_overlap = TARGETS[executable.arch].has_dependent_launch
    _require(can_overlap or not executable.dependent_launch, f"{executable.arch} has no dependent launch")
    for allocation in executable.allocations:
        lengths = (allocation.size, 0) if executable.elided else (allocation.size,)
        sound = len(allocation.data) in lengths if allocation.kind == "constant" else not allocation.data
        _require(sound, "an allocation's data does not have its size")
    _check_places(executable, executable, "the signature")
    ranks = executable.replica_count * executable.num_partitions
    _require(ranks > 0, "it is for no device")
    _require(waits_match(executable.thunks), "its collectives and its waits do not pair up")
    pending = [(thunk, 0) for thunk in executable.thunks]
    while pending:
        thunk, depth = pending.pop()
        _require(depth < MAX_NESTING, f"thunks are nested over {MAX_NESTING} deep")
        _check_places(executable, thunk, f"{thunk.label!r:.60}")
        sound = _is_consistent(thunk) and fits_ranks(thunk, ranks) and all(map(waits_match, blocks(thunk)))
        _require(sound, f"the fields of {thunk.label!r:.60} are out of range or do not agree")
        pending += [(inner, depth + 1) for block in blocks(thunk) for inner in block]


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise Malformed(problem)


def _check_places(executable: Executable, record: Executable | Thunk, owner: str) -> None:
    for place in _places(record):
        if isinstance(place, DeviceArray):
            spec, place = place.spec, place.buffer
            _require(len(spec.dims) <= MAX_RANK, f"an array of {owner} has over {MAX_RANK} dimensions")
            _require(math.prod(filter(None, spec.dims)) * spec.dtype.bytes < MAX_BYTES, f"an array of {owner} is huge")
            _require(spec.bytes == place.size, f"an array of {owner} does not have the size of its slice")
        _require(place.allocation < len(executable.allocations), f"a slice of {owner} names no allocation")
        room = executable.allocations[place.allocation].size
        _require(place.offset + place.size <= room, f"a slice of {owner} is outside its allocation")


def _places(record: Executable | Thunk) -> Iterator[BufferSlice | DeviceArray]:
    for field in fields(record):
        value = getattr(record, field.name)
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, BufferSlice | DeviceArray):
                yield item


def _is_consistent(thunk: Thunk) -> bool:
    match thunk:
        case Launch():
            fits = all(1 <= size <= limit for size, limit in zip(thunk.grid, MAX_GRID))
            fits = fits and all(_is_inside(view, thunk.reads + thunk.writes) for view in thunk.views)
            return fits and 1 <= math.prod(thunk.block) <= MAX_BLOCK_THREADS and thunk.shared_bytes < 2**31
        case Copy():
            return thunk.source.size == thunk.destination.size
        case Upload():
            return len(thunk.data) == thunk.destination.size
        case Memset():
            return thunk.byte < 256
        case RngState():
            return thunk.destination.size == 16
        case While():
            return thunk.flag.size == 1
        case Conditional():
            return thunk.selector.size in (1, 4) and bool(thunk.branches)
        case Fft():
            return _is_transform(thunk)
        case Gemm():
            return _is_product(thunk)
        case LibraryCall():
            return result_shapes(thunk.routine, _shapes(thunk.operands)) == _shapes(thunk.results)
    return True


def _shapes(arrays: tuple[DeviceArray, ...]) -> list[Shape]:
    return [Shape(array.spec.dtype, array.spec.dims) for array in arrays]


def _is_inside(view: TensorView, buffers: tuple[BufferSlice, ...]) -> bool:
    """The device checks a tensor map's other rules."""
    if not (view.read < len(buffers) and 1 <= len(view.dims) == len(view.strides) == len(view.box)):
        return False
    last = view.start + sum((size - 1) * stride for size, stride in zip(view.dims, view.strides))
    widths = (4,) if view.tf32 else (1, 2, 4)
    is_plain = view.element_bytes in widths and view.box[0] * view.element_bytes in (32, 64, 128)
    is_bounded = all(0 < size < 2**31 for size in view.dims + view.box) and max(view.strides) < 2**40
    return is_plain and is_bounded and view.strides[0] == 1 and last < buffers[view.read].size // view.element_bytes


def _is_product(gemm: Gemm) -> bool:
    for array, layout in gemm.matrices:
        if not all(0 < size < 2**31 for size in (gemm.batch, layout.rows, layout.columns, layout.leading)):
            return False
        extent = (gemm.batch - 1) * layout.batch_stride + (layout.columns - 1) * layout.leading + layout.rows
        if layout.leading < layout.rows or max(extent, layout.batch_stride) > math.prod(array.spec.dims):
            return False
        if gemm.batch * layout.rows * layout.columns != math.prod(array.spec.dims):
            return False
    (m, k), (depth, n), operand = gemm.a_layout.taken, gemm.b_layout.taken, gemm.a.spec.dtype
    sizes_agree = k == depth and gemm.result_layout.taken == (m, n) and not gemm.result_layout.transposed
    types_agree = gemm.b.spec.dtype is operand and gemm.result.spec.dtype in GEMM_TYPES.get(operand, ())
    return sizes_agree and types_agree and (operand is DType.F32 or not gemm.tf32) and math.isfinite(float(gemm.alpha))


def _is_transform(fft: Fft) -> bool:
    signal, spectrum = fft.operand.spec, fft.result.spec
    if fft.kind == "IRFFT":
        signal, spectrum = spectrum, signal
    if not (1 <= fft.rank <= min(3, len(signal.dims)) and signal.bytes and spectrum.dtype.is_complex):
        return False
    if fft.kind in ("FFT", "IFFT"):
        return (signal.dtype, signal.dims) == (spectrum.dtype, spectrum.dims)
    return signal.dtype is spectrum.dtype.real and spectrum.dims == (*signal.dims[:-1], signal.dims[-1] // 2 + 1)
