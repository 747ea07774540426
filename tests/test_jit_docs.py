"""The newcomer's page, run as it is written."""

import re

import fresh_process
from backends import on
from native_programs import ROOT
from user_ops import EXAMPLES

PAGE = (ROOT / "docs" / "jit.md").read_text()


def block(language):
    (text,) = re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)
    return text


def test_the_page_shows_the_examples():
    assert block("cuda") == (EXAMPLES / "leaky_relu.cu").read_text()
    for line in block("cmake").splitlines():
        assert line.partition("#")[0].strip() in (EXAMPLES / "CMakeLists.txt").read_text()


@on(framework="jax")
def test_the_page_prints_what_it_says(backend, tmp_path):
    (tmp_path / "leaky_relu.cu").write_text(block("cuda"))
    program = f"import os; os.chdir({str(tmp_path)!r})\n{block('python')}"
    printed = fresh_process.python("-c", program, **({} if backend.on_gpu else {"JAX_PLATFORMS": "cpu"}))
    promised = re.findall(r"^print\(.*# (.*)$", block("python"), re.MULTILINE)
    assert promised and printed.splitlines() == promised
