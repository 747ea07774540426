"""find_package(kernrt), from the wheel and from a plain CMake install."""

import os
import shutil

from commands import CACHED, run, unpacked

PROJECT = """
cmake_minimum_required(VERSION 3.25)
project(user C CXX)
find_package(kernrt 0.1 REQUIRED)
add_executable(embed embed.c)
target_link_libraries(embed PRIVATE kernrt::kernrt m)
kernrt_add_op(leaky_relu leaky_relu.cu)
"""


def libraries_of_a_program(source, folder, *options):
    """Build and run the C example, build an op of the user's, and return what the former loads."""
    folder.mkdir()
    (folder / "CMakeLists.txt").write_text(PROJECT)
    for name in ("embed.c", "ops/leaky_relu.cu"):
        shutil.copy(source / "examples" / name, folder)
    run("cmake", "-S", ".", "-B", "build", "-DPython_EXECUTABLE=/bin/false", *options, cwd=folder)
    run("cmake", "--build", "build", cwd=folder)
    run(folder / "build" / "embed", PATH="")  # it checks its own result
    return run("ldd", folder / "build" / "embed")


def test_from_the_wheel(python, source, tmp_path):
    package = run(python, "-m", "kernrt", "--cmake-dir").strip()
    libraries = libraries_of_a_program(source, tmp_path / "user", f"-Dkernrt_DIR={package}")
    assert libraries.count(str(python.parents[1])) == 2


def test_from_a_plain_install_that_has_moved(sdist, source, tmp_path):
    own_source = unpacked(sdist, tmp_path)
    run("cmake", "-S", ".", "-B", "build/plain", CACHED, cwd=own_source)
    run("cmake", "--build", "build/plain", "--parallel", len(os.sched_getaffinity(0)), cwd=own_source)
    run("cmake", "--install", "build/plain", "--prefix", tmp_path / "first", cwd=own_source)
    shutil.rmtree(own_source)
    prefix = (tmp_path / "first").rename(tmp_path / "prefix")

    assert {path.name for path in prefix.iterdir()} == {"include", "lib", "share"}
    assert f"{prefix}/lib/libtvm_ffi.so" in run("ldd", prefix / "lib" / "libkernrt.so")
    libraries = libraries_of_a_program(source, tmp_path / "user", f"-DCMAKE_PREFIX_PATH={prefix}")
    assert libraries.count(str(prefix)) == 2
    assert "python" not in libraries
