"""Runs the code of one section of the manual, whether it is marked `python` or `py`."""

import re
from pathlib import Path
from types import SimpleNamespace

DOCS = Path(__file__).parents[2] / "docs"
BLOCK = re.compile(r"^```py(?:thon)?\n(.*?)^```", re.MULTILINE | re.DOTALL)


def sections(page):
    """Each section's compiled blocks, by heading. Those above the first heading are under ""."""
    text, found = (DOCS / page).read_text(encoding="utf-8"), {}
    for match in BLOCK.finditer(text):
        above = text[: match.start(1)]
        heading = ["", *re.findall(r"^## (.*)", above, re.MULTILINE)][-1]
        code = "\n" * above.count("\n") + match[1]  # With its line numbers, for tracebacks.
        found.setdefault(heading, []).append(compile(code, DOCS / page, "exec"))
    return found


def run(*blocks):
    """The variables that the blocks leave."""
    variables = {"__name__": "manual_page"}
    for block in blocks:
        exec(block, variables)
    return SimpleNamespace(**variables)
