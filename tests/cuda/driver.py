"""The stand-in driver's functions: the simulator does the work, under the rules that the driver API documents.

It refuses a call before `cuInit` or without a context, a stale handle, PTX that its GPU cannot run, a copy past an
allocation, a grid or block past its limits, shared memory with no opt-in, and a misaligned or invalid tensor map. A
kernel's fault surfaces at the next call and sticks to the process. A capture is spoilt by an allocation, a blocking
copy or a wait, and an event has no time before a wait. Its clock counts bytes copied and instructions simulated.

A test gets it from the `driver` fixture, which skips where a real driver is installed.

To add a function, write a method of its name (without `_v2`) and give `@exported` its C parameter types.
"""

import ctypes
import itertools
import math
import re
import sys
import threading
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint8, c_uint32, c_uint64, c_void_p

import numpy as np

from hlocc.diagnostics import Error
from hlocc.runtime.device import KernelCall, Pointer, TensorMap
from hlocc.sim.simulator import Simulator
from hlocc.sim.tensor_map import encode_tensor_map
from tests.cuda import abi
from tests.cuda.abi import Event, Function, Graph, GraphInstance, LaunchConfig, Module, Refusal, Status, Stream, require
from tests.cuda.conditional_nodes import ConditionalNodes, linked
from tests.cuda.exports import NEEDS, exported


class Driver(ConditionalNodes):
    """Work is done as it is submitted. The clock counts bytes copied and instructions simulated: it is no GPU's."""

    CONTEXT = 0xC0  # That of GPU 0. The others follow.

    def __init__(self, gpus=1, capability=90, memory_bytes=1 << 30):
        self.gpus, self.capability, self.memory_bytes = gpus, capability, memory_bytes
        self.calls = []  # Their names, but for those that only choose a context.
        self.clock_us, self.waits = 0.0, 0
        self._threads, self.lock = threading.local(), threading.RLock()
        self.initialised, self.retained, self.fault = False, 0, None
        self.launches = []
        self.programmatic_edges = 0  # That captures have made.
        self._after_kernel = set()  # The streams whose last work is a launch.
        self._numbers = itertools.count(0x1000, 0x10)
        self._reset_context()

    def _reset_context(self):
        self.simulator = None
        self.allocations, self.handles = {}, {}
        self.owners = {}  # The context of each allocation and handle.

    def open_handles(self):
        """After a fault, only the end of the process frees anything."""
        return [] if self.fault else [*self.allocations, *self.handles.values()]

    @property
    def context(self):
        """The one that is current on this thread."""
        return self._contexts[-1]

    def call(self, name, *arguments):
        with self.lock:
            require(NEEDS[name] == "nothing" or self.initialised, Status.NOT_INITIALIZED)
            if NEEDS[name] in ("context", "no capture"):
                require(self.retained and self.context, Status.INVALID_CONTEXT)
                require(not self.fault, Status.LAUNCH_FAILED)  # It sticks to the process, even in a new context.
            if NEEDS[name] == "no capture":
                self._forbid(lambda stream: stream.thread == threading.get_ident(), Status.STREAM_CAPTURE_UNSUPPORTED)
            if not name.endswith("Current"):
                self.calls.append(name)
            getattr(self, name)(*arguments)

    def submit(self, handle, work):
        """Add work to a stream. A stand-in for a library calls this too."""
        require(self.context, Status.INVALID_CONTEXT)
        self._after_kernel.discard(self._stream_key(handle))
        if handle in (None, 0, abi.LEGACY_STREAM):
            self._forbid(lambda stream: stream.is_blocking, Status.STREAM_CAPTURE_IMPLICIT)
        elif graph := (stream := self._get(handle, Stream)).capture:
            require(not graph.is_spoilt, Status.STREAM_CAPTURE_INVALIDATED)
            assert stream.followed == len(graph.nodes), "this node would run beside the last one"
            graph.nodes.append(work)
            stream.followed += 1
            return
        try:
            work()
        except Error as error:
            print(f"the stand-in GPU faulted: {error}", file=sys.stderr)
            self.fault = error  # Work is asynchronous, so it is the next call that fails.

    def _stream_key(self, handle):
        return self.context, handle or abi.LEGACY_STREAM

    def _forbid(self, conflicts, status):
        """Refuse a call that conflicts with a capture, and spoil that capture."""
        for handle, stream in self.handles.items():
            if isinstance(stream, Stream) and stream.capture and self._is_ours(handle) and conflicts(stream):
                stream.capture.is_spoilt = True
                raise Refusal(status)

    @property
    def _contexts(self):
        """This thread's stack."""
        return vars(self._threads).setdefault("contexts", [None])

    def _destroy(self, handle, kind):
        self._get(handle, kind)
        del self.handles[handle]

    def _new(self, thing):
        self.handles[number := next(self._numbers)] = thing
        self.owners[number] = self.context
        return number

    def _is_ours(self, handle):
        return self.owners[handle] == self.context

    def _get(self, handle, kind):
        require(isinstance(self.handles.get(handle), kind) and self._is_ours(handle), Status.INVALID_HANDLE)
        return self.handles[handle]

    def allocation_at(self, address):
        return next((start for start, size in self.allocations.items() if 0 <= address - start < size), None)

    def rest_of_allocation(self, address):
        """Nothing, if the memory is another GPU's."""
        start = self.allocation_at(address)
        return start + self.allocations[start] - address if start and self._is_ours(start) else 0

    # Devices and contexts

    @exported(c_int, POINTER(c_void_p), needs="nothing")
    def cuGetErrorString(self, status, text):
        require(status in abi.MEANINGS)
        text[0] = ctypes.addressof(abi.MEANINGS[status])

    @exported(POINTER(c_int), needs="nothing")
    def cuDriverGetVersion(self, version):
        version[0] = 13000

    @exported(c_uint, needs="nothing")
    def cuInit(self, flags):
        require(flags == 0)
        require(self.gpus, Status.NO_DEVICE)
        self.initialised = True

    @exported(POINTER(c_int), c_int, needs="init")
    def cuDeviceGet(self, device, ordinal):
        require(0 <= ordinal < self.gpus, Status.INVALID_DEVICE)
        device[0] = ordinal

    @exported(POINTER(c_int), c_int, c_int, needs="init")
    def cuDeviceGetAttribute(self, value, attribute, device):
        major, minor = divmod(self.capability, 10)
        value[0] = {abi.CACHE_SIZE: abi.CACHE_BYTES, abi.CAPABILITY_MAJOR: major, abi.CAPABILITY_MINOR: minor}[
            attribute
        ]

    @exported(c_void_p, c_int, c_int, needs="init")
    def cuDeviceGetName(self, name, size, device):
        _write_text(name, size, "Stand-in GPU")

    @exported(POINTER(c_size_t), c_int, needs="init")
    def cuDeviceTotalMem(self, size, device):
        size[0] = self.memory_bytes

    @exported(POINTER(c_void_p), c_int, needs="init")
    def cuDevicePrimaryCtxRetain(self, context, device):
        require(not self.fault, Status.LAUNCH_FAILED)
        self.simulator = self.simulator or Simulator(profile=True)
        self.retained += 1
        context[0] = self.CONTEXT + device

    @exported(c_int, needs="init")
    def cuDevicePrimaryCtxRelease(self, device):
        require(self.retained, Status.INVALID_CONTEXT)
        self.retained -= 1
        if not self.retained:
            self.simulator.close()
            self._reset_context()

    @exported(c_void_p, needs="init")
    def cuCtxSetCurrent(self, context):
        require(context is None or 0 <= context - self.CONTEXT < self.gpus, Status.INVALID_CONTEXT)
        self._contexts[-1] = context

    @exported(c_void_p, needs="init")
    def cuCtxPushCurrent(self, context):
        require(context and 0 <= context - self.CONTEXT < self.gpus, Status.INVALID_CONTEXT)
        self._contexts.append(context)

    @exported(POINTER(c_void_p), needs="init")
    def cuCtxPopCurrent(self, context):
        require(len(self._contexts) > 1, Status.INVALID_CONTEXT)
        context[0] = self._contexts.pop()

    @exported()
    def cuCtxSynchronize(self):
        self._forbid(lambda stream: True, Status.STREAM_CAPTURE_UNSUPPORTED)
        self.waits += 1

    # Memory

    @exported(POINTER(c_size_t), POINTER(c_size_t))
    def cuMemGetInfo(self, free, total):
        free[0], total[0] = self.memory_bytes - sum(self.allocations.values()), self.memory_bytes

    @exported(POINTER(c_uint64), c_size_t, needs="no capture")
    def cuMemAlloc(self, address, size):
        require(size > 0)
        require(size + sum(self.allocations.values()) <= self.memory_bytes, Status.OUT_OF_MEMORY)
        address[0] = self.simulator.allocate(size)
        self.allocations[address[0]], self.owners[address[0]] = size, self.context

    @exported(c_uint64, needs="no capture")
    def cuMemFree(self, address):
        require(self.allocations.pop(address, None))
        self.simulator.free(address)

    @exported(c_uint64, c_void_p, c_size_t, needs="no capture")
    def cuMemcpyHtoD(self, destination, source, size):
        require(size <= self.rest_of_allocation(destination))
        self._after_kernel.discard(self._stream_key(None))
        self.simulator.upload(destination, np.frombuffer(ctypes.string_at(source, size), np.uint8))

    @exported(c_void_p, c_uint64, c_size_t, needs="no capture")
    def cuMemcpyDtoH(self, destination, source, size):
        require(size <= self.rest_of_allocation(source))
        self._after_kernel.discard(self._stream_key(None))
        ctypes.memmove(destination, self.simulator.download(source, size).tobytes(), size)

    @exported(c_uint64, c_uint64, c_size_t, c_void_p)
    def cuMemcpyDtoDAsync(self, destination, source, size, stream):
        require(size <= min(self.rest_of_allocation(destination), self.rest_of_allocation(source)))

        def copy():
            self.simulator.copy(destination, source, size)
            self.clock_us += 2 * size / abi.BYTES_PER_US

        self.submit(stream, copy)

    @exported(c_uint64, c_uint8, c_size_t, c_void_p)
    def cuMemsetD8Async(self, address, byte, size, stream):
        require(size <= self.rest_of_allocation(address))

        def fill():
            self.simulator.fill(address, byte, size)
            self.clock_us += size / abi.BYTES_PER_US

        self.submit(stream, fill)

    @exported(c_uint, POINTER(c_int), POINTER(POINTER(c_int)), c_uint64, needs="init")
    def cuPointerGetAttributes(self, count, attributes, values, address):
        known = {abi.POINTER_MEMORY_TYPE: abi.DEVICE_MEMORY, abi.POINTER_IS_MANAGED: 0, abi.POINTER_ORDINAL: 0}
        for i in range(count):
            values[i][0] = known[attributes[i]] if self.allocation_at(address) else 0

    # Modules and functions

    @exported(POINTER(c_void_p), c_char_p, c_uint, POINTER(c_int), POINTER(c_void_p), needs="no capture")
    def cuModuleLoadDataEx(self, module, image, option_count, options, values):
        given = dict(zip(options[:option_count], values[:option_count]))

        def refuse(status, reason):
            if abi.ERROR_LOG in given:
                _write_text(given[abi.ERROR_LOG], given[abi.ERROR_LOG_SIZE], reason)
            raise Refusal(status)

        version = re.search(rb"^\s*\.version\s+(\d+)\.(\d+)", image, re.MULTILINE)
        if version and (int(version[1]), int(version[2])) > abi.NEWEST_PTX:
            refuse(Status.UNSUPPORTED_PTX_VERSION, f"Unsupported {version[0].decode().strip()}")
        target = re.search(rb"^\s*\.target\s+(sm_(\d+)([af]?))", image, re.MULTILINE)
        if target and not self._runs(int(target[2]), target[3].decode()):
            refuse(Status.INVALID_PTX, f"PTX for {target[1].decode()} cannot be compiled for sm_{self.capability}")
        try:
            text = linked(image.decode("ascii"))
            _, *entries = re.split(r"\.entry\s+(\w+)", text)
            waiting = frozenset(
                name for name, body in zip(entries[::2], entries[1::2]) if "griddepcontrol.wait" in body
            )
            module[0] = self._new(Module(self.simulator.load(text), waiting))
        except (Error, UnicodeDecodeError) as error:
            refuse(Status.INVALID_PTX, str(error))

    def _runs(self, capability, suffix):
        """PTX runs on its own architecture and later ones: with 'f' only in its family, and with 'a' on no other."""
        last = {"": math.inf, "f": capability // 10 * 10 + 9, "a": capability}[suffix]
        return capability <= self.capability <= last

    @exported(c_void_p)
    def cuModuleUnload(self, handle):
        module = self._get(handle, Module)
        self.handles = {
            number: thing for number, thing in self.handles.items() if getattr(thing, "module", thing) is not module
        }

    @exported(POINTER(c_void_p), c_void_p, c_char_p)
    def cuModuleGetFunction(self, function, handle, name):
        module = self._get(handle, Module)
        try:
            sizes = self.simulator.parameter_sizes(module.loaded, name.decode())
        except Error:
            raise Refusal(Status.NOT_FOUND) from None
        function[0] = self._new(Function(module, name.decode(), sizes))

    @exported(c_void_p, c_size_t, POINTER(c_size_t), POINTER(c_size_t))
    def cuFuncGetParamInfo(self, handle, index, offset, size):
        sizes = self._get(handle, Function).parameter_sizes
        require(index < len(sizes))
        offset[0], size[0] = sum(sizes[:index]), sizes[index]

    @exported(c_void_p, c_int, c_int)
    def cuFuncSetAttribute(self, handle, attribute, value):
        function = self._get(handle, Function)
        require(attribute == abi.MAX_DYNAMIC_SHARED and 0 <= value <= abi.OPT_IN_SHARED_BYTES)
        function.attributes[attribute] = value

    # Launches

    @exported(POINTER(LaunchConfig), c_void_p, POINTER(c_void_p), c_void_p)
    def cuLaunchKernelEx(self, configs, handle, parameters, extra):
        config, function = configs[0], self._get(handle, Function)
        grid, block = tuple(config.grid), tuple(config.block)
        require(all(1 <= n <= most for n, most in zip(grid + block, abi.MAX_GRID + abi.MAX_BLOCK)))
        require(math.prod(block) <= abi.MAX_THREADS)
        # The simulator adds the kernel's static shared memory, and holds the sum to the GPU's limit.
        require(config.shared_bytes <= function.attributes.get(abi.MAX_DYNAMIC_SHARED, abi.DEFAULT_SHARED_BYTES))
        is_dependent = self._is_dependent(config, function)
        require(not extra and (parameters or not function.parameter_sizes))
        arguments = tuple(ctypes.string_at(parameters[i], size) for i, size in enumerate(function.parameter_sizes))
        addresses = (self.allocation_at(int.from_bytes(word, "little")) for word in arguments if len(word) == 8)
        require(all(map(self._is_ours, filter(None, addresses))))
        launch = KernelCall(function.name, grid, block, arguments, config.shared_bytes, dependent=is_dependent)

        def run():
            self._get(handle, Function)  # A graph must not outlive its kernels' module.
            self.launches.append(launch)
            self.simulator.launch(function.module.loaded, launch)
            self.clock_us += (
                1 + sum(profile.instructions for profile in self.simulator.profiles) / abi.INSTRUCTIONS_PER_US
            )
            self.simulator.profiles.clear()

        self.submit(config.stream, run)
        if graph := getattr(self.handles.get(config.stream), "capture", None):
            graph.kernels.add(len(graph.nodes))
        else:
            self._after_kernel.add(self._stream_key(config.stream))

    def _is_dependent(self, config, function):
        """The documents say what the attribute does after a kernel, and a programmatic edge may join only kernels."""
        attributes = config.attributes[: config.attribute_count]
        require(all(attribute.id == abi.PROGRAMMATIC_STREAM_SERIALIZATION for attribute in attributes))
        if not any(attribute.value for attribute in attributes):
            return False
        assert self.capability >= 90 and function.name in function.module.waiting, "this kernel would not wait"
        if (stream := self.handles.get(config.stream)) and stream.capture:
            assert stream.followed in stream.capture.kernels, "this edge would not come from a kernel node"
            self.programmatic_edges += 1
        else:
            assert self._stream_key(config.stream) in self._after_kernel, "this launch does not follow a kernel"
        return True

    @exported(c_void_p, c_int, c_uint32, c_uint64, *[POINTER(c_uint64)] * 2, *[POINTER(c_uint32)] * 2, *[c_int] * 4)
    def cuTensorMapEncodeTiled(self, out, data_type, rank, address, dims, strides, box, element_strides, *modes):
        require(out % 64 == 0 and 1 <= rank <= 5 and self.capability >= 90)
        enums = {key: names.split()[n] for (key, names), n in zip(abi.TENSOR_MAP_ENUMS.items(), (data_type, *modes))}
        description = TensorMap(
            base=Pointer(address, self.rest_of_allocation(address)),
            dims=tuple(dims[:rank]),
            byte_strides=tuple(strides[: rank - 1]),
            box=tuple(box[:rank]),
            element_strides=tuple(element_strides[:rank]),
            **enums,
        )
        try:
            ctypes.memmove(out, encode_tensor_map(description), 128)
        except Error:
            raise Refusal(Status.INVALID_VALUE) from None

    # Streams and graphs

    @exported(POINTER(c_void_p), c_uint)
    def cuStreamCreate(self, stream, flags):
        require(flags in (0, abi.NON_BLOCKING))
        stream[0] = self._new(Stream(is_blocking=not flags))

    @exported(c_void_p)
    def cuStreamDestroy(self, handle):
        require(not self._get(handle, Stream).capture, Status.STREAM_CAPTURE_UNSUPPORTED)
        self._destroy(handle, Stream)

    @exported(c_void_p, c_int)
    def cuStreamBeginCapture(self, handle, mode, body=None):
        require(handle not in (None, abi.LEGACY_STREAM), Status.STREAM_CAPTURE_UNSUPPORTED)
        stream = self._get(handle, Stream)
        require(0 <= mode <= abi.RELAXED_CAPTURE)
        require(not stream.capture, Status.ILLEGAL_STATE)
        stream.graph_handle = body or self._new(Graph())
        stream.capture, stream.followed = self._get(stream.graph_handle, Graph), 0
        stream.thread = None if mode == abi.RELAXED_CAPTURE else threading.get_ident()

    @exported(c_void_p, POINTER(c_void_p))
    def cuStreamEndCapture(self, handle, graph):
        stream = self._get(handle, Stream)
        require(stream.capture, Status.ILLEGAL_STATE)
        require(stream.thread in (None, threading.get_ident()), Status.STREAM_CAPTURE_WRONG_THREAD)
        captured, stream.capture, graph[0] = stream.capture, None, None
        if captured.is_spoilt and not captured.is_body:
            self.cuGraphDestroy(stream.graph_handle)
        require(not captured.is_spoilt, Status.STREAM_CAPTURE_INVALIDATED)
        graph[0] = stream.graph_handle

    @exported(POINTER(c_void_p), c_void_p, c_uint64, needs="no capture")
    def cuGraphInstantiateWithFlags(self, instance, graph, flags):
        require(flags == 0 and self.is_complete(graph))
        instance[0] = self._new(GraphInstance(list(self._get(graph, Graph).nodes)))

    @exported(c_void_p, c_void_p)
    def cuGraphLaunch(self, handle, stream):
        nodes = self._get(handle, GraphInstance).nodes
        self._forbid(lambda capturing: capturing is self.handles.get(stream), Status.STREAM_CAPTURE_UNSUPPORTED)
        self.submit(stream, lambda: [node() for node in nodes])

    @exported(c_void_p)
    def cuGraphDestroy(self, handle):
        require(not self._get(handle, Graph).is_body)
        self.destroy_with_bodies(handle)

    @exported(c_void_p)
    def cuGraphExecDestroy(self, handle):
        self._destroy(handle, GraphInstance)

    # Events

    @exported(POINTER(c_void_p), c_uint)
    def cuEventCreate(self, event, flags):
        event[0] = self._new(Event())

    @exported(c_void_p, c_void_p)
    def cuEventRecord(self, handle, stream):
        event = self._get(handle, Event)

        def record():
            event.recorded_at, event.waits_before = self.clock_us, self.waits

        self.submit(stream, record)

    @exported(POINTER(c_float), c_void_p, c_void_p)
    def cuEventElapsedTime(self, milliseconds, start, end):
        first, last = events = [self._get(handle, Event) for handle in (start, end)]
        require(all(event.recorded_at is not None for event in events), Status.INVALID_HANDLE)
        require(all(event.waits_before < self.waits for event in events), Status.NOT_READY)
        milliseconds[0] = (last.recorded_at - first.recorded_at) / 1000

    @exported(c_void_p)
    def cuEventDestroy(self, handle):
        self._destroy(handle, Event)


def _write_text(address, room, text):
    data = text.encode()[: room - 1] + b"\0"
    ctypes.memmove(address, data, len(data))
