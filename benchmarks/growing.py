"""Modules of any size, in the forms that could make a compiler take more than linear time."""

from collections.abc import Iterable

SUM = """sum {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT c = f32[] add(a, b)
}"""
SECOND = """second {
  a = f32[] parameter(0)
  ROOT b = f32[] parameter(1)
}"""


def _module(lines: Iterable[str]) -> str:
    body = "".join(f"  {line}\n" for line in lines)
    return f"HloModule grown\n{SUM}\n{SECOND}\nENTRY main {{\n{body}}}\n"


def chain(count: int) -> str:
    """Each instruction uses the one before it."""
    ops = ("add", "multiply", "subtract", "maximum")
    steps = (f"x{i + 1} = f32[4096] {ops[i % len(ops)]}(x{i}, y)" for i in range(count))
    return _module(["x0 = f32[4096] parameter(0)", "y = f32[4096] parameter(1)", *steps])


def fan_out(count: int) -> str:
    """One value has all the users, and each is a result."""
    lines = ["x = f32[4096] parameter(0)", "shared = f32[4096] exponential(x)"]
    for i in range(count):
        lines += [f"p{i} = f32[4096] parameter({i + 1})", f"y{i} = f32[4096] multiply(shared, p{i})"]
    shapes, results = ", ".join(["f32[4096]"] * count), ", ".join(f"y{i}" for i in range(count))
    return _module([*lines, f"ROOT results = ({shapes}) tuple({results})"])


def layers(count: int) -> str:
    """Residual blocks of two products and a softmax, each with weights of its own."""
    contracting = "lhs_contracting_dims={1}, rhs_contracting_dims={0}"
    lines = ["x0 = f32[512,256] parameter(0)", "zero = f32[] constant(0)"]
    for i in range(count):
        lines += [
            f"up{i} = f32[256,1024] parameter({2 * i + 1})",
            f"down{i} = f32[1024,256] parameter({2 * i + 2})",
            f"wide{i} = f32[512,1024] dot(x{i}, up{i}), {contracting}",
            f"active{i} = f32[512,1024] tanh(wide{i})",
            f"narrow{i} = f32[512,256] dot(active{i}, down{i}), {contracting}",
            f"raised{i} = f32[512,256] exponential(narrow{i})",
            f"total{i} = f32[512] reduce(raised{i}, zero), dimensions={{1}}, to_apply=sum",
            f"spread{i} = f32[512,256] broadcast(total{i}), dimensions={{0}}",
            f"share{i} = f32[512,256] divide(raised{i}, spread{i})",
            f"x{i + 1} = f32[512,256] add(x{i}, share{i})",
        ]
    return _module(lines)


def constant(text_bytes: int) -> str:
    """One constant whose text has this size."""
    count = text_bytes // len("0.123456, ")
    values = ", ".join(f"0.{i * 7919 % 10**6:06}" for i in range(count))
    shape = f"f32[{count}]"
    return _module([f"x = {shape} parameter(0)", f"c = {shape} constant({{{values}}})", f"y = {shape} add(x, c)"])


def updates(count: int) -> str:
    """`x = x.at[i].set(-x[i - 1])`, as JAX writes it."""
    numbers = "update_window_dims={}, inserted_window_dims={0}, scatter_dims_to_operand_dims={0}, index_vector_dim=0"
    whole = f"f32[{count + 1}]"
    lines = [f"x0 = {whole} parameter(0)"]
    for i in range(count):
        lines += [
            f"part{i} = f32[1] slice(x{i}), slice={{[{i}:{i + 1}]}}",
            f"old{i} = f32[] reshape(part{i})",
            f"new{i} = f32[] negate(old{i})",
            f"place{i} = s32[1] constant({{{i + 1}}})",
            f"x{i + 1} = {whole} scatter(x{i}, place{i}, new{i}), {numbers}, unique_indices=true, to_apply=second",
        ]
    return _module(lines)
