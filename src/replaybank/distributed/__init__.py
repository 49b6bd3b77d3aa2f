"""A replay buffer for many processes and machines, on Ray."""

from replaybank.core.errors import needs_extra

with needs_extra("ray", "replaybank.distributed"):
    import ray  # noqa: F401

from replaybank.distributed.limiter import RateLimiter
from replaybank.distributed.service import ReplayService

__all__ = ["RateLimiter", "ReplayService"]
