"""Traced functions become machine code for this CPU. The code is cached on disk under the hash of its LLVM IR."""

import contextlib
import ctypes
import functools
import hashlib
import os
import tempfile
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from hlocc.sim.native.records import Record, pointer
from hlocc.sim.native.values import TRACE, U32, U64, Number, Trace, Type, Value, emit
from hlocc.support.store import cache_directory

Parameter = Type | type[Record]
Body = Callable[..., Value | int | None]
CHECKSUM_BYTES = 32


def _type(parameter: Parameter) -> Type:
    return parameter if isinstance(parameter, Type) else U64


def _arguments(parameters: Sequence[Parameter], given: Sequence[Record | Number]) -> str:
    values = (_type(p)(x.address if isinstance(x, Record) else x) for p, x in zip(parameters, given))
    return ", ".join(map(str, values))


class Function:
    """A native function, traced from a Python body. It is compiled when its address is first needed."""

    def __init__(self, parameters: Sequence[Parameter], body: Body) -> None:
        values = [Value(_type(parameter), f"%argument{n}") for n, parameter in enumerate(parameters)]
        trace = Trace()
        token = TRACE.set(trace)
        try:
            result = body(*(x if isinstance(p, Type) else p(x) for p, x in zip(parameters, values)))
            trace.lines.append(f"ret {U32(0 if result is None else result)}")
        finally:
            TRACE.reset(token)
        text = "\n".join([f"({', '.join(map(str, values))}) nounwind {{", *trace.variables, *trace.lines, "}"])
        self.symbol = "hlocc_" + hashlib.sha256(text.encode()).hexdigest()[:32]
        self.ir = "\n".join([f"define i32 @{self.symbol}{text}", *trace.declarations])
        self.parameters = parameters

    @functools.cached_property
    def address(self) -> int:
        with _LOCK:
            return _linker().address(self)

    @functools.cached_property
    def from_python(self) -> Callable[..., int]:
        """The function as Python calls it, with integers for arguments. It runs without the interpreter's lock."""
        types = [ctypes.c_uint64 if _type(p).bits == 64 else ctypes.c_uint32 for p in self.parameters]
        return ctypes.CFUNCTYPE(ctypes.c_uint32, *types)(self.address)


class Routine:
    """A function for native code to call. Arguments after `parameters` are Python's: each choice is compiled apart."""

    def __init__(self, parameters: Sequence[Parameter], body: Body) -> None:
        self._parameters, self._body = parameters, body
        self._variants: dict[tuple[object, ...], Function] = {}

    def variant(self, *choices: object) -> Function:
        if choices not in self._variants:
            self._variants[choices] = Function(self._parameters, lambda *values: self._body(*values, *choices))
        return self._variants[choices]

    def __call__(self, *arguments: Any) -> Value:
        callee = self.variant(*arguments[len(self._parameters) :])
        with _LOCK:
            _linker().address(callee)
        types = ", ".join(str(_type(parameter)) for parameter in self._parameters)
        TRACE.get().declarations[f"declare i32 @{callee.symbol}({types})"] = None
        return emit(U32, f"call i32 @{callee.symbol}({_arguments(self._parameters, arguments)})")


def routine(*parameters: Parameter) -> Callable[[Body], Routine]:
    return functools.partial(Routine, parameters)


def call_address(address: Value, parameters: Sequence[Parameter], *arguments: Record | Number) -> Value:
    callee = pointer(address).removeprefix("ptr ")
    return emit(U32, f"call i32 {callee}({_arguments(parameters, arguments)})")


class _Linker:
    """The machine code of this process."""

    def __init__(self) -> None:
        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        target = llvm.Target.from_triple(llvm.get_process_triple())
        cpu, features = llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
        self._machine = target.create_target_machine(cpu=cpu, features=features, opt=2, jit=True)
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), self._machine)
        host = f"{llvm.llvm_version_info} {target.triple} {cpu} {features}"
        self._folder = cache_directory() / "simulator" / hashlib.sha256(host.encode()).hexdigest()[:16]
        self._addresses: dict[str, int] = {}

    def address(self, function: Function) -> int:
        if function.symbol not in self._addresses:
            path = self._folder / function.symbol
            code = _read_cached(path)
            if code is None:
                code = self._compile(function.ir)
                _write_cached(path, code)
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
            self._addresses[function.symbol] = self._engine.get_function_address(function.symbol)
        return self._addresses[function.symbol]

    def _compile(self, ir: str) -> bytes:
        module = llvm.parse_assembly(ir, llvm.create_context())
        module.triple, module.data_layout = self._machine.triple, str(self._machine.target_data)
        module.verify()
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(self._machine, llvm.create_pipeline_tuning_options(speed_level=1)))
        return bytes(self._machine.emit_object(module))


_LOCK = threading.Lock()
_linker = functools.cache(_Linker)


def _read_cached(path: Path) -> bytes | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    checksum, code = content[:CHECKSUM_BYTES], content[CHECKSUM_BYTES:]
    return code if hashlib.sha256(code).digest() == checksum else None


def _write_cached(path: Path, code: bytes) -> None:
    """Other processes see the whole file or none. A cache that cannot be written only costs time."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(hashlib.sha256(code).digest() + code)
        os.replace(file.name, path)
