"""`python -m kernrt`: what this build holds, what it finds on this machine, and how to link it from C."""

import argparse
import os
import shlex
from importlib import metadata
from pathlib import Path

from kernrt._c_header import header_for
from kernrt._jit.loading import declarations_of
from kernrt._library import INSTALL_FOLDER, TVM_FFI_FOLDER, native

FRAMEWORKS = ("torch", "jax", "cupy", "numpy")


def c_flags() -> str:
    return shlex.join(f"-I{folder / 'include'}" for folder in (INSTALL_FOLDER, TVM_FFI_FOLDER))


def link_flags() -> str:
    own, tvm_ffi = INSTALL_FOLDER / "lib", TVM_FFI_FOLDER / "lib"
    # The program loads libtvm_ffi itself: libkernrt finds it only where both are in one site-packages.
    needs_tvm_ffi = [f"-L{tvm_ffi}", "-Wl,--push-state,--no-as-needed,-ltvm_ffi,--pop-state"]
    return shlex.join([f"-L{own}", "-lkernrt", *needs_tvm_ffi, f"-Wl,-rpath,{own}:{tvm_ffi}"])


def installed_frameworks() -> list[str]:
    distributions = metadata.packages_distributions()
    return [
        f"{name} {metadata.version(distributions[name][0])}" for name in FRAMEWORKS if name in distributions
    ]


def report() -> str:
    gpus = native.call_for_text("kernrt.gpus").splitlines()
    devices = [f"cpu ({len(os.sched_getaffinity(0))} cores)"]
    devices += [f"cuda:{index} ({name})" for index, name in enumerate(gpus)]
    rows = {
        "kernrt": native.call_for_text("kernrt.version"),
        "built for": ", ".join(["cpu", *native.call_for_text("kernrt.cuda_archs").split()]),
        "devices": ", ".join(devices),
        "frameworks": ", ".join(installed_frameworks()) or "none",
        "C flags": c_flags(),
        "link flags": link_flags(),
    }
    return "\n".join(f"{label:<11} {value}" for label, value in rows.items())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m kernrt", description="Describe this install of kernrt.")
    parser.add_argument("--cflags", action="store_true", help="print only a C compiler's flags")
    parser.add_argument("--libs", action="store_true", help="print only a linker's flags")
    parser.add_argument("--cmake-dir", action="store_true", help="print only the folder for find_package")
    parser.add_argument("--header", type=Path, metavar="LIBRARY", help="print the C header of your own ops")
    options = parser.parse_args()
    flags = [c_flags()] * options.cflags + [link_flags()] * options.libs
    if bool(flags) + options.cmake_dir + bool(options.header) > 1:
        parser.error("--cmake-dir and --header go with no other option")
    if options.cmake_dir:
        print(INSTALL_FOLDER / "lib" / "cmake" / "kernrt")
    elif options.header:
        try:
            print(header_for(declarations_of(options.header)))
        except (OSError, ValueError) as error:
            parser.error(str(error))
    else:
        print(" ".join(flags) if flags else report())


if __name__ == "__main__":
    main()
