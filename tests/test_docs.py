"""The README and the docs: their Python runs and does what they say, and their links lead somewhere."""

import re
from types import SimpleNamespace

import pytest

import doc_pages
import fresh_process
import kernrt
from backends import BACKENDS
from doc_pages import PAGES, links_of, program_of, sections_of

torch = pytest.importorskip("torch")
from doc_fragments import FRAGMENTS  # noqa: E402 (it needs PyTorch)

# Their own tests run these.
TESTED_ELSEWHERE = {"install.md", "jit.md", "migration.md", "transformers.md"}
BLOCKS = {
    f"{page}#{anchor}": blocks
    for page in PAGES
    for anchor, blocks in sections_of(page).items()
    if blocks and page not in TESTED_ELSEWHERE
}
# The backend that a program needs if it holds such code.
NEEDS = {r"import cupy": "cupy-gpu", r"torch\.cuda\.graph": "torch-gpu", r"import jax": "jax-cpu"}


@pytest.mark.parametrize("section", [section for section in BLOCKS if section not in FRAGMENTS])
def test_a_program_runs_and_prints_what_it_says(section):
    code = "".join(block.code for block in program_of(section))
    needed = {backend for pattern, backend in NEEDS.items() if re.search(pattern, code)}
    if absent := needed - {backend.name for backend in BACKENDS}:
        pytest.skip(f"needs {', '.join(absent)}")
    if any(backend.endswith("gpu") for backend in needed):
        # The threads of other frameworks in this process could end a capture.
        fresh_process.call(doc_pages.run_program, section)
    else:
        doc_pages.run_program(section)


@pytest.mark.parametrize("section", FRAGMENTS)
def test_a_fragment_computes_what_it_should(section):
    on_cpu = [block._replace(code=block.code.replace('"cuda"', '"cpu"')) for block in BLOCKS[section]]
    torch.manual_seed(0)
    fragment = FRAGMENTS[section]()
    try:
        left = doc_pages.run(on_cpu, {"kernrt": kernrt, "torch": torch, **next(fragment)})
        with pytest.raises(StopIteration):
            fragment.send(SimpleNamespace(**left))
    finally:
        fragment.close()


def test_a_print_that_differs_from_its_comment_fails():
    (block,) = BLOCKS["numpy.md#numpy"]
    with pytest.raises(AssertionError, match=r"it prints \[0.5, "):
        doc_pages.run([block._replace(code=block.code.replace("v + 1", "v + 2"))])


def test_the_sorted_example_of_experts():
    text = PAGES["moe.md"].read_text()
    assert "For the ids `[[2, 0], [2, -1], [1, 2]]`, 3 experts and `block=2`" in text
    results = kernrt.moe_sort(torch.tensor([[2, 0], [2, -1], [1, 2]]), 3, block=2)
    shown = re.findall(r"(?m)^(?:indptr|order|positions|block_experts) +(\[.*)$", text)
    assert shown == [str(result.tolist()) for result in results]


@pytest.mark.parametrize("page", PAGES)
def test_links_resolve(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = (PAGES[page].parent / (path or page)).resolve()
        return target.exists() and (
            not anchor or (target.name in PAGES and anchor in sections_of(target.name))
        )

    assert [link for link in links_of(page) if not resolves(link)] == []
