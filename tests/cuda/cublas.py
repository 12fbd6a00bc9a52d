"""A stand-in for cuBLASLt behind the real bindings of nvmath-python. It holds calls to the rules in `cublasLt.h`."""

import ctypes
import itertools
from contextlib import contextmanager
from ctypes import POINTER, c_int, c_int64, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass, field
from functools import cache

import ml_dtypes
import numpy as np

from tests.cuda.abi import Refusal, require
from tests.cuda.library import forwarding_library

NOT_INITIALIZED, INVALID_VALUE, NOT_SUPPORTED = 1, 7, 15  # cublasStatus_t
TYPES = {0: np.float32, 1: np.float64, 2: np.float16, 14: ml_dtypes.bfloat16}  # cudaDataType_t
F32, F64, F16, BF16 = TYPES
COMPUTE_32F, COMPUTE_64F, COMPUTE_TF32 = 68, 70, 77
# The computation, and the types of alpha, of the operands and of the result.
SUPPORTED = {
    *((COMPUTE_32F, F32, narrow, result) for narrow in (F16, BF16, F32) for result in (narrow, F32)),
    *((COMPUTE_TF32, F32, F32, F32), (COMPUTE_64F, F64, F64, F64)),
}
TRANSA, TRANSB, BATCH_COUNT, BATCH_OFFSET = 3, 4, 5, 6
MAX_WORKSPACE, REDUCTION_SCHEMES, ALIGNMENTS = 1, 3, (5, 6, 7, 8)
STATUS_WORD = 9  # In a cublasLtMatmulHeuristicResult_t.
ATTRIBUTE_BYTES = {
    "operation": {TRANSA: 4, TRANSB: 4},
    "layout": {BATCH_COUNT: 4, BATCH_OFFSET: 8},
    "preference": {MAX_WORKSPACE: 8, REDUCTION_SCHEMES: 4, **dict.fromkeys(ALIGNMENTS, 4)},
}
OUT, P = POINTER(c_void_p), c_void_p
EXPORTS = {
    "Create": (OUT,),
    "MatmulDescCreate": (OUT, c_int, c_int),
    "MatrixLayoutCreate": (OUT, c_int, c_uint64, c_uint64, c_int64),
    "MatmulPreferenceCreate": (OUT,),
    **{f"{kind}SetAttribute": (P, c_int, P, c_size_t) for kind in ("MatmulDesc", "MatrixLayout", "MatmulPreference")},
    **{f"{kind}Destroy": (P,) for kind in ("", "MatmulDesc", "MatrixLayout", "MatmulPreference")},
    "MatmulAlgoGetHeuristic": (*[P] * 7, c_int, POINTER(c_uint64), POINTER(c_int)),
    "Matmul": (*[P] * 12, POINTER(c_uint64), P, c_size_t, P),
}
KINDS = {"": "handle", "MatmulDesc": "operation", "MatrixLayout": "layout", "MatmulPreference": "preference"}


@dataclass
class Descriptor:
    kind: str
    values: tuple
    attributes: dict = field(default_factory=dict)


class CublasLt:
    """A product takes `microseconds` on the driver's clock. A `bias` makes it wrong, and with `faults` it faults."""

    def __init__(self, driver):
        self.driver, self.microseconds, self.bias, self.has_algorithms = driver, 1, 0, True
        self.algorithm_status, self.faults = 0, False
        self.handles, self.products = {}, []
        self._numbers = itertools.count(0x100, 0x10)

    def call(self, name, *arguments):
        require(self.driver.context or name not in ("Create", "Destroy"), NOT_INITIALIZED)
        if name.endswith("Create"):
            self._create(KINDS[name.removesuffix("Create")], *arguments)
        elif name.endswith("Destroy"):
            self._get(arguments[0], KINDS[name.removesuffix("Destroy")])
            del self.handles[arguments[0]]
        elif name.endswith("SetAttribute"):
            handle, attribute, value, size = arguments
            descriptor = self._get(handle, KINDS[name.removesuffix("SetAttribute")])
            require(size == ATTRIBUTE_BYTES[descriptor.kind][attribute], INVALID_VALUE)
            descriptor.attributes[attribute] = int.from_bytes(ctypes.string_at(value, size), "little")
        else:
            getattr(self, name)(*arguments)

    def _create(self, kind, out, *values):
        out[0] = next(self._numbers)
        self.handles[out[0]] = Descriptor(kind, values)

    def _get(self, handle, kind):
        require(handle in self.handles and self.handles[handle].kind == kind, INVALID_VALUE)
        return self.handles[handle]

    def _checked(self, handle, operation, layouts):
        self._get(handle, "handle")
        operation, layouts = self._get(operation, "operation"), [self._get(layout, "layout") for layout in layouts]
        a, b, c, d = (layout.values for layout in layouts)
        require(a[0] == b[0] and (*operation.values, a[0], d[0]) in SUPPORTED, NOT_SUPPORTED)
        require(all(leading >= rows for _, rows, _, leading in (a, b, c, d)), INVALID_VALUE)
        (m, k), (depth, n) = (
            (x[2], x[1]) if operation.attributes.get(key) else x[1:3] for x, key in ((a, TRANSA), (b, TRANSB))
        )
        require(k == depth and c == d and d[1:3] == (m, n), INVALID_VALUE)
        require(len({layout.attributes.get(BATCH_COUNT, 1) for layout in layouts}) == 1, INVALID_VALUE)
        return operation, layouts

    def MatmulAlgoGetHeuristic(self, handle, operation, a, b, c, d, preference, wanted, results, found):
        self._checked(handle, operation, (a, b, c, d))
        require(wanted > 0, INVALID_VALUE)
        allowed = self._get(preference, "preference").attributes
        # Its algorithm asks for all that the preference allows.
        for i, key in enumerate((MAX_WORKSPACE, *ALIGNMENTS)):
            results[i] = allowed.get(key, 256 if i else 0)
        results[STATUS_WORD] = self.algorithm_status
        found[0] = self.has_algorithms

    def Matmul(self, handle, operation, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, *rest):
        algorithm, workspace, workspace_bytes, stream = rest
        operation, layouts = self._checked(handle, operation, (a_layout, b_layout, c_layout, d_layout))
        require(algorithm[0] <= workspace_bytes <= self.driver.rest_of_allocation(workspace), INVALID_VALUE)
        require(workspace % 256 == 0, NOT_SUPPORTED)
        for address, layout, alignment in zip((a, b, c, d), layouts, algorithm[1:5]):
            stride = layout.attributes.get(BATCH_OFFSET, 0) * np.dtype(TYPES[layout.values[0]]).itemsize
            starts = (address + i * stride for i in range(layout.attributes.get(BATCH_COUNT, 1)))
            require(all(start % alignment == 0 for start in starts), NOT_SUPPORTED)
        scale = np.dtype(TYPES[operation.values[1]])
        alpha, beta = (float(np.frombuffer(ctypes.string_at(x, scale.itemsize), scale)[0]) for x in (alpha, beta))

        def multiply():
            if self.faults:
                self.driver.simulator.download(0, 1)
            left, right = (
                self._read(address, layout).swapaxes(1, 2 if operation.attributes.get(key) else 1)
                for address, layout, key in ((a, layouts[0], TRANSA), (b, layouts[1], TRANSB))
            )
            total = alpha * left @ right + (beta * self._read(c, layouts[2]) if beta else 0) + self.bias
            memory, offsets = self._memory(d, layouts[3])
            memory[offsets] = total
            self.driver.simulator.upload(d, memory.view(np.uint8))
            self.driver.clock_us += self.microseconds
            self.products.append((operation, layouts, alpha, (a, b, d)))

        try:
            self.driver.submit(stream, multiply)
        except Refusal:
            raise Refusal(INVALID_VALUE) from None

    def _memory(self, address, layout):
        """The elements from the address on, and the offset among them of each batch, row and column."""
        code, rows, columns, leading = layout.values
        batch, row, column = np.indices((layout.attributes.get(BATCH_COUNT, 1), rows, columns))
        offsets, dtype = batch * layout.attributes.get(BATCH_OFFSET, 0) + row + column * leading, np.dtype(TYPES[code])
        return self.driver.simulator.download(address, int(offsets.max() + 1) * dtype.itemsize).view(dtype), offsets

    def _read(self, address, layout):
        memory, offsets = self._memory(address, layout)
        return memory[offsets].astype(np.float64)


_plugged = []


@contextmanager
def plugged_in(library):
    install()
    _plugged.append(library)
    try:
        yield library
    finally:
        _plugged.pop()


@cache
def install():
    texts = """const char *cublasLtGetStatusName(int status) { return "refused"; }
        const char *cublasLtGetStatusString(int status) { return "by the stand-in"; }"""
    return forwarding_library("libcublasLt.so.13", "cublasLt", EXPORTS, lambda: _plugged[-1], texts)
