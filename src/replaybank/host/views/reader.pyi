import numpy as np

from replaybank.core.records import Tree
from replaybank.host.store.store import Store

class Reader:
    def __init__(self, store: Store, tree: Tree) -> None: ...
    def read(self, ids: np.ndarray, n_step: int = 1, gamma: float = 1.0) -> Tree: ...
