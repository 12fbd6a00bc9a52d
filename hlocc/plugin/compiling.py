"""From what JAX sends, StableHLO and options, to a program that is placed on devices."""

import hashlib
import itertools
import re
import threading
from collections import defaultdict
from functools import cached_property
from typing import Any

from hlocc import private_jax
from hlocc.compiler import Compilation
from hlocc.diagnostics import CompileError, InputError, Source
from hlocc.plugin.settings import Settings
from hlocc.runtime.client import Placed
from hlocc.runtime.host import Handler, Host
from hlocc.support.protobuf import field, fields, packed_integers
from hlocc.tools.files import write_text

# The numbers of fields in XLA's messages.
PROGRAM_SHAPE = 4  # HloModuleProto
PARAMETERS, RESULT = 1, 2  # ProgramShapeProto
ELEMENT_TYPE, DIMENSIONS, TUPLE_SHAPES = 2, 3, 4  # ShapeProto
TUPLE, TOKEN = 13, 17  # PrimitiveType
ENTRY_LAYOUT, REPLICA_COUNT, NUM_PARTITIONS = 1, 4, 5  # HloModuleConfigProto
COMPUTATION_DEVICES = 3  # DeviceAssignmentProto

SINKS: dict[str, Handler] = {"dce_sink": lambda value: None}  # All that it does is keep a value from being dropped.

_compiling = threading.RLock()
_numbers = itertools.count()


class Compiled:
    """Tokens are arrays to JAX and nothing to hlocc, so `token_parameters` and `token_results` say where they stand."""

    def __init__(self, stablehlo: bytes, serialized_options: bytes, settings: Settings) -> None:
        options = private_jax.compile_options(serialized_options)
        self._settings, self._counts = settings, (options.num_replicas, options.num_partitions)
        self.assignment = private_jax.device_assignment(options)
        try:
            is_whole = options.num_partitions == 1
            module = (
                private_jax.module_of_stablehlo(stablehlo) if is_whole else private_jax.partitioned(stablehlo, options)
            )
        except RuntimeError as error:
            raise InputError(f"XLA cannot turn the program into HLO: {error}") from None
        self.name: str = module.name
        proto = private_jax.proto_of(module)
        (shape,) = fields(proto)[PROGRAM_SHAPE]
        config = (
            field(ENTRY_LAYOUT, shape) + field(REPLICA_COUNT, self._counts[0]) + field(NUM_PARTITIONS, self._counts[1])
        )
        self.module_with_config = field(1, proto) + field(2, config)  # JAX reads shardings and layouts from it.

        self._parameters, (result,) = [fields(each) for each in fields(shape)[PARAMETERS]], fields(shape)[RESULT]
        self._is_tuple = fields(result)[ELEMENT_TYPE] == [TUPLE]
        self._results = [fields(each) for each in (fields(result)[TUPLE_SHAPES] if self._is_tuple else [result])]
        self.token_parameters, self.token_results = _tokens(self._parameters), _tokens(self._results)

        self._module, number = module, next(_numbers)
        self._source_name = f"{number:04}.{re.sub(r'[^A-Za-z0-9_.-]', '_', self.name)[:100]}.hlo"
        if settings.dump:
            write_text(settings.dump / self._source_name, self._text(with_metadata=True))
        # Without source lines, the cache knows the program again after an edit of the script.
        text = self._text(with_metadata=False)
        self.fingerprint = hashlib.sha256(f"{number}\n{text}".encode()).hexdigest()
        with _compiling:
            try:
                executable = Compilation(Source(self._source_name, text), settings.options).executable
            except CompileError:
                executable = self._compilation_with_source_lines().executable  # For its message.
        self.placed = Placed(executable, self._devices(), Host(custom_calls=SINKS | self._handlers))

    @cached_property
    def report(self) -> tuple[str, dict[str, Any]]:
        """The optimised HLO and the statistics. The cache has neither, so this compiles again."""
        with _compiling:
            compilation = self._compilation_with_source_lines()
            return compilation.emit("hlo"), compilation.stats

    def memory_sizes(self) -> tuple[int, int, int, int, int]:
        """Bytes of code and constants, arguments, results, donated arguments and temporaries."""
        executable, placed = self.placed.executable, self.placed
        totals: dict[str, int] = defaultdict(int)
        for allocation in executable.allocations:
            totals[allocation.kind] += allocation.size
        donated = sum(placed.parameter_sizes[i] for i in placed.donations.values())
        code = len(executable.ptx) + totals["constant"]
        return code, totals["parameter"], totals["result"] + donated, donated, totals["temporary"]

    def _compilation_with_source_lines(self) -> Compilation:
        return Compilation(Source(self._source_name, self._text(with_metadata=True)), self._settings.options)

    def _text(self, *, with_metadata: bool) -> str:
        replicas, partitions = self._counts
        text = private_jax.text_of(self._module, with_metadata=with_metadata, replicas=replicas, partitions=partitions)
        text, self._handlers = private_jax.with_callbacks_named(text)
        header, _, body = text.partition("\n")
        return f"{self._with_donors_paired(header)}\n{body}"

    def _with_donors_paired(self, header: str) -> str:
        """Where shardings are left to the compiler, JAX only offers arguments. Each goes to a result of its shape."""
        if not (donors := re.search(r", buffer_donor=\{((?:\s*\(\d+, \{\}\),?)*)\s*\}", header)):
            return header
        given = re.search(r", input_output_alias=\{(.*?\)) \}", header)
        aliases = [given[1]] if given else []
        taken = {int(index or 0) for index in re.findall(r"\{(\d*)\}:", given[1] if given else "")}
        free = defaultdict(list)
        for i, shape in enumerate(self._results):
            if i not in taken:
                free[_type(shape)].append(i)
        for number in map(int, re.findall(r"\((\d+),", donors[1])):
            if results := free[_type(self._parameters[number])]:
                index = results.pop(0)
                aliases.append(f"{{{index if self._is_tuple else ''}}}: ({number}, {{}}, may-alias)")
        header = header.replace(donors[0], "").replace(given[0] if given else "", "")
        return f"{header}, input_output_alias={{ {', '.join(aliases)} }}" if aliases else header

    def _devices(self) -> list[int]:
        """In the order of ranks. The assignment lists, for each partition, the device of each replica."""
        partitions = [packed_integers(fields(each)[1][0]) for each in fields(self.assignment)[COMPUTATION_DEVICES]]
        return [device for replica in zip(*partitions) for device in replica] or [0]


def _tokens(shapes: list[Any]) -> list[int]:
    return [i for i, shape in enumerate(shapes) if shape[ELEMENT_TYPE] == [TOKEN]]


def _type(shape: Any) -> tuple[object, ...]:
    return (*shape[ELEMENT_TYPE], *shape[DIMENSIONS])
