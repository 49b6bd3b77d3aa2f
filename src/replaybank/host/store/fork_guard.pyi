from replaybank.host.native.lock import Lock
from replaybank.host.store.store import Store

class ForkGuard(Lock):
    def __init__(self, store: Store | None) -> None: ...
