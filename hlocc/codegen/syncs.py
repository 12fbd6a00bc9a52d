"""Barriers, waits, fences and mbarriers."""

from hlocc.codegen.builder import NEWLINE, Value
from hlocc.codegen.indices import Condition
from hlocc.codegen.kernel import Kernel
from hlocc.codegen.memory import barrier, predicated
from hlocc.codegen.roles import thread_index, warpgroup_index
from hlocc.kernel.steps import (
    Barrier,
    CommitCopies,
    InitRing,
    PassTurn,
    ProxyFence,
    Signal,
    Sync,
    TakeTurn,
    Wait,
    WaitCopies,
    WaitMma,
    WaitWrites,
)
from hlocc.kernel.storage import MBARRIER_BYTES
from hlocc.target import WARP_SIZE, WARPGROUP_SIZE

ARRIVE = "mbarrier.arrive.shared::cta.b64 _, [$0];"
ROLE_BARRIER = 15  # Barrier 0 is the whole block's, and those after it are the warpgroups'.


def emit_sync(k: Kernel, step: Sync) -> None:
    builder = k.builder

    def issue(text: str, *arguments: Value) -> None:
        builder.asm(text, [], *arguments, ordered=True)

    match step:
        case Barrier(threads) if threads == k.threads:
            barrier(builder)
        case Barrier(threads) if threads == WARPGROUP_SIZE:
            issue(f"bar.sync $0, {threads};", warpgroup_index(builder) + 1)
        case Barrier(threads):
            issue(f"bar.sync {ROLE_BARRIER}, {threads};")
        case CommitCopies():
            issue("cp.async.commit_group;")
        case WaitCopies(pending):
            issue(f"cp.async.wait_group {pending};")
        case WaitMma(pending):
            issue(f"wgmma.wait_group.sync.aligned {pending};")
        case WaitWrites(pending):  # The end of the kernel waits for them to reach global memory.
            issue(f"cp.async.bulk.wait_group.read {pending};")
        case ProxyFence():
            issue("fence.proxy.async.shared::cta;")
        case InitRing(ring, full, empty):
            with builder.when(thread_index(builder).eq(0)):
                first = k.shared.mbarriers(ring, "full")
                for i, arrivals in enumerate([full] * ring.stages + [empty] * ring.stages):
                    issue(f"mbarrier.init.shared::cta.b64 [$0+{i * MBARRIER_BYTES}], {arrivals};", first)
        case Wait(ring, state):
            _wait(k.shared.mbarrier(ring, state), k.shared.parity(ring) ^ int(state == "empty"))
        case TakeTurn(ring):
            second = warpgroup_index(builder)
            _wait(k.shared.mbarrier(ring, "empty") - second * MBARRIER_BYTES, k.shared.parity(ring) ^ second ^ 1)
        case PassTurn(ring):
            mbarrier = k.shared.mbarrier(ring, "full") + warpgroup_index(builder) * MBARRIER_BYTES
            predicated((thread_index(builder) & WARP_SIZE - 1).eq(0), ARRIVE, [], mbarrier)
        case Signal(ring, state, bytes=size) if size:
            issue(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size};", k.shared.mbarrier(ring, state))
        case Signal(ring, state, threads, _, lag, guards):
            speaks: Condition = k.indices.holds(guards, {})
            if threads > 1:
                is_first = (thread_index(builder) & threads - 1).eq(0)
                speaks = is_first & speaks if isinstance(speaks, Value) else is_first
            predicated(speaks, ARRIVE, [], k.shared.mbarrier(ring, state, lag))


def _wait(mbarrier: Value, parity: Value) -> None:
    """For the end of the phase of this parity. A new mbarrier counts as past an odd one."""
    attempt = "mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;"
    text = NEWLINE.join(["{", ".reg .pred done;", "again:", attempt, "@!done bra again;", "}"])
    mbarrier.builder.asm(text, [], mbarrier, parity, ordered=True)
