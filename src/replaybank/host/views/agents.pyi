import numpy as np

from replaybank.core.records import Transitions
from replaybank.host.store.store import Store

def stop_agents(store: Store, ids: np.ndarray, batch: Transitions, gamma: float) -> None: ...
