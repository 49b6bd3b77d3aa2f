"""The host's methods, given odd arguments at random: a clear error that changes nothing, or the model's result.

Under `make sanitize` this also shows that none of them makes the core reach outside an array.
"""

import copy
import itertools
import math
import random

import numpy as np
import pytest
from support import HOST, Item, NStep, Pair, Rows, Steps, Window, assert_same, stack, take
from support.limits import CAN_CAP_MEMORY, memory_cap
from support.streams import vector, with_goals

import replaybank as rb
from replaybank.core.ids import env_shift

LARGEST = 2**31 - 1
NO_COUNTS = [-1, -(2**63), 2**31, 2**63, 10**30, 0.5, math.nan, math.inf, "3", True, [1], np.arange(2)]
NO_FRACTIONS = [-1e-9, 1.5, math.nan, math.inf, None, "0.5", [0.5]]
NO_IDS = [None, 3, "ab", [[]], np.int32([1, 2, 3]), np.zeros((2, 0), np.int32), np.zeros(2), [2**40, 0], {}]
SHAPES = [(), (0,), (3, 0), (1,), (5,), (33,), (2, 1, 3), (1,) * 8, (2, 257)]
WORDS = [0, 1, -1, -2, LARGEST, -LARGEST - 1, 2**30, 2**29, 3 * 2**29]
BOUNDARIES = ["cross", "within", "pad", "align_end"]
SAMPLERS = [rb.Uniform(), rb.Prioritized(1.0, 1.0, 0.0), rb.Recent(LARGEST, 1e15), rb.Recent(1, 1e-3)]


class Hollow(Rows):
    """Rows without a single byte."""

    @staticmethod
    def row(n):
        return {"n": np.zeros(0, np.int32), "state": np.zeros((3, 0), np.float32)}


def hollow_beside_pixels(frames):
    pixels = np.uint8(np.arange(343)[:, None] * np.array(frames) % 251)
    return {"none": np.zeros((0, 3), np.float32), "pixels": pixels}


# The class, a source of writes for `num_envs`, and the options.
LAYOUTS = {
    "items": ("ItemBuffer", lambda envs: Rows(envs, False), {}),
    "items of no bytes": ("ItemBuffer", lambda envs: Hollow(envs, False), {}),
    "rows": ("SequenceBuffer", Rows, {}),
    "rows of no bytes": ("SequenceBuffer", Hollow, {}),
    "goals": ("ReplayBuffer", lambda envs: Steps(envs, with_goals), {}),
    "observations of no bytes": ("ReplayBuffer", lambda envs: Steps(envs, lambda _: np.zeros(0)), {}),
    "stacks deeper than the ring": (
        "ReplayBuffer",
        lambda envs: Steps(envs, np.int16, 9, (2,)),
        {"frame_stack": 9},
    ),
    "large and empty stacks": (
        "ReplayBuffer",
        lambda envs: Steps(envs, hollow_beside_pixels, 3),
        {"frame_stack": 3, "stack_axis": -1},
    ),
}


@pytest.fixture(autouse=True)
def capped():
    with memory_cap():
        yield


def refused(name, call, *args, **options):
    with pytest.raises((ValueError, TypeError), match=f"{name}.*expected"):
        call(*args, **options)


class Fuzzer:
    """Each `try_` method makes one kind of call, with arguments that are now extreme and now wrong."""

    def __init__(self, layout, envs, slots, sampler, folder):
        self.kind, source, options = LAYOUTS[layout]
        self.source, self.folder, self.goals = source(envs), folder, layout == "goals"
        self.envs, self.env_axis, self.slots = envs or 1, (envs,) if envs else (), slots
        self.prioritized = isinstance(sampler, rb.Prioritized)
        self.pair = Pair.make(
            HOST, self.kind, slots * self.envs, envs, example=self.source.example, sampler=sampler, **options
        )
        self.random = random.Random(f"{layout} {envs} {slots} {sampler}")
        self.pick = self.random.choice

    @property
    def buffer(self):
        return self.pair.buffer

    def array(self, values, shape, dtype):
        return np.array(self.random.choices(values, k=math.prod(shape)), dtype).reshape(shape)

    def good_ids(self, shape):
        """Live, stale, null and repeated ids."""
        pool = np.int32([(-1, -1), *self.pair.named, *self.buffer.ids()])
        return pool[self.array(range(len(pool)), shape, int)]

    def foreign_id(self):
        """Garbage, extremes, or the very next id of an env."""
        written, shift = self.pair.model.written, env_shift(self.envs)
        while True:
            env = self.random.randrange(self.envs)
            words = self.pick(
                [
                    np.int32([self.random.randint(-LARGEST, LARGEST) for _ in range(2)]),
                    self.array(WORDS, (2,), np.int32),
                    np.int64([(env << shift) + written[env]]).view(np.int32),
                ]
            )
            number = words.view(np.int64).item()
            env, count = divmod(number, 1 << shift)
            if number != -1 and not (0 <= env < self.envs and count < written[env]):
                return words

    def disguised(self, ids):
        """The same ids, laid out another way in memory."""
        unaligned = np.frombuffer(b"\0" + ids.tobytes(), np.int32, offset=1).reshape(ids.shape)
        return self.pick([ids, np.asfortranarray(ids), ids.repeat(2, -1)[..., ::2], np.int64(ids), unaligned])

    def view(self):
        window = Window(self.pick([1, min(2, self.slots), self.slots]), self.pick(BOUNDARIES))
        if self.kind != "ReplayBuffer":
            return window if self.kind == "SequenceBuffer" else Item()
        strategy = self.pick(["future", "final", "episode", "geometric"])
        hindsight = rb.Hindsight(lambda a, b: abs(a - b).sum(-1), strategy, self.pick([0, 1]))
        n_step, gamma = self.pick([1, 2, self.slots + 1, 769, LARGEST]), self.pick([0.0, 0.5, 1.0])
        return self.pick(
            [window, NStep(n_step, gamma), NStep(n_step, gamma, hindsight if self.goals else None)]
        )

    def words(self, count):
        # Goals are told apart by their values, so none may repeat.
        letters = "...." + (Steps.LETTERS.replace("=", "") if self.kind == "ReplayBuffer" else "T-")
        return [self.random.choices(letters, k=self.envs) for _ in range(count)]

    def priorities(self, shape):
        return self.array([0, 1e-45, 1, 3e38], shape, np.float32)

    def try_add(self):
        x, mask, options = self.source.one(*self.words(1))
        refused("mask", self.buffer.add, x, np.ones((*self.env_axis, self.pick([0, 2])), bool), **options)
        refused("priority", self.buffer.add, x, mask, priority=np.ones((4, 4)), **options)
        self.pair.add(x, mask, **options)

    def try_extend(self):
        length = self.pick([0, 1, self.slots, 2 * self.slots + 1, 33])
        xs, mask, options = take(self.source.many(self.words(length + 1)), slice(length))
        refused("mask", self.buffer.extend, xs, np.ones((length + 1, *self.env_axis), bool), **options)
        if self.prioritized:
            options["priority"] = self.priorities(mask.shape)
        self.pair.extend(xs, mask, **options)

    def try_cut_or_clear(self):
        if self.kind == "ItemBuffer" or self.random.random() < 0.3:
            self.pair.clear()
        else:
            refused("mask", self.buffer.cut, np.ones(self.pick([0, self.envs + 1]), bool))
            self.pair.cut(self.array([False, True], self.env_axis, bool))

    def try_get(self):
        view, ids = self.view(), self.good_ids(self.pick(SHAPES))
        record = view.get(self.buffer, self.disguised(ids))
        assert record.weight.shape == ids.shape[:-1]
        if ids.size:
            self.pair.check_record(record, view, ids)

    def try_sample(self):
        self.pair.check_sample(self.view(), self.pick([1, 31, 33, 513]))

    def try_update(self):
        ids = self.good_ids(self.pick(SHAPES[1:-1]))
        fresh = [self.source.entry(0, "-") for _ in range(3)]
        states = stack([getattr(each, "extras", each)["state"] for each in fresh])
        refused("state", self.buffer.update, ids, {"state": take(states, np.zeros(7, int))})
        values = {"state": take(states, self.array(range(3), ids.shape[:-1], int))}
        (self.pair if ids.size else self.buffer).update(ids, values)

    def try_priorities(self):
        ids = self.good_ids(self.pick(SHAPES))
        values = self.priorities(ids.shape[:-1])
        if not self.prioritized:
            refused("priorities", self.buffer.update_priorities, ids, values)
            return
        refused("priorities", self.buffer.update_priorities, ids, np.ones(7))
        if ids.size:
            bad = values.astype(float)
            bad.flat[-1] = self.pick([-1e-30, math.nan, math.inf, -math.inf])
            refused("priorities", self.buffer.update_priorities, ids, bad)
        self.pair.update_priorities(ids, values)
        expected = np.float32([entry.priority if entry else 0 for entry in self.pair.entries(ids)])
        assert_same(self.buffer.priorities(self.disguised(ids)), expected.reshape(values.shape))

    def try_foreign_ids(self):
        ids = self.good_ids(self.pick([shape for shape in SHAPES if 0 not in shape]))
        ids.reshape(-1, 2)[self.random.randrange(ids.size // 2)] = self.foreign_id()
        mixture, routed = rb.Mixture([self.buffer], [1.0]), np.append(ids, ids[..., :1] * 0, -1)
        refused("ids", mixture.update, routed, {})
        routed[..., :2], routed[..., 2] = -1, self.pick([1, -2, LARGEST])
        refused("ids", mixture.update, routed, {})
        for given in (self.disguised(ids), self.pick(NO_IDS)):
            refused("ids", self.view().get, self.buffer, given)
            refused("ids", self.buffer.update, given, {})
            if self.prioritized:
                refused("ids", self.buffer.priorities, given)
                refused("ids", self.buffer.update_priorities, given, np.ones(ids.shape[:-1]))

    def try_newest(self):
        refused("newest", self.buffer.ids, self.pick(NO_COUNTS))
        count = self.pick([0, 1, self.slots + 1, 2**16])
        ids, kept = self.buffer.ids(count), min(count, self.slots)
        assert ids.shape == (count, *self.env_axis, 2) and (ids[: count - kept] == -1).all()
        assert_same(ids[count - kept :], self.pair.slot_ids()[self.slots - kept :])

    def try_bad_numbers(self):
        count, ids = self.pick([0, *NO_COUNTS]), self.good_ids((2,))
        if len(self.buffer):
            refused("batch_size", self.view().sample, self.buffer, count)
        refused("beta", self.view().get, self.buffer, ids, beta=self.pick([-1, math.nan, "1"]))
        views = {}
        if self.kind != "ItemBuffer":
            length = self.pick([count, self.slots + 1, LARGEST])
            views = {"length": Window(length, self.pick(BOUNDARIES)), "boundaries": Window(1, count)}
            refused("length", views["length"].can_sample, self.buffer)
        if self.kind == "ReplayBuffer":
            views |= {"n_step": NStep(count), "gamma": NStep(2, self.pick(NO_FRACTIONS))}
        for name, view in views.items():
            refused(name, view.get, self.buffer, ids)
            refused(name, view.sample, self.buffer, 4)

    def try_copies(self):
        self.pair.buffer = copy.deepcopy(self.buffer)
        if self.random.random() < 0.3:
            self.buffer.save(self.folder)
            refused("capacity", rb.load, self.folder, capacity=self.pick([0, *NO_COUNTS[:-1]]))
            newest = np.cumsum([len(rows) for rows in self.pair.model.envs if rows], dtype=int) - 1
            assert_same(rb.load(self.folder, capacity=1).contents(), take(self.pair.model.contents(), newest))
            self.pair.buffer = rb.load(self.folder, cut=False)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_buffer_refuses_clearly_or_answers_as_the_model_does(layout, tmp_path):
    calls = [name for name in vars(Fuzzer) if name.startswith("try_")] + ["try_extend", "try_get"]
    sizes = [(None, 1), (1, 2), (3, 1), (2, 8), (None, 9)]
    samplers = random.Random(layout).sample([*SAMPLERS, SAMPLERS[1]], len(sizes))
    for (envs, slots), sampler in zip(sizes, samplers, strict=True):
        fuzzer = Fuzzer(layout, envs, slots, sampler, tmp_path)
        for name in fuzzer.random.sample(calls * 3, len(calls) * 3):
            getattr(fuzzer, name)()
            fuzzer.pair.check_contents()
            assert fuzzer.buffer.is_full() == fuzzer.pair.model.is_full()


@pytest.mark.skipif(not CAN_CAP_MEMORY, reason="These calls ask for many gigabytes.")
@pytest.mark.parametrize("sampler", SAMPLERS[:2])
def test_a_result_too_large_for_memory_raises_and_the_buffer_goes_on(sampler, tmp_path):
    fuzzer = Fuzzer("goals", 2, 8, sampler, tmp_path)
    fuzzer.source.play(fuzzer.pair, [".."] * 9)
    for call in (
        fuzzer.buffer.ids,
        *(lambda n, v=v: v.sample(fuzzer.buffer, n) for v in (NStep(), Window(2))),
    ):
        with pytest.raises((ValueError, MemoryError), match=r"memory|allocate"):
            call(LARGEST)
    fuzzer.pair.check_sample(NStep(2))


@pytest.mark.parametrize("shape", [(0,), (0, 3), (3, 0), (1,), (1, 1), (2, 0, 2), (3,) + (1,) * 8, (2, 33)])
def test_advantages_and_minibatches_of_odd_shapes_are_the_plain_sums(shape):
    reward = np.arange(math.prod(shape), dtype=np.float32).reshape(shape[::-1]).T
    zeros, never = np.broadcast_to(np.float32(0), shape), np.zeros(shape, bool)
    to_go = np.cumsum(reward[::-1], axis=0)[::-1]
    for mask in (None, ~never):
        assert_same(rb.gae(reward, zeros, zeros, never, gamma=1, gae_lambda=1, mask=mask), (to_go, to_go))
        assert_same(rb.vtrace(reward, zeros, zeros, zeros, never, gamma=1, mask=mask), (to_go, to_go))
    for position, other in itertools.product(range(1, 5), [(*shape, 2), (shape[0] + 1, *shape[1:])]):
        arrays = [reward, zeros, zeros, never, never]
        arrays[position] = np.zeros(other, arrays[position].dtype)
        refused("", rb.gae, *arrays, gamma=1, gae_lambda=1)
    dealt = [batch.data[batch.mask] for batch in rb.minibatches(reward, 2, batch_axes=range(len(shape)))]
    assert sorted(itertools.chain(*dealt)) == list(range(reward.size))


@pytest.mark.parametrize("observe", [vector, lambda _: np.zeros((2, 0))], ids=["vectors", "no bytes"])
@pytest.mark.parametrize(("envs", "rows"), [(1, 1), (3, 1), (2, 33)])
def test_rollouts_of_odd_sizes_give_back_the_real_steps(observe, envs, rows):
    source, rng = Steps(envs, observe), random.Random(rows)
    buffer = rb.RolloutBuffer(rows, envs, frame_stack=2)
    for letters in (Steps.LETTERS, "-", ".-"):
        written = [source.one(rng.choices(letters, k=envs))[:2] for _ in range(rng.randint(1, rows))]
        for step, mask in written:
            refused("value", buffer.add, step, mask, value=np.zeros(envs + 1))
            buffer.add(step, mask, value=np.zeros(envs))
        steps, mask = stack(written)
        refused("next_value", buffer.finish, np.zeros((len(mask) + 1, envs + 1)), gamma=1, gae_lambda=0)
        refused("gamma", buffer.finish, np.zeros(mask.shape), gamma=rng.choice(NO_FRACTIONS), gae_lambda=0)
        rollout = buffer.finish(np.ones(mask.shape), gamma=0, gae_lambda=0)
        assert_same(take(rollout.steps, mask), take(steps, mask))
        assert_same(rollout.advantage, steps.reward * mask)
