import numpy as np

from replaybank.host.store.store import Store

def overwrite(store: Store, ids: np.ndarray, values: dict[int, np.ndarray]) -> None: ...
