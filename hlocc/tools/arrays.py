"""Arrays in .npy, .npz and .safetensors files, and which parameter each of them is for."""

import io
import re
import warnings
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError

import numpy as np
import safetensors

from hlocc.diagnostics import InputError, suggestion
from hlocc.ir.attrs import Array
from hlocc.ir.dtypes import DTYPES, DType
from hlocc.program.signature import ArraySpec, check_count, checked_arrays
from hlocc.support.closures import closed_over
from hlocc.support.frozen import frozen
from hlocc.support.machine import host_memory
from hlocc.support.void import numpy_lacks
from hlocc.tools.files import atomic_output, display_name, read_bytes

NUMPY_MAGIC = (b"\x93NUMPY", b"PK")
GZIP_MAGIC = b"\x1f\x8b"
NAMES_SHOWN = 6
# Elsewhere safetensors spells a type as HLO does, in capitals and with I for a signed integer.
SAFETENSORS_TYPES = {
    "BOOL": DType.PRED,
    "F8_E4M3": DType.F8E4M3FN,
    "F8_E4M3FNUZ": DType.F8E4M3FNUZ,
    "F8_E5M2": DType.F8E5M2,
    "F8_E5M2FNUZ": DType.F8E5M2FNUZ,
    "F8_E8M0": DType.F8E8M0FNU,
}


@frozen
class Given:
    """An array from a file. One without a name counts by its position."""

    array: Array
    name: str | None = None


def read_arrays(path: str | Path) -> list[Given]:
    """`arr_0`, `arr_1`, ... have no name and come first, in that order; the others keep the order of the file."""
    data = read_bytes(path, host_memory())
    try:
        named = _read_numpy(data) if data.startswith(NUMPY_MAGIC) else _read_safetensors(data)
    except safetensors.SafetensorError as error:
        cause = "it is gzipped: unpack it" if data.startswith(GZIP_MAGIC) else error
        raise InputError(f"{display_name(path)} is not a whole .npy, .npz or .safetensors file ({cause})") from None
    except (ValueError, MemoryError, EOFError, OSError, TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot read the arrays in {display_name(path)}: {error}") from None
    for name, array in named.items():
        if not isinstance(array, np.ndarray):
            raise InputError(f"{display_name(path)} is not an .npz file: its member '{name}' is not an array")

    numbered = [f"arr_{i}" for i in range(sum(bool(re.fullmatch(r"arr_\d+", name)) for name in named))]
    if missing := [name for name in numbered if name not in named]:
        raise InputError(f"{display_name(path)} numbers its arrays, but has no {missing[0]}")
    by_position = [Given(named.pop(name)) for name in numbered]
    return by_position + [Given(array, name) for name, array in named.items()]


def read_in_order(path: str | Path) -> list[Array]:
    return [given.array for given in read_arrays(path)]


def read_inputs(path: str, name: str | None) -> list[Given]:
    """The file's arrays or, for the parameter of that name, its one array."""
    if name is None:
        return read_arrays(path)
    arrays = read_in_order(path)
    if len(arrays) != 1:
        raise InputError(f"'{name}' takes one array, but {path} holds {len(arrays)}")
    return [Given(arrays[0], name)]


def check_holds(path: str | Path, count: int) -> None:
    if str(path).endswith(".npy") and count != 1:
        raise InputError(f"cannot write {path}: an .npy file holds one array, not {count}; name an .npz file")


def write_arrays(path: str | Path, arrays: Sequence[Array]) -> None:
    """An .npz file of `arr_0`, `arr_1`, ...; or, for a name that ends in .npy, the one array."""
    with arrays_written(path, arrays):
        pass


@contextmanager
def arrays_written(path: str | Path, arrays: Sequence[Array]) -> Iterator[None]:
    """Writes the file at once, but gives it its name only if the block ends well."""
    check_holds(path, len(arrays))
    # NumPy would write some types of ml_dtypes under a name that it cannot read back.
    portable = [a.view(f"V{a.itemsize}") if numpy_lacks(a.dtype) else a for a in arrays]
    with atomic_output(path) as file:
        if str(path).endswith(".npy"):
            np.save(file, portable[0])
        else:
            np.savez(file, *portable)
        file.flush()
        yield


def bind(given: Sequence[Given], specs: Sequence[ArraySpec]) -> list[Array]:
    """The array for each parameter, held to its type and shape."""
    return checked_arrays(assigned(given, [spec.name for spec in specs], specs), specs)


def assigned(given: Sequence[Given], parameters: Sequence[str], specs: Sequence[ArraySpec] = ()) -> list[Array]:
    """Named arrays take their places first, and the others fill the gaps in order. `specs` serve only messages."""
    bound, unused = _by_name(given, parameters)
    gaps = [position for position in range(len(parameters)) if position not in bound]
    by_position = [item.array for item in given if item.name is None]
    if len(by_position) < len(gaps) and gaps[0] == 0 and (cause := closed_over(parameters)):
        raise InputError(
            f"there are arrays for {len(bound) + len(by_position)} of {len(parameters)} parameters: {cause}"
        )
    if unused and len(by_position) < len(gaps):
        unbound = [parameters[position] for position in gaps[len(by_position) :]]
        hint = suggestion(unused[0], unbound)
        raise InputError(f"there is no array for {_listed(unbound)}, and no parameter named {_listed(unused)}{hint}")
    if unused:
        warnings.warn(f"not used, since no parameter has that name: {_listed(unused)}", stacklevel=1)
    if specs:
        check_count(by_position, [specs[position] for position in gaps], "input")
    elif len(by_position) != len(gaps):
        raise InputError(f"wrong number of inputs: {len(by_position)} given, {len(gaps)} needed")
    bound.update(zip(gaps, by_position))
    return [bound[position] for position in range(len(parameters))]


def _by_name(given: Sequence[Given], parameters: Sequence[str]) -> tuple[dict[int, Array], list[str]]:
    """The array at each position that a name claims, and the names that claim none. The closest spelling decides."""
    stems = [re.sub(r"\.\d+$", "", name) for name in parameters]  # XLA makes a name unique with a number, as in `x.1`.
    exactly = [_positions(parameters), _positions(stems)]
    plainly = [_positions(map(_plain, stems)), _positions(map(_plain, parameters))]
    bound: dict[int, Array] = {}
    unused = []
    for item in given:
        if item.name is None:
            continue
        matches = [places.get(item.name) for places in exactly] + [places.get(_plain(item.name)) for places in plainly]
        match next(filter(None, matches), []):
            case []:
                unused.append(item.name)
            case [position] if position not in bound:
                bound[position] = item.array
            case [position]:
                raise InputError(f"the parameter '{parameters[position]}' is given twice")
            case several:
                raise InputError(f"'{item.name}' could be any of {_listed(parameters[i] for i in several)}")
    return bound, unused


def _positions(names: Iterable[str]) -> dict[str, list[int]]:
    positions: dict[str, list[int]] = {}
    for position, name in enumerate(names):
        positions.setdefault(name, []).append(position)
    return positions


def _plain(name: str) -> str:
    """JAX turns punctuation into underscores, so `params['w']`, `params.w` and `params__w__` are one name."""
    return re.sub(r"[\W_]+", "_", name).strip("_")


def _listed(names: Iterable[str]) -> str:
    quoted = [f"'{name}'" for name in names]
    rest = f" and {len(quoted) - NAMES_SHOWN} more" if len(quoted) > NAMES_SHOWN else ""
    return ", ".join(quoted[:NAMES_SHOWN]) + rest


def _read_numpy(data: bytes) -> dict[str, Array]:
    loaded = np.load(io.BytesIO(data))
    if isinstance(loaded, np.ndarray):
        return {"arr_0": loaded}
    if (size := sum(member.file_size for member in loaded.zip.infolist())) > host_memory():
        raise ValueError(f"they unpack to {size:,} bytes, more than this machine's memory")
    return dict(loaded)


def _read_safetensors(data: bytes) -> dict[str, Array]:
    arrays = {}
    for name, tensor in sorted(safetensors.deserialize(data)):
        dtype = SAFETENSORS_TYPES.get(tensor["dtype"]) or DTYPES.get(tensor["dtype"].lower().replace("i", "s"))
        if dtype is None:
            raise ValueError(f"'{name}' has the type {tensor['dtype']}, which hlocc does not read")
        arrays[name] = np.frombuffer(tensor["data"], dtype.numpy).reshape(tensor["shape"])
    return arrays
