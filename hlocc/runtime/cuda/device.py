"""The `Device` of an NVIDIA GPU."""

import ctypes
import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from hlocc.diagnostics import DeviceError, InputError
from hlocc.runtime.cuda.context import Context, primary_context
from hlocc.runtime.cuda.driver import DriverError, GpuFault, call, cu, encode_tensor_map
from hlocc.runtime.cuda.gpus import Gpu
from hlocc.runtime.device import Argument, Bytes, KernelCall, Pointer, TensorMap
from hlocc.support.frozen import frozen

JIT_LOG_BYTES = 16384
FLUSHED_CACHES = 5  # So many times the size of L2 is written to empty it.
DEFAULT_STREAM = 0
RUNNING = "running the program on the GPU"  # A kernel's fault shows at the next wait.


@frozen
class LaunchTime:
    label: str
    microseconds: float


@dataclass(slots=True)
class _Function:
    handle: Any
    parameter_sizes: list[int]
    shared_bytes: int = 0  # The dynamic shared memory that it has opted in to.


class CudaDevice:
    """All work goes to the default stream of the GPU's primary context. Any thread may call, but one at a time.

    With `profile`, each launch and library call is timed alone, on a cold cache, and noted in `times`.
    """

    def __init__(self, gpu: Gpu, *, profile: bool = False) -> None:
        self.gpu = gpu
        self.times: list[LaunchTime] = []
        self._addresses: set[int] = set()
        self._modules: dict[int, Any] = {}
        self._functions: dict[tuple[int, str], _Function] = {}
        self.context = primary_context(gpu.ordinal)
        self.stream = DEFAULT_STREAM  # Or one that is capturing.
        self.is_profiling = profile
        self._flush_address = 0

    @property
    def description(self) -> str:
        return str(self.gpu)

    @cached_property
    def cache_bytes(self) -> int:
        attribute = cu.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE
        return int(call(cu.cuDeviceGetAttribute, attribute, call(cu.cuDeviceGet, self.gpu.ordinal)))

    def free_bytes(self) -> int:
        free, _total = self._call(cu.cuMemGetInfo)
        return int(free)

    def allocate(self, size: int) -> int:
        try:
            address = int(self._call(cu.cuMemAlloc, max(size, 1), doing=f"allocating {size:,} bytes"))
        except DriverError as error:
            if error.status != cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise
            free = self.free_bytes()
            raise DeviceError(f"out of memory on {self.gpu.name}: {size:,} bytes needed, {free:,} free") from None
        self._addresses.add(address)
        return address

    def free(self, address: int) -> None:
        self._call(cu.cuMemFree, address)
        self._addresses.remove(address)

    def disown(self, address: int) -> Callable[[], None]:
        """Let an allocation outlive the device. Gives the function that frees it, which any thread may call."""
        self._addresses.remove(address)
        return partial(_free_in, self.context, address)

    def upload(self, address: int, data: Bytes) -> None:
        if data.size:
            packed = np.ascontiguousarray(data)
            self._call(cu.cuMemcpyHtoD, address, packed.ctypes.data, packed.size)

    def download(self, address: int, size: int) -> Bytes:
        data = np.empty(size, np.uint8)
        if size:
            self._call(cu.cuMemcpyDtoH, data.ctypes.data, address, size, doing=RUNNING)
        return data

    def copy(self, destination: int, source: int, size: int) -> None:
        if size:
            self._call(cu.cuMemcpyDtoDAsync, destination, source, size, self.stream)

    def fill(self, address: int, byte: int, size: int) -> None:
        if size:
            self._call(cu.cuMemsetD8Async, address, byte, size, self.stream)

    def load(self, ptx: str) -> int:
        log = bytearray(JIT_LOG_BYTES)
        options = [cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER, cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES]
        doing = f"loading PTX on {self.gpu}"
        try:
            module = self._call(cu.cuModuleLoadDataEx, ptx.encode() + b"\0", 2, options, [log, len(log)], doing=doing)
        except GpuFault:
            raise
        except DriverError as error:
            details = log.partition(b"\0")[0].decode(errors="replace")
            raise DeviceError(f"{error}\n{details}".strip()) from None
        self._modules[int(module)] = module
        return int(module)

    def preload(self, module: int, kernels: Iterable[str]) -> None:
        """The driver loads a kernel on first use, and may then wait for the GPU: fatal while a collective waits too."""
        for kernel in kernels:
            self._function(module, kernel)

    def unload(self, module: int) -> None:
        self._functions = {key: function for key, function in self._functions.items() if key[0] != module}
        self._call(cu.cuModuleUnload, self._modules.pop(module))

    def launch(self, module: int, call: KernelCall) -> None:
        is_dependent = call.dependent and not self.is_profiling
        self.enqueue(
            call.label or call.kernel, partial(_launch, self._function(module, call.kernel), call, is_dependent)
        )

    def enqueue(self, label: str, work: Callable[[int], None]) -> None:
        """Have `work` add a launch or a library call to the stream that it is given."""
        with self.context:
            if self.is_profiling:
                self.times.append(LaunchTime(label, self.time(partial(work, self.stream))))
            else:
                work(self.stream)

    @contextmanager
    def record(self, work: Callable[[], None]) -> Iterator[Callable[[], None]]:
        if self.is_profiling:
            yield work
            return
        with ExitStack() as cleanup:
            with self.context:
                graph = self.capture(work)
                cleanup.callback(self._destroy, cu.cuGraphDestroy, graph)  # Conditional nodes' handles live in it.
                instance = call(cu.cuGraphInstantiate, graph, 0, doing="preparing a CUDA graph")
                cleanup.callback(self._destroy, cu.cuGraphExecDestroy, instance)
            yield partial(self._call, cu.cuGraphLaunch, instance, DEFAULT_STREAM, doing="launching a CUDA graph")

    def capture(self, work: Callable[[], None], into: Any = None) -> Any:
        """A new graph, or a conditional node's. The default stream cannot capture, so one is made for the purpose."""
        with self.context.capture_lock, ExitStack() as cleanup:
            if gc.isenabled():
                gc.disable()  # A collection might free someone's device memory, which would spoil the capture.
                cleanup.callback(gc.enable)
            stream = call(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)
            cleanup.callback(cu.cuStreamDestroy, stream)
            mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
            if into is None:
                call(cu.cuStreamBeginCapture, stream, mode)
            else:
                call(cu.cuStreamBeginCaptureToGraph, stream, into, None, None, 0, mode)
            outer, self.stream = self.stream, int(stream)
            try:
                work()
            except BaseException:
                status, unfinished = cu.cuStreamEndCapture(stream)
                if status == cu.CUresult.CUDA_SUCCESS and into is None:
                    cu.cuGraphDestroy(unfinished)
                raise
            finally:
                self.stream = outer
            return call(cu.cuStreamEndCapture, stream, doing="recording a CUDA graph")

    def flush_cache(self) -> None:
        self._flush_address = self._flush_address or self.allocate(FLUSHED_CACHES * self.cache_bytes)
        self.fill(self._flush_address, 0, FLUSHED_CACHES * self.cache_bytes)

    def time(self, work: Callable[[], None]) -> float:
        """The microseconds that the GPU takes for what `work` asks of it, from a cold cache."""
        with self.context, ExitStack() as cleanup:
            start, end = events = [call(cu.cuEventCreate, 0) for _ in range(2)]
            for event in events:
                cleanup.callback(cu.cuEventDestroy, event)
            self.flush_cache()  # This also keeps the GPU busy while the host prepares the first launch.
            call(cu.cuEventRecord, start, DEFAULT_STREAM)
            work()
            call(cu.cuEventRecord, end, DEFAULT_STREAM)
            self.synchronize()
            return 1000 * float(call(cu.cuEventElapsedTime, start, end))

    def synchronize(self) -> None:
        with self.context.capture_lock:
            self._call(cu.cuCtxSynchronize, doing=RUNNING)

    def interrupt(self) -> None:
        """Nothing stops a kernel."""

    def close(self) -> None:
        addresses, modules = self._addresses, self._modules
        self._addresses, self._modules, self._functions, self._flush_address = set(), {}, {}, 0
        if addresses or modules:
            self.synchronize()  # If this finds a fault, nothing can be freed.
        for address in addresses:
            self._call(cu.cuMemFree, address)
        for module in modules.values():
            self._call(cu.cuModuleUnload, module)

    def _call(self, function: Callable[..., Any], *arguments: Any, doing: str = "") -> Any:
        with self.context:
            return call(function, *arguments, doing=doing)

    def _function(self, module: int, kernel: str) -> _Function:
        if (module, kernel) not in self._functions:
            doing = f"finding kernel '{kernel}'"
            with self.context:
                handle = call(cu.cuModuleGetFunction, self._modules[module], kernel.encode(), doing=doing)
                self._functions[module, kernel] = _Function(handle, _parameter_sizes(handle))
        return self._functions[module, kernel]

    def _destroy(self, function: Callable[..., Any], handle: Any) -> None:
        with self.context:
            function(handle)  # It fails only after a kernel's fault, which `close` reports.


def _free_in(context: Context, address: int) -> None:
    with suppress(DriverError), context:  # The garbage collector calls this, so there is nobody to tell of a failure.
        cu.cuMemFree(address)


def _parameter_sizes(function: Any) -> list[int]:
    """The driver tells that the parameters have ended by refusing the next index."""
    sizes: list[int] = []
    while True:
        try:
            _offset, size = call(cu.cuFuncGetParamInfo, function, len(sizes))
        except DriverError as error:
            if error.status == cu.CUresult.CUDA_ERROR_INVALID_VALUE:
                return sizes
            raise
        sizes.append(size)


def _parameter_bytes(argument: Argument) -> bytes:
    match argument:
        case Pointer(address):
            return address.to_bytes(8, "little")
        case TensorMap():
            return encode_tensor_map(argument)
    return argument


@cache
def _early_start() -> Any:
    attribute = cu.CUlaunchAttribute()
    attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    attribute.value.programmaticStreamSerializationAllowed = 1
    return attribute


def _launch(function: _Function, launch: KernelCall, is_dependent: bool, stream: int) -> None:
    values = [_parameter_bytes(argument) for argument in launch.arguments]
    # The driver cannot check this: it would read past the end of what it is given.
    if (sizes := list(map(len, values))) != function.parameter_sizes:
        raise InputError(f"kernel '{launch.kernel}' has parameters of {function.parameter_sizes} bytes, not {sizes}")
    doing = f"launching '{launch.label or launch.kernel}'"

    if launch.shared_bytes > function.shared_bytes:
        opt_in = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with_memory = f"{doing} with {launch.shared_bytes:,} bytes of shared memory"
        call(cu.cuFuncSetAttribute, function.handle, opt_in, launch.shared_bytes, doing=with_memory)
        function.shared_bytes = launch.shared_bytes

    config = cu.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.grid
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.block
    config.sharedMemBytes, config.hStream = launch.shared_bytes, cu.CUstream(stream)
    if is_dependent:  # In a capture, this makes the edge from the last kernel a programmatic one.
        config.attrs, config.numAttrs = [_early_start()], 1

    addresses = (ctypes.c_char_p * len(values))(*values)
    call(cu.cuLaunchKernelEx, config, function.handle, ctypes.addressof(addresses) if values else 0, 0, doing=doing)
