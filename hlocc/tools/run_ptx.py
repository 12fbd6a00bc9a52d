"""Launching one PTX kernel from any compiler, as a JSON file describes it."""

import json
import math
import zipfile
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from hlocc.diagnostics import CompileError, InputError, LaunchError, Source, Span, suggestion, too_big
from hlocc.ir.attrs import Array
from hlocc.ir.dtypes import DTYPES, DType
from hlocc.ir.limits import MAX_ELEMENTS, MAX_RANK
from hlocc.runtime.device import Access, Argument, Device, KernelCall, Pointer, TensorMap
from hlocc.support.frozen import frozen
from hlocc.support.void import numpy_lacks, restored
from hlocc.target import Dim3
from hlocc.tools.files import atomic_output, read_text

T = TypeVar("T")
JSON_NAMES = {str: "a string", int: "an integer", list: "a list", dict: "an object"}
ARRAY_TYPES = {name: dtype for name, dtype in DTYPES.items() if dtype.bytes}


@frozen
class _Object:
    """A JSON object that says where it is when something is wrong with it."""

    place: str
    members: Mapping[str, Any]

    def error(self, message: str) -> InputError:
        return InputError(f"{self.place}: {message}")

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        value = self.members.get(key, default)
        if value is None:
            raise self.error(f"'{key}' is missing")
        if not isinstance(value, kind) or isinstance(value, bool):
            raise self.error(f"'{key}' must be {JSON_NAMES[kind]}")
        return value

    def child(self, name: str, value: object) -> "_Object":
        if not isinstance(value, dict):
            raise self.error(f"{name} must be an object")
        return _Object(f"{self.place}: {name}", value)

    def sizes(self, key: str) -> tuple[int, ...]:
        values = self.get(key, list)
        if not all(type(value) is int and 0 <= value < 1 << 63 for value in values):
            raise self.error(f"'{key}' must be a list of sizes")
        return tuple(values)

    def extents(self, key: str) -> Dim3:
        if not 1 <= len(sizes := self.sizes(key)) <= 3:
            raise self.error(f"'{key}' must have one to three sizes")
        x, y, z = (*sizes, 1, 1)[:3]
        return x, y, z

    def choice(self, key: str, table: Mapping[str, T]) -> T:
        if (name := self.get(key, str)) not in table:
            raise self.error(f"'{key}' cannot be '{name}'{suggestion(name, table)}")
        return table[name]


@frozen
class _Buffer:
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    is_output: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class PtxLaunch:
    """`NAME.json` with the `NAME.ptx` beside it. The kernel may write only the buffers listed as outputs."""

    def __init__(self, path: Path) -> None:
        source = Source(str(path), read_text(path))
        try:
            content = json.loads(source.text, object_pairs_hook=_members)
        except json.JSONDecodeError as error:
            raise CompileError(Span(source, error.pos), f"this is not JSON: {error.msg}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"cannot read {path}: {error}") from None
        if not isinstance(content, dict):
            raise InputError(f"{path} must hold a JSON object")
        self._launch = launch = _Object(str(path), content)
        self._ptx = Source(str(path.with_suffix(".ptx")), read_text(path.with_suffix(".ptx")))
        buffers = launch.get("buffers", dict)
        outputs = launch.get("outputs", dict, buffers)
        if unknown := [name for name in outputs if name not in buffers]:
            raise launch.error(f"the output '{unknown[0]}' is not among the buffers")
        self._buffers = {
            name: _buffer(launch.child(f"buffer '{name}'", members), name in outputs)
            for name, members in buffers.items()
        }

    def run(self, device: Device, arrays: Mapping[str, Array]) -> dict[str, Array]:
        """The outputs. An output that `arrays` lacks starts uninitialised."""
        launch = self._launch
        self._check_arrays(arrays)
        sizes = [(buffer.size, name) for name, buffer in self._buffers.items()]
        if (needed := sum(size for size, _ in sizes)) > (free := device.free_bytes()):
            raise too_big(f"{launch.place}: the launch", needed, device.description, free, sizes)
        pointers = {name: _place(device, buffer, arrays.get(name)) for name, buffer in self._buffers.items()}
        parameters = [launch.child(f"parameter {n}", item) for n, item in enumerate(launch.get("params", list))]
        arguments = tuple(_argument(parameter, pointers) for parameter in parameters)
        shared_bytes = launch.get("dynamic_shared_bytes", int, 0)
        call = KernelCall(
            launch.get("entry", str), launch.extents("grid"), launch.extents("block"), arguments, shared_bytes
        )
        try:
            device.launch(device.load(self._ptx.text), call)
        except CompileError as error:  # A device does not know the file's name.
            raise CompileError(error.span and replace(error.span, source=self._ptx), error.message) from None
        except LaunchError as error:
            raise launch.error(str(error)) from None
        return {
            name: device.download(pointers[name].address, buffer.size).view(buffer.dtype).reshape(buffer.shape)
            for name, buffer in self._buffers.items()
            if buffer.is_output
        }

    def _check_arrays(self, arrays: Mapping[str, Array]) -> None:
        error = self._launch.error
        for name, array in arrays.items():
            if not (buffer := self._buffers.get(name)):
                raise error(f"there is an array '{name}' but no such buffer{suggestion(name, self._buffers)}")
            dtype = restored(array, buffer.dtype).dtype.newbyteorder("=")
            if array.shape != buffer.shape or dtype not in (buffer.dtype, _stored(buffer.dtype)):
                wanted, found = (f"{x.dtype}{list(x.shape)}" for x in (buffer, array))
                raise error(f"the buffer '{name}' is {wanted}, but its array is {found}")
        for name, buffer in self._buffers.items():
            if name not in arrays and not buffer.is_output:
                raise error(f"there is no array for the buffer '{name}'")


def _members(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON leaves open which of two members with one name counts."""
    for key, count in Counter(key for key, _ in pairs).items():
        if count > 1:
            raise ValueError(f"an object has the key '{key}' twice")
    return dict(pairs)


def _buffer(described: _Object, is_output: bool) -> _Buffer:
    shape = described.sizes("shape")
    if len(shape) > MAX_RANK or math.prod(filter(None, shape)) > MAX_ELEMENTS:
        raise described.error(f"'shape' is past the limit of {MAX_RANK} dimensions or of {MAX_ELEMENTS:,} elements")
    return _Buffer(described.choice("dtype", ARRAY_TYPES).numpy, shape, is_output)


def _place(device: Device, buffer: _Buffer, array: Array | None) -> Pointer:
    address = device.allocate(buffer.size)
    if array is not None:
        device.upload(address, np.ascontiguousarray(array, array.dtype.newbyteorder("=")).reshape(-1).view(np.uint8))
    return Pointer(address, buffer.size, Access.UPDATE if buffer.is_output else Access.READ)


def write_buffers(path: str, arrays: Mapping[str, Array]) -> None:
    """An .npz file. `np.savez` would take a buffer named `file` for its own argument."""
    with atomic_output(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, array.view(_stored(array.dtype)))


def _stored(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Types that NumPy lacks are kept in files as unsigned integers."""
    return np.dtype(f"u{dtype.itemsize}") if numpy_lacks(dtype) else dtype


def _argument(parameter: _Object, pointers: Mapping[str, Pointer]) -> Argument:
    match parameter.get("kind", str):
        case "buffer":
            return parameter.choice("name", pointers)
        case "null":
            return bytes(8)
        case "scalar":
            return _scalar(parameter)
        case "tensor_map":
            return _tensor_map(parameter, pointers)
        case kind:
            raise parameter.error(f"'kind' is '{kind}', not buffer, scalar, null or tensor_map")


def _scalar(parameter: _Object) -> bytes:
    dtype, value = parameter.choice("type", ARRAY_TYPES), parameter.members.get("value")
    is_whole = dtype.is_integer or dtype is DType.PRED
    if isinstance(value, int if is_whole else int | float):
        with suppress(OverflowError), np.errstate(over="ignore"):
            held = np.array(value if is_whole else float(value), dtype.numpy)
            if held.item() == value if is_whole else np.isfinite(held) == math.isfinite(value):
                return held.tobytes()
    raise parameter.error(f"'value' must be a number that {dtype.numpy} can hold")


def _tensor_map(parameter: _Object, pointers: Mapping[str, Pointer]) -> TensorMap:
    def enumerator(key: str, prefix: str, default: str | None = "NONE") -> str:
        return parameter.get(key, str, default).removeprefix(f"CU_TENSOR_MAP_{prefix}_")

    dims = parameter.sizes("globalDim")
    if parameter.get("tensorRank", int, len(dims)) != len(dims):
        raise parameter.error(f"'tensorRank' does not agree with the {len(dims)} sizes of 'globalDim'")
    return TensorMap(
        enumerator("tensorDataType", "DATA_TYPE", None),
        parameter.choice("globalAddress", pointers),
        dims,
        parameter.sizes("globalStrides"),
        parameter.sizes("boxDim"),
        parameter.sizes("elementStrides"),
        enumerator("interleave", "INTERLEAVE"),
        enumerator("swizzle", "SWIZZLE"),
        enumerator("l2Promotion", "L2_PROMOTION"),
        enumerator("oobFill", "FLOAT_OOB_FILL"),
    )
