"""Reads the README and the docs as sections of Markdown, and runs their blocks of Python."""

import inspect
import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
_FENCE_OR_HEADING = re.compile(r"^( *)```(\S*)[^\n]*\n(.*?)^\1```|^#+ ([^\n]+)", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    page: str
    line: int
    code: str


def anchor_of(heading):
    """As GitHub makes it."""
    words = re.sub(r"\]\([^)]*\)", "", heading)
    return re.sub(r"[^\w\- ]", "", words.lower()).replace(" ", "-")


def sections_of(page):
    """The blocks of Python under each heading, by its anchor."""
    text, sections = PAGES[page].read_text(), {}
    for found in _FENCE_OR_HEADING.finditer(text):
        indent, language, code, heading = found.groups()
        if heading:
            anchor = anchor_of(heading)
            repeats = sum(bool(re.fullmatch(rf"{anchor}(-\d+)?", earlier)) for earlier in sections)
            blocks = sections[f"{anchor}-{repeats}" if anchor in sections else anchor] = []
        elif language in ("python", "py"):
            code = re.sub(rf"(?m)^{indent}", "", code)
            blocks.append(Block(page, text.count("\n", 0, found.start(3)), code))
    return sections


def links_of(page):
    """The targets of its relative links."""
    prose = re.sub(r"(?s)```.*?```|`[^`]*`", "", PAGES[page].read_text())
    return [target for target in re.findall(r"\]\(([^)\s]+)\)", prose) if ":" not in target]


def program_of(section):
    """The blocks of `page#anchor`, after the page's first unless they import kernrt themselves."""
    page, _, anchor = section.partition("#")
    sections = sections_of(page)
    first = next(block for blocks in sections.values() for block in blocks)
    blocks = sections[anchor]
    is_whole = blocks[0] == first or re.search(r"(?m)^(import|from) kernrt", blocks[0].code)
    return blocks if is_whole else [first, *blocks]


def run(blocks, names=()):
    """Return the names that the blocks leave. A `print` must show what the comment on its line says."""
    lines = PAGES[blocks[0].page].read_text().splitlines()

    def checked_print(*values):
        promised = lines[inspect.currentframe().f_back.f_lineno - 1].partition("  # ")[2]
        shown = " ".join(map(str, values))
        assert shown == promised or not promised, f"it prints {shown}, and the page says {promised}"

    scope = {"__name__": "__main__", "print": checked_print, **dict(names)}
    for block in blocks:
        # On its own lines, so that a traceback quotes the page.
        exec(compile("\n" * block.line + block.code, PAGES[block.page], "exec"), scope)
    return scope


def run_program(section):
    run(program_of(section))
