"""What the decoders of small texts have in common."""

import re

from hlocc.diagnostics import InputError

STRING = r'"(?>[^"\\]++|\\[\s\S])*+"'
INTEGER = r"-?[0-9]{1,19}"


class TextError(InputError):
    """A mistake at an offset into a piece of text. The parser knows where the piece is in its file."""

    def __init__(self, message: str, offset: int = 0, width: int = 1) -> None:
        super().__init__(message)
        self.offset, self.width = offset, width


def quoted(text: str) -> str:
    """A user's text for a message: its first line, cut short if it is long."""
    line = text.partition("\n")[0]
    return repr(line if len(line) <= 40 else line[:37] + "...")


class Scanner:
    """A cursor that skips white space."""

    _SPACE = re.compile(r"\s*")

    def __init__(self, text: str) -> None:
        self.text, self.offset = text, 0
        self.move_to(0)

    def move_to(self, offset: int) -> None:
        space = self._SPACE.match(self.text, offset)
        self.offset = space.end() if space else offset

    def accept(self, word: str) -> bool:
        found = self.text.startswith(word, self.offset)
        if found:
            self.move_to(self.offset + len(word))
        return found

    def expect(self, word: str) -> None:
        if not self.accept(word):
            raise self.unexpected(f"'{word}'")

    def take(self, pattern: re.Pattern[str], what: str) -> re.Match[str]:
        match = pattern.match(self.text, self.offset)
        if not match:
            raise self.unexpected(what)
        self.move_to(match.end())
        return match

    def finish(self) -> None:
        if self.offset < len(self.text):
            raise self.unexpected("nothing more")

    def unexpected(self, what: str) -> TextError:
        rest = self.text[self.offset : self.offset + 50]
        return TextError(f"expected {what}" + (f", but found {quoted(rest)}" if rest else ""), self.offset)
