"""Turn PettingZoo's parallel envs into a stream of steps with a reward and a termination for each agent."""

from replaybank.core.errors import needs_extra

with needs_extra("pettingzoo", "The PettingZoo Stepper"):
    import pettingzoo as _pettingzoo  # noqa: F401

from replaybank.integrations.pettingzoo.stepper import Stepper

__all__ = ["Stepper"]
