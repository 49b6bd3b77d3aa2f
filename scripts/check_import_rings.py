"""Fail if files of the package import each other, directly or in a ring.

Imports inside functions and under TYPE_CHECKING count. import-linter's `acyclic_siblings` is no substitute: it reads no
Cython, and passes a ring between a package's `__init__.py` and one of its modules.
"""

import graphlib
import re
import sys
from pathlib import Path

SOURCE = Path(__file__).resolve().parents[1] / "src"
IMPORT = re.compile(
    r"^ *(?:from (replaybank[\w.]*) c?import (\([^)]*\)|.*)|c?import (replaybank[\w.]*))", re.MULTILINE
)


def imports(source: Path) -> dict[str, set[str]]:
    """Return the modules that each module imports. A `.pyx` file and its `.pxd` and `.pyi` are one module."""
    texts: dict[str, str] = {}
    for file in sorted(source.rglob("*")):
        if file.suffix in (".py", ".pyi", ".pyx", ".pxd"):
            module = ".".join(file.relative_to(source).with_suffix("").parts).removesuffix(".__init__")
            texts[module] = texts.get(module, "") + file.read_text("utf-8")
    graph: dict[str, set[str]] = {module: set() for module in texts}
    for module, text in texts.items():
        for origin, names, whole in IMPORT.findall(re.sub(r"#.*", "", text)):
            # What follows `from origin import` is a module of its own, or else a name in `origin`.
            members = [f"{origin}.{name}" for name in re.findall(r"(\w+)(?: as \w+)?", names)]
            graph[module] |= {whole} if whole else {each if each in texts else origin for each in members}
    return graph


if __name__ == "__main__":
    try:
        graphlib.TopologicalSorter(imports(SOURCE)).prepare()
    except graphlib.CycleError as error:
        sys.exit("These modules import each other in a ring: " + " -> ".join(reversed(error.args[1])))
