class Frames:
    depth: int
    nbytes: int
    def grow(self, entries: int) -> None: ...
