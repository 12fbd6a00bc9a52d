"""hlocc's kernels beside the best that the GPU is known to do: cuBLASLt, cuDNN's attention and the driver's copy."""

import statistics
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from hlocc.devices import needed_gpu
from hlocc.ir.attrs import Array
from hlocc.tools.measure import time_copy
from hlocc.tools.xla import Xla
from scripts.gpu_kit.absence import need_packages
from scripts.gpu_kit.cases import Case, Figures, Setting
from scripts.gpu_kit.timing import Rival, library_rival, timed_case, xla_rival

NORMAL = "normal 0 1"  # Zeros would run faster than real data.
TOLERANCES = {"bf16": 3.1e-2, "f32": 3.9e-3, "f64": 1e-9}  # Those of `hlocc bench`, with TF32.
REHEARSAL_SHRINKS = 32

# The type, then the rows, columns and depth.
PRODUCTS = [
    ("bf16", 4096, 4096, 4096),
    ("f32", 4096, 4096, 4096),
    ("bf16", 8192, 8192, 8192),
    ("bf16", 8192, 768, 3072),
    ("bf16", 1024, 1024, 1024),
    ("bf16", 32, 14336, 4096),
    ("f64", 4096, 4096, 4096),
]
# The size of a head, whether it is causal, and whether the gradients are taken too.
ATTENTIONS = [(128, True, False), (64, True, True), (128, False, False), (64, True, False), (128, True, True)]
BATCH, SEQUENCE, HEADS = 2, 4096, 16
COPIED_KIB = [4, 64, 1024, 16 * 1024, 128 * 1024, 1024 * 1024]


def products(setting: Setting) -> list[Case]:
    cases = []
    for dtype, *sizes in PRODUCTS:
        m, n, k = (size // REHEARSAL_SHRINKS if setting.rehearsal else size for size in sizes)
        hlo = partial(
            _module,
            f"a = {dtype}[{m},{k}] parameter(0)",
            f"b = {dtype}[{k},{n}] parameter(1)",
            f"ROOT c = {dtype}[{m},{n}] dot(a, b), lhs_contracting_dims={{1}}, rhs_contracting_dims={{0}}",
        )
        name = f"{dtype}_{m}x{n}x{k}"
        rival = library_rival("cuBLASLt", hlo, cublas=True)
        cases.append(timed_case(setting, name, hlo, [NORMAL] * 2, TOLERANCES[dtype], rival))
    return cases


def attentions(setting: Setting) -> list[Case]:
    """hlocc is given the HLO of `jax.nn.dot_product_attention`, and XLA the same function by cuDNN."""
    need_packages("jax")
    cases = []
    for head, causal, gradients in ATTENTIONS:
        shape = (1, SEQUENCE // REHEARSAL_SHRINKS, 2, head) if setting.rehearsal else (BATCH, SEQUENCE, HEADS, head)
        trace = partial(_traced_attention, shape, causal, gradients)
        hlo = partial(_hlo_of, trace)
        rival = xla_rival(setting, "cuDNN", partial(_compile_attention, trace, "xla" if setting.rehearsal else "cudnn"))
        name = f"attention_{head}{'_causal' * causal}{'_gradients' * gradients}"
        draws = [NORMAL] * (4 if gradients else 3)
        cases.append(timed_case(setting, name, hlo, draws, TOLERANCES["bf16"], rival))
    return cases


def copies(setting: Setting) -> list[Case]:
    """A negation moves the bytes that a copy does. The small ones show the overhead of a launch."""
    cases = []
    for kib in COPIED_KIB:
        shape = f"f32[{kib * 1024 // 4}]"
        hlo = partial(_module, f"x = {shape} parameter(0)", f"ROOT y = {shape} negate(x)")
        cases.append(timed_case(setting, f"copy_{kib}KiB", hlo, [NORMAL], 0, Rival("a copy", None, _time_copy)))
    return cases


def _module(*instructions: str) -> str:
    return "\n".join(["HloModule yardstick", "ENTRY main {", *instructions, "}"])


def _traced_attention(shape: tuple[int, ...], causal: bool, gradients: bool, implementation: str) -> Any:
    import jax

    def attention(q: Any, k: Any, v: Any) -> Any:
        return jax.nn.dot_product_attention(q, k, v, is_causal=causal, implementation=implementation)

    def with_gradients(q: Any, k: Any, v: Any, cotangent: Any) -> Any:
        output, pull_back = jax.vjp(attention, q, k, v)
        return output, *pull_back(cotangent)

    array = jax.ShapeDtypeStruct(shape, "bfloat16")
    return jax.jit(with_gradients).trace(*[array] * 4) if gradients else jax.jit(attention).trace(*[array] * 3)


def _hlo_of(trace: Callable[[str], Any]) -> str:
    return str(trace("xla").lower(lowering_platforms=("cuda",)).as_text(dialect="hlo"))


def _compile_attention(trace: Callable[[str], Any], implementation: str, _: Xla) -> bytes:
    return bytes(trace(implementation).lower().compile().runtime_executable().serialize())


def _time_copy(_: Path, arrays: Sequence[Array], runs: int) -> tuple[list[Array], Figures]:
    (x,) = arrays
    us = statistics.median(time_copy(needed_gpu("timing"), x.nbytes, runs))
    return [-x], {"rival_us": us, "note": f"the copy reads and writes {2 * x.nbytes / us / 1e3:,.0f} GB/s"}
