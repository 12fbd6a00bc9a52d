"""`hlocc.jit`: JAX traces and lowers a function, and hlocc compiles and runs it."""

import functools
import threading
import weakref
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any

import numpy as np

from hlocc import api, private_jax
from hlocc.diagnostics import InputError
from hlocc.private_jax import import_jax as import_jax


def jit(function: Callable[..., Any], *, device: str = "auto", **options: Any) -> Callable[..., Any]:
    """Like `jax.jit`: it compiles once for each structure, shapes and types of the arguments, and JAX's settings.

    The keywords are those of `hlocc.compile`.
    """
    jax = import_jax("hlocc.jit")
    if not callable(function):
        raise InputError(f"hlocc.jit needs a function, not an object of type {type(function).__name__}")
    jitted = jax.jit(function, keep_unused=True)
    loaded: dict[Hashable, _Loaded] = {}
    lock = threading.Lock()

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = jax.tree.flatten((args, kwargs))
        if any(isinstance(leaf, jax.core.Tracer) for leaf in leaves):
            raise InputError("JAX cannot trace through hlocc.jit; put it outermost: hlocc.jit(jax.grad(f))")
        try:
            key = structure, tuple(map(jax.typeof, leaves)), private_jax.trace_context()
        except TypeError as error:
            raise InputError(f"{error}; give what is no array through functools.partial") from None
        with lock:
            if key not in loaded:
                loaded[key] = _Loaded(jax, jitted.trace(*args, **kwargs), device, options)
        return loaded[key].run(leaves)

    return call


def _lowered(traced: Any) -> Any:
    try:
        return traced.lower(lowering_platforms=("cuda",))
    except (ValueError, NotImplementedError) as error:
        raise InputError(f"JAX cannot lower the function for a GPU (has it a callback or a print?): {error}") from error


class _Loaded:
    """One compilation, which stays on its device for as long as the function lives."""

    def __init__(self, jax: Any, traced: Any, device: str, options: dict[str, Any]) -> None:
        self._jax, lowered = jax, _lowered(traced)
        self._results, self._structure = traced.jaxpr.out_avals, jax.tree.structure(lowered.out_info)
        self._constants = [self._to_host(constant) for constant in private_jax.hoisted_constants(lowered)]
        program = api.compile(lowered.as_text(dialect="hlo", debug_info=True), **options)
        cleanup = ExitStack()
        weakref.finalize(self, cleanup.close)
        if device == "reference":
            self._run: Callable[..., list[Any]] = functools.partial(program.run, device=device)
        else:
            self._run = cleanup.enter_context(program.open(device))

    def run(self, leaves: list[Any]) -> Any:
        arrays = self._run([*self._constants, *map(self._to_host, leaves)])
        return self._structure.unflatten(map(self._to_jax, arrays, self._results))

    def _to_host(self, leaf: Any) -> Any:
        """In the type that JAX gives it: a Python float is an f32."""
        dtype = self._jax.typeof(leaf).dtype
        return np.asarray(self._jax.random.key_data(leaf)) if self._is_key(dtype) else np.asarray(leaf, dtype)

    def _to_jax(self, array: Any, result: Any) -> Any:
        if self._is_key(result.dtype):
            return self._jax.random.wrap_key_data(array, dtype=result.dtype)
        array = self._jax.numpy.asarray(array)
        return private_jax.weakly_typed(array) if result.weak_type else array

    def _is_key(self, dtype: Any) -> bool:
        return bool(self._jax.dtypes.issubdtype(dtype, self._jax.dtypes.prng_key))
