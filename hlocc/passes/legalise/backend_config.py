"""Reading a custom call's `backend_config`, which nothing has verified."""

import json
import re
from typing import Any, TypeVar

from hlocc.ir.graph import Instruction
from hlocc.support.frozen import frozen

T = TypeVar("T")


class MalformedCall(Exception):
    """Why no version of XLA or JAX can have written this call."""


@frozen
class JsonConfig:
    """XLA's own form. A field that is absent has its default."""

    fields: dict[str, Any]

    @staticmethod
    def of(node: Instruction, section: str = "") -> "JsonConfig":
        """Older dumps quote the JSON, and have no sections."""
        fields = json.loads(node.extra("backend_config") or "{}")
        fields = json.loads(fields) if isinstance(fields, str) else fields
        if not isinstance(fields, dict):
            raise MalformedCall("its backend_config must be a JSON object")
        return JsonConfig(fields).section(section) if section in fields else JsonConfig(fields)

    def section(self, key: str) -> "JsonConfig":
        return JsonConfig(self._field(key, {}, "an object", dict))

    def flag(self, key: str) -> bool:
        return bool(self._field(key, False, "true or false", int))

    def number(self, key: str, default: float = 0) -> float:
        return float(self._field(key, default, "a number", int, float, str))

    def word(self, key: str, default: str) -> str:
        """The name of an enumerator, or its number."""
        return str(self._field(key, default, "a name", str, int))

    def words(self, key: str) -> list[str]:
        return [str(word) for word in self._field(key, list[object](), "a list", list)]

    def _field(self, key: str, default: T, needed: str, *kinds: type) -> T:
        value: T = self.fields.get(key, default)
        if not isinstance(value, kinds):
            raise MalformedCall(f"'{key}' in its backend_config must be {needed}, but is {json.dumps(value)}")
        return value


def _attribute(node: Instruction, key: str, pattern: str, needed: str) -> str:
    found = re.search(rf"\b{key}\s*=\s*({pattern})", node.extra("backend_config") or "")
    if not found:
        raise MalformedCall(f"its backend_config must give {needed} for '{key}'")
    return found[1]


def mlir_flag(node: Instruction, key: str) -> bool:
    """JAX's calls have an MLIR dictionary: `{lower = true, uplo = 76 : ui8}`."""
    return _attribute(node, key, "true|false", "true or false") == "true"


def mlir_number(node: Instruction, key: str) -> int:
    return int(_attribute(node, key, r"\d+", "a number"))


def mlir_letter(node: Instruction, key: str, choices: str) -> str:
    """One of LAPACK's one-letter options, which is written as its code."""
    codes = "|".join(rf"{ord(letter)}\b" for letter in choices)
    return chr(int(_attribute(node, key, codes, f"the code of one of the letters {choices}")))
