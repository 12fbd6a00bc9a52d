"""StableHLO and binary HLO protos to HLO text, by XLA's own converters in jaxlib."""

import re
from typing import Any

from hlocc import private_jax
from hlocc.diagnostics import InputError
from hlocc.syntax.source import read_source

BYTECODE_MAGIC = b"ML\xefR"
_CONTROL_CHARACTER = re.compile(r"[\0-\x08\x0e-\x1f]")
_NESTED_MESSAGE = re.compile(rb"\x0a([\x80-\xff]{0,4}[\x00-\x7f])(?=\x0a)")  # A tag, a length, and a tag again.


def to_hlo_text(data: bytes, name: str) -> str:
    private_jax.import_jax("hlocc import")
    if data.startswith(BYTECODE_MAGIC):
        module = _from_stablehlo(data, name)
    elif _CONTROL_CHARACTER.search(text := read_source(data, name)):
        module = _from_proto(data, name)
    elif re.search(r"^\s*(HloModule|ENTRY)\b", text, re.MULTILINE):
        raise InputError(f"{name} is HLO text already: give it to 'hlocc compile' or 'hlocc run'")
    else:
        module = _from_stablehlo(text.replace("\r\n", "\n").encode(errors="replace"), name)
    return private_jax.text_of(module)


def _from_stablehlo(data: bytes, name: str) -> Any:
    try:
        return private_jax.module_of_stablehlo(data)
    except RuntimeError as error:
        reason = re.sub(r"^[A-Z_]+: ", "", str(error)).strip()
        reason = re.sub(r"^-(?=:\d)", lambda _: name, reason, flags=re.MULTILINE)
        raise InputError(f"cannot convert {name} from StableHLO:\n{reason}") from None


def _from_proto(data: bytes, name: str) -> Any:
    """An HloModuleProto, or the HloProto of a dump, whose first field is one."""
    if field := _NESTED_MESSAGE.match(data):
        length = sum((byte & 0x7F) << 7 * place for place, byte in enumerate(field[1]))
        data = data[field.end() : field.end() + length]
    try:
        return private_jax.module_of_proto(data)
    except RuntimeError as error:
        raise InputError(f"{name} is binary, but neither StableHLO bytecode nor a whole HLO proto ({error})") from None
