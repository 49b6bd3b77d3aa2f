"""Turn any env with Gymnasium's `reset` and `step` into a stream of true steps."""

from replaybank.core.errors import needs_extra

with needs_extra("gymnasium", "Stepper"):
    import gymnasium as _gymnasium  # noqa: F401

from replaybank.integrations.gymnasium.stepper import Stepper

__all__ = ["Stepper"]
