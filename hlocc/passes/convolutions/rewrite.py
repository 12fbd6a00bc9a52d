"""The pass that prepares convolutions for fusion."""

from hlocc.index.folds import fold_size
from hlocc.ir import build
from hlocc.ir.graph import Computation, Instruction, Module
from hlocc.ir.ops import Op
from hlocc.ir.rewrite import Rewrite, map_computations, rebuild, runs_launches
from hlocc.options import Options
from hlocc.passes.convolutions.channels import ChannelsLast
from hlocc.passes.convolutions.phases import by_phases
from hlocc.passes.fusion.groups import is_fusable
from hlocc.passes.fusion.splitting import as_timed
from hlocc.passes.manager import Pass, note_fired
from hlocc.tiling.products.planner import on_tensor_cores
from hlocc.tiling.region import Region

SHORT_FOLD = 32  # A thread skips so few holes sooner than the phases could be interleaved.


def rewrite_convolutions(module: Module, options: Options) -> Module:
    def without_holes(node: Instruction) -> Instruction | None:
        if node.op is not Op.CONVOLUTION:
            return None
        is_short = fold_size(node) <= SHORT_FOLD and not on_tensor_cores(Region.of_nodes((node,)), node, options)
        return None if is_short else by_phases(node)

    def rewritten(computation: Computation) -> Computation:
        if not any(node.op is Op.CONVOLUTION for node in computation.instructions):
            return computation
        computation = _applied("channels_last", ChannelsLast(options).rewrite, computation, options)
        return _applied("phases", without_holes, computation, options)

    return map_computations(module, rewritten, runs_launches)


def _applied(name: str, rewrite: Rewrite, computation: Computation, options: Options) -> Computation:
    def labelled(node: Instruction) -> Instruction | None:
        if not is_fusable(node) or (node.op is Op.CONVOLUTION and as_timed(node, options)):
            return None
        if (replacement := rewrite(node)) is None:
            return None
        note_fired(name)
        return build.inherit(replacement, node)

    return rebuild(computation, labelled)


CONVOLUTIONS = Pass(
    "convolutions", rewrite_convolutions, "Put channels last and in whole vectors, and take out the holes of lhs_dilate"
)
