"""The views, which decide what is read around a step: an n-step sum, a window, a chunk or a new goal."""

from types import SimpleNamespace

Column = SimpleNamespace  # Only for pickles of release 0.1.0. See `pickles_0_1`.
