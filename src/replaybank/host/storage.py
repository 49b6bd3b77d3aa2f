"""A name that pickles of release 0.1.0 look up. `pickles_0_1` reads them."""


class Memory:
    pass
