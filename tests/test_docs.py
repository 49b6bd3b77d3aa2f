"""The code in the README and the manual runs, and what they point to exists."""

import re
import sys
import textwrap
import tomllib
import types
from importlib import import_module
from pathlib import Path

import pytest

from benchmarks import overview
from benchmarks.rows import all_rows
from scripts import api_reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# A block marked `py` is not run: it shows another library, or needs Ray.
BLOCK = re.compile(r"^( *)```python\b[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


def read(page):
    return page.read_text(encoding="utf-8")


def program(page):
    """Join a page's blocks. They keep their line numbers, for tracebacks."""
    text, code = read(page), ""
    matches = list(BLOCK.finditer(text))
    assert len(matches) == text.count("```python")
    for match in matches:
        code += "\n" * (text.count("\n", 0, match.start(2)) - code.count("\n")) + textwrap.dedent(match[2])
    return code


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in read(page)], ids=lambda page: page.name
)
def test_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    code = program(page)
    monkeypatch.chdir(tmp_path)
    # Ray must not see the machine's network, so tests/distributed runs its blocks.
    assert not re.search(r"import ray|replaybank\.distributed", code), "Mark a block that uses Ray as py."

    # A real module, so that classes of the page can be found by name.
    module = types.ModuleType("manual_page")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(compile(code, page, "exec"), vars(module))


# MkDocs checks the links within the manual.
@pytest.mark.parametrize("name", ["README.md", "CONTRIBUTING.md"])
def test_links_lead_to_files(name):
    links = re.findall(r"\]\((?!\w+:|#)([^)#]+)", read(ROOT / name))
    assert links
    assert [link for link in links if not (ROOT / link).exists()] == []


def test_readme_links_to_every_page():
    readme = read(ROOT / "README.md")
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []


def test_published_figures_belong_to_benchmark_rows_and_their_ratios_are_right():
    rows = overview.recorded()
    assert len(rows) >= 15
    assert {row.name for row in rows} <= {row.name for row in all_rows()}
    for row in rows:
        ratio = row.ratio.removesuffix("x")
        rounding = 0.5 * 10 ** -len(ratio.partition(".")[2])
        rounding += 0.005 * float(ratio)  # The two figures are rounded too.
        assert row.theirs / row.ours == pytest.approx(float(ratio), abs=rounding), row.name


def test_readme_quotes_only_published_figures():
    figure = re.compile(r"\b\d[\d.,]*(?:x| B)\b")
    quoted = set(figure.findall(read(ROOT / "README.md")))
    assert quoted
    assert quoted <= set(figure.findall(read(ROOT / "docs/benchmarks.md")))


def test_picture_shows_the_worked_targets():
    # 1 + 0.99 * 100 from the final observation, 1 + 0.99 * 40 from the reset's, and the reward alone.
    assert [target for _, target, _ in overview.targets()] == pytest.approx([100, 40.6, 1])


def test_quick_start_gives_the_extras_and_lowest_versions_of_the_package():
    project = tomllib.loads(read(ROOT / "pyproject.toml"))["project"]
    rows = dict(re.findall(r"^\| `?(\w+)`? \|.*\|(.*)\|$", read(ROOT / "docs/index.md"), re.MULTILINE))
    for extra, requirements in ({"None": project["dependencies"]} | project["optional-dependencies"]).items():
        bounds = [line.replace(">=", " ") for line in requirements if not line.startswith("replaybank")]
        assert rows[extra].strip() == ", ".join(bounds)


def test_reference_shows_the_signatures_of_the_source():
    assert read(api_reference.PAGE) == api_reference.current_page(), "Run python scripts/api_reference.py."


def test_reference_has_every_public_name():
    documented = re.findall(r"^<!-- ::: (\S+)", read(ROOT / "docs/api.md"), re.MULTILINE)
    found = {
        name: getattr(import_module(name.rpartition(".")[0]), name.rpartition(".")[2]) for name in documented
    }
    for path in ROOT.glob("src/**/*.py"):
        if "__all__" in read(path):
            parts = path.relative_to(ROOT / "src").with_suffix("").parts
            module = import_module(".".join(parts).removesuffix(".__init__"))
            assert [name for name in module.__all__ if getattr(module, name) not in found.values()] == []
