import numpy as np

from replaybank.core.starts import Starts
from replaybank.host.samplers.base import Sampler
from replaybank.host.samplers.generator import Generator
from replaybank.host.store.store import Store

def draw_starts(
    store: Store, sampler: Sampler, generator: Generator, count: int, starts: Starts
) -> np.ndarray | None: ...
def allowed_ids(store: Store, starts: Starts, period: int) -> np.ndarray: ...
def log_start_mass(store: Store, sampler: Sampler, starts: Starts) -> float: ...
