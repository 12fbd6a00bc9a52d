"""Small kernels of each kind, on one multiprocessor, so that a block has several tiles and its rings go round."""

from dataclasses import replace

from hlocc.compiler import Compilation
from hlocc.lowering.launches import kernel_fusions
from hlocc.options import Options
from hlocc.target import TARGETS
from hlocc.tiling.plan import plan_alike
from hlocc.tiling.products.tiles import ranked_tiles
from tests.support import graph_of


def only_part(compilation):
    (fusion,) = kernel_fusions(compilation.schedule)
    (part,) = plan_alike(fusion, compilation.options).schedule.parts
    return part


def compilation_with(text, arch, tiles=None):
    """Of a module that is one kernel. `tiles` is how the text of a tiling starts."""
    module, options = graph_of(text), Options(TARGETS[arch].with_multiprocessors(1), cache=False)
    if tiles:
        problem = only_part(Compilation(module, options)).tiling.problem
        texts = [x for x in map(str, ranked_tiles(problem, options.target)) if x.startswith(tiles)]
        chosen = min(texts, key=lambda text: text.endswith("registers"))
        options = replace(options, tiles=((str(problem), chosen),))
    return Compilation(module, options)
