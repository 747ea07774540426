"""Each way to install kernrt, on the CPU. The tests use PyPI, and need ccache and `.venv` as in .ci/run."""

import sys

import pytest

from commands import CACHED_WHEEL, ROOT, new_python, pip, run, unpacked


@pytest.fixture(scope="session")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-c", f"import build_backend; build_backend.build_sdist({str(folder)!r})", cwd=ROOT)
    return next(folder.glob("*.tar.gz"))


@pytest.fixture(scope="session")
def source(sdist, tmp_path_factory):
    return unpacked(sdist, tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="session")
def wheel(sdist, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    pip(sys.executable, "wheel", "--no-deps", "-w", folder, sdist, **CACHED_WHEEL)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="session")
def python(wheel, tmp_path_factory):
    """That of a new environment with the wheel, and no framework but NumPy."""
    python = new_python(tmp_path_factory.mktemp("with wheel"))
    pip(python, "install", f"{wheel}[examples]", "pytest")
    return python
