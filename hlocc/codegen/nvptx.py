"""Runs LLVM's NVPTX back end on one kernel. As a script it is a worker process, so it imports nothing of hlocc."""

import json
import re
import sys
from functools import cache
from pathlib import Path
from typing import Any

TRIPLE = "nvptx64-nvidia-cuda"
PTX_VERSION = "8.7"
# These passes rework addresses, which ptxas does again. They were most of LLVM's time on a convolution. An LLVM that
# does not know an option ignores it.
OPTIONS = ("-disable-lsr", "-opt-disable=slsr,nary-reassociate")


@cache
def fingerprint() -> str:
    """All that the PTX depends on, apart from the IR and the architecture. It does not load LLVM."""
    import llvmlite

    return f"{llvmlite.__version__}\n{Path(__file__).read_text(encoding='utf-8')}"


@cache
def _machine(arch: str) -> Any:
    import llvmlite.binding as llvm

    for option in OPTIONS:
        llvm.set_option("", option)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    features = f"+ptx{PTX_VERSION.replace('.', '')}"
    return llvm.Target.from_triple(TRIPLE).create_target_machine(arch, features, opt=1, codemodel="default")


def kernel_ptx(text: str, arch: str) -> str:
    """The `.entry` for a module of one kernel. Raises RuntimeError for invalid IR; worse faults end the process."""
    import llvmlite.binding as llvm

    machine = _machine(arch)
    with llvm.parse_assembly(text, llvm.create_context()) as module:
        module.data_layout = str(machine.target_data)
        module.verify()
        # The kernels come unrolled and vectorised, and the back end removes common subexpressions by itself.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_aggressive_dce_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=1)))
        ptx = machine.emit_assembly(module)
    entry = re.sub(r"//.*", "", ptx[ptx.index(".visible .entry") :])
    return "".join(f"{line}\n" for line in map(str.rstrip, entry.splitlines()) if line)


def serve() -> None:
    """Answer each line of input, a module and an architecture in JSON, with a line that holds its PTX."""
    for line in sys.stdin:
        print(json.dumps(kernel_ptx(*json.loads(line))), flush=True)


if __name__ == "__main__":
    serve()
