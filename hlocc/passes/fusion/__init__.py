"""Deciding which instructions share a kernel."""

from hlocc.ir.graph import Computation, Module
from hlocc.ir.rewrite import map_computations, runs_launches
from hlocc.options import Options
from hlocc.passes.fusion.groups import Groups
from hlocc.passes.fusion.horizontal import pack_independent
from hlocc.passes.fusion.judge import Judge
from hlocc.passes.fusion.outline import outline, reshapes_to_bitcasts
from hlocc.passes.fusion.priority import merge_by_priority
from hlocc.passes.fusion.recomputing import recompute_large_arrays
from hlocc.passes.fusion.splitting import SPLIT_FOLDS
from hlocc.passes.manager import Pass


def fuse(module: Module, options: Options) -> Module:
    judge = Judge(options)
    borrowed = set(module.entry.parameters) - {module.entry.parameters[alias.operand] for alias in module.aliases}

    def fused(computation: Computation) -> Computation:
        groups = Groups(computation, join_chains=True, borrowed=borrowed)
        merge_by_priority(groups, judge)
        if changed := recompute_large_arrays(groups, judge):
            merge_by_priority(groups, judge, changed)
        pack_independent(groups, judge)
        return outline(groups, judge, required=False)

    return map_computations(module, fused, runs_launches)


def wrap(module: Module, options: Options) -> Module:
    judge = Judge(options)

    def wrapped(computation: Computation) -> Computation:
        return reshapes_to_bitcasts(outline(Groups(computation), judge, required=True))

    return map_computations(module, wrapped, runs_launches)


FUSION = Pass("fusion", fuse, "Merge instructions into kernels, best saving first")
FUSING = (SPLIT_FOLDS, FUSION)
WRAP = Pass("wrap", wrap, "Give each instruction that is still loose a kernel of its own")
