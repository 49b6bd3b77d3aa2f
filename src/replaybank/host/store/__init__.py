"""The store: a ring of rows for each env, the frames that steps share, write positions and ids."""

from types import SimpleNamespace

Store = StepStore = SimpleNamespace  # Only for pickles of release 0.1.0. See `pickles_0_1`.
