"""What the planner and the cost model say of a region. Repeated layers are planned once."""

from collections.abc import Hashable
from functools import cache

from hlocc.ir.graph import Instruction
from hlocc.ir.ops import Op
from hlocc.options import Options
from hlocc.passes.fusion.groups import Group, Groups
from hlocc.support.frozen import frozen
from hlocc.tiling.cost import LAUNCH_US, Estimate, estimate
from hlocc.tiling.overwrite import can_share_buffer
from hlocc.tiling.plan import plan
from hlocc.tiling.region import Region, node_key
from hlocc.tiling.schedule import Refusal, Schedule

# Limits on merging, for the sake of registers and of the time to compile. A lone instruction may pass them.
MAX_INSTRUCTIONS = 600
MAX_ARRAYS = 160
MAX_CODE_SIZE = 6000
MAX_PROBES = 12
STATIC_PROBE = 1 / 16  # The planner answers it, and the kernel need not.


@frozen
class Verdict:
    estimate: Estimate
    kinds: tuple[str, ...]  # The titles of its parts, for people.
    only_writes: bool
    multiplies: bool  # On tensor cores.
    blocks: int
    threads: int
    in_place: tuple[tuple[int, int], ...]  # Output and input.
    displaced: tuple[int, ...]  # The outputs that update an input, and cannot be given its buffer.
    crowds_tensor_cores: bool


class Judge:
    def __init__(self, options: Options) -> None:
        self.options = options
        self._verdicts: dict[Hashable, Verdict | str] = {}
        # A number is much quicker to hash and to compare than the key that it stands for.
        numbers: dict[Hashable, int] = {}
        self._of_input = cache(lambda node: numbers.setdefault(node.shape, len(numbers)))
        self._of_node = cache(lambda node: numbers.setdefault(node_key(node), len(numbers)))

    def verdict(self, region: Region) -> Verdict | str:
        """The verdict, or the reason for a refusal."""
        verdict = self._verdicts.get(key := region.key_by(self._of_input, self._of_node))
        if verdict is None:
            verdict = self._verdicts[key] = self._plan(region)
        return verdict

    def _plan(self, region: Region) -> Verdict | str:
        try:
            schedule = plan(region, self.options)
        except Refusal as refusal:
            return str(refusal)
        in_place = tuple((output, region.inputs.index(source)) for output, source in schedule.in_place.items())
        parts = schedule.parts
        multiplies, cooperating = any(part.tiling for part in parts), sum(not part.only_writes for part in parts)
        return Verdict(
            estimate(region, schedule, self.options.target),
            tuple(part.title for part in parts),
            cooperating == 0,
            multiplies,
            schedule.blocks,
            schedule.threads,
            in_place,
            tuple(i for i in range(len(region.outputs)) if _is_displaced(region, schedule, i)),
            crowds_tensor_cores=multiplies and cooperating > 1,
        )

    def merged(self, region: Region) -> Verdict | str:
        """As `verdict`, for a region that need not be formed."""
        if len(region.nodes) > MAX_INSTRUCTIONS:
            return f"together they have {len(region.nodes)} instructions, over the limit of {MAX_INSTRUCTIONS}"
        if (arrays := len(region.inputs) + len(region.outputs)) > MAX_ARRAYS:
            return f"together they use {arrays} arrays, over the limit of {MAX_ARRAYS}"
        if _probes(region) > MAX_PROBES:
            return "together they would read through too long a chain of updates"
        verdict = self.verdict(region)
        if isinstance(verdict, Verdict) and (size := verdict.estimate.code_size) > MAX_CODE_SIZE:
            return f"together they unroll to about {size} machine instructions, over the limit of {MAX_CODE_SIZE}"
        if isinstance(verdict, Verdict) and verdict.crowds_tensor_cores:
            return "they would run side by side, and only loops can share a kernel with a tensor-core pipeline"
        return verdict

    def time(self, groups: Groups, group: Group) -> float:
        """Microseconds; infinite if the group cannot be a kernel."""
        if group.us is None:
            verdict = (self.verdict if group in groups.alive else self.merged)(region := groups.region(group))
            group.us = verdict.estimate.us if isinstance(verdict, Verdict) else float("inf")
            for output in verdict.displaced if isinstance(verdict, Verdict) else ():
                if (update := region.outputs[output]) in groups.updates_of_state:
                    group.us += LAUNCH_US + 2 * update.shape.bytes / self.options.target.bytes_per_us
        return group.us


def _is_displaced(region: Region, schedule: Schedule, output: int) -> bool:
    source = region.outputs[output]
    if source.op is not Op.DYNAMIC_UPDATE_SLICE or output in schedule.in_place:
        return False
    while source in region and source.op in (Op.DYNAMIC_UPDATE_SLICE, Op.RESHAPE):
        source = source.operands[0]
    return source not in region and not can_share_buffer(region, schedule, output, source)


def _probes(region: Region) -> float:
    """How often a slice must ask whether an update covers it. Along a chain, that grows as the square of its length."""
    depths: dict[Instruction, int] = {}
    probes = 0.0
    for node in region.nodes:
        if node.op is Op.DYNAMIC_UPDATE_SLICE:
            depths[node] = 1 + depths.get(node.operands[0], 0)
        elif depths and node.op in (Op.SLICE, Op.DYNAMIC_SLICE):
            probes += depths.get(node.operands[0], 0) * (STATIC_PROBE if node.op is Op.SLICE else 1)
    return probes
