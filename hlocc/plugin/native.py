"""PJRT's table of functions, compiled by llvmlite when the plug-in starts, and the handles that JAX holds."""

import ctypes
import re
import struct
import threading
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate, repeat
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm

from hlocc.plugin import abi

WORD = 8
COLLECTED_AT_ONCE = 1024
SPARE_ENTRIES = 256  # Null, for a JAX that looks past the end of the table.

MEMORY = memoryview((ctypes.c_char * 2**62).from_address(0)).cast("B")  # All of this process's.
WORDS = MEMORY.cast("Q")


def read_words(address: int, count: int) -> list[int]:
    return WORDS[address // WORD : address // WORD + count].tolist()


def _places(kind: str) -> dict[str, tuple[int, struct.Struct]]:
    """The offset and layout of each answer."""
    layouts = [struct.Struct(layout) for layout in abi.GETTERS[kind].values()]
    return dict(zip(abi.GETTERS[kind], zip(accumulate((layout.size for layout in layouts), initial=0), layouts)))


PLACES = {kind: _places(kind) for kind in abi.GETTERS}


class Answers:
    """What the getters say of a handle. An answer that is not given is zero."""

    def __init__(self, kind: str) -> None:
        self._places, self._kept = PLACES[kind], list[bytes]()
        self._record = ctypes.create_string_buffer(sum(layout.size for _, layout in self._places.values()))
        self.address = ctypes.addressof(self._record)

    def give(self, **answers: int | tuple[int, ...]) -> "Answers":
        for name, answer in answers.items():
            offset, layout = self._places[name]
            layout.pack_into(self._record, offset, *(answer if isinstance(answer, tuple) else (answer,)))
        return self

    def keep(self, data: bytes) -> int:
        """Its address, which is good for as long as these answers are."""
        self._kept.append(data)
        return ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p).value or 0

    def text(self, text: str) -> tuple[int, int]:
        data = text.encode(errors="backslashreplace")
        return self.keep(data), len(data)

    def array(self, values: Sequence[int], layout: str = "q") -> tuple[int, int]:
        return self.keep(struct.pack(f"{len(values)}{layout}", *values)), len(values)


def error_answers(code: abi.Code, message: str) -> Answers:
    answers = Answers("error")
    return answers.give(Error_Message=answers.text(message), Error_GetCode=code)


class Native:
    """`dispatch` gets a function's number and the address of its arguments, and returns the handle of an error, or 0.

    Ctrl-C waits for it to return, but for the functions that are `interruptible`.
    """

    def __init__(self, dispatch: Callable[[int, int], int], interruptible: Collection[str]) -> None:
        self.objects: dict[int, Any] = {}  # What each handle stands for.
        self._lock = threading.RLock()  # An address must leave `objects` before another handle can have it.
        self._dispatch, self._cancelled = dispatch, error_answers(abi.Code.CANCELLED, "the call was interrupted")
        self._engine = engine = _compile(interruptible)

        def variable(name: str) -> int:
            return int(engine.get_global_value_address(name))

        WORDS[variable("dispatch") // WORD] = id(dispatch)
        WORDS[variable("cancelled") // WORD] = self._cancelled.address
        WORDS[variable("main_thread") // WORD] = threading.main_thread().ident or 0
        self.interrupted = ctypes.c_bool.from_address(variable("interrupted"))  # Whether a Ctrl-C is waiting.
        self.nothing: int = engine.get_function_address("nothing")
        word = ctypes.c_uint64
        self._new_handle = ctypes.PYFUNCTYPE(word, word)(engine.get_function_address("new_handle"))
        self._new_handles = ctypes.PYFUNCTYPE(None, word, word, word)(engine.get_function_address("new_handles"))
        self._collect = ctypes.PYFUNCTYPE(word, word, word)(engine.get_function_address("collect"))
        self._collected = (word * COLLECTED_AT_ONCE)()

        entries = [engine.get_function_address(f"PJRT_{name}") for name in abi.FUNCTIONS]
        layout = f"NPNPii{len(entries)}P"
        table = struct.pack(layout, struct.calcsize(layout), 0, struct.calcsize("NPii"), 0, *abi.VERSION, *entries)
        self._table = ctypes.create_string_buffer(table, len(table) + WORD * SPARE_ENTRIES)
        self.table = ctypes.addressof(self._table)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # JAX calls the code even after Python has ended.

    def open(self, thing: object, answers: Answers | None = None) -> int:
        """A handle. The thing must keep the answers alive."""
        with self._lock:
            handle: int = self._new_handle(answers.address if answers else 0)
            self.objects[handle] = thing
        return handle

    def open_all(self, things: Sequence[object], answers: int, handles: int) -> None:
        """The last two are the addresses of arrays: one to read, and one to fill."""
        with self._lock:
            self._new_handles(answers, handles, len(things))
            self.objects.update(zip(read_words(handles, len(things)), things))

    def delete(self, handles: Sequence[int]) -> None:
        """JAX may still ask about them."""
        words, objects, word = WORDS, self.objects, WORD
        for handle in handles:
            words[handle // word + 1] = 1
            del objects[handle]

    def collect(self) -> None:
        """Let go of what JAX has."""
        address, count, pop = ctypes.addressof(self._collected), COLLECTED_AT_ONCE, self.objects.pop
        while count == COLLECTED_AT_ONCE:
            with self._lock:
                count = self._collect(address, COLLECTED_AT_ONCE)
                things = list(map(pop, read_words(address, count), repeat(None)))
            things.clear()  # Outside the lock, since that may run any code.


def answers_of(handle: int) -> int:
    return WORDS[handle // WORD]


def _compile(interruptible: Collection[str]) -> Any:
    source = Path(__file__).with_name("native.ll").read_text(encoding="ascii")
    for name in re.findall(r"^declare \w+ @(Py\w+)", source, re.MULTILINE):
        llvm.add_symbol(name, ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value)
    for number, name in enumerate(abi.FUNCTIONS):
        call = _call_for(name) or f"@call_python(ptr %a, i64 {number}, i1 {int(name not in interruptible)})"
        source += f"define ptr @PJRT_{name}(ptr %a) {{\n  %error = call ptr {call}\n  ret ptr %error\n}}\n"
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(opt=0, jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(source, llvm.create_context()), machine)
    engine.finalize_object()
    return engine


def _call_for(name: str) -> str | None:
    """Of the functions that do not go straight to Python."""
    if name == "Buffer_Delete":
        return f"@delete(ptr %a, i64 {abi.FUNCTIONS.index(name)})"
    for places in PLACES.values():
        if name in places:
            offset, layout = places[name]
            return f"@get(ptr %a, i64 {offset}, i64 {layout.size})"
    groups = {
        "retain": abi.RETAINERS,
        "release": abi.RELEASERS,
        "nothing": abi.NOTHING_TO_DO,
        "is_deleted": ["Buffer_IsDeleted", "LoadedExecutable_IsDeleted"],
    }
    return next((f"@{function}(ptr %a)" for function, names in groups.items() if name in names), None)
