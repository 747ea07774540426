"""The recipe for a user's source."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from kernrt._jit.archs import target_archs
from kernrt._jit.headers import UserHeaders
from kernrt._jit.recipe import Recipe

_EXPORT = re.compile(r"\bKERNRT_EXPORT_OP\s*\(\s*([A-Za-z_][A-Za-z0-9_]{0,99})")
_CUDA_FLAG = re.compile(r"--|-X|-G$|-lineinfo$")
_CPP_SUFFIXES = (".cc", ".cpp", ".cxx")


def recipe_for(
    source: str | os.PathLike[str], flags: Iterable[str], include_dirs: Iterable[str | os.PathLike[str]]
) -> Recipe:
    flags, folders = _checked_flags(flags), _checked_folders(include_dirs)
    if isinstance(source, os.PathLike):
        path = Path(source).resolve()
        content, home, shown = path.read_bytes(), path.parent, str(path)
        archs = () if path.suffix in _CPP_SUFFIXES else target_archs()
    elif isinstance(source, str):
        if not re.search(r"[#;\n]", source):
            raise ValueError(f"jit: source is {source!r}, expected source text, or a file as a pathlib.Path")
        content, home, shown, archs = source.encode(), None, "<source>", target_archs()
    else:
        raise TypeError(f"jit: source has type {type(source).__name__}, expected a Path or the source text")

    text = content.decode(errors="surrogateescape")
    unit = "kernrt-op.cu" if archs else "kernrt-op.cc"
    # A file is compiled among its headers, through a unit whose real path is plain.
    copy = "user-home/kernrt-source" if home else unit
    files = {unit: f'#include "{copy}"\n'} | {copy: text}
    exported = _EXPORT.search(text)
    return Recipe(
        name=exported[1] if exported else "op",
        identity=(text,),
        files=lambda: files,
        units=(unit,),
        archs=archs,
        flags=tuple(flag for flag in flags if not _CUDA_FLAG.match(flag)),
        cuda_flags=tuple(flag for flag in flags if _CUDA_FLAG.match(flag)),
        headers=UserHeaders(content, home, folders),
        shown_as={copy: shown},
    )


def _checked_flags(flags: Iterable[str]) -> list[str]:
    listed = list(flags)
    if isinstance(flags, str) or not all(isinstance(flag, str) for flag in listed):
        raise TypeError(f"jit: flags is {flags!r}, expected a list of strings")
    return listed


def _checked_folders(include_dirs: Iterable[str | os.PathLike[str]]) -> list[Path]:
    if isinstance(include_dirs, (str, os.PathLike)):
        raise TypeError(f"jit: include_dirs is {include_dirs!r}, expected a list of folders")
    folders = [Path(folder).resolve() for folder in include_dirs]
    for folder in folders:
        if not folder.is_dir():
            raise ValueError(f"jit: include_dirs holds {folder}, which is no folder")
    return folders
