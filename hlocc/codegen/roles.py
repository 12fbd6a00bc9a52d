"""Warpgroups with different jobs."""

from collections.abc import Callable, Sequence

from hlocc.codegen.builder import Builder, Value
from hlocc.ir.dtypes import DType
from hlocc.kernel.steps import Role, Steps
from hlocc.target import REGISTERS, WARP_SIZE, WARPGROUP_SIZE


def thread_index(builder: Builder) -> Value:
    return builder.call("llvm.nvvm.read.ptx.sreg.tid.x", DType.S32)


def _uniform_share(builder: Builder, threads: int) -> Value:
    """Which run of so many threads this one is in. The shuffle tells ptxas that all lanes agree."""
    index = (thread_index(builder).bitcast(DType.U32) / threads).bitcast(DType.S32)
    return builder.asm("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", [DType.S32], index, ordered=True)[0]


def warpgroup_index(builder: Builder) -> Value:
    return builder.memoised("warpgroup", lambda: _uniform_share(builder, WARPGROUP_SIZE))


def emit_roles(builder: Builder, roles: Sequence[Role], emit_steps: Callable[[Steps], None]) -> None:
    """As one chain of branches, without which ptxas ignores `setmaxnreg`."""
    warpgroup, equal_share = warpgroup_index(builder), REGISTERS // sum(role.threads for role in roles)

    def play(role: Role) -> None:
        if role.registers:
            change = "inc" if role.registers > equal_share else "dec"
            builder.asm(f"setmaxnreg.{change}.sync.aligned.u32 {role.registers};", [], ordered=True)
        if not role.elects:
            emit_steps(role.steps)
            return
        with builder.when((_uniform_share(builder, WARP_SIZE) & WARPGROUP_SIZE // WARP_SIZE - 1).eq(0)):
            _, elected = builder.asm("elect.sync $0|$1, -1;", [DType.U32, DType.PRED], ordered=True)
            with builder.when(elected):
                emit_steps(role.steps)

    def choose(first: int, rest: Sequence[Role]) -> None:
        end = first + rest[0].threads // WARPGROUP_SIZE
        if len(rest) == 1:
            play(rest[0])
        else:
            builder.either(warpgroup < end, lambda: play(rest[0]), lambda: choose(end, rest[1:]))

    choose(0, roles)
