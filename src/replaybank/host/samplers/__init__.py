"""The samplers, which decide what step is drawn. `base.pyx` has their interface."""

from types import SimpleNamespace

ByAge = ByPriority = SimpleNamespace  # Only for pickles of release 0.1.0. See `pickles_0_1`.
