"""Describing arrays, and holding them to expected ones."""

import re
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from hlocc.ir.attrs import Array
from hlocc.ir.dtypes import DTYPES, DType
from hlocc.program.executable import Executable
from hlocc.program.thunks import Gemm, walk
from hlocc.support.frozen import frozen
from hlocc.support.void import restored

VALUES_SHOWN = 6
BY_NUMPY_NAME = {dtype.numpy_name: dtype for dtype in DTYPES.values()}
SUM_TOLERANCES = {DType.F64: 1e-9, DType.F32: 1e-4}  # Room for sums taken in another order.
RELATIVE_TOLERANCES = SUM_TOLERANCES | {DType.F16: 1e-2, DType.BF16: 5e-2}  # A few units in the last place.
TENSOR_CORE_TOLERANCE = 1e-2  # Of f32 results of a program that multiplies in a narrower type.


@frozen
class Tolerance:
    """A float passes if `|got - want| <= atol + rtol * |want|`. Integers must be equal."""

    rtol: float | None = None  # None follows the type.
    atol: float | None = None  # None is `rtol` times the median size of the expected values that are not zero.
    tensor_cores: bool = False

    def bounds(self, dtype: DType, want: Array) -> tuple[float, float]:
        rtol = self._default_rtol(dtype) if self.rtol is None else self.rtol
        if self.atol is not None:
            return rtol, self.atol
        sizes = abs(want[np.isfinite(want) & (want != 0)])
        return rtol, rtol * float(np.median(sizes)) if sizes.size else 0.0

    def _default_rtol(self, dtype: DType) -> float:
        if self.tensor_cores and dtype.real is DType.F32:
            return TENSOR_CORE_TOLERANCE
        return RELATIVE_TOLERANCES.get(dtype.real) or epsilon(dtype)


def uses_tensor_cores(executable: Executable) -> bool:
    gemms = (thunk for thunk in walk(executable.thunks) if isinstance(thunk, Gemm))
    in_a_library = any(gemm.tf32 or gemm.a.spec.dtype.bits < 32 for gemm in gemms)
    return in_a_library or re.search(r"mma(\.sync|_async)\.(?!\S*f64)", executable.ptx) is not None


def uses_tf32(executable: Executable) -> bool:
    in_a_library = any(isinstance(thunk, Gemm) and thunk.tf32 for thunk in walk(executable.thunks))
    return in_a_library or re.search(r"mma(\.sync|_async)\.\S*\.tf32", executable.ptx) is not None


def epsilon(dtype: DType) -> float:
    return float(ml_dtypes.finfo(dtype.numpy).eps)


def is_inexact(dtype: DType) -> bool:
    return dtype.is_float or dtype.is_complex


def format_shape(array: Array) -> str:
    return f"{BY_NUMPY_NAME.get(array.dtype.name, array.dtype.name)}[{','.join(map(str, array.shape))}]"


def summary(array: Array) -> str:
    """One line: a short array's values; of a longer one the first few, the range, and how many are not finite."""
    first = " ".join(map(format_number, widened(array.reshape(-1)[:VALUES_SHOWN])))
    if array.size <= VALUES_SHOWN:
        return f"[{first}]" if array.ndim else first
    values = widened(array)
    finite = values[np.isfinite(values)]
    facts = []
    if array.dtype == bool:
        facts.append(f"{np.count_nonzero(array):,} true")
    elif finite.size:
        label, sizes = ("|x| ", abs(finite)) if np.iscomplexobj(finite) else ("", finite)
        with np.errstate(over="ignore"):
            facts.append(
                f"{label}min {format_number(sizes.min())}, max {format_number(sizes.max())}, mean {sizes.mean():.6g}"
            )
    nans = np.count_nonzero(np.isnan(values))
    counts = {"NaN": nans, "infinite": values.size - finite.size - nans}
    facts += [f"{count:,} {kind}" for kind, count in counts.items() if count]
    return f"[{first} ...]  {', '.join(facts)}"


def differences(results: Sequence[Array], expected: Sequence[Array], tolerance: Tolerance) -> list[str]:
    """A line for each result that is not as expected."""
    if len(results) != len(expected):
        return [f"wrong number of results: {len(results)} computed, {len(expected)} expected"]
    found = (difference(got, want, tolerance) for got, want in zip(results, expected))
    return [f"result {i}: {problem}" for i, problem in enumerate(found) if problem]


def difference(got: Array, want: Array, tolerance: Tolerance) -> str | None:
    want = restored(want, got.dtype)
    if format_shape(got) != format_shape(want):
        return f"it is {format_shape(got)}, but {format_shape(want)} is expected"
    bad = mismatches(got, want, tolerance)
    if not bad.any():
        return None
    dtype, got, want, bounds = BY_NUMPY_NAME[got.dtype.name], widened(got), widened(want), ""
    if is_inexact(dtype):
        bounds = " (rtol {:.2g}, atol {:.2g})".format(*tolerance.bounds(dtype, want))
    at = first_true(bad)
    first = f"[{','.join(map(str, at))}] is {format_number(got[at], 9)}, not {format_number(want[at], 9)}"
    return f"{np.count_nonzero(bad):,} of {bad.size:,} values differ{bounds}; {first}"


def mismatches(got: Array, want: Array, tolerance: Tolerance) -> Array:
    """Where two arrays of one type differ. NaN equals NaN, and an infinity only itself."""
    dtype, got, want = BY_NUMPY_NAME[got.dtype.name], widened(got), widened(want)
    good = got == want
    if is_inexact(dtype):
        rtol, atol = tolerance.bounds(dtype, want)
        with np.errstate(all="ignore"):
            good |= np.isnan(got) & np.isnan(want)
            good |= np.isfinite(want) & (abs(got - want) <= atol + rtol * abs(want))
    return np.asarray(~good)


def first_true(flags: Array) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.argmax(flags), flags.shape)))


def widened(array: Array) -> Array:
    dtype = BY_NUMPY_NAME[array.dtype.name]
    if is_inexact(dtype):
        with np.errstate(invalid="ignore"):  # A signalling NaN.
            return array.astype(np.complex128 if dtype.is_complex else np.float64)
    return array.astype(np.int8) if dtype.is_integer and dtype.bits < 8 else array


def format_number(value: np.generic, digits: int = 6) -> str:
    return f"{value:.{digits}g}" if isinstance(value, np.inexact) else str(value).lower()
