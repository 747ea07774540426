"""A copy of the user's own files, taken once: the key is made from it, and the compiler sees nothing else."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from kernrt._jit.digests import digest_of_bytes

# Conditions are not evaluated, so this finds more than the compiler reads. It misses `#include MACRO`, which
# then fails to compile, and so cannot leave a stale library.
_INCLUDE = re.compile(rb'(?:#[ \t]*include(?:_next)?|__has_include\s*\()\s*(["<])([^">\n\0]+)[">]')


class UserHeaders:
    def __init__(self, source: bytes = b"", home: Path | None = None, folders: Sequence[Path] = ()) -> None:
        """Read what `source` includes from `home`, which is its own folder, and from `folders`."""
        self._home = home
        self._folders = tuple(folders)
        self._contents: dict[str, bytes] = {}
        numbers: dict[str, int] = {}
        identity: list[str] = []
        pending = [(source, home and str(home))]
        while pending:
            content, beside = pending.pop()
            for quote, name in _INCLUDE.findall(content):
                for place, folder in enumerate((beside if quote == b'"' else None, *self._folders)):
                    if folder is None or not os.path.isfile(path := os.path.join(folder, os.fsdecode(name))):
                        continue
                    plain = os.path.normpath(path)
                    if plain not in numbers:
                        numbers[plain] = len(numbers)
                        self._contents[plain] = Path(path).read_bytes()
                        identity.append(digest_of_bytes(self._contents[plain]))
                        pending.append((self._contents[plain], os.path.dirname(path)))
                    identity.append(f"{name!r} in {place} is {numbers[plain]}")
        # Holds no folder's name, so that the files can move.
        self.identity = tuple(identity)

    @property
    def searched(self) -> dict[str, Path]:
        """The folders of the include path, by their names in a build folder."""
        return {f"user-include{number}": folder for number, folder in enumerate(self._folders)}

    @property
    def links(self) -> dict[str, Path]:
        return ({"user-home": self._home} if self._home else {}) | self.searched

    def copy_into(self, build_folder: Path) -> None:
        """The copies keep their places relative to each other, for `#include "../name.h"`."""

        def copy_of(path: Path | str) -> Path:
            return build_folder / "user-files" / os.path.normpath(path).lstrip("/")

        for name, folder in self.links.items():
            copy_of(folder).mkdir(parents=True, exist_ok=True)
            (build_folder / name).symlink_to(copy_of(folder))
        for path, content in self._contents.items():
            copy_of(path).parent.mkdir(parents=True, exist_ok=True)
            copy_of(path).write_bytes(content)
