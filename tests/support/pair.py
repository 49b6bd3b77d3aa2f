"""A buffer and the model, given the same writes and compared."""

from itertools import compress

import numpy as np
import pytest

from replaybank import NotEnoughData, Prioritized, Weighted
from support.model import Model
from support.statistics import assert_shares
from support.trees import assert_same, fields, stack, take
from support.views import Window


def id_tuples(ids):
    return list(map(tuple, np.asarray(ids).reshape(-1, 2).tolist()))


class Pair:
    """Writes go to `buffer` and `model`. The `check_` methods assert that both then read alike."""

    def __init__(self, buffer, example):
        self.buffer = buffer
        self.model = Model(
            buffer.capacity,
            buffer.num_envs,
            example=example,
            min_size=buffer.min_size,
            sampler=buffer.sampler,
        )
        self.named = {}  # Every id seen so far, stale ones too, with its entry.

    @classmethod
    def make(cls, runtime, kind, *args, example, **options):
        return cls(runtime.make(kind, *args, example=example, **options), example)

    def _write(self, method, *args, **options):
        getattr(self.buffer, method)(*args, **options)
        getattr(self.model, method)(*args, **options)
        self.learn_ids()

    def add(self, *args, **options):
        self._write("add", *args, **options)

    def extend(self, *args, **options):
        self._write("extend", *args, **options)

    def cut(self, *args):
        self._write("cut", *args)

    def clear(self):
        self._write("clear")

    def update(self, ids, values):
        self.buffer.update(ids, values)
        entries = self.entries(ids)
        flat = np.unravel_index(np.arange(len(entries)), ids.shape[:-1])
        self.model.update(entries, take(values, flat))

    def update_priorities(self, ids, priorities):
        self.buffer.update_priorities(ids, priorities)
        self.model.update_priorities(self.entries(ids), np.ravel(priorities))

    def exclude(self, ids, mask=None):
        self.buffer.exclude(ids, mask=mask)
        self.model.set_excluded(self._chosen(ids, mask), True)

    def include(self, ids, mask=None):
        self.buffer.include(ids, mask=mask)
        self.model.set_excluded(self._chosen(ids, mask), False)

    def _chosen(self, ids, mask):
        return self.entries(ids) if mask is None else compress(self.entries(ids), np.ravel(mask))

    def learn_ids(self):
        """Name the new entries, and assert that no id ever changes or is given out twice."""
        for entry, name in zip(self.model.entries(), id_tuples(self.buffer.ids()), strict=True):
            assert entry.id in (None, name)
            assert self.named.setdefault(name, entry) is entry
            entry.id = name

    def entries(self, ids):
        """The stored entry for each id, flattened: None for a null or stale id."""
        entries = map(self.named.get, id_tuples(ids))
        return [entry if self.model.holds(entry) else None for entry in entries]

    def slot_ids(self):
        """The ids of all that is stored, padded with null ids to a shape that never changes."""
        return self.buffer.ids(newest=self.model.slots)

    def check_contents(self):
        buffer, model, ids = self.buffer, self.model, self.slot_ids()
        assert len(buffer) == len(model)
        assert_same(buffer.contents(), model.contents())
        padded = [[None] * (model.slots - len(rows)) + rows for rows in model.envs]
        entries = [entry for row in zip(*padded, strict=True) for entry in row]
        assert self.entries(ids) == entries
        if isinstance(model.sampler, Prioritized | Weighted):
            priorities = np.float32([entry.priority if entry else 0 for entry in entries])
            assert_same(buffer.priorities(ids), priorities.reshape(ids.shape[:-1]))

    def check_ages(self):
        """Compare the sizes, the id at each age of each env, and the age of every id ever seen."""
        buffer, envs = self.buffer, self.model.envs
        assert_same(buffer.sizes(), np.int32([len(rows) for rows in envs]).reshape(buffer.num_envs or ()))
        age, env = np.indices((self.model.slots + 1, len(envs)))
        ids = buffer.ids_at(age, env)
        expected = [
            envs[e][-1 - a] if a < len(envs[e]) else None for a, e in zip(age.flat, env.flat, strict=True)
        ]
        assert id_tuples(ids) == [entry.id if entry else (-1, -1) for entry in expected]
        seen = np.int32([*self.named, (-1, -1)])
        seen = np.resize(seen, (1 << len(seen).bit_length(), 2))  # Few shapes, so that JAX seldom compiles.
        assert buffer.age(seen).tolist() == [
            len(self.model.ahead(e)) - 1 if e else -1 for e in self.entries(seen)
        ]

    def check_get(self, view, ids=None, **options):
        """Read by id (by default, every slot) and compare."""
        ids = self.slot_ids() if ids is None else ids
        return self.check_record(view.get(self.buffer, ids, **options), view, ids, **options)

    def check_sample(self, view, batch_size=1024, ask=True, **options):
        """Compare each row of one draw, how often each start came up, and with `ask` also `can_sample`."""
        shares = view.shares(self.model)
        if ask:
            assert view.can_sample(self.buffer) == (bool(shares) and len(self.model) >= self.model.min_size)
        if not shares:
            with pytest.raises(NotEnoughData):
                view.sample(self.buffer, batch_size, **options)
            return None
        record = view.sample(self.buffer, batch_size, **options)
        ids = record.start if isinstance(view, Window) else record.ids
        assert ids.shape == (batch_size, 2)
        starts = self.entries(ids)
        assert_shares(starts, shares)
        if getattr(view, "hindsight", None):
            chances = {
                (start, goal): share * chance
                for start, share in shares.items()
                for goal, chance in view.goals(self.model, start).items()
            }
            assert_shares(zip(starts, self._goals(record, view, starts), strict=True), chances)
        return self.check_record(record, view, ids, **options)

    def check_sample_ids(self, view, batch_size=1024):
        """Compare how often each start comes up in the draw of ids alone that goes with `view`."""
        if shares := view.shares(self.model):
            assert_shares(self.entries(view.sample_ids(self.buffer, batch_size)), shares)
        else:
            with pytest.raises(NotEnoughData):
                view.sample_ids(self.buffer, batch_size)

    def _goals(self, record, view, starts):
        """The step that gave each row its goal, or None. Achieved goals must be unique for this."""
        if not getattr(view, "hindsight", None):
            return [None] * len(starts)
        reached = {entry.data.next_obs["achieved_goal"].tobytes(): entry for entry in self.model.entries()}
        desired = record.obs["desired_goal"].reshape(len(starts), -1)
        goals = [start and reached.get(goal.tobytes()) for start, goal in zip(starts, desired, strict=True)]
        for start, goal in set(zip(starts, goals, strict=True)):
            assert start is None or view.goals(self.model, start).get(goal, 0) > 0, (start, goal)
        return goals

    def check_record(self, record, view, ids, beta=None):
        """Compare every field of a record with what the model gives for the starts `ids`."""
        starts, shape = self.entries(ids), ids.shape[:-1]
        allowed = {e for e in set(starts) if e and self.model.window(e, view.length, view.boundaries)}
        starts = [start if start in allowed else None for start in starts]
        places = {}
        keys = zip(starts, self._goals(record, view, starts), strict=True)
        index = np.reshape([places.setdefault(key, len(places)) for key in keys], shape)
        expected = take(stack([view.row(self.model, *key) for key in places]), index)
        expected["weight"] = np.float32(self.model.weights(starts, beta)).reshape(shape)

        got = fields(record)
        real = np.reshape([start is not None for start in starts], shape)
        assert_same(got.pop("start" if isinstance(view, Window) else "ids")[real], ids[real])
        if isinstance(view, Window):
            assert not any(self.entries(record.ids[~record.mask])), "padding names a stored step"
            got["ids"] = record.ids * record.mask[..., None]
        for name in got.keys() & {"reward", "discount", "weight"}:
            np.testing.assert_allclose(
                got.pop(name), expected.pop(name), rtol=2e-5, strict=True, err_msg=name
            )
        assert_same(got, expected)
        return record
