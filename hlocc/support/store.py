"""Keeps compiled kernels and programs on disk, each under the hash of all that it was made from.

Nothing here can fail a compilation: an entry that is missing, damaged or out of reach is made again.
"""

import os
import tempfile
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

from hlocc.support.frozen import frozen

SIZE_LIMIT = 512 << 20
FOLDERS = 64


def cache_directory() -> Path:
    """The folder of all caches. It may not exist yet."""
    if chosen := os.environ.get("HLOCC_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "hlocc"


@frozen
class Store:
    directory: Path
    size_limit: int = SIZE_LIMIT
    folders: int = FOLDERS  # Each keeps to its share of the limit, so that a write looks at few other entries.

    def get(self, recipe: str) -> str | None:
        path = self._path(recipe)
        try:
            checksum, _, content = path.read_bytes().partition(b"\n")
        except OSError:
            return None
        if checksum != _checksum(path, content):
            return None
        with suppress(OSError):
            os.utime(path)
        return content.decode()

    def put(self, recipe: str, text: str) -> None:
        path, content = self._path(recipe), text.encode()
        if len(content) > self.size_limit // self.folders:  # It would only push out all the others.
            return
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
                draft.write(_checksum(path, content) + b"\n" + content)
            os.replace(draft.name, path)
        with suppress(OSError):
            self._evict(path.parent)

    def _path(self, recipe: str) -> Path:
        digest = sha256(recipe.encode(errors="surrogatepass"))
        return self.directory / f"{digest.digest()[0] % self.folders:02}" / digest.hexdigest()

    def _evict(self, folder: Path) -> None:
        """Remove the entries that have gone longest without use."""
        room = self.size_limit // self.folders
        with os.scandir(folder) as entries:
            for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime_ns, reverse=True):
                room -= entry.stat().st_size
                if room < 0:
                    Path(entry).unlink(missing_ok=True)


def _checksum(path: Path, content: bytes) -> bytes:
    return sha256(path.name.encode() + content).hexdigest().encode()
