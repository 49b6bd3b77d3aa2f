import numpy as np

from replaybank.host.store.store import Store

FLAGS: int

def flags_and_inner(store: Store, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...
def overwrite(store: Store, ids: np.ndarray, values: dict[int, np.ndarray], changes: int) -> None: ...
