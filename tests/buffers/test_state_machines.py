"""Random sequences of writes, with the buffer compared to the model after each."""

import tempfile
from collections import Counter
from dataclasses import dataclass, field
from itertools import compress

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import (
    HOST,
    JAX,
    TORCH,
    Chunk,
    Item,
    NStep,
    Pair,
    Rows,
    Steps,
    Window,
    assert_shares,
    stack,
    take,
)
from support.checkpoints import load
from support.graphs import without_a_compiler
from support.model import Reader
from support.runtimes import COMPRESSED
from support.streams import Agents, vector, with_goals

import replaybank as rb

EXACT = rb.Prioritized(alpha=1.0, beta=1.0, eps=0.0)
PRIORITIES = st.sampled_from([0.0, 0.25, 1.0, 2.0, 7.5])


def channels_last(frames):
    """Frames of two channels each, joined on the last axis."""
    return np.concatenate([np.int16([[n, -n], [n + 1, 3]]) for n in frames], -1)


def per_key(frames):
    return {
        "pixels": np.uint16([frames, frames]),
        "depth": np.float16(frames[-2:])[:, None],
        "joints": (vector(frames), np.bool_(frames[-1] % 2)),
    }


def distance(achieved, desired):
    return abs(achieved - desired).sum(-1)


def success(achieved, desired):
    return (achieved == desired).all(-1)


@dataclass
class Setup:
    kind: str
    capacity: int
    num_envs: int | None
    views: list
    options: dict = field(default_factory=dict)
    stream: tuple = ()
    steps: type = Steps

    def source(self):
        if self.kind == "ReplayBuffer":
            return self.steps(self.num_envs, *self.stream)
        return Rows(self.num_envs, episodes=self.kind == "SequenceBuffer")


WINDOWS = [Window(3, name) for name in ("within", "align_end", "pad", "cross")]
GOALS = [
    NStep(2, hindsight=rb.Hindsight(distance, strategy, terminated_fn=success))
    for strategy in ("episode", "future", "final", "geometric")
]
PER_KEY = {"frame_stack": {"pixels": 3, "depth": 2}, "stack_axis": {"pixels": 1, "depth": 0}}

# Each set-up and view is compiled anew on JAX, so it takes only these: it reads two views and draws the first.
ON_BOTH = {
    "prioritized items": Setup("ItemBuffer", 5, 2, [Item()], {"sampler": EXACT, "min_size": 3}),
    "rows": Setup("SequenceBuffer", 13, 3, WINDOWS),
    "one slot": Setup("ReplayBuffer", 1, None, [NStep(2), Window(1)]),
    "channels last": Setup(
        "ReplayBuffer",
        5,
        None,
        [NStep(3), *WINDOWS[1:]],
        {"frame_stack": 3, "stack_axis": -1},
        (channels_last, 3, (2,)),
    ),
    "stacks per key": Setup(
        "ReplayBuffer", 8, 2, [NStep(3), *WINDOWS], PER_KEY | {"sampler": EXACT}, (per_key, 3)
    ),
}
ON_HOST = {
    "items": Setup("ItemBuffer", 3, None, [Item()]),
    "recent rows": Setup("SequenceBuffer", 12, 2, WINDOWS, {"sampler": rb.Recent(newest=6, half_life=3)}),
    "prioritized rows": Setup("SequenceBuffer", 9, 1, WINDOWS, {"sampler": EXACT, "min_size": 4}),
    "weighted goals": Setup(
        "ReplayBuffer", 12, 2, GOALS[1:3] + WINDOWS, {"sampler": rb.Weighted()}, (with_goals,)
    ),
    "steps": Setup("ReplayBuffer", 10, 3, [NStep(1), NStep(5), *WINDOWS]),
    "goals": Setup("ReplayBuffer", 12, 2, GOALS, {"sampler": rb.Prioritized()}, (with_goals,)),
}
LITTLE_ROOM = {"episode_length": 16}
SMALL_ROOM = {
    "steps in little room": Setup("ReplayBuffer", 12, 2, [NStep(3), WINDOWS[1]], LITTLE_ROOM),
    "stacks in little room": Setup(
        "ReplayBuffer",
        8,
        None,
        [NStep(2), WINDOWS[0]],
        {"episode_length": 4, "frame_stack": 3, "sampler": EXACT},
        (np.float32, 3),
    ),
}


class EvictingPair(Pair):
    """For a buffer short of room: the model drops as many of each env's oldest steps as it did."""

    def learn_ids(self):
        kept = set(self.buffer.contents().action.tolist())
        # A host buffer makes room, and so drops nothing.
        for rows in [] if isinstance(self.buffer, rb.ReplayBuffer) else self.model.envs:
            count = sum(int(entry.data.action) in kept for entry in rows)
            assert count or not rows, "the newest step was lost"
            del rows[: len(rows) - count]
        super().learn_ids()


def machine(runtime, setup):
    """Return a machine that writes to a buffer of `runtime` and reads it."""
    views = setup.views[:2] if runtime.is_jax else setup.views
    evicts = "episode_length" in setup.options
    prioritized = isinstance(setup.options.get("sampler"), rb.Prioritized | rb.Weighted)
    envs = setup.num_envs or 1
    env_shape = (envs,) if setup.num_envs else ()
    slots = -(-setup.capacity // envs)

    alphabet = "...." + (setup.steps.LETTERS if setup.kind == "ReplayBuffer" else "T-")
    # Goals are told apart by their values, so none may repeat.
    letters = st.sampled_from(alphabet.replace("=", "") if views[0] in GOALS else alphabet)
    words = st.lists(letters, min_size=envs, max_size=envs)
    lengths = st.just(2 * slots + 1) if runtime.is_jax else st.integers(1, 2 * slots + 1)

    def priorities(data, shape):
        count = int(np.prod(shape))
        return np.float32(data.draw(st.lists(PRIORITIES, min_size=count, max_size=count))).reshape(shape)

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.source = setup.source()
            self.pair = (EvictingPair if evicts else Pair).make(
                runtime,
                setup.kind,
                setup.capacity,
                setup.num_envs,
                example=self.source.example,
                **setup.options,
            )
            self.seen = [self.pair.slot_ids()]

        def some_ids(self, data):
            """Live, stale, null and repeated ids, in one shape."""
            pool = np.reshape(self.seen[::-1], (-1, 2))
            picks = st.integers(0, len(pool) - 1)
            return pool[data.draw(st.lists(picks, min_size=slots * envs, max_size=slots * envs))].reshape(
                self.seen[0].shape
            )

        @rule(batch=st.lists(words, min_size=1, max_size=3), data=st.data())
        def add(self, batch, data):
            for word in batch:
                given = prioritized and data.draw(st.booleans())
                self.source.add(self.pair, word, **{"priority": priorities(data, env_shape)} if given else {})

        @rule(length=lengths, data=st.data())
        def extend(self, length, data):
            real = data.draw(st.lists(words, min_size=1, max_size=length))
            options = {"priority": priorities(data, (length, *env_shape))} if prioritized else {}
            self.source.extend(self.pair, real + ["-" * envs] * (length - len(real)), **options)

        @precondition(lambda self: not runtime.is_jax)
        @rule(batch=st.lists(words, min_size=1, max_size=slots + 2))
        def write_with_no_mask(self, batch):
            first, *rest = ["".join(word).replace("-", ".") for word in batch]
            x, _, options = self.source.one(first)
            self.pair.add(x, **options)
            if rest:
                xs, _, options = self.source.many(rest)
                self.pair.extend(xs, **options)

        @precondition(lambda self: setup.kind != "ItemBuffer")
        @rule(mask=st.lists(st.booleans(), min_size=envs, max_size=envs))
        def cut(self, mask):
            self.pair.cut(np.reshape(mask, env_shape))

        @precondition(lambda self: len(self.seen) % 4 == 0)
        @rule()
        def clear(self):
            self.pair.clear()

        @rule(data=st.data())
        def update(self, data):
            ids = self.some_ids(data)
            fresh = [self.source.entry(0, "-") for _ in range(slots * envs)]
            state = stack([getattr(each, "extras", each)["state"] for each in fresh])
            index = np.arange(slots * envs).reshape(ids.shape[:-1])
            self.pair.update(ids, {"state": take(state, index)})

        @precondition(lambda self: setup.kind == "ReplayBuffer")
        @rule(data=st.data())
        def relabel(self, data):
            pair, ids = self.pair, self.some_ids(data).reshape(-1, 2)
            if data.draw(st.booleans()):
                ids[:envs] = self.seen[-1][-1]  # Each env's newest step, whose episode may be running.
            shape = (len(ids), *np.shape(self.source.example.terminated))
            labels, entries = data.draw(arrays(bool, shape)), pair.entries(ids)
            is_last = np.array([not entry or pair.model.episode(entry)[-1] is entry for entry in entries])
            if not is_last.all():
                with pytest.raises(ValueError, match="got a step inside an episode"):
                    pair.buffer.update(ids, terminated=labels, mask=np.ones(len(ids), bool))
            pair.buffer.update(ids, terminated=labels, mask=is_last)
            pair.model.relabel(list(compress(entries, is_last)), labels[is_last])

        @precondition(lambda self: setup.kind != "ItemBuffer")
        @rule(data=st.data())
        def list_episodes(self, data):
            pair, ids = self.pair, self.some_ids(data)
            got, expected = pair.buffer.episodes(), pair.model.episodes()
            columns = pair.entries(got.start), got.env, got.length, got.finished
            assert list(zip(*columns, strict=True)) == [
                (e[0], e[0].env, len(e), e[-1].done) for e in expected
            ]
            if setup.kind == "ReplayBuffer":
                assert got.returns.tolist() == [sum(s.data.reward for s in e).tolist() for e in expected]
                assert got.terminated.tolist() == [e[-1].data.terminated.tolist() for e in expected]
            steps = [step for entry in pair.entries(ids) if entry for step in pair.model.episode(entry)]
            assert pair.entries(pair.buffer.episode_ids(ids)) == steps

        @precondition(lambda self: prioritized)
        @rule(data=st.data())
        def update_priorities(self, data):
            ids = self.some_ids(data)
            self.pair.update_priorities(ids, priorities(data, ids.shape[:-1]))

        @precondition(lambda self: prioritized)
        @rule(method=st.sampled_from(["exclude", "exclude", "include"]), data=st.data())
        def exclude_or_include(self, method, data):
            getattr(self.pair, method)(self.some_ids(data))
            if setup.kind != "ItemBuffer" and not runtime.is_jax:
                assert self.pair.entries(self.pair.buffer.ids(margin=(0, 0))) == self.pair.model.with_margin(
                    0, 0
                )

        @rule(view=st.sampled_from(views), data=st.data())
        def read(self, view, data):
            self.pair.check_get(view, self.some_ids(data))
            self.pair.check_sample(views[0] if runtime.is_jax else view, 256)

        @precondition(lambda self: not runtime.is_jax)
        @rule()
        def find_by_age(self):
            self.pair.check_ages()

        @invariant()
        def holds_what_the_model_holds(self):
            self.pair.check_contents()
            self.pair.check_get(views[len(self.seen) % len(views)])
            self.seen.append(self.pair.slot_ids())
            assert evicts or self.pair.buffer.is_full() == self.pair.model.is_full()

    return Machine


CASES = [
    (HOST, ON_BOTH | ON_HOST),
    (COMPRESSED, ON_BOTH | ON_HOST),
    (JAX, ON_BOTH | SMALL_ROOM),
    (TORCH, ON_BOTH | ON_HOST | SMALL_ROOM),
]


@pytest.mark.parametrize(
    ("runtime", "setup"),
    [
        pytest.param(runtime, setups[name], id=f"{'compressed' if runtime.compress else runtime.name}-{name}")
        for runtime, setups in CASES
        for name in setups
    ],
)
def test_buffer_follows_the_model_through_any_sequence_of_calls(runtime, setup):
    examples = settings().max_examples // (2 if runtime == HOST else 5)
    run_state_machine_as_test(machine(runtime, setup), settings=settings(max_examples=examples))


@pytest.mark.filterwarnings("error:A repeated call")
@pytest.mark.parametrize("name", ["prioritized rows", "steps", "stacks in little room"])
def test_calls_that_compile_themselves_follow_the_model(name, monkeypatch):
    without_a_compiler(monkeypatch, graphs=True)
    monkeypatch.setattr("replaybank.torch.calling.repeats_needed", lambda *_: 3)
    options = settings(max_examples=settings().max_examples // 20 + 1, stateful_step_count=50)
    run_state_machine_as_test(machine(TORCH, (ON_HOST | SMALL_ROOM)[name]), settings=options)


def travelling_machine(stops, setup):
    """Return a machine that also has cursors and future ids, and moves to any of `stops` through a checkpoint.

    The buffer is made on the first stop. The model, the ids and the cursors stay the same all the way.
    """
    on_jax = stops[0].is_jax
    reads = [(3, 3, 1, True)] + [(2, 2, 0, False), (9, 4, 3, False)] * (not on_jax)
    compressed = ["obs", "extras/state"] if setup.kind == "ReplayBuffer" else ["state"]

    class Travelling(machine(stops[0], setup)):
        def __init__(self):
            super().__init__()
            self.runtime, self.folder = stops[0], tempfile.TemporaryDirectory()
            self.readers = [self.new_reader(), self.new_reader()]

        def teardown(self):
            self.folder.cleanup()

        def new_reader(self):
            return self.pair.buffer.cursor(), Reader(self.pair.model)

        @rule(runtime=st.sampled_from(stops))
        def move(self, runtime):
            before = self.pair.buffer
            before.save(self.folder.name)
            options = {"compress": runtime.compress and compressed} if runtime.is_host else {}
            self.runtime, self.pair.buffer = runtime, load(runtime, self.folder.name, cut=False, **options)
            assert self.pair.buffer.num_added == sum(self.pair.model.written)
            assert self.pair.buffer.noticed_cuts == before.noticed_cuts

        @precondition(lambda self: len(self.seen) % 4 == 1)
        @rule()
        def start_reading_again(self):
            self.readers[1] = self.new_reader()

        @rule(number=st.integers(0, 1), read=st.sampled_from(reads))
        def unread(self, number, read):
            (cursor, reader), (batch_size, length, overlap, fill) = self.readers[number], read
            pair, view = self.pair, Window(length)
            waiting = [len(reader.waiting(env)) for env in range(setup.num_envs)]
            assert pair.buffer.backlog(cursor).tolist() == waiting
            drawable = view.shares(pair.model) if fill else {}
            if fill and not drawable and max(waiting) < length and self.runtime.is_host:
                with pytest.raises(rb.NotEnoughData):
                    pair.buffer.unread(cursor, batch_size, length, overlap=overlap, fill=True)
                return
            windows, cursor = pair.buffer.unread(cursor, batch_size, length, overlap=overlap, fill=fill)
            firsts, starts = reader.unread(batch_size, length, overlap), pair.entries(windows.start)
            count, self.readers[number] = len(firsts), (cursor, reader)
            assert starts[:count] == firsts and cursor.skipped == reader.skipped
            assert all(start in (drawable or [None]) for start in starts[count:])
            drawn_weights = pair.model.weights([*starts[count:], None])[:-1]
            np.testing.assert_allclose(windows.weight, [1] * count + [*drawn_weights], rtol=2e-5)
            pair.check_record(
                windows.replace(weight=np.float32(pair.model.weights(starts))), view, windows.start
            )

        @rule(decay=st.sampled_from([0.5] if on_jax else [0.5, None]), data=st.data())
        def future_ids(self, decay, data):
            pair, ids = self.pair, self.some_ids(data)
            shares = Counter()
            for entry in pair.entries(ids):
                rest = pair.model.rest_of_episode(entry) if entry else [None]
                masses = (decay or 1.0) ** np.arange(len(rest))
                shares.update({(entry, later, k): masses[k] / masses.sum() for k, later in enumerate(rest)})
            ids = np.stack([ids] * 32)
            later, distance = pair.buffer.future_ids(ids, decay=decay)
            assert_shares(zip(pair.entries(ids), pair.entries(later), distance.flat, strict=True), shares)

    return Travelling


STEP_CHUNKS = Chunk(
    {"obs": [-2, 0, 1], "next_obs": 1, "terminated": [0, 2], "extras/state": -1}, margin=(1, 1)
)
ROW_CHUNKS = Chunk({"state": [-1, 0, 3], "n": 1}, "zero", (1, 0))
EPISODES = Window(4, "episode")
TRAVELLERS = {
    "rows": Setup(
        "SequenceBuffer", 18, 3, [ROW_CHUNKS, EPISODES, *WINDOWS], {"sampler": rb.Prioritized(period=2)}
    ),
    "weighted stacks": Setup(
        "ReplayBuffer",
        12,
        2,
        [NStep(3), STEP_CHUNKS, EPISODES, WINDOWS[0]],
        LITTLE_ROOM | PER_KEY | {"sampler": rb.Weighted(period=2)},
        (per_key, 3),
    ),
    "agents": Setup(
        "ReplayBuffer",
        16,
        2,
        [STEP_CHUNKS, NStep(3), EPISODES, WINDOWS[0]],
        LITTLE_ROOM | {"frame_stack": {"observation": 2}, "sampler": rb.Prioritized(1.0, 1.0, 0.0, period=2)},
        steps=Agents,
    ),
    "stacks per key": Setup(
        "ReplayBuffer",
        14,
        2,
        [EPISODES, STEP_CHUNKS, NStep(2), WINDOWS[1]],
        LITTLE_ROOM | PER_KEY | {"sampler": rb.Recent(newest=10, half_life=4, period=3)},
        (per_key, 3),
    ),
    "steps": Setup(
        "ReplayBuffer",
        36,
        2,
        [NStep(3), STEP_CHUNKS, EPISODES],
        LITTLE_ROOM | {"sampler": rb.Uniform(period=2)},
    ),
}
ALL_STOPS, QUICK_STOPS = [JAX, HOST, TORCH, COMPRESSED], [TORCH, COMPRESSED, HOST]


@pytest.mark.parametrize("name", TRAVELLERS)
@pytest.mark.parametrize("stops", [ALL_STOPS, QUICK_STOPS], ids=["jax", "torch"])
def test_buffer_follows_the_model_from_one_runtime_to_the_next(stops, name):
    setup = TRAVELLERS[name]
    if stops is ALL_STOPS and setup.kind == "ReplayBuffer" and settings().derandomize:
        pytest.skip(
            "JAX compiles anew for each episode_length that a load picks. Use --hypothesis-profile=explore."
        )
    options = settings(max_examples=settings().max_examples // 10, stateful_step_count=40)
    run_state_machine_as_test(travelling_machine(stops, setup), settings=options)
