"""The samplers: which stored steps are drawn. They see places and write positions, never data."""

from replaybank.core import options
from replaybank.core.config import Config
from replaybank.device.samplers.base import Sampler
from replaybank.device.samplers.by_age import Decaying, Even
from replaybank.device.samplers.by_priority import ByPriority, ByWeight


def _recent(config: Config) -> Sampler:
    newest, rate = config.recency
    return Decaying(config, newest, rate) if rate else Even(config, newest)


_MAKERS = {
    options.Uniform: Even,
    options.Recent: _recent,
    options.Prioritized: ByPriority,
    options.Weighted: ByWeight,
}


def make_sampler(config: Config) -> Sampler:
    """Return the sampler for a buffer's option, or for the class that it is derived from."""
    for kind, make in _MAKERS.items():
        if isinstance(config.sampler, kind):
            return make(config)
    raise TypeError(f"sampler: expected one that buffers on a device have, got {config.sampler!r}.")
