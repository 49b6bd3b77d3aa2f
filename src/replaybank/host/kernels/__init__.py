"""Numba loops over raw bytes, so that one compilation serves every layout.

A module of this package, and with it Numba, is imported when it is first used as an attribute.
"""

import importlib.util
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from replaybank.host.kernels import advantages as advantages
    from replaybank.host.kernels import blocks as blocks
    from replaybank.host.kernels import draw as draw
    from replaybank.host.kernels import episodes as episodes
    from replaybank.host.kernels import masses as masses
    from replaybank.host.kernels import read as read
    from replaybank.host.kernels import ring as ring
    from replaybank.host.kernels import stacks as stacks
    from replaybank.host.kernels import tree as tree
    from replaybank.host.kernels import write as write


def __getattr__(name: str) -> ModuleType:
    # Tools such as pickle probe every loaded module for attributes.
    if importlib.util.find_spec(f"{__name__}.{name}") is None:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
