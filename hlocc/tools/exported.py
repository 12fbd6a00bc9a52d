"""Files of `jax.export`, and any StableHLO with symbolic sizes: an entry of fixed sizes is put in front of theirs."""

import re
from collections.abc import Callable, Sequence
from typing import Any

from hlocc.bridge import import_jax
from hlocc.diagnostics import InputError
from hlocc.support.frozen import frozen

Dims = tuple[int, ...]
SizesOf = Callable[[Sequence[str]], Sequence[Dims] | None]  # The dimensions of the arrays for these parameters, if any.

_INNER_ENTRY = "_wrapped_jax_export_main"  # Where JAX has wrapped an entry, only this one names its parameters.


@frozen
class _Parameter:
    name: str
    type: Any  # An MLIR tensor type.
    sizes: tuple[int | str, ...]  # A string is symbolic.
    position: int | None  # Among those of the old entry. None if the function does not use it.


def from_export(data: bytes, name: str, sizes_of: SizesOf) -> bytes:
    """StableHLO bytecode of fixed sizes. It takes every argument of the exported function, used or not."""
    export, mlir = (
        import_jax(f"{name}, a file of jax.export,", f"jax.{part}") for part in ("export", "interpreters.mlir")
    )
    try:
        exported = export.deserialize(bytearray(data))
        text = exported.mlir_module()
    except ImportError as error:
        raise InputError(f"JAX needs one more package to read {name} ({error}): pip install flatbuffers") from None
    except Exception as error:  # A damaged file can raise anything.
        raise InputError(f"JAX cannot read {name} as a file of jax.export: {error}") from None
    if exported.ordered_effects:
        raise InputError(f"the function in {name} has ordered effects, such as a print; export it without them")
    platforms, kept = exported.platforms, list(exported.module_kept_var_idx)
    platform = None if len(platforms) == 1 else platforms.index("cuda") if "cuda" in platforms else 0
    with mlir.make_ir_context(), mlir.ir.Location.unknown():
        module = mlir.ir.Module.parse(text)
        names, first = _names(mlir.ir, module, len(kept)), int(platform is not None)
        parameters = []
        for number, value in enumerate(exported.in_avals):
            position = first + kept.index(number) if number in kept else None
            label = f"unused_{number}" if position is None else names[position - first]
            declared = (
                mlir.aval_to_ir_type(value) if position is None else _entry(mlir.ir, module).type.inputs[position]
            )
            sizes = [size if isinstance(size, int) else str(size) for size in value.shape]
            sizes += declared.shape[len(sizes) :]  # The words of a random key.
            parameters.append(_Parameter(label, declared, tuple(sizes), position))
        return _with_fixed_sizes(mlir, module, parameters, _sizes(parameters, name, sizes_of), platform, name)


def has_symbolic_sizes(text: str) -> bool:
    return re.search(r"@main\([^\n]*?tensor<[\dx]*\?", text) is not None


def from_symbolic(text: str, name: str, sizes_of: SizesOf) -> bytes:
    """As `from_export`, for StableHLO text."""
    mlir = import_jax(f"{name}, which is StableHLO,", "jax.interpreters.mlir")
    with mlir.make_ir_context(), mlir.ir.Location.unknown():
        try:
            module = mlir.ir.Module.parse(text)
        except mlir.ir.MLIRError as error:
            raise InputError(f"cannot convert {name} from StableHLO:\n{error}") from None
        types = _entry(mlir.ir, module).type.inputs
        if not all(isinstance(declared, mlir.ir.RankedTensorType) for declared in types):
            raise InputError(f"{name} has symbolic sizes, so all the parameters of its entry must be tensors")
        parameters = [
            _Parameter(label, declared, tuple("?" if size < 0 else size for size in declared.shape), position)
            for position, (label, declared) in enumerate(zip(_names(mlir.ir, module, len(types)), types))
        ]
        return _with_fixed_sizes(mlir, module, parameters, _sizes(parameters, name, sizes_of), None, name)


def _entry(ir: Any, module: Any) -> Any:
    return ir.SymbolTable(module.operation)["main"]


def _names(ir: Any, module: Any, count: int) -> list[str]:
    """Of the last parameters. Those before them are for JAX's own use."""
    functions = ir.SymbolTable(module.operation)
    arguments = list(functions[_INNER_ENTRY if _INNER_ENTRY in functions else "main"].arguments)
    found = (
        re.match(r'loc\("([^"]+)"[()]', str(argument.location)) for argument in arguments[len(arguments) - count :]
    )
    return [label[1] if label else f"Arg_{number}" for number, label in enumerate(found)]


def _sizes(parameters: Sequence[_Parameter], name: str, sizes_of: SizesOf) -> list[Dims]:
    def described(parameter: _Parameter) -> str:
        return f"'{parameter.name}' [{','.join(map(str, parameter.sizes))}]"

    symbolic = [parameter for parameter in parameters if str in map(type, parameter.sizes)]
    if not symbolic:
        return [tuple(map(int, parameter.sizes)) for parameter in parameters]
    if (given := sizes_of([parameter.name for parameter in parameters])) is None:
        raise InputError(
            f"{name} has symbolic sizes, as in {described(symbolic[0])}, and they are taken from the arrays of -i; "
            "for a command without -i, first use 'hlocc compile FILE -i ARRAYS --passes \"\" --emit hlo'"
        )
    for parameter, dims in zip(parameters, given):
        fixed = [(size, actual) for size, actual in zip(parameter.sizes, dims) if isinstance(size, int)]
        if len(dims) != len(parameter.sizes) or any(size != actual for size, actual in fixed):
            raise InputError(f"the array for {described(parameter)} is [{','.join(map(str, dims))}]")
    return list(given)


def _with_fixed_sizes(
    mlir: Any, module: Any, parameters: Sequence[_Parameter], sizes: Sequence[Dims], platform: int | None, name: str
) -> bytes:
    from jax.extend.mlir import refine_polymorphic_shapes
    from jax.extend.mlir.dialects import func, stablehlo

    ir, old = mlir.ir, _entry(mlir.ir, module)
    old.attributes["sym_name"] = ir.StringAttr.get("exported_main")
    old.attributes["sym_visibility"] = ir.StringAttr.get("private")
    types = [ir.RankedTensorType.get(dims, parameter.type.element_type) for parameter, dims in zip(parameters, sizes)]
    with ir.InsertionPoint.at_block_begin(module.body):
        entry = func.FuncOp("main", ir.FunctionType.get(types, old.type.results))
    if "arg_attrs" in old.attributes:  # They say what is donated.
        attributes, none = list(old.attributes["arg_attrs"]), ir.DictAttr.get({})
        entry.arg_attrs = [none if p.position is None else attributes[p.position] for p in parameters]
    block = entry.body.blocks.append(*types, arg_locs=[ir.Location.name(parameter.name) for parameter in parameters])
    with ir.InsertionPoint(block):
        operands = []
        if platform is not None:
            index = old.type.inputs[0]
            operands.append(
                stablehlo.constant(
                    ir.DenseElementsAttr.get_splat(index, ir.IntegerAttr.get(index.element_type, platform))
                )
            )
        for parameter, argument in zip(parameters, block.arguments):
            if parameter.position is not None:
                operands.append(stablehlo.convert(parameter.type, argument))
        func.ReturnOp(func.CallOp(old, operands).results)
    try:
        return bytes(refine_polymorphic_shapes(mlir.module_to_bytecode(module), enable_shardy=True))
    except RuntimeError as error:
        reason = re.sub(r"^[A-Z_]+: ", "", str(error)).strip()
        raise InputError(f"{name} cannot take arrays of these sizes: {reason}") from None
