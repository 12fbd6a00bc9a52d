"""Keeping large arrays where they are, in loops that stay outside kernels and in stacks of layers."""

from hlocc.ir.graph import Computation, Module
from hlocc.ir.rewrite import map_computations, runs_launches
from hlocc.options import Options
from hlocc.passes.cse import CSE
from hlocc.passes.dce import DCE
from hlocc.passes.driver import apply_rules, rules_in
from hlocc.passes.folding import FOLD_CONSTANTS
from hlocc.passes.in_place import selects
from hlocc.passes.in_place.layers import patch_layers
from hlocc.passes.in_place.layouts import choose_layouts
from hlocc.passes.in_place.scans import donated_results, share_scan_buffers
from hlocc.passes.manager import Pass, run_passes
from hlocc.passes.safety import is_regular
from hlocc.passes.simplify import SIMPLIFY


def in_place(module: Module, options: Options) -> Module:
    if not all(map(is_regular, module.computations)):
        return module

    def tidied(before: Module, after: Module) -> Module:
        return before if after is before else run_passes(after, (SIMPLIFY, FOLD_CONSTANTS, CSE, DCE), options)

    def shared(computation: Computation) -> Computation:
        is_entry = computation.parameters == module.entry.parameters
        return share_scan_buffers(computation, donated_results(computation, module.aliases if is_entry else ()))

    module = tidied(module, apply_rules(module, rules_in(selects), options))
    for step in (choose_layouts, shared):
        module = tidied(module, map_computations(module, step, runs_launches))
    while (patched := map_computations(module, patch_layers, runs_launches)) is not module:  # A layer may be a stack.
        module = tidied(module, patched)
    return module


IN_PLACE = Pass("in-place", in_place, "Chooses the layout of a loop's state, and updates stacks where they lie.")
