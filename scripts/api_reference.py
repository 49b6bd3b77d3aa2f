"""Write the signatures into docs/api.md. Run it after a change to a public signature: a test fails until then.

The page is edited by hand, but for its entries. To add one, put `<!-- ::: replaybank.name -->` on a line of its own.
This script follows each such mark with a heading, a summary and the signatures, for whoever reads the file. It is also
a MkDocs hook, which puts mkdocstrings' full documentation in their place on the site.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe

ROOT = Path(__file__).resolve().parents[1]
PAGE = ROOT / "docs/api.md"
ENTRY = re.compile(r"^<!-- ::: (\S+) -->\n(?:### .*?^```\n)?", re.MULTILINE | re.DOTALL)
WIDTH = 110

SITE_OPTIONS: dict[str, dict[str, Any]] = {
    "replaybank.Cursor": {"members": ["skipped"], "merge_init_into_class": False},
    "replaybank.jax.State": {"members": False, "merge_init_into_class": False},
    "replaybank.datasets.Dataset": {"merge_init_into_class": False},
    # Its docstring describes several arguments in one entry.
    "replaybank.distributed.ReplayService": {
        "docstring_options": {"warn_unknown_params": False, "warn_missing_types": False}
    },
}
"""For mkdocstrings. The signatures here also leave out the members and constructors that these hide."""

_SHOWN_DUNDERS = ("__len__", "__iter__", "__getitem__")
_STARS = {griffe.ParameterKind.var_positional: "*", griffe.ParameterKind.var_keyword: "**"}


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    """The MkDocs hook."""
    if page.file.src_uri != PAGE.name:
        return markdown
    return ENTRY.sub(
        lambda entry: f"::: {entry[1]}\n    options: {json.dumps(SITE_OPTIONS.get(entry[1], {}))}\n", markdown
    )


def current_page() -> str:
    """Return the page with every entry as the source has it now. The source is parsed, not imported."""
    package = griffe.load("replaybank", search_paths=[ROOT / "src"], allow_inspection=False)
    return ENTRY.sub(
        lambda entry: _entry(entry[1], package[entry[1].removeprefix("replaybank.")]), PAGE.read_text("utf-8")
    )


def _entry(path: str, member: Any) -> str:
    summary = member.docstring.value.partition("\n")[0]
    source = member.filepath.relative_to(ROOT).as_posix()
    lines = _class(member, SITE_OPTIONS.get(path, {})) if member.is_class else _function(member, "")
    code = "\n".join(lines)
    return (
        f"<!-- ::: {path} -->\n### {member.name}\n\n{summary} [Source](../{source})\n\n```pyi\n{code}\n```\n"
    )


def _class(cls: Any, options: dict[str, Any]) -> Iterator[str]:
    members = cls.all_members
    has_constructor = "__init__" in members and options.get("merge_init_into_class", True)
    if has_constructor:
        yield from _wrapped(f"class {cls.name}", _parameters(members["__init__"]), "", "")
    else:
        yield f"class {cls.name}"
    chosen = options.get("members", members) or ()
    shown = [
        members[name] for name in members if name in chosen and (name[0] != "_" or name in _SHOWN_DUNDERS)
    ]
    # A dataclass's fields are its constructor's arguments.
    fields = members["__init__"].parameters if has_constructor and "dataclass" in cls.labels else ()
    typed = {each.name: each for each in shown if each.is_attribute and each.annotation}
    described = re.findall(r"^    (\w+):", cls.docstring.value.partition("\nAttributes:\n")[2], re.MULTILINE)
    for name in dict.fromkeys([*described, *typed]):
        if name not in typed:
            yield f"    {name}"
        elif name not in fields:
            default = typed[name].value if "class-attribute" in typed[name].labels else None
            yield f"    {name}: {typed[name].annotation}" + ("" if default is None else f" = {default}")
    # A runtime's class names its arrays in a base, such as `front.ItemBuffer[Tensor]`.
    array = re.search(r"(np\.ndarray|Tensor)\]", " ".join(map(str, cls.bases)))
    for member in sorted((each for each in shown if each.is_function), key=lambda each: each.name):
        yield from _function(member, "    ", array[1] if array else "ArrayT")


def _function(function: Any, indent: str, array: str = "ArrayT") -> Iterator[str]:
    # Where the function's own signature does not say what it returns, its overloads stand in its place.
    overloads = [each for each in function.overloads or () if str(each.returns) != "Any"]
    for each in overloads if overloads and str(function.returns) == "Any" else [function]:
        if "classmethod" in function.labels:
            yield f"{indent}@classmethod"
        returns = re.sub(r"\bArrayT\b", array, str(each.returns))
        yield from _wrapped(f"def {each.name}", _parameters(each), f" -> {returns}", indent)


def _parameters(function: Any) -> list[str]:
    parts: list[str] = []
    for each in function.parameters:
        if each.kind is griffe.ParameterKind.keyword_only and not any(part[0] == "*" for part in parts):
            parts.append("*")
        if each.name not in ("self", "cls"):
            default = "" if each.default is None or each.kind in _STARS else f" = {each.default}"
            parts.append(f"{_STARS.get(each.kind, '')}{each.name}: {each.annotation}{default}")
    return parts


def _wrapped(head: str, parameters: list[str], tail: str, indent: str) -> Iterator[str]:
    """Yield a signature's lines, with as many parameters on each as fit."""
    pieces = [f"{each}, " for each in parameters[:-1]] + [f"{''.join(parameters[-1:])}){tail}"]
    line = f"{indent}{head}("
    for piece in pieces:
        if len(line + piece) > WIDTH:
            yield line.rstrip()
            line = indent + " " * 8
        line += piece
    yield line


if __name__ == "__main__":
    PAGE.write_text(current_page(), "utf-8")
