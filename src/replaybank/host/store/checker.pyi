from typing import Any

import numpy as np

from replaybank.core.config import Config
from replaybank.core.layout import Layout
from replaybank.core.leaves import Field
from replaybank.core.records import Tree
from replaybank.host.store.row_format import RowFormat

class Write:
    length: int
    def pack(self) -> bytes: ...

class Checker:
    envs: int
    sizes: tuple[int, ...]
    layout: Layout
    fields: tuple[Field, ...]
    def __init__(self, config: Config, row_format: RowFormat) -> None: ...
    def split(self, tree: Tree, done: Any, mask: Any) -> list[Any]: ...
    def time_length(self, leaves: list[Any]) -> int: ...
    def arrays(self, leaves: list[Any], length: int = ...) -> list[np.ndarray]: ...
    def check(self, leaves: list[Any], length: int = ...) -> Write: ...
    def unpack(self, packed: bytes) -> Write: ...
