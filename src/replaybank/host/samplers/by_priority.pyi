import numpy as np

from replaybank.host.samplers.base import Sampler

class ByPriority(Sampler):
    levels: list[np.ndarray]
