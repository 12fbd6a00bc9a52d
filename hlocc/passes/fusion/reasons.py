"""Why two neighbouring launches are not one. The answers come from the judge that the fusion pass asked."""

import re
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Literal

from hlocc.ir.attrs import CustomCall
from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.library_calls import library_routine
from hlocc.ir.ops import Op
from hlocc.ir.queries import CUBLAS, LOOP, is_marked, reason_outside
from hlocc.options import Options
from hlocc.passes.fusion import FUSION
from hlocc.passes.fusion.components import Component, Components, Origin
from hlocc.passes.fusion.judge import Judge, Verdict
from hlocc.support.frozen import frozen
from hlocc.tiling.region import Region

Cause = Literal["not a kernel", "barrier", "dependency", "refused", "slower", "disabled", "missed"]


@frozen
class Reason:
    cause: Cause
    text: str
    cure: str | None = None  # What the user could do so that they fuse, after "try to".
    change_us: float | None = None  # What merging them would add to their time.


# What each is, and the cure if there is one.
NOT_KERNELS = {
    Op.WHILE: ("is a loop, whose state is in memory between trips", "move the work into its body, or unroll it"),
    Op.CONDITIONAL: ("picks its branch at run time, after its operands are in memory", "select between both results"),
    Op.FFT: ("runs in cuFFT, which takes and gives whole arrays in memory", "compile with --no-libraries"),
    Op.COPY: (
        "gives a value a second buffer, since the first is overwritten in place or is not where the caller wants",
        "stop using the old value after its update, or donate the parameter",
    ),
    Op.INFEED: ("is a transfer from the host, which needs the whole array in memory", None),
    Op.OUTFEED: ("is a transfer to the host, which needs the whole array in memory", None),
    Op.RNG_GET_AND_UPDATE_STATE: (
        "updates the generator's state, once and in order",
        "pass a key to rng-bit-generator",
    ),
}


@frozen
class Separation:
    """A launch that reads from memory what another wrote."""

    producer: Instruction
    consumer: Instruction
    written: Instruction  # What computes the largest array that passes,
    reader: Instruction  # and what reads it.
    bytes: int
    saved_bytes: int  # The most that one kernel would neither write nor read.
    reason: Reason


class Reasons:
    """Launches must have unique names, and so must the instructions in each, since the reasons go by them."""

    def __init__(self, options: Options) -> None:
        self._options, self._judge = options, Judge(options)
        self._first_alike: dict[Hashable, Region] = {}

    def separations(self, components: Components) -> Iterator[Separation]:
        """One for each pair of launches. Where several components cross, the reason is that of the heaviest."""
        crossings: dict[tuple[Instruction, Instruction], list[tuple[Origin, Component]]] = {}
        for consumer in components.all:
            for origin in consumer.origins:
                holder = components.owner[origin.node].holder
                if origin.bytes and holder.op not in (Op.PARAMETER, Op.CONSTANT, Op.RECV):
                    crossings.setdefault((holder, consumer.holder), []).append((origin, consumer))
        for holders, crossing in crossings.items():
            origin, consumer = max(crossing, key=lambda pair: pair[0].bytes)
            producer, size = components.owner[origin.node], sum(each.bytes for each, _ in crossing)
            region = components.region(producer, consumer)
            kept = [each for each in consumer.origins if each.node in region.outputs]
            reason = self._reason(components, producer, consumer, origin.barrier, region)
            if kept and reason.cause in ("refused", "slower"):
                besides = f"'{kept[0].node.name}' is needed elsewhere too, so it would be written to memory anyway"
                reason = replace(reason, text=f"{reason.text}; {besides}")
            saved = 2 * size - sum(each.bytes for each in kept)
            yield Separation(*holders, origin.node, _reader(components, consumer, origin), size, saved, reason)

    def _reason(
        self,
        components: Components,
        producer: Component,
        consumer: Component,
        barrier: Instruction | None,
        region: Region,
    ) -> Reason:
        for holder in (producer.holder, consumer.holder):
            if nature := _not_a_kernel(holder):
                return Reason("not a kernel", f"'{holder.name}' {nature[0]}", nature[1])
        for node in (*producer.nodes, *consumer.nodes):
            if node.op is Op.REDUCE and (reason := reason_outside(node)):
                return Reason("refused", f"the softmax at '{node.name}' is not fused as attention, since {reason}")
        if barrier:
            text = f"the {barrier.op} '{barrier.name}' lies between them, and no kernel may span one"
            return Reason("barrier", text, "remove it; in JAX it comes from checkpoint or optimization_barrier")
        if third := components.between(producer, consumer):
            name = third.holder.name
            text = f"'{name}' has to run between them: it depends on the first, and the second reads it"
            return Reason("dependency", text, f"get '{name}' fused with one of them first, or do without its result")
        together = self._verdict(region)
        if isinstance(together, str):
            return Reason("refused", together)
        apart = [v for s in (producer, consumer) if isinstance(v := self._judge.verdict(components.region(s)), Verdict)]
        change_us = together.estimate.us - sum(verdict.estimate.us for verdict in apart)
        if change_us >= 0:
            return Reason("slower", self._what_grows(together, apart), None, change_us)
        chosen = self._options.passes
        if FUSION.name in self._options.disabled_passes or (chosen is not None and FUSION.name not in chosen):
            return Reason("disabled", f"the {FUSION.name} pass is switched off", "switch it on", change_us)
        text = f"the greedy search of the {FUSION.name} pass did not get to this pair"
        cure = "fence off their other neighbours with an opt-barrier, so that the search takes this pair"
        return Reason("missed", text, cure, change_us)

    def _verdict(self, region: Region) -> Verdict | str:
        """The judge remembers a refusal in the names of the first region like this one, perhaps another layer's."""
        verdict, first = self._judge.merged(region), self._first_alike.setdefault(region.key, region)
        if isinstance(verdict, Verdict):
            return verdict
        ours = {old.name: new.name for old, new in zip(first.inputs + first.nodes, region.inputs + region.nodes)}
        return re.sub(r"(?<=')[\w.-]+(?=')", lambda name: ours.get(name[0], name[0]), verdict)

    def _what_grows(self, together: Verdict, apart: list[Verdict]) -> str:
        """The resource whose time rises most."""
        multiprocessors = self._options.target.multiprocessors
        meanings = {
            "arithmetic_us": "values would be recomputed at each use, so arithmetic",
            "cache_us": "reads would be repeated or uncoalesced, so traffic through the cache",
            "tensor_us": "the tensor cores would wait for work that is redone for each tile, so their time",
            "memory_us": "operands would be read twice or copied where they are now updated in place, so memory time",
            "latency_us": (
                f"{together.blocks} block(s) would leave most of the {multiprocessors} SMs idle, so one block's time"
                if 2 * together.blocks < multiprocessors
                else "each thread would do more work in sequence, so one block's time"
            ),
        }
        before = {name: sum(getattr(verdict.estimate, name) for verdict in apart) for name in meanings}
        after = {name: getattr(together.estimate, name) for name in meanings}
        worst = max(meanings, key=lambda name: after[name] - before[name])
        if after[worst] <= before[worst]:
            kinds = " and ".join(dict.fromkeys(together.kinds))
            return f"the shared memory that its {kinds} work needs would leave too few threads to hide latency"
        if before["tensor_us"] and not after["tensor_us"]:
            meanings[worst] = f"the product would leave the tensor cores, so the time of its {worst.split('_')[0]}"
        return f"{meanings[worst]} grows"


def _reader(components: Components, consumer: Component, origin: Origin) -> Instruction:
    """The first instruction that works on the array."""
    inside, views = set(consumer.nodes), set[Instruction]()
    for node in consumer.nodes:
        outside = (
            source.node for operand in node.operands if operand not in inside for source in components.origins(operand)
        )
        if not views.isdisjoint(node.operands) or origin.node in outside:
            if node not in components.bitcasts:
                return node
            views.add(node)
    return consumer.holder


def _not_a_kernel(holder: Instruction) -> tuple[str, str | None] | None:
    """What an instruction is, and the cure, if the fusion pass has no say over it."""
    if is_marked(holder, CUBLAS):
        return "runs in cuBLAS, which takes and gives whole arrays in memory", "compile without --cublas"
    if is_marked(holder, LOOP):
        return "runs a loop or a conditional, and takes in only work that splits as its state does", None
    if reason := reason_outside(holder):
        what, cure = NOT_KERNELS[holder.op]
        return f"{what}, and is not one kernel because {reason}", cure
    if holder.op is Op.FUSION:
        return NOT_KERNELS[Op.COPY] if _only_copies(holder.calls[0]) else None
    if library_routine(holder):
        return "runs in cuSOLVER, which takes and gives whole arrays in memory", "compile with --no-libraries"
    if isinstance(holder.attrs, CustomCall):
        return f'calls "{holder.attrs.custom_call_target}", into which hlocc cannot see', "write it as HLO"
    if holder.op in NOT_KERNELS:
        return NOT_KERNELS[holder.op]
    if holder.op in (Op.REPLICA_ID, Op.PARTITION_ID):
        return "is written by the runtime, since every rank runs the same kernels", None
    op = holder.calls[0].root.op if holder.op is Op.ASYNC_START else holder.op
    return f"is communication between ranks ({op}), which takes and gives whole arrays in memory", None


def _only_copies(body: Computation) -> bool:
    return all(node.op in (Op.PARAMETER, Op.COPY, Op.TUPLE) for node in body.instructions)
