"""A JAX buffer and its state behind the host's interface."""

import functools

import jax
import numpy as np

from support.runtimes import refuse_empty_draw, refuse_null_ids

WRITES = {"add", "extend", "cut", "clear", "update", "update_priorities", "exclude", "include"}
DRAWS = {"sample", "sample_sequences", "sample_chunks"}
READS = {
    "get",
    "get_sequences",
    "get_chunks",
    "cursor",
    "unread",
    "backlog",
    "ids",
    "ids_at",
    "age",
    "sizes",
    "contents",
    "episodes",
    "episode_ids",
    "priorities",
    "save",
}
QUESTIONS = {"can_sample", "is_full", "ignored_priorities", "ignored_terminations"}


def to_numpy(tree):
    return jax.tree.map(np.array, tree)


class OnJax:
    """Holds `buffer`, `state` and a stream of keys. Results come back as NumPy arrays.

    An empty draw is checked to be all zeros and then raises `NotEnoughData`, as on the host.
    """

    def __init__(self, buffer, state, seed=0):
        self.buffer, self.state = buffer, state
        self._seeds = np.random.default_rng(seed)

    def __len__(self):
        return int(self.buffer.size(self.state))

    @property
    def nbytes(self):
        return self.buffer.nbytes(self.state)

    @property
    def num_added(self):
        return int(self.buffer.num_added(self.state))

    @property
    def noticed_cuts(self):
        return int(self.buffer.noticed_cuts(self.state))

    @property
    def evicted_early(self):
        return int(self.buffer.evicted_early(self.state))

    def __getattr__(self, name):
        member = getattr(self.__dict__["buffer"], name)
        for names, call in (
            (WRITES, self._write),
            (DRAWS, self._draw),
            (READS, self._read),
            (QUESTIONS, self._ask),
        ):
            if name in names:
                return functools.partial(call, member)
        return member

    def sample_ids(self, *args, **options):
        return refuse_null_ids(to_numpy(self.buffer.sample_ids(self.state, self._key(), *args, **options)))

    def future_ids(self, ids, **options):
        return to_numpy(self.buffer.future_ids(self.state, self._key(), ids, **options))

    def _key(self):
        return jax.random.key(self._seeds.integers(2**31, dtype=np.int32))

    def _write(self, method, *args, **options):
        self.state = method(self.state, *args, **options)

    def _read(self, method, *args, **options):
        if options.get("hindsight") is not None or options.get("fill"):
            options["key"] = self._key()
        return to_numpy(method(self.state, *args, **options))

    def _ask(self, method, *args, **options):
        return np.asarray(method(self.state, *args, **options)).item()

    def _draw(self, method, *args, **options):
        return refuse_empty_draw(to_numpy(method(self.state, self._key(), *args, **options)))
