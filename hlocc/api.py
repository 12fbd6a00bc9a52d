"""The Python API. Every failure leaves it as a `hlocc.Error`."""

import inspect
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import partial, wraps
from pathlib import Path
from typing import Any, NoReturn, ParamSpec, TypeVar

import numpy as np

from hlocc.compiler import Compilation, check_pass_names
from hlocc.devices import DEVICE_NAMES, default_arch, default_memory_limit, open_device, tuned_choices
from hlocc.diagnostics import DeviceError, Error, InputError, InternalError, Source, suggestion
from hlocc.ir import graph
from hlocc.ir.attrs import Array
from hlocc.ir.printer import format_module
from hlocc.options import Options
from hlocc.program.executable import Executable
from hlocc.program.file import format_program, parse_program
from hlocc.program.signature import ArraySpec, check_count, checked_arrays
from hlocc.runtime.collectives.job import join_job
from hlocc.runtime.collectives.peers import check_rank_count, needs_job
from hlocc.runtime.device import is_on_gpu
from hlocc.runtime.executor import Executor, check_runnable
from hlocc.runtime.gpu import as_gpu
from hlocc.runtime.host import Handler, Host, Outfeed
from hlocc.support.frozen import frozen
from hlocc.target import find_target

P = ParamSpec("P")
T = TypeVar("T")
Runner = Callable[..., list[Any]]


def _as_errors(function: Callable[P, T]) -> Callable[P, T]:
    @wraps(function)
    def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except (Error, Warning):
            raise
        except MemoryError as error:
            raise DeviceError("the host ran out of memory") from error
        except Exception as error:
            try:
                inspect.signature(function).bind(*args, **kwargs)
            except TypeError as misfit:
                raise InputError(f"{function.__name__}(): {misfit}") from None
            raise InternalError(f"a fault of hlocc: {type(error).__name__}: {error}") from error

    return guarded


class Module:
    """What `parse` returns. It keeps the graph to itself, so that the graph is free to change between releases."""

    def __init__(self, parsed: graph.Module) -> None:
        self._graph = parsed

    @_as_errors
    def __str__(self) -> str:
        return format_module(self._graph)


@frozen
class Parameter:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


@_as_errors
def parse(text: str, verify: bool = True) -> Module:
    """The module in an HLO text. `str(module)` is HLO that XLA parses."""
    from hlocc.syntax.parser import parse_module

    module = parse_module(_text(text, "HLO"))
    return Module(_verified(module) if verify else module)


@_as_errors
def compile(
    source: str | Module,
    *,
    arch: str | None = None,
    passes: str | Sequence[str] | None = None,
    disable_passes: str | Sequence[str] = (),
    tf32: bool = True,
    libraries: bool = True,
    cublas: bool = False,
    fast_math: bool = False,
    deterministic: bool = False,
    cache: bool = True,
    tuning: str | Path | None = None,
    memory_limit: int | None = None,
) -> "Program":
    """Checks the module and the options now. Code is generated when it is first needed."""
    if not isinstance(tuning, str | Path | None):
        raise InputError("tuning must be the path of a tuning record")
    if memory_limit is not None and (type(memory_limit) is not int or memory_limit < 1):
        raise InputError("memory_limit must be a positive int, in bytes")
    if cublas and not libraries:
        raise InputError("cublas=True and libraries=False exclude each other")
    target = find_target(default_arch() if arch is None else str(arch))
    options = Options(
        target=target,
        passes=None if passes is None else _pass_names(passes),
        disabled_passes=_pass_names(disable_passes),
        tf32=tf32,
        libraries=libraries,
        cublas=cublas,
        fast_math=fast_math,
        deterministic=deterministic,
        memory_limit=memory_limit or default_memory_limit(target.arch),
        cache=cache,
        tuned=() if tuning is None else tuned_choices(tuning, target.arch),
    )
    check_pass_names(options)
    origin = _verified(source._graph) if isinstance(source, Module) else Source("<input>", _text(source, "HLO"))
    return Program(Compilation(origin, options))


@_as_errors
def load(text: str) -> "Program":
    """The program that `str(program)` or `hlocc compile` wrote."""
    return Program(parse_program(_text(text, "a program")))


class _Opening(AbstractContextManager[Runner]):
    """What `contextmanager` makes is also a decorator, so calling it by mistake would silently run nothing."""

    def __init__(self, manager: AbstractContextManager[Runner]) -> None:
        self._manager = manager

    def __enter__(self) -> Runner:
        return self._manager.__enter__()

    def __exit__(self, *exception: Any) -> bool | None:
        return self._manager.__exit__(*exception)

    def __call__(self, *arguments: object, **keywords: object) -> NoReturn:
        raise InputError("open() needs a with statement: `with program.open(device) as run: run(arrays)`")


class Program:
    """What `compile` and `load` return. `str(program)` is the program file."""

    def __init__(self, origin: Compilation | Executable) -> None:
        self._origin, self._parameters = origin, parameters_of(origin)

    @property
    def parameters(self) -> list[Parameter]:
        """One for each array that `run` takes."""
        return [Parameter(spec.name, spec.dims, spec.dtype.numpy) for spec in self._parameters]

    @_as_errors
    def run(
        self,
        arrays: Sequence[Any] = (),
        device: str = "auto",
        sanitize: bool = False,
        *,
        seed: int = 0,
        infeed: Iterable[Any] | None = None,
        outfeed: Outfeed | None = None,
        custom_calls: Mapping[str, Handler] | None = None,
        device_results: bool = False,
    ) -> list[Any]:
        """The results, as a flat list, on the device `auto`, `cuda`, `sim` or `reference`."""
        _check_device(device, (*DEVICE_NAMES, "reference"))
        host = Host.of(seed, infeed, outfeed, custom_calls)
        check_count(arrays, self._parameters, "input")
        if device == "reference" or not any(map(is_on_gpu, arrays)):
            arrays = checked_arrays(arrays, self._parameters)
        if device == "reference":
            if sanitize or device_results:
                raise InputError("sanitize needs the simulator and device_results needs a GPU, not 'reference'")
            return self._evaluate(list(arrays), host)
        check_runnable(self._executable, host)
        with self._runner(device, sanitize, device_results) as runner:
            return runner(arrays, host)

    @_as_errors
    def open(
        self, device: str = "auto", sanitize: bool = False, *, device_results: bool = False
    ) -> AbstractContextManager[Runner]:
        """In a `with` statement, keeps the program on a device, and gives a function that runs it there.

        The function takes the arrays and keywords of `run`. None in place of an array keeps what the device holds.
        """
        return _Opening(self._opened(device, sanitize, device_results))

    @_as_errors
    def __str__(self) -> str:
        if isinstance(self._origin, Executable):
            return format_program(self._origin)
        text = self._origin.emit("program")
        for message in self._origin.warnings:
            warnings.warn(message, stacklevel=3)
        return text

    @property
    def _executable(self) -> Executable:
        return self._origin.executable if isinstance(self._origin, Compilation) else self._origin

    @contextmanager
    def _opened(self, device: str, sanitize: bool, device_results: bool) -> Iterator[Runner]:
        turn, is_running = threading.RLock(), False  # The arrays that the device holds serve one run at a time.

        @_as_errors
        def run(
            arrays: Sequence[Any] = (),
            *,
            seed: int = 0,
            infeed: Iterable[Any] | None = None,
            outfeed: Outfeed | None = None,
            custom_calls: Mapping[str, Handler] | None = None,
        ) -> list[Any]:
            nonlocal is_running
            with turn:
                if is_running:
                    raise InputError("a callback cannot run the open program that called it")
                try:
                    is_running = True
                    return runner(arrays, Host.of(seed, infeed, outfeed, custom_calls))
                finally:
                    is_running = False

        _check_device(device, DEVICE_NAMES)
        with ExitStack() as cleanup:
            runner = cleanup.enter_context(self._runner(device, sanitize, device_results))
            try:
                yield run
            finally:
                with turn:  # Another thread may be in the middle of a run.
                    cleanup.close()

    @contextmanager
    def _runner(
        self, device: str, sanitize: bool, device_results: bool
    ) -> Iterator[Callable[[Sequence[Any], Host], list[Any]]]:
        with self._executor(device, sanitize) as executor:
            if gpu := as_gpu(executor.device):
                from hlocc.runtime.cuda.exchange import Exchange

                with closing(Exchange(executor, gpu, device_results)) as exchange:
                    yield exchange.run
            elif device_results:
                raise InputError("device_results=True needs a GPU: the device 'cuda'")
            else:
                yield executor.run

    @_as_errors
    def _executor(self, device: str, sanitize: bool) -> Executor:
        check_rank_count(self._executable)
        job = join_job() if needs_job(self._executable) else None
        return Executor(self._executable, open_device(device, sanitize=sanitize, job=job))

    def _evaluate(self, arrays: list[Array], host: Host) -> list[Array]:
        from hlocc.reference.evaluator import evaluate

        if not isinstance(self._origin, Compilation):
            raise InputError("the device 'reference' evaluates HLO text, and this is a compiled program")
        return evaluate(
            self._origin.module,
            arrays,
            seed=host.seed,
            infeed=host.fed(),
            outfeed=host.give,
            custom_calls={target: partial(host.handle, target) for target in host.custom_calls},
        )


def parameters_of(origin: Compilation | Executable) -> list[ArraySpec]:
    return origin.parameters if isinstance(origin, Compilation) else [p.spec for p in origin.parameters]


def _check_device(device: object, known: Sequence[str]) -> None:
    if device not in known:
        raise InputError(
            f"the device must be one of {', '.join(known)}, not {device!r}{suggestion(str(device), known)}"
        )


def _text(text: object, needed: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"the text of {needed} is needed, not an object of type {type(text).__name__}")
    return text


def _verified(module: graph.Module) -> graph.Module:
    from hlocc.ir.verifier import verify

    verify(module)
    return module


def _pass_names(names: str | Sequence[str]) -> tuple[str, ...]:
    if not isinstance(names, Iterable):
        raise InputError(f"passes are given as a list of names, not as {names!r}")
    return tuple(names.replace(",", " ").split() if isinstance(names, str) else map(str, names))
