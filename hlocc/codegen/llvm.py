"""Kernels as LLVM IR, and their PTX."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from hlocc.codegen.nvptx import PTX_VERSION, TRIPLE, fingerprint
from hlocc.codegen.workers import compile_modules
from hlocc.options import Options
from hlocc.support.frozen import frozen
from hlocc.support.store import Store, cache_directory

ANONYMOUS = "kernel"  # What LLVM knows every kernel as, so that the cache finds it under any name.


@frozen
class KernelSource:
    """A kernel whose parameters are the global addresses `i64 %p0`, `%p1`, ... Its body may use `@shared`.

    After those come its tensor maps, `ptr %map0`, `%map1`, ...
    """

    name: str
    parameters: int
    threads: int | None  # Of a block, if ptxas is to know.
    body: str
    min_blocks: int | None = None  # How many blocks must fit on a multiprocessor. ptxas spends the registers left over.
    tensor_maps: int = 0


def llvm_text(sources: Sequence[KernelSource]) -> str:
    parts = [f'target triple = "{TRIPLE}"', "@shared = external addrspace(3) global [0 x i8], align 1024"]
    annotations = []  # LLVM 20 silently ignores the same facts as function attributes.
    for source in sources:
        maps = [f"ptr byval([128 x i8]) align 64 %map{i}" for i in range(source.tensor_maps)]
        parameters = ", ".join([*(f"i64 %p{i}" for i in range(source.parameters)), *maps])
        parts.append(f"define ptx_kernel void @{source.name}({parameters}) {{\n{source.body}\n}}")
        if source.threads:
            annotations.append(f'ptr @{source.name}, !"reqntidx", i32 {source.threads}')
        if source.min_blocks:
            annotations.append(f'ptr @{source.name}, !"minctasm", i32 {source.min_blocks}')
        if maps:  # Else each would be copied to local memory, which TMA cannot read.
            positions = ", ".join(f"i32 {source.parameters + i + 1}" for i in range(len(maps)))
            annotations.append(f'ptr @{source.name}, !"grid_constant", !{{{positions}}}')
    listed = ", ".join(f"!{i}" for i in range(len(annotations)))
    nodes = "".join(f"!{i} = !{{{annotation}}}\n" for i, annotation in enumerate(annotations))
    return "\n\n".join([*parts, f"!nvvm.annotations = !{{{listed}}}\n{nodes}"])


def to_ptx(sources: Sequence[KernelSource], options: Options) -> str:
    """One PTX text. Each kernel is a module of its own to LLVM, so its text does not depend on the others."""
    arch = options.target.arch
    modules = {source.name: llvm_text([replace(source, name=ANONYMOUS)]) for source in sources}
    entries = _compile_with_cache(modules, arch) if options.cache else compile_modules(modules, arch)
    header = f".version {PTX_VERSION}\n.target {arch}\n.address_size 64\n"
    named = [re.sub(rf"{ANONYMOUS}(?=\(|_param_)", source.name, entries[source.name]) for source in sources]
    return "\n".join([header, ".extern .shared .align 1024 .b8 shared[];\n", *named])


def _compile_with_cache(modules: Mapping[str, str], arch: str) -> dict[str, str]:
    store = Store(cache_directory() / "kernels")
    recipes = {name: f"{fingerprint()}\n{arch}\n{text}" for name, text in modules.items()}
    known = {name: ptx for name, recipe in recipes.items() if (ptx := store.get(recipe))}
    made = compile_modules({name: text for name, text in modules.items() if name not in known}, arch)
    for name, ptx in made.items():
        store.put(recipes[name], ptx)
    return known | made
