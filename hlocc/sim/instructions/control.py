"""Branches, barriers and fences."""

from hlocc.sim import barriers, sanitizer
from hlocc.sim.forms import Kind, Op, family
from hlocc.sim.native.control import leave, propagate
from hlocc.sim.native.records import host_fence
from hlocc.sim.native.values import BOOL, U32, count_ones
from hlocc.sim.ptx import Malformed
from hlocc.sim.state import Status, mask_of

SCOPES = ("cta", "cluster", "gpu", "gl", "sys")


@family("bra")
def branch(op: Op) -> None:
    op.flag("uni")
    if op[0].shape.kind is not Kind.LABEL:
        raise Malformed("its operand must be a label")
    leave(Status.JUMP)


@family("exit", "ret")
def finish(op: Op) -> None:
    op.flag("uni")
    leave(Status.EXIT)


@family("trap")
def trap(op: Op) -> None:
    leave(Status.TRAP)


@family("nanosleep")
def sleep(op: Op) -> None:
    op.require("u32")
    op[0].read(U32)


@family("setmaxnreg", literals=True, since=90)
def set_register_count(op: Op) -> None:
    op.require("inc", "dec")
    for modifier in ("sync", "aligned", "u32"):
        op.require(modifier)
    op[0].literal(*range(24, 257, 8))
    op.converge()


@family("griddepcontrol", since=90)
def grid_dependency(op: Op) -> None:
    """Launches never overlap here. The sanitizer checks that they could."""
    if op.require("wait", "launch_dependents") == "wait":
        sanitizer.await_earlier_kernel(op.warp)
    else:
        sanitizer.release_next_kernel(op.warp)


@family("bar", "barrier")
def barrier(op: Op) -> None:
    op.flag("cta")
    op.flag("aligned")
    action = op.require("sync", "arrive", "red")
    reduces = action == "red"
    counted = action == "arrive" or len(op) > (3 if reduces else 1)
    number = op[int(reduces)].uniform(U32)
    threads = op[int(reduces) + 1].uniform(U32) if counted else U32(0)
    votes = mask_of(op[3 if counted else 2].read(BOOL)) if reduces else U32(0)
    op.converge()
    ayes, noes = count_ones(op.mask & votes), count_ones(op.mask & ~votes)
    propagate(barriers.arrive(op.warp, number, threads, ayes, noes, action != "arrive"))
    if reduces:
        result = op.choose({"popc": op.warp.ayes, "and": op.warp.noes == 0, "or": op.warp.ayes != 0})
        op.require("pred" if result.type == BOOL else "u32")
        op[0].write(result)


@family("bar.warp.sync")
def warp_barrier(op: Op) -> None:
    op.converge(op[0].uniform(U32))
    sanitizer.synchronise_warp(op.warp)


@family("fence", "membar")
def fence(op: Op) -> None:
    op.option("sc", "acq_rel", "acquire", "release")
    op.flag("mbarrier_init")
    order_memory(op, op.require(*SCOPES))


def order_memory(op: Op, scope: str) -> None:
    host_fence()
    if op.options.sanitize:
        sanitizer.fence(op.warp, scope not in ("cta", "cluster"))


@family("fence.proxy.async", since=90)
def proxy_fence(op: Op) -> None:
    if op.option("global", "shared::cta", "shared::cluster") != "global":
        sanitizer.proxy_fence(op.warp)
