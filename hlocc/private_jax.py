"""Every use of JAX and jaxlib that is not public. Tested on 0.10.2, 0.11.2 and 0.12.2.

The modules that pass through here are XLA's own `HloModule`s.
"""

import atexit
import ctypes
import itertools
import re
import tempfile
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from importlib import import_module, metadata
from operator import attrgetter
from pathlib import Path
from typing import Any

from hlocc.diagnostics import InputError
from hlocc.support import protobuf

PLATFORM = "hlocc"
TESTED = "0.10.2, 0.11.2 and 0.12.2"
CAPSULE_NAME = b"pjrt_c_api"

# The primitives that take another platform's lowering. hlocc reads the calls of LAPACK back into plain HLO.
BORROWED_RULES = {
    "cpu": {
        *("eig", "eigh", "geqp3", "geqrf", "hessenberg", "householder_product", "lu", "ormqr", "schur", "svd"),
        *("tridiagonal", "tridiagonal_solve", "check", "debug_callback", "debug_print"),
    },
    "cuda": {"pbroadcast", "precv", "psend"},
}

_CALLBACK = re.compile(
    r'custom_call_target="xla_ffi\w*_python_cpu_callback"(.*), backend_config=\W+index = (\d+)[^,\n]*'
)
_callbacks: "weakref.WeakValueDictionary[int, Callable[..., Any]]" = weakref.WeakValueDictionary()
_callback_numbers = itertools.count()


def import_jax(purpose: str, name: str = "jax") -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise InputError(
            f"{purpose} needs JAX 0.10.2 or later ({error}): pip install --upgrade jax, or install hlocc's extra 'jax'"
        ) from None


def _private(module: str, name: str) -> Any:
    import_jax("this")
    try:
        return attrgetter(name)(import_module(module))
    except (ImportError, AttributeError):
        raise InputError(
            f"hlocc needs {module}.{name}, which JAX {metadata.version('jax')} lacks; it is tested with JAX {TESTED}"
        ) from None


# Modules


def module_of_stablehlo(code: bytes) -> Any:
    """Text or bytecode. A mistake is a `RuntimeError`."""
    return _private("jaxlib._jax", "mlir.mlir_module_to_xla_computation")(code).as_hlo_module()


def module_of_proto(proto: bytes) -> Any:
    return _private("jaxlib.xla_client", "XlaComputation")(proto).as_hlo_module()


def module_of_text(text: str) -> Any:
    return _private("jaxlib._hlo", "hlo_module_from_text")(text)


def proto_of(module: Any) -> bytes:
    return bytes(module.as_serialized_hlo_module_proto())


def stablehlo_of(module: Any) -> str:
    computation = _private("jaxlib.xla_client", "XlaComputation")(proto_of(module))
    return str(_private("jaxlib._jax", "mlir.xla_computation_to_mlir_module")(computation))


def text_of(module: Any, *, with_metadata: bool = True, replicas: int = 1, partitions: int = 1) -> str:
    """XLA keeps the number of devices apart from a module."""
    options = _private("jaxlib._hlo", "HloPrintOptions").short_parsable()
    options.print_metadata, options.print_large_constants = with_metadata, True
    header, _, body = module.to_string(options).partition("\n")
    for key, count in (("replica_count", replicas), ("num_partitions", partitions)):
        if count > 1 and f" {key}=" not in header:
            header += f", {key}={count}"
    return f"{header}\n{body.rstrip()}\n"


def stablehlo_version() -> list[int]:
    return [int(part) for part in _private("jaxlib.mlir.dialects.stablehlo", "get_current_version")().split(".")]


# Partitioning


def device_list(devices: Sequence[Any]) -> Any:
    return _private("jaxlib.xla_client", "DeviceList")(tuple(devices))


def compile_options(serialized: bytes) -> Any:
    return _private("jaxlib.xla_client", "CompileOptions").ParseFromString(serialized)


def device_assignment(options: Any) -> bytes:
    """A `DeviceAssignmentProto`, or nothing."""
    return bytes(options.device_assignment.serialize()) if options.device_assignment else b""


def partitioning_options(partitions: int, *, shardy: bool) -> Any:
    """For a module whose parameters and results keep the shardings that they have."""
    options = _private("jaxlib.xla_client", "CompileOptions")()
    options.num_replicas, options.num_partitions = 1, partitions
    options.executable_build_options.use_spmd_partitioning = True
    options.executable_build_options.use_shardy_partitioner = shardy
    return options


def partitioned(stablehlo: bytes | str, options: Any) -> Any:
    """The module just after XLA's partitioner. jaxlib runs that only to compile for CPUs, so this reads its dump."""
    import numpy as np

    shape = options.num_replicas, options.num_partitions
    client = _cpu_client(shape[0] * shape[1])
    numbers = np.arange(shape[0] * shape[1]).reshape(shape)
    options.device_assignment = _private("jaxlib.xla_client", "DeviceAssignment").create(numbers)
    with tempfile.TemporaryDirectory(prefix="hlocc-") as folder:
        debug = options.executable_build_options.debug_options
        debug.xla_dump_to, debug.xla_dump_hlo_pass_re, debug.xla_dump_hlo_as_proto = folder, "spmd-partitioning", True
        debug.xla_backend_optimization_level, debug.xla_llvm_disable_expensive_passes = 0, True
        failure = None
        try:
            client.compile_and_load(stablehlo, device_list(client.devices()), options)
        except RuntimeError as error:  # What fails after the partitioner does not matter.
            failure = error
        if not (dumps := sorted(Path(folder).glob("*.after_spmd-partitioning.*.pb"))):
            raise InputError(f"XLA cannot partition the module: {failure or 'its partitioner left no dump'}")
        return module_of_proto(protobuf.fields(dumps[-1].read_bytes())[1][0])


@cache
def _cpu_client(devices: int) -> Any:
    return _private("jaxlib._jax", "get_tfrt_cpu_client")(num_devices=devices)


# hlocc.jit


def trace_context() -> Hashable:
    """The settings on which tracing and lowering depend."""
    context: Hashable = _private("jax._src.config", "trace_context")()
    return context


def hoisted_constants(lowered: Any) -> Sequence[Any]:
    """Newer versions pass the large arrays that a function closes over as its first arguments."""
    return tuple(lowered._lowering.const_args)


def weakly_typed(array: Any) -> Any:
    return _private("jax._src.lax.lax", "_convert_element_type")(array, array.dtype, weak_type=True)


# The back end


def register_backend(start: Callable[[], int]) -> None:
    """`start` gives the address of a `PJRT_Api`."""

    def make_client() -> Any:
        if not _private("jaxlib.xla_client", "pjrt_plugin_loaded")(PLATFORM):
            _teach_lowering()
            new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
            capsule = new_capsule(("PyCapsule_New", ctypes.pythonapi))(start(), CAPSULE_NAME, None)
            _private("jaxlib.xla_client", "load_pjrt_plugin_with_c_api")(PLATFORM, capsule)
        client = _private("jax._src.xla_bridge", "make_pjrt_c_api_client")(PLATFORM)
        atexit.register(_keep_for_good, weakref.ref(client))
        return client

    _private("jax._src.xla_bridge", "register_backend_factory")(PLATFORM, make_client, fail_quietly=False)


def _keep_for_good(client: Callable[[], object]) -> None:
    """On a busy machine, jaxlib's destructor now and then waits for ever for its pool of threads."""
    looks_for_leaks = import_module("jax").config.values.get("jax_debug_leaked_clients_on_clear_backends")
    if not looks_for_leaks:  # JAX's own tests do.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(client()))


def show_as_text(text_for: Callable[[bytes], str | None]) -> None:
    """Have `as_text` ask by fingerprint. PJRT's own way is also how JAX reads shardings, eight times a compilation."""
    executable = _private("jax._src.stages", "Executable")
    original = _private("jax._src.stages", "Executable.as_text")

    def as_text(self: Any) -> Any:
        loaded = self.xla_extension_executable()
        return (loaded.client.platform == PLATFORM and text_for(loaded.fingerprint)) or original(self)

    executable.as_text = as_text


def _teach_lowering() -> None:
    mlir = "jax._src.interpreters.mlir"
    _private(mlir, "_platforms_with_donation").append(PLATFORM)
    _private("jax._src.checkify", "check_p")  # Importing it adds its rule.
    rules = _private(mlir, "_platform_specific_lowerings")
    for platform, names in BORROWED_RULES.items():
        rules[PLATFORM].update(
            {primitive: rule for primitive, rule in rules[platform].items() if primitive.name in names}
        )
    original = _private("jax._src.callback", "emit_python_callback")

    def emit_python_callback(context: Any, *arguments: Any, **keywords: Any) -> Any:
        is_ours = tuple(context.module_context.platforms) == (PLATFORM,)
        return (partial(_emit_callback, original) if is_ours else original)(context, *arguments, **keywords)

    for module in ("jax._src.callback", "jax.interpreters.mlir"):
        vars(import_module(module))["emit_python_callback"] = emit_python_callback


def with_callbacks_named(text: str) -> tuple[str, dict[str, Callable[..., Any]]]:
    """HLO text in which each callback has a target of its own, and the handlers of those.

    Until now they had the CPU's target, since the partitioner knows callbacks by that.
    """
    targets: dict[int, str] = {}

    def rename(call: re.Match[str]) -> str:
        target = targets.setdefault(int(call[2]), f"python_callback.{len(targets)}")
        return f'custom_call_target="{target}"{call[1]}'

    text = _CALLBACK.sub(rename, text)
    return text, {target: _callbacks[number] for number, target in targets.items() if number in _callbacks}


class _AsIfForCpu:
    """A module's lowering context. It keeps the callback that it is given, and has that numbered as we choose."""

    platforms = ("cpu",)

    def __init__(self, real: Any, number: int) -> None:
        self._real, self.host_callbacks = real, range(number + 1)

    def add_host_callback(self, callback: Callable[..., Any]) -> None:
        self.callback = callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _emit_callback(original: Any, context: Any, callback: Any, token: Any, *arguments: Any, **keywords: Any) -> Any:
    number, has_token = next(_callback_numbers), bool(token)
    pretence = _AsIfForCpu(context.module_context, number)
    outcome = original(context.replace(module_context=pretence), callback, token, *arguments, **keywords)
    checked = pretence.callback

    def handler(*arrays: Any) -> list[Any]:
        """hlocc passes no tokens."""
        return list(checked(None, *arrays)[1:] if has_token else checked(*arrays))

    _callbacks[number] = handler
    context.module_context.add_keepalive(handler)
    return outcome
