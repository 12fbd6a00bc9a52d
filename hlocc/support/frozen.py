"""`frozen`, the one way to declare a record: a frozen dataclass with slots that is quicker to define and to make.

`dataclass` compiles six methods for each frozen class, which took a third of hlocc's time to start. This compiles one.
"""

from collections.abc import Callable
from dataclasses import MISSING, FrozenInstanceError, dataclass, field, fields
from functools import partial
from operator import attrgetter
from typing import Any, NoReturn, TypeVar, dataclass_transform, overload

T = TypeVar("T")


@overload
def frozen(cls: type[T], /) -> type[T]: ...
@overload
def frozen(*, eq: bool = True, slots: bool = True) -> Callable[[type[T]], type[T]]: ...
@dataclass_transform(frozen_default=True, field_specifiers=(field,))
def frozen(cls: Any = None, /, *, eq: bool = True, slots: bool = True) -> Any:
    """Without `eq`, a record equals only itself. `cached_property` needs one without `slots`."""
    if cls is None:
        return partial(_define, eq=eq, slots=slots)
    return _define(cls, eq, slots)


def _define(cls: Any, eq: bool, slots: bool) -> Any:
    cls.__doc__ = cls.__doc__ or cls.__name__  # Else `dataclass` works one out.
    cls = dataclass(cls, init=False, repr=False, eq=False, slots=slots)
    values = attrgetter("__class__", *(each.name for each in fields(cls)))
    methods: dict[str, object] = {
        "__init__": _initialiser(cls, slots),
        "__setattr__": _refuse_change,
        "__delattr__": _refuse_change,
        "__reduce__": _recipe,
        "__repr__": _text,
    }
    if eq:
        methods["__eq__"] = lambda a, b: a is b or (a.__class__ is b.__class__ and values(a) == values(b))
        methods["__hash__"] = lambda a: hash(values(a))
    for name in methods.keys() - vars(cls).keys():
        setattr(cls, name, methods[name])
    return cls


def _initialiser(cls: Any, slots: bool) -> Any:
    """It writes each slot through its descriptor, which is twice as quick as `object.__setattr__`."""
    scope: dict[str, Any] = {"MISSING": MISSING}
    parameters, body = ["self"], []
    for each in fields(cls):
        name = value = parameter = each.name
        if each.default is not MISSING:
            scope[f"default_{name}"] = each.default
            parameter = f"{name}=default_{name}"
        elif each.default_factory is not MISSING:
            scope[f"make_{name}"] = each.default_factory
            parameter, value = f"{name}=MISSING", f"make_{name}() if {name} is MISSING else {name}"
        if each.kw_only and "*" not in parameters:
            parameters.append("*")
        if each.init:
            parameters.append(parameter)
        else:
            body.append(parameter)
        if slots:
            scope[f"set_{name}"] = getattr(cls, name).__set__
            body.append(f"set_{name}(self, {value})")
        else:
            body.append(f"self.__dict__[{name!r}] = {value}")
    exec(f"def __init__({', '.join(parameters)}): {'; '.join(body) or 'pass'}", scope)
    return scope["__init__"]


def _refuse_change(instance: Any, name: str, value: object = None) -> NoReturn:
    raise FrozenInstanceError(f"cannot change '{name}' of a {type(instance).__name__}")


def _recipe(instance: Any) -> tuple[object, tuple[()]]:
    """For pickling and copying, which would otherwise assign to the fields."""
    given = {each.name: getattr(instance, each.name) for each in fields(instance) if each.init}
    record: Callable[..., object] = type(instance)
    return partial(record, **given), ()


def _text(instance: Any) -> str:
    shown = (f"{each.name}={getattr(instance, each.name)!r}" for each in fields(instance) if each.repr)
    return f"{type(instance).__name__}({', '.join(shown)})"
