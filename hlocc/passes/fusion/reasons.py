"""Why two neighbouring launches are not one. The answers come from the judge that the fusion pass asked."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator
from typing import Literal

from hlocc.ir.attrs import CustomCall
from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.ops import Op
from hlocc.ir.queries import CUBLAS, is_marked
from hlocc.options import Options
from hlocc.passes.fusion import FUSION
from hlocc.passes.fusion.judge import Judge, Verdict
from hlocc.passes.fusion.strands import Strand, Strands
from hlocc.support.frozen import frozen
from hlocc.tiling.region import Region

Cause = Literal["not a kernel", "barrier", "dependency", "refused", "slower", "disabled", "missed"]
Reason = tuple[Cause, str]

NOT_KERNELS = {
    Op.WHILE: "is a loop, whose state is in memory between trips; only work moved into its body can fuse with that",
    Op.CONDITIONAL: "picks its branch at run time; a select of both results could be fused",
    Op.FFT: "runs in cuFFT, which takes and gives whole arrays in memory",
    Op.COPY: "gives a value a second buffer, since the first is overwritten in place or is not where the caller wants",
    Op.INFEED: "is a transfer from the host, which needs the whole array in memory",
    Op.OUTFEED: "is a transfer to the host, which needs the whole array in memory",
    Op.RNG_GET_AND_UPDATE_STATE: "updates the generator's state, once and in order; pass a key to rng-bit-generator",
}


@frozen
class Boundary:
    """A launch that reads from memory what another wrote."""

    producer: str
    consumer: str
    bytes: int
    cause: Cause
    reason: str


class Reasons:
    """Instructions must have unique names, since the reasons go by them."""

    def __init__(self, options: Options) -> None:
        self._options, self._judge = options, Judge(options)
        self._first_alike: dict[Hashable, Region] = {}

    def boundaries(self, strands: Strands) -> Iterator[Boundary]:
        """One for each pair of launches. Where several strands cross, the reason is that of the heaviest."""
        crossings: dict[tuple[str, str], Counter[tuple[Strand, Strand, Instruction | None]]] = {}
        for consumer in strands.all:
            for node, size, barrier in consumer.origins:
                producer = strands.owner[node]
                if size and producer.holder.op not in (Op.PARAMETER, Op.CONSTANT, Op.RECV):
                    names = producer.holder.name, consumer.holder.name
                    crossings.setdefault(names, Counter())[producer, consumer, barrier] += size
        for names, sizes in crossings.items():
            yield Boundary(*names, sizes.total(), *self._reason(strands, *max(sizes, key=sizes.__getitem__)))

    def _reason(self, strands: Strands, producer: Strand, consumer: Strand, barrier: Instruction | None) -> Reason:
        for holder in (producer.holder, consumer.holder):
            if nature := _not_a_kernel(holder):
                return "not a kernel", f"'{holder.name}' {nature}"
        if barrier:
            return "barrier", f"the {barrier.op} '{barrier.name}' lies between them, and must go before they can fuse"
        if third := strands.between(producer, consumer):
            return "dependency", (
                f"'{third.holder.name}' has to run between them: it depends on the first, and the second reads it"
            )
        region = strands.region(producer, consumer)
        together = self._verdict(region)
        kept = [origin.node.name for origin in consumer.origins if origin.node in region.outputs]
        besides = f"; '{kept[0]}' is needed elsewhere too, so it would be written to memory anyway" if kept else ""
        if isinstance(together, str):
            return "refused", together + besides
        apart = [v for s in (producer, consumer) if isinstance(v := self._judge.verdict(strands.region(s)), Verdict)]
        apart_us = sum(verdict.estimate.us for verdict in apart)
        figures = f"one kernel would take {together.estimate.us:,.1f} us, against {apart_us:,.1f} us for the two"
        if together.estimate.us >= apart_us:
            return "slower", f"{figures}: {self._what_grows(together, apart)}{besides}"
        chosen = self._options.passes
        if FUSION.name in self._options.disabled_passes or (chosen is not None and FUSION.name not in chosen):
            return "disabled", f"{figures}, but the pass '{FUSION.name}' is switched off"
        return "missed", f"{figures}, but the greedy search of the pass '{FUSION.name}' did not get to this pair"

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
        return f"{meanings[worst]} grows from {before[worst]:,.1f} to {after[worst]:,.1f} us"


def _not_a_kernel(holder: Instruction) -> str | None:
    """What an instruction is, if the fusion pass has no say over it."""
    if is_marked(holder, CUBLAS):
        return "runs in cuBLAS, which takes and gives whole arrays in memory; without --cublas it could be fused"
    if holder.op is Op.FUSION:
        return NOT_KERNELS[Op.COPY] if _only_copies(holder.calls[0]) else None
    if isinstance(holder.attrs, CustomCall):
        return f'calls "{holder.attrs.custom_call_target}", which is opaque; written as HLO, it could be fused'
    if holder.op in NOT_KERNELS:
        return NOT_KERNELS[holder.op]
    if holder.op in (Op.REPLICA_ID, Op.PARTITION_ID):
        return "is written by the runtime, since every rank runs the same kernels"
    op = holder.calls[0].root.op if holder.op is Op.ASYNC_START else holder.op
    return f"is communication between ranks ({op}), which takes and gives whole arrays in memory"


def _only_copies(body: Computation) -> bool:
    return all(node.op in (Op.PARAMETER, Op.COPY, Op.TUPLE) for node in body.instructions)
