"""Division, roots and the transcendental functions, in their rounded and approximate forms.

All are computed in f64. With the sanitizer on, an `.approx` result is then moved within the error that the PTX manual
allows, by an amount that depends only on the exact value.
"""

from collections.abc import Callable
from math import inf, pi

from hlocc.sim.floats import BFLOAT, DOUBLE, FLOAT_TYPES, HALF, ROUNDINGS, SINGLE, FloatType, Format, Rounding
from hlocc.sim.forms import Op, family
from hlocc.sim.instructions.operands import map_floats
from hlocc.sim.native.values import F64, S32, U64, Value, intrinsic, select
from hlocc.sim.ptx import Malformed

EXACT: dict[str, Callable[..., Value]] = {
    "div": lambda a, b: a / b,
    "rcp": lambda x: F64(1) / x,
    "sqrt": lambda x: intrinsic("sqrt", x),
    "rsqrt": lambda x: F64(1) / intrinsic("sqrt", x),
    "ex2": lambda x: intrinsic("exp2", x),
    "lg2": lambda x: intrinsic("log2", x),
    "sin": lambda x: intrinsic("sin", x),
    "cos": lambda x: intrinsic("cos", x),
    "tanh": lambda x: intrinsic("tanh", x),
}


@family("rcp", "sqrt", "rsqrt", "ex2", "lg2", "sin", "cos", "tanh")
def function(op: Op) -> None:
    inexact(op, op.choose(FLOAT_TYPES))


def inexact(op: Op, kind: FloatType) -> None:
    form = kind.format
    manner = op.require("approx", *["full"] * (op.name == "div"), *ROUNDINGS)
    mode = ROUNDINGS.get(manner, Rounding.NEAREST)
    if form is DOUBLE and mode is not Rounding.NEAREST:
        raise Malformed("the simulator rounds f64 quotients and roots only to nearest")
    upper_word_only = form is DOUBLE and manner == "approx" and "ftz" in op.modifiers

    def compute(*operands: Value) -> Value:
        wide = [_upper_word(x) if upper_word_only else F64(x) for x in operands]
        if op.name == "div" and manner == "approx":  # It multiplies by a reciprocal that has no subnormals.
            wide[1] = select(abs(wide[1]) > 2.0**126, wide[1] * inf, wide[1])
        exact = EXACT[op.name](*wide)
        if upper_word_only:
            return _upper_word(exact)
        if manner in ROUNDINGS or form is DOUBLE or not op.options.sanitize:
            return form.round(exact, mode)
        moved = _perturbed(form, exact, _allowed_error(op.name, form, wide[0], exact))
        return abs(moved) if op.name == "ex2" else moved  # Its error could take the least subnormals past zero.

    map_floats(op, kind, 2 if op.name == "div" else 1, compute)


def _upper_word(x: Value) -> Value:
    return (x.view(U64) >> 32 << 32).view(F64)


def _allowed_error(name: str, form: Format, x: Value, exact: Value) -> Value:
    size = abs(exact)
    match name:
        case "sin" | "cos":
            return select(abs(x) <= 2 * pi, F64(2**-20.5), 2**-14.7)
        case "lg2":
            return select((x > 0.5) & (x < 2), 1.0, size) * 2**-22
        case "ex2" if form is not SINGLE:
            return size * {HALF: 2**-9.9, BFLOAT: 2**-7}[form]
        case "tanh":
            return size * 2**-11 if form is SINGLE else F64({HALF: 2**-10.987, BFLOAT: 2**-8}[form])
        case "sqrt" | "rsqrt":
            return size * (2**-23 if name == "sqrt" else 2**-22.9)
        case _:
            return form.ulp(exact) * (1 if name == "rcp" else 2)


def _perturbed(form: Format, exact: Value, allowed: Value) -> Value:
    """A result that the format holds exactly, such as 2**0, is left alone."""
    share = F64(S32(exact.view(U64) * 0x9E3779B97F4A7C15 >> 32)) * 2.0**-31  # Scattered over [-1, 1).
    nearest, moved = form.round(exact), form.round(exact + share * allowed)
    within = (abs(F64(moved) - exact) <= allowed) & (F64(nearest) != exact) & (abs(nearest) < inf)
    return select(within & (nearest != 0), moved, nearest)
