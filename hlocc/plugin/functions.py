"""The functions of PJRT that take Python. Each is a few lines over the runtime's client."""

import atexit
import ctypes
import struct
import sys
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import numpy as np

from hlocc import private_jax
from hlocc.diagnostics import Error, InputError
from hlocc.ir.attrs import Array
from hlocc.ir.dtypes import DType
from hlocc.plugin import abi
from hlocc.plugin.compiling import Compiled
from hlocc.plugin.native import MEMORY, WORD, WORDS, Answers, Native, answers_of, error_answers, read_words
from hlocc.plugin.settings import Settings
from hlocc.program.signature import ArraySpec
from hlocc.runtime.buffers import Buffer, OutOfMemory
from hlocc.runtime.client import Client
from hlocc.runtime.gpu import as_gpu
from hlocc.runtime.stream import Event
from hlocc.support.frozen import frozen
from hlocc.support.interrupts import resend_dropped_interrupts
from hlocc.version import VERSION

F = TypeVar("F", bound=Callable[..., Any])

INTERRUPTIBLE = ("Client_Compile", "Executable_GetCostAnalysis", "Buffer_UnsafePointer", "Event_Await")
POLL_SECONDS = 0.05  # How soon a caller who waits for room in a queue sees Ctrl-C.
TOKEN = ArraySpec("token", DType.PRED, (0,))
NAMED_VALUE, FLOAT_VALUE, INT_LIST, FLOAT = "NPPNiPN", "NPPNi4xf4xN", 2, 3
KEPT_INPUTS = "NP2P2NiPN"  # PJRT_ExecuteOptions, as far as the inputs that must not be donated.
_on_ready = cache(ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p))  # From its address to the function.

_LAYOUTS: dict[str, tuple[struct.Struct, struct.Struct]] = {}


def takes(inputs: str, gives: str = "") -> Callable[[F], F]:
    """The method is given the first fields of the arguments, and returns those that follow."""

    def register(method: F) -> F:
        _LAYOUTS[method.__name__] = struct.Struct(inputs), struct.Struct(gives)
        return method

    return register


@frozen
class _ArrayKind:
    """What the buffers of one type, shape and device share."""

    spec: ArraySpec
    device: int
    answers: Answers


@frozen(eq=False, slots=False)
class _Program:
    compiled: Compiled
    answers: Answers
    result_kinds: list[int]  # For each rank, the address of an array of the answers of its results.


class Plugin:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._client = settings, Client(settings.devices)
        self._native = Native(self._dispatch, INTERRUPTIBLE)
        self._objects, self.table = self._native.objects, self._native.table
        self._kinds: dict[tuple[DType, tuple[int, ...], int] | int, _ArrayKind] = {}  # Also by their answers.
        self._programs: weakref.WeakValueDictionary[bytes, _Program] = weakref.WeakValueDictionary()
        self._device_answers = [Answers("device") for _ in settings.devices]
        self._devices = [self._native.open(i, answers) for i, answers in enumerate(self._device_answers)]
        self._answers = Answers("client")
        self._program_format = self._answers.text("hlo_with_config")
        self._describe_devices()
        private_jax.show_as_text(lambda key: self._programs[key].compiled.report[0] if key in self._programs else None)
        atexit.register(self._finish)
        resend_dropped_interrupts()
        count, description = len(settings.devices), settings.devices[0].description
        print(f"hlocc: running on {description}{f', {count} devices' * (count > 1)}", file=sys.stderr)

    def _dispatch(self, number: int, arguments: int) -> int:
        name = abi.FUNCTIONS[number]
        try:
            if name not in _LAYOUTS:
                return self._error_handle(abi.Code.UNIMPLEMENTED, f"hlocc does not implement PJRT_{name}")
            inputs, outputs = _LAYOUTS[name]
            arguments += abi.HEADER_BYTES
            if (results := getattr(self, name)(*inputs.unpack_from(MEMORY, arguments))) is not None:
                outputs.pack_into(MEMORY, arguments + inputs.size, *results)
        except Exception as error:
            return self._error(error)
        return 0

    def _error(self, error: BaseException) -> int:
        if isinstance(error, OutOfMemory | MemoryError):
            return self._error_handle(abi.Code.RESOURCE_EXHAUSTED, f"Out of memory: {error}")
        if isinstance(error, Error):
            return self._error_handle(
                abi.Code.INVALID_ARGUMENT if isinstance(error, InputError) else abi.Code.INTERNAL, str(error)
            )
        return self._error_handle(abi.Code.INTERNAL, f"a fault of hlocc: {type(error).__name__}: {error}")

    def _error_handle(self, code: abi.Code, message: str) -> int:
        answers = error_answers(code, message)
        return self._native.open(answers, answers)

    def _finish(self) -> None:
        """A thread that outlives Python may abort the process. After Ctrl-C, what is queued is given up."""
        if isinstance(getattr(sys, "last_value", None), KeyboardInterrupt):
            self._client.interrupt()
        try:
            self._client.finish()
        except KeyboardInterrupt:
            self._client.interrupt()
            self._client.finish()

    # The client and its devices

    def _describe_devices(self) -> None:
        for i, (answers, device) in enumerate(zip(self._device_answers, self._settings.devices)):
            name, itself = answers.text(f"HloccDevice(id={i})"), answers.array([self._devices[i]])
            gpu = as_gpu(device)
            answers.give(DeviceDescription_Id=i, Device_LocalHardwareId=i, Device_IsAddressable=True, Memory_Id=i)
            answers.give(DeviceDescription_Kind=answers.text(gpu.gpu.name if gpu else "PTX simulator"))
            answers.give(DeviceDescription_DebugString=answers.text(f"hlocc:{i}"), DeviceDescription_ToString=name)
            answers.give(Memory_Kind=answers.text("device"), Memory_DebugString=name, Memory_ToString=name)
            answers.give(Device_AddressableMemories=itself, Memory_AddressableByDevices=itself)
        answers = self._answers
        name, devices = answers.text(private_jax.PLATFORM), answers.array(self._devices)
        version = answers.text(f"hlocc {VERSION} on {self._settings.devices[0].description}")
        answers.give(Client_PlatformName=name, TopologyDescription_PlatformName=name)
        answers.give(Client_PlatformVersion=version, TopologyDescription_PlatformVersion=version)
        answers.give(Client_Devices=devices, Client_AddressableDevices=devices, Client_AddressableMemories=devices)
        answers.give(TopologyDescription_GetDeviceDescriptions=devices)

    @takes("", gives="PN")
    def Plugin_Attributes(self) -> tuple[int, int]:
        """Without the version, JAX writes an old StableHLO that lacks some operations."""
        name, version = (
            self._answers.text("stablehlo_current_version"),
            self._answers.array(private_jax.stablehlo_version()),
        )
        return self._answers.keep(
            struct.pack(NAMED_VALUE, struct.calcsize(NAMED_VALUE), 0, *name, INT_LIST, *version)
        ), 1

    @takes("6P", gives="P")
    def Client_Create(self, *options: int) -> tuple[int]:
        return (self._native.open(self._answers, self._answers),)

    @takes("Pi0P", gives="P")
    def Client_LookupDevice(self, client: int, number: int) -> tuple[int]:
        if not 0 <= number < len(self._devices):
            raise InputError(f"there is no device {number}")
        return (self._devices[number],)

    @takes("Pi0P", gives="P")
    def Client_LookupAddressableDevice(self, client: int, number: int) -> tuple[int]:
        return self.Client_LookupDevice(client, number)

    @takes("P", gives="q" + "q?" * 10)
    def Device_MemoryStats(self, device: int) -> tuple[int, ...]:
        """Each figure but the first is followed by whether it is known."""
        self._native.collect()
        pool = self._client.streams[self._objects[device]].pool
        sizes, unknown = [buffer.size for buffer in pool.live_buffers()], (0, False)
        known = (pool.peak_bytes, True, len(sizes), True, max(sizes, default=0), True)
        return (sum(sizes), *known, *unknown * 5, pool.held_bytes, True, *unknown)

    # Events. A buffer may stand for one.

    @takes("P", gives="?")
    def Event_IsReady(self, event: int) -> tuple[bool]:
        thing = self._objects.get(event)
        return (isinstance(thing, Event) and thing.is_done,)

    @takes("P")
    def Event_Await(self, event: int) -> None:
        self._event(event).check()

    @takes("P")
    def Event_Error(self, event: int) -> None:
        self.Event_Await(event)

    @takes("PPP")
    def Event_OnReady(self, event: int, callback: int, argument: int) -> None:
        self._event(event).when_done(lambda error: _on_ready(callback)(self._error(error) if error else 0, argument))

    def _event(self, event: int) -> Event:
        if isinstance(thing := self._objects.get(event), Event):
            return thing
        return self._client.ready(self._buffer(event), self._kinds[answers_of(event)].device)

    # Buffers

    @takes("PPiPNPNiPPP", gives="PP")
    def Client_BufferFromHostBuffer(self, client: int, data: int, type_number: int, *rest: int) -> tuple[int, int]:
        dims, rank, strides, stride_count, _semantics, device, memory, _layout = rest
        self._native.collect()
        dtype, shape = abi.TYPES[type_number], tuple(read_words(dims, rank))
        spec = TOKEN if dtype is DType.TOKEN else ArraySpec("an array", dtype, shape)
        kind = self._kind(spec, self._objects[device or memory])
        self._wait_for_room(kind.device)
        array = _at(
            data, spec, struct.unpack_from(f"{stride_count}q", MEMORY, strides) if stride_count else None
        ).copy()
        (copied := Event()).finish()
        return self._native.open(copied), self._native.open(self._client.put(array, spec, kind.device), kind.answers)

    @takes("PPPN", gives="P")
    def Buffer_ToHostBuffer(self, handle: int, layout: int, destination: int, size: int) -> tuple[int]:
        """JAX has no reason to ask for another layout than row-major, which is what the buffer has."""
        kind = self._kinds[answers_of(handle)]
        if not destination or size < kind.spec.bytes:
            raise InputError(f"{size} bytes cannot hold {kind.spec}")
        target = _at(destination, kind.spec)
        return (self._native.open(self._client.read(self._buffer(handle), kind.spec, kind.device, target)),)

    @takes("PP", gives="P")
    def Buffer_CopyToMemory(self, handle: int, memory: int) -> tuple[int]:
        self._native.collect()
        source = self._kinds[answers_of(handle)]
        kind = self._kind(source.spec, self._objects[memory])
        copy = self._client.copy(self._buffer(handle), source.spec, source.device, kind.device)
        return (self._native.open(copy, kind.answers),)

    @takes("P", gives="P")
    def Buffer_UnsafePointer(self, handle: int) -> tuple[int]:
        self.Event_Await(handle)
        return (self._buffer(handle).address,)

    @takes("P")
    def Buffer_Delete(self, handle: int) -> None:
        if handle in self._objects:
            self._native.delete([handle])

    def _buffer(self, handle: int) -> Buffer:
        buffer: Buffer | None = self._objects.get(handle)
        if buffer is None:
            raise InputError("the array has been deleted or donated")
        return buffer

    def _kind(self, spec: ArraySpec, device: int) -> _ArrayKind:
        if (key := (spec.dtype, spec.dims, device)) not in self._kinds:
            answers, handle = Answers("buffer"), self._devices[device]
            dims = answers.array(spec.dims)
            answers.give(Buffer_ElementType=abi.TYPE_NUMBERS[spec.dtype], Buffer_OnDeviceSizeInBytes=spec.bytes)
            answers.give(
                Buffer_Dimensions=dims, Buffer_UnpaddedDimensions=dims, Buffer_Device=handle, Buffer_Memory=handle
            )
            self._kinds[key] = self._kinds[answers.address] = _ArrayKind(spec, device, answers)
        return self._kinds[key]

    def _wait_for_room(self, device: int) -> None:
        while not (self._client.streams[device].make_room(POLL_SECONDS) or self._native.interrupted):
            pass

    # Programs

    @takes("PPPN", gives="P")
    def Client_Compile(self, client: int, program: int, options: int, options_size: int) -> tuple[int]:
        code = ctypes.string_at(*read_words(program + abi.HEADER_BYTES, 2))
        compiled = Compiled(code, ctypes.string_at(options, options_size), self._settings)
        answers, placed, executable = Answers("program"), compiled.placed, compiled.placed.executable
        specs = [result.spec for result in executable.results]
        for i in compiled.token_results:
            specs.insert(i, TOKEN)
        fingerprint, (kind, kind_size), count = answers.text(compiled.fingerprint), answers.text("device"), len(specs)
        code_size, arguments, results, donated, temporaries = sizes = compiled.memory_sizes()
        dims, ranks = [size for spec in specs for size in spec.dims], [len(spec.dims) for spec in specs]
        assignment = answers.keep(compiled.assignment), len(compiled.assignment)
        answers.give(
            Executable_Name=answers.text(compiled.name),
            Executable_NumReplicas=executable.replica_count,
            Executable_NumPartitions=executable.num_partitions,
            Executable_NumOutputs=count,
            Executable_SizeOfGeneratedCodeInBytes=code_size,
            Executable_Fingerprint=fingerprint,
            Executable_OutputElementTypes=answers.array([abi.TYPE_NUMBERS[spec.dtype] for spec in specs], "i"),
            Executable_OutputDimensions=(count, answers.array(dims)[0], answers.array(ranks)[0]),
            Executable_OutputMemoryKinds=(
                count,
                answers.array([kind] * count)[0],
                answers.array([kind_size] * count)[0],
            ),
            Executable_GetCompiledMemoryStats=(*sizes, *[0] * 5, arguments + results - donated + temporaries),
            LoadedExecutable_Fingerprint=fingerprint,
            LoadedExecutable_AddressableDevices=answers.array([self._devices[device] for device in placed.devices]),
            LoadedExecutable_GetDeviceAssignment=(*assignment, 0, self._native.nothing),
        )
        kinds = [
            answers.array([self._kind(spec, device).answers.address for spec in specs])[0] for device in placed.devices
        ]
        loaded = self._programs[compiled.fingerprint.encode()] = _Program(compiled, answers, kinds)
        weakref.finalize(loaded, self._client.unload, placed).atexit = False
        return (self._native.open(loaded, answers),)

    @takes("PP")
    def Executable_OptimizedProgram(self, handle: int, program: int) -> None:
        """It is asked first for the size, and then to fill the memory."""
        data, place = self._objects[handle].compiled.module_with_config, program + abi.HEADER_BYTES
        if code := WORDS[place // WORD]:
            ctypes.memmove(code, data, len(data))
        struct.pack_into("PNPN", MEMORY, place, code, len(data), *self._program_format)

    @takes("P", gives="NP")
    def Executable_GetCostAnalysis(self, handle: int) -> tuple[int, int]:
        answers, (_, stats) = self._objects[handle].answers, self._objects[handle].compiled.report
        figures, size = (
            {"flops": stats["flops"], "bytes accessed": stats["traffic_bytes"]},
            struct.calcsize(FLOAT_VALUE),
        )
        values = [struct.pack(FLOAT_VALUE, size, 0, *answers.text(name), FLOAT, x, 1) for name, x in figures.items()]
        return len(values), answers.keep(b"".join(values))

    @takes("PPPNNPP")
    def LoadedExecutable_Execute(
        self, handle: int, options: int, lists: int, ranks: int, count: int, *out: int
    ) -> None:
        native, objects, (result_lists, events) = self._native, self._objects, out
        program: _Program = objects[handle]
        compiled, placed = program.compiled, program.compiled.placed
        if ranks != len(placed.devices):
            raise InputError(f"'{compiled.name}' runs on {len(placed.devices)} devices, not on {ranks}")
        self._wait_for_room(placed.devices[0])
        native.collect()
        handles = [read_words(address, count) for address in read_words(lists, ranks)]
        for each in handles:
            for i in reversed(compiled.token_parameters):
                del each[i]
        try:
            arguments = [list(map(objects.__getitem__, each)) for each in handles]
        except KeyError:
            raise InputError(f"an argument of '{compiled.name}' has been deleted or donated") from None
        kept = read_words(*struct.unpack_from(KEPT_INPUTS, MEMORY, options)[-2:])
        kept = [
            i - sum(token < i for token in compiled.token_parameters)
            for i in kept
            if i not in compiled.token_parameters
        ]

        runs = self._client.execute(placed, arguments, kept)
        for rank, ((results, event), result_list) in enumerate(zip(runs, read_words(result_lists, ranks))):
            if placed.donations:
                native.delete([handles[rank][i] for i in placed.donations.values() if i not in kept])
            if compiled.token_results:
                results = results.copy()
                for i in compiled.token_results:
                    results.insert(i, Buffer(0, TOKEN, address=0))
            native.open_all(results, program.result_kinds[rank], result_list)
            if events:
                WORDS[events // WORD + rank] = native.open(event)


def _at(address: int, spec: ArraySpec, strides: tuple[int, ...] | None = None) -> Array:
    """The caller's memory."""
    if not spec.bytes:
        return np.empty(spec.dims, spec.dtype.numpy)
    reaches = (
        [(size - 1) * stride for size, stride in zip(spec.dims, strides)]
        if strides
        else [spec.bytes - spec.dtype.bytes]
    )
    before, after = -sum(x for x in reaches if x < 0), sum(x for x in reaches if x > 0) + spec.dtype.bytes
    return np.ndarray(spec.dims, spec.dtype.numpy, MEMORY[address - before : address + after], before, strides)
