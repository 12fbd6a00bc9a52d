"""`plan`: the one authority on what can be a kernel. The fusion pass and the code generator both ask it."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cached_property
from weakref import WeakKeyDictionary, WeakValueDictionary

from hlocc.index.folds import FOLDS
from hlocc.ir.attrs import Fusion
from hlocc.ir.graph import Computation, Instruction
from hlocc.ir.ops import Kind, Op
from hlocc.ir.queries import CUBLAS, is_marked, structural_key
from hlocc.options import Options
from hlocc.support.frozen import frozen
from hlocc.support.grouping import grouped_by_use
from hlocc.target import MAX_GRID
from hlocc.tiling.control.plan import has_control, plan_nest
from hlocc.tiling.cost import Estimate, estimate
from hlocc.tiling.loops import THREADS, plan_loop
from hlocc.tiling.outer_products import plan_outer_product
from hlocc.tiling.overwrite import can_share_buffer, is_safe_to_overwrite
from hlocc.tiling.products.planner import plan_products
from hlocc.tiling.reductions import plan_reduction
from hlocc.tiling.region import Piece, Region, pieces_of
from hlocc.tiling.residents import plan_residents
from hlocc.tiling.scans import plan_scan
from hlocc.tiling.scatters import plan_scatter, scatter_behind
from hlocc.tiling.schedule import Part, Refusal, Schedule
from hlocc.tiling.transposes import plan_transpose
from hlocc.tiling.tuning import recorded_choice, with_tiling
from hlocc.tiling.windows import plan_window

MAX_BUFFERS = 4000  # A kernel's parameters may take 32,764 bytes.
MAX_BLOCKS = MAX_GRID[0]

# Each takes those of the pieces that suit it, if any do. What none takes becomes loops.
Planner = Callable[[Region, Sequence[Piece], Options], Part | None]
PLANNERS: tuple[Planner, ...] = (
    plan_scatter,
    plan_residents,
    plan_scan,
    plan_products,
    plan_outer_product,
    plan_window,
    plan_reduction,
    plan_transpose,
)


@frozen(eq=False, slots=False)
class Plan:
    options: Options
    region: Region
    schedule: Schedule
    of_loop: Estimate | None = None  # A kernel that runs a loop is priced as it is planned.

    @cached_property
    def estimate(self) -> Estimate:
        return self.of_loop or estimate(self.region, self.schedule, self.options.target)

    @property
    def us(self) -> float:
        return self.estimate.us


_plans: WeakValueDictionary[Hashable, Plan] = WeakValueDictionary()  # By structure, while a fusion has it.
_alike: WeakKeyDictionary[Computation, Plan] = WeakKeyDictionary()


def plan(region: Region, options: Options) -> Schedule:
    """The schedule for a region, with every update in place that safely can be. Raises a Refusal if there is none."""
    required: dict[int, Instruction] = {}
    wanted: dict[int, Instruction] = {}
    for output, node in enumerate(region.outputs):
        if scattered := scatter_behind(node):
            if source := region.input_behind(scattered[0].operands[scattered[1]]):
                required[output] = source
        elif node.op is Op.DYNAMIC_UPDATE_SLICE and node.operands[1].shape.size < node.shape.size:
            source = region.input_behind(node.operands[0])
            if source and source not in wanted.values():
                wanted[output] = source
    while True:
        schedule = _schedule(region, required | wanted, options)
        safe = {out: source for out, source in wanted.items() if is_safe_to_overwrite(region, schedule, out, source)}
        if len(safe) == len(wanted):
            return schedule
        wanted = safe


def plan_fusion(fusion: Instruction, options: Options) -> tuple[Region, Schedule]:
    """The plan for a fusion that the fusion pass made, which has recorded its updates in place."""
    if has_control(fusion.calls[0]):
        shared = plan_alike(fusion, options)
        return shared.region, shared.schedule
    region = Region.of_fusion(fusion)
    aliases = fusion.attrs_as(Fusion).output_to_operand_aliasing
    in_place = {sum(alias.output): region.inputs[alias.operand] for alias in aliases}
    schedule = _schedule(region, in_place, options)
    if choice := recorded_choice(fusion, options):
        with suppress(Refusal):  # The record may be older than the planners.
            schedule = _schedule(region, in_place, with_tiling(schedule, choice, options))
    return region, schedule


def plan_alike(fusion: Instruction, options: Options) -> Plan:
    """As `plan_fusion`, but all fusions of one structure get one plan, whose instructions are those of any of them."""
    body = fusion.calls[0]
    if body not in _alike or _alike[body].options != options:
        key = structural_key(body) if has_control(body) else Region.of_fusion(fusion).key, fusion.attrs, options
        _alike[body] = _plans[key] = _plans.get(key) or _new_plan(fusion, options)
    return _alike[body]


def _new_plan(fusion: Instruction, options: Options) -> Plan:
    if not has_control(fusion.calls[0]):
        return Plan(options, *plan_fusion(fusion, options))
    nest = plan_nest(fusion.calls[0], options.target)
    return Plan(options, nest.region, nest.schedule, nest.estimate)


def may_overwrite(fusion: Instruction, output: int, operand: int, options: Options) -> bool:
    """Whether a result that needs a buffer of its own may be given an operand's."""
    if is_marked(fusion, CUBLAS):
        return False
    shared = plan_alike(fusion, options)
    region, schedule = shared.region, shared.schedule
    return output not in schedule.in_place and can_share_buffer(region, schedule, output, region.inputs[operand])


def _schedule(region: Region, in_place: dict[int, Instruction], options: Options) -> Schedule:
    if len(region.inputs) + len(region.outputs) > MAX_BUFFERS:
        raise Refusal(f"a kernel can take at most {MAX_BUFFERS} arrays")
    parts: list[Part] = []
    loops: list[list[Piece]] = []
    for pieces in _independent(region, list(pieces_of(region, in_place))):
        while pieces:
            part = next(filter(None, (planner(region, pieces, options) for planner in PLANNERS)), None)
            if part:
                parts.append(part)
                done = {(write.output, write.value.node) for write in part.writes}
                pieces = [piece for piece in pieces if (piece.output, piece.node) not in done]
            else:
                loops.append([piece for piece in pieces if piece.size == pieces[0].size])
                pieces = [piece for piece in pieces if piece.size != pieces[0].size]
    threads = parts[0].block_threads if parts else THREADS
    if other := next((part for part in parts if part.block_threads != threads), None):
        sizes = f"{threads} threads, and the {other.title} of {other.block_threads}"
        raise Refusal(f"the {parts[0].title} wants blocks of {sizes}")
    schedule = Schedule((*parts, *(plan_loop(region, pieces, options, threads) for pieces in loops)), in_place)
    if schedule.shared_bytes > options.target.shared_bytes:
        raise Refusal(f"it needs {schedule.shared_bytes} bytes of shared memory, over {options.target.shared_bytes}")
    if schedule.blocks > MAX_BLOCKS:
        raise Refusal(f"it needs {schedule.blocks} blocks, over {MAX_BLOCKS}")
    return schedule


def _independent(region: Region, pieces: Sequence[Piece]) -> list[list[Piece]]:
    """The pieces in groups that share no work worth sharing."""
    if len(pieces) == 1:
        return [list(pieces)]
    trivial = {node for node in region.inputs if node.shape.size == 1}
    for node in region.nodes:
        if node.op.kind not in (*FOLDS, Kind.ALGORITHM) and trivial.issuperset(node.operands):
            trivial.add(node)
    return grouped_by_use(pieces, lambda piece: set(region.behind([piece.node])) - trivial)
