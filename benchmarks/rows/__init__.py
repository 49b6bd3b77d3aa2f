"""The rows. Every module here with a `ROWS` list is found by `all_rows`."""

import importlib
import pkgutil

from benchmarks.harness import Row


def all_rows() -> list[Row]:
    """List every row: the main group first, the other groups by name. Builds nothing."""
    modules = [
        importlib.import_module(f"{__name__}.{found.name}") for found in pkgutil.iter_modules(__path__)
    ]
    rows = [row for module in modules for row in getattr(module, "ROWS", ())]
    return sorted(rows, key=lambda row: (row.group != "main", row.group))
