"""What the planner and the cost model say of a region. Repeated layers are planned once."""

from collections.abc import Hashable
from functools import cache

from hlocc.options import Options
from hlocc.passes.fusion.groups import Group, Groups
from hlocc.support.frozen import frozen
from hlocc.tiling.cost import Estimate, estimate
from hlocc.tiling.plan import plan
from hlocc.tiling.region import Region, node_key
from hlocc.tiling.schedule import Refusal

# Limits on merging, for the sake of registers and of the time to compile. A lone instruction may pass them.
MAX_INSTRUCTIONS = 600
MAX_ARRAYS = 160
MAX_CODE_SIZE = 6000


@frozen
class Verdict:
    estimate: Estimate
    kinds: tuple[str, ...]  # The titles of its parts, for people.
    only_writes: bool
    multiplies: bool  # On tensor cores.
    blocks: int
    threads: int
    in_place: tuple[tuple[int, int], ...]  # Output and input.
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
            crowds_tensor_cores=multiplies and cooperating > 1,
        )

    def merged(self, region: Region) -> Verdict | str:
        """As `verdict`, for a region that need not be formed."""
        if len(region.nodes) > MAX_INSTRUCTIONS:
            return f"together they have {len(region.nodes)} instructions, over the limit of {MAX_INSTRUCTIONS}"
        if (arrays := len(region.inputs) + len(region.outputs)) > MAX_ARRAYS:
            return f"together they use {arrays} arrays, over the limit of {MAX_ARRAYS}"
        verdict = self.verdict(region)
        if isinstance(verdict, Verdict) and (size := verdict.estimate.code_size) > MAX_CODE_SIZE:
            return f"together they unroll to about {size} machine instructions, over the limit of {MAX_CODE_SIZE}"
        if isinstance(verdict, Verdict) and verdict.crowds_tensor_cores:
            return "they would run side by side, and only loops can share a kernel with a tensor-core pipeline"
        return verdict

    def time(self, groups: Groups, group: Group) -> float:
        """Microseconds; infinite if the group cannot be a kernel."""
        if group.us is None:
            verdict = (self.verdict if group in groups.alive else self.merged)(groups.region(group))
            group.us = verdict.estimate.us if isinstance(verdict, Verdict) else float("inf")
        return group.us
