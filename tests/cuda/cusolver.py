"""A stand-in for cuSOLVER behind the real bindings of nvmath-python. SciPy's LAPACK does the work.

It holds calls to the rules in `cusolverDn.h` and the library's manual, and spoils all that those let it spoil.
"""

import ctypes
import itertools
from contextlib import contextmanager
from ctypes import POINTER, c_byte, c_double, c_int, c_int64, c_size_t, c_void_p
from functools import cache

import numpy as np

from tests.cuda import cublas
from tests.cuda.abi import LEGACY_STREAM, Refusal, require
from tests.cuda.library import forwarding_library, load_library

NOT_INITIALIZED, INVALID_VALUE, EXECUTION_FAILED = 1, 3, 6  # cusolverStatus_t
TYPES = {0: np.dtype("f4"), 1: np.dtype("f8"), 4: np.dtype("c8"), 5: np.dtype("c16")}  # cudaDataType_t
TYPED = {"Sor": 0, "Dor": 1, "Cun": 4, "Zun": 5}  # How the routines that have no generic form begin.
LOWER, LEFT, WITH_VECTORS = 0, 0, 1
HOST_BYTES = 96

P, INT, LONG = c_void_p, c_int, c_int64
MATRIX, VECTOR = (INT, P, LONG), (INT, P)
# What comes between the two handles and the type of the computation.
GENERIC = {
    "Xpotrf": (INT, LONG, *MATRIX),
    "Xgetrf": (LONG, LONG, *MATRIX, P),
    "Xgeqrf": (LONG, LONG, *MATRIX, *VECTOR),
    "Xsyevd": (INT, INT, LONG, *MATRIX, *VECTOR),
    "Xgesvd": (c_byte, c_byte, LONG, LONG, *MATRIX, *VECTOR, *MATRIX, *MATRIX),
    "Xgesvdp": (INT, INT, LONG, LONG, *MATRIX, *VECTOR, *MATRIX, *MATRIX),
}
EXPORTS = {"Create": (POINTER(P),), "CreateParams": (POINTER(P),), "Destroy": (P,), "DestroyParams": (P,)}
EXPORTS["SetStream"] = (P, P)
for name, types in GENERIC.items():
    EXPORTS[name] = (P, P, *types, INT, P, c_size_t, P, c_size_t, P, *[POINTER(c_double)] * (name == "Xgesvdp"))
    EXPORTS[f"{name}_bufferSize"] = (P, P, *(types[:-1] if name == "Xgetrf" else types), INT, *[POINTER(c_size_t)] * 2)
for start in TYPED:
    for name, types in {"gqr": (*[INT] * 3, P, INT, P), "mqr": (*[INT] * 5, P, INT, P, P, INT)}.items():
        EXPORTS[start + name] = (P, *types, P, INT, P)
        EXPORTS[f"{start}{name}_bufferSize"] = (P, *types, POINTER(INT))


class Cusolver:
    """`calls` has the routines that ran. A call takes a microsecond on the driver's clock."""

    def __init__(self, driver):
        self.driver, self.calls = driver, []
        self.handles = {}  # Each one's kind.
        self._streams = {}
        self._numbers = itertools.count(0x100, 0x10)

    def call(self, name, *arguments):
        require(self.driver.context, NOT_INITIALIZED)
        if name.startswith("Create"):
            arguments[0][0] = number = next(self._numbers)
            self.handles[number] = name.removeprefix("Create")
            return
        handle, *arguments = arguments
        require(self.handles.get(handle) == ("Params" if name == "DestroyParams" else ""), NOT_INITIALIZED)
        if name.startswith("Destroy"):
            del self.handles[handle]
        elif name == "SetStream":
            self._streams[handle] = arguments[0]
        elif name.startswith("X"):
            require(self.handles.get(arguments[0]) == "Params", INVALID_VALUE)
            self._generic(handle, name, arguments[1:])
        elif name.endswith("bufferSize"):
            arguments[-1][0] = _workspace(arguments[2 if "mqr" in name else 0])
        else:
            *arguments, workspace, elements, info = arguments
            needed, kind = _workspace(arguments[2 if "mqr" in name else 0]), TYPED[name[:3]]
            require(elements >= needed, INVALID_VALUE)
            routine = self._orgqr if "gqr" in name else self._ormqr
            self._run(handle, name, workspace, needed * TYPES[kind].itemsize, info, lambda: routine(kind, *arguments))

    def _generic(self, handle, name, arguments):
        routine = name.removesuffix("_bufferSize")
        needed = 8 * _workspace(arguments[GENERIC[routine].index(LONG)])
        if routine != name:
            arguments[-2][0], arguments[-1][0] = needed, HOST_BYTES
            return
        count = len(GENERIC[name])
        kind, workspace, device_bytes, host, host_bytes, info, *perturbation = arguments[count:]
        require(device_bytes >= needed and host_bytes >= HOST_BYTES, INVALID_VALUE)
        ctypes.memset(host, 0xFF, HOST_BYTES)
        work = getattr(self, f"_{name[1:]}")
        self._run(handle, name, workspace, needed, info, lambda: work(kind, *arguments[:count], *perturbation))

    def _run(self, handle, name, workspace, workspace_bytes, info, work):
        stream = self._streams.get(handle)
        assert stream in (None, LEGACY_STREAM) or not self.driver.handles[stream].capture, "it cannot be captured"
        require(workspace_bytes <= self.driver.rest_of_allocation(workspace), INVALID_VALUE)

        def run():
            self.driver.simulator.fill(workspace, 0xFF, workspace_bytes)
            self._write(info, np.int32([work()]))
            self.driver.clock_us += 1
            self.calls.append(name)

        self.driver.submit(stream, run)

    def _read(self, kind, address, rows, columns=1, leading=None):
        require(leading in (None, rows), INVALID_VALUE)  # The library would take more, which hlocc never gives.
        data = self.driver.simulator.download(address, rows * columns * TYPES[kind].itemsize).view(TYPES[kind])
        return data if leading is None else data.reshape((rows, columns), order="F")

    def _write(self, address, values):
        self.driver.simulator.upload(address, np.frombuffer(values.tobytes(order="F"), np.uint8))

    def _potrf(self, kind, triangle, n, a_kind, a, leading):
        require(a_kind == kind, INVALID_VALUE)
        factor, info = _lapack("potrf", kind)(self._read(kind, a, n, n, leading), triangle == LOWER, clean=False)
        self._write(a, factor)
        return info

    def _getrf(self, kind, m, n, a_kind, a, leading, pivots):
        require(a_kind == kind and pivots, INVALID_VALUE)
        factors, swaps, info = _lapack("getrf", kind)(self._read(kind, a, m, n, leading))
        self._write(a, factors)
        self._write(pivots, swaps.astype(np.int64) + 1)
        return info

    def _geqrf(self, kind, m, n, a_kind, a, leading, taus_kind, taus):
        require(a_kind == taus_kind == kind, INVALID_VALUE)
        packed, found, _, info = _lapack("geqrf", kind)(self._read(kind, a, m, n, leading))
        self._write(a, packed)
        self._write(taus, found)
        return info

    def _orgqr(self, kind, m, n, k, a, leading, taus):
        require(m >= n >= k >= 0, INVALID_VALUE)
        q, _, info = _lapack("orgqr", kind)(self._read(kind, a, m, n, leading), self._read(kind, taus, k))
        self._write(a, q)
        return info

    def _ormqr(self, kind, side, operation, m, n, k, a, leading, taus, c, c_leading):
        require(side == LEFT and m >= k and "NTC"[operation] in ("NC" if kind >= 4 else "NT"), INVALID_VALUE)
        arrays = self._read(kind, a, m, k, leading), self._read(kind, taus, k), self._read(kind, c, m, n, c_leading)
        product, _, info = _lapack("ormqr", kind)("L", "NTC"[operation], *arrays, lwork=n)
        self._write(c, product)
        return info

    def _syevd(self, kind, job, triangle, n, a_kind, a, leading, values_kind, values):
        require(job == WITH_VECTORS and a_kind == kind and values_kind == kind % 4, INVALID_VALUE)
        matrix = _finite(self._read(kind, a, n, n, leading))
        found, vectors, info = _lapack("heevd" if kind >= 4 else "syevd", kind)(matrix, lower=triangle == LOWER)
        self._write(a, vectors)
        self._write(values, found)
        return info

    def _decomposed(self, kind, m, n, a_kind, a, leading, values_kind, values, *vectors):
        u_kind, _, u_leading, v_kind, _, v_leading = vectors
        require(m >= n and a_kind == u_kind == v_kind == kind and values_kind == kind % 4, INVALID_VALUE)
        require((u_leading, v_leading) == (m, n), INVALID_VALUE)
        matrix = _finite(self._read(kind, a, m, n, leading))
        u, found, v_adjoint, info = _lapack("gesvd", kind)(matrix, full_matrices=False)
        self._write(a, np.full_like(matrix, np.nan))
        self._write(values, found)
        return u, found, v_adjoint, info

    def _gesvd(self, kind, u_job, v_job, *rest):
        require(bytes([u_job, v_job]) in (b"NN", b"SS"), INVALID_VALUE)
        u, _, v_adjoint, info = self._decomposed(kind, *rest)
        if u_job == ord("S"):
            self._write(rest[-5], u)
            self._write(rest[-2], v_adjoint)
        return info

    def _gesvdp(self, kind, job, economy, *rest):
        """As the library does, it perturbs a matrix that is nearly singular, and says by how much."""
        *rest, perturbation = rest
        require(job == WITH_VECTORS and economy == 1, INVALID_VALUE)
        u, values, v_adjoint, info = self._decomposed(kind, *rest)
        perturbation[0] = 1e-3 * (values[-1] <= 100 * np.finfo(values.dtype).eps * values[0])
        self._write(rest[6], values + values.dtype.type(perturbation[0]))
        self._write(rest[-5], u)
        self._write(rest[-2], v_adjoint.conj().T)
        return info


def _workspace(rows):
    return 33 * rows


def _finite(matrix):
    """The manual does not say what the iterations make of anything else."""
    if not np.isfinite(matrix).all():
        raise Refusal(EXECUTION_FAILED)
    return matrix


def _lapack(name, kind):
    from scipy.linalg import get_lapack_funcs

    return get_lapack_funcs(name, dtype=TYPES[kind])


_plugged = []


@contextmanager
def plugged_in(library):
    _install()
    _plugged.append(library)
    try:
        yield library
    finally:
        _plugged.pop()


@cache
def _install():
    """The bindings first load what the real library links to."""
    cublas.install()
    for soname in ("libnvJitLink.so.13", "libcusparse.so.12", "libcublas.so.13"):
        load_library(soname, "")
    return forwarding_library("libcusolver.so.12", "cusolverDn", EXPORTS, lambda: _plugged[-1])
