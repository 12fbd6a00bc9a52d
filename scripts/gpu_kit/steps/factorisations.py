"""The calls of cuSOLVER, and the generated factorisations beside them. `tiling/factorisations.py` chooses by these."""

import math
from functools import partial

from scripts.gpu_kit.cases import Case, Setting
from scripts.gpu_kit.steps.tests import run_file
from scripts.gpu_kit.timing import library_rival, timed_case

# T and R stand for the type and the real type, and N for the size. Signs and the order of close eigenvalues are
# free, so of the vectors only the lengths are compared.
_LENGTHS = "sizes = abs(u)  squares = multiply(sizes, sizes)  zero = R[] constant(0)"
_LENGTHS += "  lengths = reduce(squares, zero), dimensions={1}, to_apply=add  ROOT y = tuple(values, lengths)"
ROUTINES = {
    "cholesky": "ROOT y = cholesky(a), lower=true",
    "lu": 'ROOT y = (T[B,N,N], s32[B,N]) custom-call(a), custom_call_target="cusolver_getrf_ffi"',
    "qr": """f = (T[B,N,N], T[B,N]) custom-call(a), custom_call_target="Qr"
        r = get-tuple-element(f), index=0  taus = get-tuple-element(f), index=1
        ROOT q = T[B,N,N] custom-call(r, taus), custom_call_target="cusolver_orgqr_ffi" """,
    "eigh": """f = (T[B,N,N], R[B,N]) custom-call(a), custom_call_target="Eigh", backend_config="1,1,15,0"
        u = get-tuple-element(f), index=0  values = get-tuple-element(f), index=1  """
    + _LENGTHS,
    "svd": """f = (T[B,N,N], R[B,N], T[B,N,N], T[B,N,N]) custom-call(a), custom_call_target="cusolver_gesvdj_ffi",
          backend_config={compute_uv = true, full_matrices = false}
        u = get-tuple-element(f), index=2  values = get-tuple-element(f), index=1  """
    + _LENGTHS,
}
PROBLEMS = [("f32", 1, 1024), ("f32", 1, 256), ("f32", 8, 512), ("f64", 1, 2048)]  # The type, the batch and the size.
REHEARSAL_SHRINKS = 64
TOLERANCE = 1e-3


def cases(setting: Setting) -> list[Case]:
    found = [Case("values", partial(run_file, "legalise/test_cusolver", setting.scratch))]
    for dtype, batch, size in PROBLEMS:
        size //= REHEARSAL_SHRINKS if setting.rehearsal else 1
        for name in ROUTINES:
            hlo = partial(_module, name, dtype, batch, size)
            rival = library_rival("cuSOLVER", hlo, cusolver=True)
            case = f"{name}_{dtype}_{batch}x{size}"
            found.append(timed_case(setting, case, hlo, ["normal 0 1"], TOLERANCE, rival, cusolver=False))
    return found[1:] if setting.rehearsal else found  # The tests of values would take the stand-ins minutes.


def _module(routine: str, dtype: str, batch: int, size: int) -> str:
    """A heavy diagonal makes the matrix definite, and leaves no doubt about the pivots."""
    text = f"""HloModule {routine}
    add {{ p = R[] parameter(0)  q = R[] parameter(1)  ROOT r = add(p, q) }}
    ENTRY main {{
      x = T[B,N,N] parameter(0)
      rows = s32[B,N,N] iota(), iota_dimension=1  columns = s32[B,N,N] iota(), iota_dimension=2
      diagonal = compare(rows, columns), direction=EQ
      weight = T[] constant({4 * math.sqrt(size)})  weights = T[B,N,N] broadcast(weight), dimensions={{}}
      a = select(diagonal, weights, x)
      {ROUTINES[routine]}
    }}"""
    for letter, value in {"T[": f"{dtype}[", "R[": f"{dtype}[", "[B": f"[{batch}", ",N": f",{size}"}.items():
        text = text.replace(letter, value)
    return text
