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
    ProxyFence,
    Signal,
    Sync,
    Wait,
    WaitCopies,
    WaitMma,
    WaitWrites,
)
from hlocc.kernel.storage import MBARRIER_BYTES
from hlocc.target import WARPGROUP_SIZE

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
            # It waits for the end of the phase of this parity. A new mbarrier counts as past an odd one.
            attempt = "mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;"
            text = NEWLINE.join(["{", ".reg .pred done;", "again:", attempt, "@!done bra again;", "}"])
            issue(text, k.shared.mbarrier(ring, state), k.shared.parity(ring) ^ int(state == "empty"))
        case Signal(ring, state, bytes=size) if size:
            issue(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size};", k.shared.mbarrier(ring, state))
        case Signal(ring, state, threads, _, lag, guards):
            speaks: Condition = k.indices.holds(guards, {})
            if threads > 1:
                is_first = (thread_index(builder) & threads - 1).eq(0)
                speaks = is_first & speaks if isinstance(speaks, Value) else is_first
            predicated(speaks, "mbarrier.arrive.shared::cta.b64 _, [$0];", [], k.shared.mbarrier(ring, state, lag))
