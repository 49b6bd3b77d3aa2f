"""NumPy buffers, on a core that is compiled from Cython."""

import importlib.util

if importlib.util.find_spec("replaybank.host.calls") is None:
    raise ImportError(
        f"replaybank's compiled core is not built for this Python in {__path__[0]}. In the top folder of that "
        "checkout, run `pip install -e .`, or `make setup` for its .venv. Either needs a C compiler."
    )
