"""Checks that what is not a sound dataset is refused by name."""

import os

import numpy as np
import pytest

from replaybank import datasets
from support.dataset_files import everything


def refusal(source, cause, **options):
    with pytest.raises(ValueError, match=cause) as caught:
        everything(datasets.read(source, **options))
    if isinstance(source, os.PathLike):
        assert str(source) in str(caught.value)
    assert str(caught.value).isprintable()
    return caught.value


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def fuzz(path):
    """Damage a dataset's files in many ways, and count the refusals."""
    rng = np.random.default_rng(0)
    victims = sorted(file for file in [path, *path.rglob("*")] if file.is_file())
    refused = 0
    for trial in range(40):
        victim = victims[rng.integers(len(victims))]
        sound = victim.read_bytes()
        damaged = np.frombuffer(sound, np.uint8).copy()
        damaged[rng.choice(np.flatnonzero(damaged), 2)] = rng.integers(256, size=2)
        victim.write_bytes(damaged.tobytes() if trial % 4 else sound[: rng.integers(len(sound))])
        try:
            dataset = datasets.read(path)
            assert len(everything(dataset).reward) == dataset.num_steps
            dataset.report()
            twice = datasets.read([dataset, datasets.read(dataset, episodes=[0])])
            assert len(everything(twice).reward) == dataset.num_steps + dataset.lengths[0]
        except ValueError as error:
            assert str(error).startswith(str(path))
            assert "MemoryError" not in str(error), "only the cap on memory stopped it"
            refused += 1
        victim.write_bytes(sound)
    return refused
