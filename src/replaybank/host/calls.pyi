from collections.abc import Callable
from typing import Any

import numpy as np

from replaybank.core.config import Config
from replaybank.core.records import Batch, Transitions, Tree
from replaybank.host.native.lock import Lock
from replaybank.host.samplers.base import Sampler
from replaybank.host.samplers.generator import Generator
from replaybank.host.store.checker import Write
from replaybank.host.store.row_format import RowFormat
from replaybank.host.store.store import Store
from replaybank.host.views.reader import Reader

class CompiledCalls:
    kind: str
    config: Config
    generator: Generator
    store: Store | None
    sampler: Sampler
    lock: Lock
    doubt: str | None
    is_copy: bool
    is_lazy: bool
    warned_of_cuts: bool
    def __init__(self, kind: str, config: Config, seed: Any) -> None: ...
    def adopt(self, store: Store, sampler: Sampler) -> None: ...
    def opened(self) -> Store: ...
    def reader(self, choose: Callable[[RowFormat], Tree]) -> Reader: ...
    def add_leaves(self, leaves: list[Any]) -> None: ...
    def append_pieces(
        self,
        piece_at: Callable[[int], Write],
        places: range,
        first_env: int,
        ids: np.ndarray | None,
        priorities: np.ndarray | None,
    ) -> None: ...
    def forget_steps(self) -> None: ...
    def sample_items(self, batch_size: Any, beta: Any) -> Batch: ...
    def get_items(self, ids: Any, beta: Any) -> Batch: ...
    def sample_transitions(self, batch_size: Any, gamma: Any, n_step: Any, beta: Any) -> Transitions: ...
    def get_transitions(self, ids: Any, gamma: Any, n_step: Any, beta: Any) -> Transitions: ...
    def draw(self, batch_size: Any) -> np.ndarray: ...
    def checked_beta(self, beta: Any) -> float | None: ...
    def check_cuts(self) -> int: ...

class AllHeld:
    def __init__(self, engines: list[Any], changing: bool) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *error: object) -> None: ...

add_item: Callable[..., None]
add_row: Callable[..., None]
add_step: Callable[..., None]
sample_item_batch: Callable[..., Batch]
sample_step_batch: Callable[..., Transitions]
get_item_batch: Callable[..., Batch]
get_step_batch: Callable[..., Transitions]
