"""A name that pickles of release 0.1.0 look up. `pickles_0_1` reads them."""


class Packer:
    def __init__(self, *arguments: object) -> None:
        pass
