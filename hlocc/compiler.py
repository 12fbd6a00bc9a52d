"""The whole pipeline, as stages that run when first asked for.

Each stage imports its own code, so that a command pays only for the stages that it reaches.
"""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from hlocc.diagnostics import Source
from hlocc.ir.graph import Module
from hlocc.ir.printer import format_module
from hlocc.options import Options
from hlocc.passes.manager import Observer, Pass, PassRun, run_passes
from hlocc.program.cache import Outcome, recall, remember
from hlocc.program.executable import Executable
from hlocc.program.file import format_program
from hlocc.program.signature import ArraySpec, parameter_specs
from hlocc.support.collector import collector_paused
from hlocc.support.frozen import frozen
from hlocc.support.memo import forget_answers

if TYPE_CHECKING:
    from hlocc.codegen.kernels import Kernels
    from hlocc.lowering.buffers import Buffers
    from hlocc.lowering.schedule import Schedule


def verified_module(source: Source) -> Module:
    from hlocc.ir.verifier import verify
    from hlocc.syntax.parser import parse_module

    with collector_paused():
        module = parse_module(source.text, source.name)
        verify(module)
    return module


def check_pass_names(options: Options) -> None:
    if options.passes or options.disabled_passes:
        from hlocc.passes.pipeline import optimising

        optimising(options)


@frozen(eq=False, slots=False)
class Compilation:
    source: Module | Source  # A verified module, or HLO text. What a text compiles to is kept on disk.
    options: Options
    observe: Observer | None = None  # Sees each run of a pass.
    progress: Callable[[str], None] = lambda activity: None  # Told of each activity as it starts.
    verify_each: bool = False

    @cached_property
    def module(self) -> Module:
        return self.source if isinstance(self.source, Module) else verified_module(self.source)

    @cached_property
    def parameters(self) -> list[ArraySpec]:
        """Asking for them refuses a text that is not valid."""
        if self._recalled:
            return [parameter.spec for parameter in self._recalled.executable.parameters]
        return parameter_specs(self.module)

    @cached_property
    def optimised(self) -> Module:
        """The module after all passes: every launch is an instruction."""
        from hlocc.passes.pipeline import pipeline

        return self._run_passes(pipeline(self.options))

    @cached_property
    @collector_paused()
    def schedule(self) -> "Schedule":
        from hlocc.lowering.rematerialising import fitted
        from hlocc.lowering.schedule import schedule

        module = self.optimised
        self.progress("scheduling")
        return fitted(schedule(module, self.options), self.options)

    @cached_property
    @collector_paused()
    def buffers(self) -> "Buffers":
        from hlocc.lowering.buffers import assign_buffers

        schedule = self.schedule
        self.progress("assigning buffers")
        return assign_buffers(schedule)

    @cached_property
    @collector_paused()
    def kernels(self) -> "Kernels":
        from hlocc.codegen.kernels import generate
        from hlocc.lowering.launches import kernel_weights

        fusions = kernel_weights(self.schedule, self.buffers)
        self.progress("generating kernels")
        return generate(fusions, self.options)

    @cached_property
    @collector_paused()
    def plan(self) -> Executable:
        """The executable, but for its PTX."""
        from hlocc.lowering.emit import emit_executable

        return emit_executable(self.module, self.schedule, self.buffers, self.kernels.launches, self.options)

    @property
    def executable(self) -> Executable:
        return self._outcome.executable

    @cached_property
    @collector_paused()
    def stats(self) -> dict[str, Any]:
        from hlocc.lowering.launches import launch_totals

        totals = launch_totals(self.schedule, self.options)
        sizes = {"distinct_kernels": self.kernels.distinct, "temp_bytes": self.buffers.temp_bytes}
        return {"arch": self.options.target.arch} | sizes | totals

    @property
    def warnings(self) -> list[str]:
        """Why the program will not run as it is. Empty until the passes have run, or their result is recalled."""
        from hlocc.lowering.obstacles import over_the_limit, warnings

        if "optimised" in vars(self):
            needed = self.buffers.total_bytes if "schedule" in vars(self) and self.options.memory_limit else 0
            return warnings(self.optimised) + over_the_limit(needed, self.options.memory_limit)
        return self._outcome.warnings if "_outcome" in vars(self) else []

    def hlo(self) -> Module:
        """The scheduled module or, if the user chose the passes, the module after just those."""
        if self.options.passes is not None:
            from hlocc.passes.pipeline import optimising

            return self._run_passes(optimising(self.options))
        return self.schedule.module

    def emit(self, kind: str) -> str:
        """The text of `--emit program`, `hlo`, `schedule`, `llvm`, `thunks`, `buffers` or `stats`."""
        from hlocc.program.listing import format_thunks

        texts: dict[str, Callable[[], str]] = {
            "program": lambda: self._outcome.text,
            "hlo": lambda: format_module(self.hlo()),
            "schedule": lambda: self.kernels.schedules(),
            "llvm": lambda: self.kernels.llvm(),
            "thunks": lambda: format_thunks(self.plan),
            "buffers": lambda: self._buffer_listing(),
            "stats": lambda: json.dumps(self.stats, indent=2) + "\n",
        }
        return texts[kind]()

    def _buffer_listing(self) -> str:
        from hlocc.lowering.listing import format_buffers

        return format_buffers(self.schedule, self.buffers)

    @cached_property
    @collector_paused()
    def _outcome(self) -> Outcome:
        if self._recalled:
            return self._recalled
        plan = self.plan
        forget_answers()
        self.progress("compiling to PTX")
        executable = replace(plan, ptx=self.kernels.ptx())
        outcome = Outcome(executable, format_program(executable), self.warnings)
        if isinstance(self.source, Source) and self.options.cache:
            remember(self.source, self.options, outcome)
        return outcome

    @cached_property
    def _recalled(self) -> Outcome | None:
        return recall(self.source, self.options) if isinstance(self.source, Source) and self.options.cache else None

    @collector_paused()
    def _run_passes(self, passes: Iterable[Pass]) -> Module:
        def observe(step: PassRun) -> None:
            self.progress(f"optimising ({step.pass_.name})")
            if self.observe:
                self.observe(step)

        module = self.module
        self.progress("optimising")
        return run_passes(module, passes, self.options, verify_each=self.verify_each, observe=observe)
