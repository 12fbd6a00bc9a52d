"""Warpgroups with different jobs, and the ring of mbarriers through which a producer feeds consumers."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from hlocc.codegen.builder import NEWLINE, Builder, Value
from hlocc.codegen.indices import Condition
from hlocc.codegen.memory import barrier, predicated
from hlocc.codegen.wgmma import proxy_fence
from hlocc.ir.dtypes import DType
from hlocc.target import WARP_SIZE, WARPGROUP_SIZE
from hlocc.tiling.boxes import MBARRIER_BYTES

# With two consumers, a block starts with equal shares of 512 registers a lane, in multiples of 8: 3 * 168 or 4 * 128.
PRODUCER_REGISTERS = 40
CONSUMER_REGISTERS = 232
RELIEVED_CONSUMER_REGISTERS = 168  # Beside a finisher.
FINISHER_REGISTERS = 136


def _thread(builder: Builder) -> Value:
    return builder.call("llvm.nvvm.read.ptx.sreg.tid.x", DType.S32)


def _uniform(value: Value) -> Value:
    """The same value, which ptxas now knows to be equal in all lanes."""
    return value.builder.asm("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", [value.dtype], value, ordered=True)[0]


def warpgroup_index(builder: Builder) -> Value:
    return _uniform((_thread(builder).bitcast(DType.U32) / WARPGROUP_SIZE).bitcast(DType.S32))


def warpgroup_barrier(warpgroup: Value) -> None:
    """Wait for the warpgroup's own threads. Barrier 0 is the whole block's."""
    warpgroup.builder.asm(f"bar.sync $0, {WARPGROUP_SIZE};", [], warpgroup + 1, ordered=True)


def specialise(
    builder: Builder,
    consumers: int,
    produce: Callable[[], None],
    consume: Callable[[Value], None],
    finish: Callable[[], None] | None = None,
    *,
    is_light: bool = False,
) -> None:
    """The first one or two warpgroups consume, given their index. One thread of the next produces. A last may finish.

    All wait for each other first. Unless the consumers are light, the warpgroups trade registers, so nothing may
    follow in the block.
    """
    assert consumers in (1, 2)

    def set_registers(change: str, count: int) -> None:
        if consumers > 1 and not is_light:  # Else every thread starts with enough.
            builder.asm(f"setmaxnreg.{change}.sync.aligned.u32 {count};", [], ordered=True)

    def producer() -> None:
        set_registers("dec", PRODUCER_REGISTERS)
        with builder.when(_uniform(_thread(builder).bitcast(DType.U32) / WARP_SIZE % 4).eq(0)):
            _, elected = builder.asm("elect.sync $0|$1, -1;", [DType.U32, DType.PRED], ordered=True)
            with builder.when(elected):
                produce()

    def consumer() -> None:
        set_registers("inc", RELIEVED_CONSUMER_REGISTERS if finish else CONSUMER_REGISTERS)
        consume(warpgroup)

    def finisher() -> None:
        assert finish
        set_registers("inc", FINISHER_REGISTERS)
        finish()

    def others() -> None:
        builder.either(warpgroup.eq(consumers), producer, finisher)

    with builder.when(_thread(builder).eq(0)):
        proxy_fence(builder)  # After the mbarriers that it has made.
    barrier(builder)
    warpgroup = warpgroup_index(builder)
    builder.either(warpgroup < consumers, consumer, others if finish else producer)


def _initialise(pointer: Value, arrivals: Sequence[int]) -> None:
    """Make mbarriers that each wait for so many threads. They are ready for use once the block has specialised."""
    builder = pointer.builder
    with builder.when(_thread(builder).eq(0)):
        for i, count in enumerate(arrivals):
            builder.asm(f"mbarrier.init.shared::cta.b64 [$0+{i * MBARRIER_BYTES}], {count};", [], pointer, ordered=True)


def _arrive(mbarrier: Value, condition: Condition = True) -> None:
    predicated(condition, "mbarrier.arrive.shared::cta.b64 _, [$0];", [], mbarrier)


def _wait(mbarrier: Value, parity: Value) -> None:
    """Until the phase of this parity is over. A new mbarrier counts as past an odd one."""
    attempt = "mbarrier.try_wait.parity.shared::cta.b64 done, [$0], $1;"
    lines = ["{", ".reg .pred done;", "again:", attempt, "@!done bra again;", "}"]
    mbarrier.builder.asm(NEWLINE.join(lines), [], mbarrier, parity, ordered=True)


class Ring:
    """Stages that are filled and emptied in turn. Each has one mbarrier for being full and one for being empty.

    The whole block makes it, before specialising. Each thread then keeps its own place in it.
    """

    def __init__(self, pointer: Value, stages: int, consumers: int) -> None:
        """It takes `ring_bytes(stages)` at the pointer, and is emptied by so many warpgroups."""
        self.builder = builder = pointer.builder
        self._full, self._empty, self._stages = pointer, pointer + stages * MBARRIER_BYTES, stages
        self._stage, self._phase = (builder.variable(pointer.like(0)) for _ in range(2))
        self._is_first_lane = (_thread(builder) & WARP_SIZE - 1).eq(0)
        _initialise(pointer, [1] * stages + [consumers * WARPGROUP_SIZE // WARP_SIZE] * stages)

    def fill(self, size: int) -> tuple[Value, Value]:
        """Wait until the next stage is empty. Returns it, and the mbarrier that now expects `size` bytes."""
        stage, phase = self._advance()
        _wait(self._empty + stage * MBARRIER_BYTES, phase ^ 1)
        full = self._full + stage * MBARRIER_BYTES
        self.builder.asm(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size};", [], full, ordered=True)
        return stage, full

    def take(self) -> Value:
        """Wait until the next stage is full, and return it."""
        stage, phase = self._advance()
        _wait(self._full + stage * MBARRIER_BYTES, phase)
        return stage

    def release(self, stage: Value, when: Value | None = None) -> None:
        """Say that the warp has waited for its last wgmma on a stage."""
        _arrive(self._empty + stage * MBARRIER_BYTES, self._is_first_lane & when if when else self._is_first_lane)

    def _advance(self) -> tuple[Value, Value]:
        stage, phase = self._stage.value, self._phase.value
        wraps = stage.eq(self._stages - 1)
        self._stage.value, self._phase.value = wraps.select(0, stage + 1), wraps.select(phase ^ 1, phase)
        return stage, phase


class Handover:
    """A buffer that some warpgroups store to and another then loads from, over and over. It is made like a `Ring`."""

    def __init__(self, pointer: Value, writers: int) -> None:
        self._full, self._empty = pointer, pointer + MBARRIER_BYTES
        self._phase = pointer.builder.variable(pointer.like(0))
        _initialise(pointer, [writers * WARPGROUP_SIZE, WARPGROUP_SIZE])

    @contextmanager
    def writing(self) -> Iterator[None]:
        self._phase.value ^= 1
        _wait(self._empty, self._phase.value)
        yield
        _arrive(self._full)

    @contextmanager
    def reading(self) -> Iterator[None]:
        _wait(self._full, self._phase.value)
        yield
        _arrive(self._empty)
        self._phase.value ^= 1
