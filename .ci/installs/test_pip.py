"""The sdist, the wheel made from it, and a git URL."""

import re
import sys
import tarfile
import zipfile

from commands import CACHED_WHEEL, ROOT, SYSTEM_PATH, new_python, pip, run, unpacked, unshare

EXAMPLE = ["examples/generate.py", "--prompt", "The capital of France is", "--max-new-tokens", 4]


def tracked(*folders):
    return set(run("git", "ls-files", *folders, cwd=ROOT).splitlines())


def test_the_sdist_holds_the_source_and_nothing_else(sdist):
    with tarfile.open(sdist) as archive:
        names = {member.name.partition("/")[2] for member in archive if not member.isdir()}
    linked = {name for name in names if name.startswith("python/kernrt/adapters")}
    source = {name for name in tracked() - {"python/kernrt/adapters"} if not name.startswith(".")}
    assert names - linked == source | {"PKG-INFO"}


def test_the_wheel_holds_the_package_and_nothing_else(wheel):
    assert "-cp311-abi3-" in wheel.name
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")}
    modules = {name.removeprefix("python/") for name in tracked("python")} - {"kernrt/adapters"}
    modules |= {f"kernrt/{name}" for name in tracked("adapters")}
    built = {"_native.abi3.so", "lib/libkernrt.so", "lib/libkernrt_runtime.a", "lib/tvm_ffi_version.txt"}
    expected = modules | {f"kernrt/{name}" for name in built}
    sources = r"(include|private|lib/cmake)/.*\.(h|hpp|cuh?|cc|map|cmake)"
    text = rf"kernrt-.*\.dist-info/.*|kernrt/licenses/.*|kernrt/{sources}"
    assert {name for name in names if not re.fullmatch(text, name)} == expected


def test_the_wheel_runs_the_example(python, source):
    assert "Paris" in run(python, *EXAMPLE, cwd=source)
    assert run(python, "-c", "import kernrt; print(kernrt.__file__)").startswith(str(python.parents[1]))


def test_the_library_has_the_version_of_the_wheel(python, wheel):
    assert run(python, "-c", "import kernrt; print(kernrt.__version__)").strip() == wheel.name.split("-")[1]


def test_a_git_url_runs_the_example(source, tmp_path):
    python = new_python(tmp_path)
    commit = run("git", "rev-parse", "HEAD", cwd=ROOT).strip()
    pip(python, "install", f"kernrt[examples] @ git+{ROOT.as_uri()}@{commit}", **CACHED_WHEEL)
    assert "Paris" in run(python, *EXAMPLE, cwd=source)


def test_with_no_toolkit_pip_brings_nvcc(sdist, tmp_path):
    """The library is cut down to two small files, with the flags of a release."""
    source = unpacked(sdist, tmp_path)
    (tmp_path / "cut.cmake").write_text(
        "cmake_language(DEFER CALL set_property TARGET kernrt PROPERTY SOURCES kernels/common/device.cu\n"
        "  kernels/pages/pages.cu kernels/pages/cpu.cc kernels/common/thread_pool.cc)\n"
    )
    hide = '[ ! -d /usr/local/cuda ] || mount -t tmpfs none /usr/local/cuda && exec "$@"'
    run(
        *unshare("--map-root-user", "--mount"),
        *("sh", "-c", hide, "sh", sys.executable, "-m", "pip", "wheel", "--no-deps", source),
        *("-Cbuild-dir=build", "-Cbuild.targets=kernrt", "-Cinstall.components=nothing"),
        cwd=tmp_path,
        PATH=SYSTEM_PATH,
        KERNRT_CUDA_ARCHS="80;90",
        CMAKE_ARGS=f"-DCMAKE_PROJECT_kernrt_INCLUDE={tmp_path / 'cut.cmake'}",
    )
    cache = (source / "build" / "CMakeCache.txt").read_text()
    assert re.search(r"CMAKE_CUDA_COMPILER:\w+=.*/site-packages/nvidia/cu13/bin/nvcc", cache)
    sections = run("readelf", "--sections", "--wide", source / "build" / "libkernrt.so")
    assert ".nv_fatbin" in sections
