"""What to compile. nvcc runs its steps through a shell, so all that reaches a command is checked here."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from kernrt._jit.headers import UserHeaders

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,99}")
_FILE = re.compile(r"(?:[A-Za-z0-9_][A-Za-z0-9_.-]*/)*[A-Za-z0-9_][A-Za-z0-9_.-]*")
_FLAG = re.compile(r"-[A-Za-z0-9_=,.+:-]+")
_REFUSED_FLAGS = {
    r"-I|-i(nclude|system|quote|dirafter|macros)|--(include|pre-include|system-include)": (
        "headers come from include_dirs and #include, so that the cache sees them"
    ),
    r"-L|-l(?!ineinfo$)|--library|-Wl,|-Xlinker": "to link other libraries, build the op with CMake",
    r"--?(arch|code|gencode|gpu-architecture|gpu-code|generate-code)\b": "KERNRT_CUDA_ARCHS names the GPUs",
    r".*=native\b": "a cached library may run on another machine",
}


@dataclass(frozen=True)
class Recipe:
    """One library of ops.

    Attributes:
        name: For messages and the cache's folder.
        identity: All that decides the text of the files, but for `archs`.
        files: Gives each file's text by its relative name. It is called only to compile.
        units: The files to compile, slowest first: `.cu` by nvcc, and `.cc` by the C++ compiler. The
            runtime's attention_run.cc needs a `run_cuda` if kernrt was built for a GPU, whatever `archs` is.
        archs: Empty for the CPU alone. A cached library for more of them may be used instead.
        flags: For both compilers.
        cuda_flags: For nvcc alone.
        headers: The user's own.
        shown_as: What errors call a file, by its relative name.
    """

    name: str
    identity: tuple[str, ...]
    files: Callable[[], Mapping[str, str]]
    units: tuple[str, ...]
    archs: tuple[int, ...]
    flags: tuple[str, ...] = ()
    cuda_flags: tuple[str, ...] = ()
    headers: UserHeaders = field(default_factory=UserHeaders)
    shown_as: Mapping[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not _NAME.fullmatch(self.name):
            raise ValueError(f"the name is {self.name!r}, expected a C identifier of at most 100 characters")
        for unit in self.units:
            check_file_name(unit)
            if not unit.endswith((".cc", ".cu") if self.archs else ".cc"):
                raise ValueError(f"{self.name}: cannot compile {unit}, expected .cc, or .cu for a GPU")
        for flag in (*self.flags, *self.cuda_flags):
            _check_flag(self.name, flag)


def check_file_name(name: str) -> None:
    if not _FILE.fullmatch(name):
        raise ValueError(f"a file is named {name!r}, expected a relative path of letters, digits and _.-")


def _check_flag(name: str, flag: str) -> None:
    for pattern, reason in _REFUSED_FLAGS.items():
        if re.match(pattern, flag):
            raise ValueError(f"{name}: flags holds {flag!r}; {reason}")
    if not _FLAG.fullmatch(flag):
        raise ValueError(
            f"{name}: flags holds {flag!r}, expected a dash and then letters, digits and _=,.+:-"
        )
