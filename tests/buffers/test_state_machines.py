"""Random sequences of writes, with the buffer compared to the model after each."""

import copy
import pickle
import tempfile
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import compress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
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
    assert_same,
    assert_shares,
    stack,
    take,
)
from support.adapter import OnJax
from support.checkpoints import load
from support.graphs import without_a_compiler
from support.model import Reader
from support.robot_files import demos, lerobot
from support.runtimes import COMPRESSED
from support.streams import Agents, vector, with_goals
from support.torch_adapter import OnTorch
from support.views import at_path

import replaybank as rb
from replaybank import datasets

EXACT = rb.Prioritized(alpha=1.0, beta=1.0, eps=0.0)
pytestmark = pytest.mark.filterwarnings("ignore:frame_stack saves no memory")

CAMERA = "images.top"
PRIORITIES = [0.0, 0.25, 1.0, 2.0, 7.5]
# Hypothesis is slow to draw an array element by element, so it draws a seed for the array.
SEEDS = st.integers(0, 2**16)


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
    takes_steps = True

    @property
    def is_prioritized(self):
        return isinstance(self.options.get("sampler"), rb.Prioritized | rb.Weighted)

    @property
    def evicts(self):
        return self.options.get("episode_length") is not None

    def pair(self, runtime, example):
        make = (EvictingPair if self.evicts else Pair).make
        return make(runtime, self.kind, self.capacity, self.num_envs, example=example, **self.options)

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
        {"episode_length": 4, "frame_stack": 3, "sampler": rb.Weighted()},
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
    prioritized, envs = setup.is_prioritized, setup.num_envs or 1
    env_shape = (envs,) if setup.num_envs else ()
    slots = -(-setup.capacity // envs)

    alphabet = "...." + (setup.steps.LETTERS if setup.kind == "ReplayBuffer" else "T-")
    # Goals are told apart by their values, so none may repeat.
    letters = st.sampled_from(alphabet.replace("=", "") if views[0] in GOALS else alphabet)
    words = st.lists(letters, min_size=envs, max_size=envs)
    lengths = st.just(2 * slots + 1) if runtime.is_jax else st.integers(1, 2 * slots + 1)

    def priorities(data, shape):
        return np.float32(np.random.default_rng(data.draw(SEEDS)).choice(PRIORITIES, shape))

    def flags(data, shape):
        return np.random.default_rng(data.draw(SEEDS)).random(shape) < 0.5

    class Machine(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.runtime, self.source = runtime, setup.source()
            self.pair = setup.pair(runtime, self.source.example)
            self.seen = [self.pair.slot_ids()]

        def some_ids(self, data):
            """Live, stale, null and repeated ids, in one shape."""
            pool, shape = np.concatenate(self.seen[::-1]).reshape(-1, 2), self.seen[0].shape[:-1]
            rng, live = np.random.default_rng(data.draw(SEEDS)), self.seen[-1].size // 2
            return pool[rng.integers(rng.choice([live, live, len(pool)], shape))]

        @precondition(lambda self: setup.takes_steps)
        @rule(batch=st.lists(words, min_size=1, max_size=3), data=st.data())
        def add(self, batch, data):
            for word in batch:
                given = prioritized and data.draw(st.booleans())
                self.source.add(self.pair, word, **{"priority": priorities(data, env_shape)} if given else {})

        @precondition(lambda self: setup.takes_steps)
        @rule(length=lengths, data=st.data())
        def extend(self, length, data):
            real = data.draw(st.lists(words, min_size=1, max_size=length))
            options = {"priority": priorities(data, (length, *env_shape))} if prioritized else {}
            self.source.extend(self.pair, real + ["-" * envs] * (length - len(real)), **options)

        @precondition(lambda self: setup.takes_steps and not runtime.is_jax)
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

        @precondition(lambda self: len(self.seen) % (4 if setup.takes_steps else 20) == 0)
        @rule()
        def clear(self):
            self.pair.clear()

        @rule(data=st.data())
        def update(self, data):
            ids = self.some_ids(data)
            fresh = [self.source.entry(0, "-") for _ in range(ids.size // 2)]
            state = stack([getattr(each, "extras", each)["state"] for each in fresh])
            index = np.arange(len(fresh)).reshape(ids.shape[:-1])
            self.pair.update(ids, {"state": take(state, index)})

        @precondition(lambda self: setup.kind == "ReplayBuffer")
        @rule(data=st.data())
        def relabel(self, data):
            pair, ids = self.pair, self.some_ids(data).reshape(-1, 2)
            if data.draw(st.booleans()):
                ids[:envs] = self.seen[-1][-1]  # Each env's newest step, whose episode may be running.
            shape = (len(ids), *np.shape(self.source.example.terminated))
            labels, entries = flags(data, shape), pair.entries(ids)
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
            pair, ids = self.pair, self.some_ids(data)
            masked = runtime.is_jax or data.draw(st.booleans())
            getattr(pair, method)(ids, flags(data, ids.shape[:-1]) if masked else None)
            if setup.kind != "ItemBuffer":
                margin = (0, 0) if runtime.is_jax else data.draw(st.sampled_from([(0, 0), (1, 1)]))
                assert pair.entries(pair.buffer.ids(margin=margin)) == pair.model.with_margin(*margin)

        @rule(view=st.sampled_from(views), data=st.data())
        def read(self, view, data):
            self.pair.check_get(view, self.some_ids(data))
            self.pair.check_sample(views[0] if runtime.is_jax else view, 256)

        @precondition(lambda self: prioritized or not (runtime.is_jax and settings().derandomize))
        @rule(view=st.sampled_from(views[:1] if runtime.is_jax else views))
        def choose_steps(self, view):
            pair, path = self.pair, "extras/state" if setup.kind == "ReplayBuffer" else "state"
            pair.check_ages()
            pair.check_sample_ids(view, 256)
            assert_same(pair.buffer.contents([path]), {path: at_path(pair.model.contents(), path)})

        @invariant()
        def holds_what_the_model_holds(self):
            self.pair.check_contents()
            self.pair.check_get(views[len(self.seen) % len(views)])
            self.seen.append(self.pair.slot_ids())
            assert setup.evicts or self.pair.buffer.is_full() == self.pair.model.is_full()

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
    examples = settings().max_examples // (3 if runtime == HOST else 5 if runtime.is_jax else 8)
    run_state_machine_as_test(machine(runtime, setup), settings=settings(max_examples=examples))


def reading_machine(runtime, setup):
    """Return a machine that also has cursors and future ids."""
    reads = [(3, 3, 1, True)] + [(2, 2, 0, False), (9, 4, 3, False)] * (not runtime.is_jax)
    futures = [(0.5, "redraw"), (0.5, "clip")] + [(None, "redraw")] * (not runtime.is_jax)

    class Reading(machine(runtime, setup)):
        def __init__(self):
            super().__init__()
            self.readers = [self.new_reader("oldest"), self.new_reader("newest")]

        def new_reader(self, at):
            return self.pair.buffer.cursor(at=at), Reader(self.pair.model, at)

        @precondition(lambda self: len(self.seen) % 2)
        @rule(at=st.sampled_from(["newest", "oldest"]))
        def start_reading_again(self, at):
            self.readers[1] = self.new_reader(at)
            self.unread(1, reads[0])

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

        @rule(future=st.sampled_from(futures), data=st.data())
        def future_ids(self, future, data):
            pair, ids, (decay, overflow) = self.pair, self.some_ids(data), future
            shares = Counter()
            for entry in pair.entries(ids):
                rest = pair.model.rest_of_episode(entry) if entry else [None]
                masses = (decay or 1.0) ** np.arange(len(rest))
                if overflow == "clip":
                    masses[-1] /= 1 - decay  # The last step also gets the masses of all distances past it.
                shares.update({(entry, later, k): masses[k] / masses.sum() for k, later in enumerate(rest)})
            ids = np.stack([ids] * 32)
            later, distance = pair.buffer.future_ids(ids, decay=decay, overflow=overflow)
            assert_shares(zip(pair.entries(ids), pair.entries(later), distance.flat, strict=True), shares)

    return Reading


def travelling_machine(stops, setup):
    """Return a machine that is also pickled, copied, resized, and moved to any of `stops` through a checkpoint.

    The buffer is made on the first stop. The model, the ids and the cursors stay the same all the way.
    """
    compressed = ["obs", "extras/state"] if setup.kind == "ReplayBuffer" else ["state"]
    resizes = not (stops[0].is_jax and settings().derandomize)  # JAX compiles anew for each capacity.
    capacities = [None] + [4 * setup.num_envs, setup.capacity, setup.capacity + 3] * resizes

    class Travelling(reading_machine(stops[0], setup)):
        def __init__(self):
            super().__init__()
            self.folder, self.metadata = tempfile.TemporaryDirectory(), {}

        def teardown(self):
            self.folder.cleanup()

        @initialize(data=st.data())
        def begin_with_some_steps(self, data):
            self.extend(2 * self.pair.model.slots + 1, data)

        def arrive(self, buffer, is_resumed):
            """Go on with a buffer that was made from the present one."""
            assert buffer.num_added == sum(self.pair.model.written)
            assert buffer.noticed_cuts == self.pair.buffer.noticed_cuts
            if self.runtime.is_host:
                assert buffer.metadata == self.metadata
                buffer.metadata["calls"] = self.metadata["calls"] = [len(self.seen), "so far"]
            if is_resumed and setup.kind == "SequenceBuffer":
                self.pair.model.resume()
            self.pair.buffer = buffer

        @rule(
            runtime=st.sampled_from(stops),
            capacity=st.sampled_from(capacities),
            cut=st.booleans(),
            shared=st.booleans(),
        )
        def move(self, runtime, capacity, cut, shared):
            self.pair.buffer.save(self.folder.name)
            options = {"compiled": setup.options.get("compiled")} if runtime.is_torch else {}
            if runtime.is_host:
                options = (
                    {"compress": compressed} if runtime.compress else {"compress": False, "shared": shared}
                )
            self.runtime = runtime
            self.arrive(load(runtime, self.folder.name, capacity=capacity, cut=cut, **options), cut)
            if capacity:
                self.pair.model.resize(capacity)

        @rule(is_pickled=st.booleans())
        def duplicate(self, is_pickled):
            self.arrive(duplicated(self.pair.buffer, is_pickled), is_pickled and not self.runtime.is_jax)

        @precondition(lambda self: self.runtime.is_torch)
        @rule(clear=st.booleans(), data=st.data())
        def go_back_to_a_state_dict(self, clear, data):
            buffer = self.pair.buffer
            state, stray = copy.deepcopy(buffer.state_dict()), copy.deepcopy(self.source)
            stray.play(buffer, ["." * setup.num_envs, "T" * setup.num_envs])
            if setup.is_prioritized:
                buffer.update_priorities(self.seen[-1], np.full(self.seen[-1].shape[:-1], 99, np.float32))
                buffer.exclude(self.some_ids(data))
            if clear:
                buffer.clear()
            buffer.load_state_dict(state)
            self.arrive(buffer, True)

        @precondition(lambda self: setup.steps is Steps and setup.kind == "ReplayBuffer")
        @rule()
        def read_as_a_dataset(self):
            buffer, episodes = self.pair.buffer, self.pair.model.episodes()
            if kept := [each for each in episodes if not all(step.excluded for step in each)]:
                source = (
                    (buffer.buffer, buffer.state)
                    if self.runtime.is_jax
                    else getattr(buffer, "buffer", buffer)
                )
                dataset = datasets.read(source)
                assert dataset.lengths.tolist() == [len(each) for each in kept]
                assert dataset.terminated.tolist() == [each[-1].data.terminated for each in kept]

    return Travelling


def duplicated(buffer, is_pickled):
    """Return a deep copy of a buffer, or what its pickle gives, in the same kind of adapter."""

    def again(value):
        return pickle.loads(pickle.dumps(value)) if is_pickled else copy.deepcopy(value)

    if isinstance(buffer, OnJax):
        return OnJax(*again((buffer.buffer, buffer.state)))
    return OnTorch(again(buffer.buffer)) if isinstance(buffer, OnTorch) else again(buffer)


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
        {"episode_length": None} | PER_KEY | {"sampler": rb.Weighted(period=2)},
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


@pytest.mark.filterwarnings("error:A repeated call")
@pytest.mark.parametrize("name", ["steps", "stacks in little room"])
def test_calls_that_compile_themselves_follow_the_model(name, monkeypatch):
    without_a_compiler(monkeypatch, graphs=True)
    monkeypatch.setattr("replaybank.torch.calling.repeats_needed", lambda *_: 3)
    options = settings(max_examples=settings().max_examples // 20, stateful_step_count=50)
    run_state_machine_as_test(machine(TORCH, (ON_HOST | SMALL_ROOM)[name]), settings=options)


@pytest.mark.filterwarnings("error:A repeated call")
@pytest.mark.parametrize("name", ["rows", "weighted stacks"])
def test_buffer_that_compiles_every_call_follows_the_model_through_copies_and_states(name, monkeypatch):
    without_a_compiler(monkeypatch, graphs=True)
    if name != "rows" and settings().derandomize:
        pytest.skip("Each copy traces its calls anew. Use --hypothesis-profile=explore.")
    monkeypatch.setattr("replaybank.torch.calling.MOST_FORMS", 100)
    setup = replace(TRAVELLERS[name], options=TRAVELLERS[name].options | {"compiled": True})
    options = settings(max_examples=settings().max_examples // 20, stateful_step_count=16)
    run_state_machine_as_test(travelling_machine([TORCH], setup), settings=options)


class Twins:
    """A lazy buffer and a decoded one, or a mixture with each. Both get every call, and must answer alike."""

    def __init__(self, lazy, decoded):
        self.lazy, self.decoded = lazy, decoded

    def __len__(self):
        return self.__getattr__("__len__")()

    def __getattr__(self, name):
        lazy, decoded = getattr(self.lazy, name), getattr(self.decoded, name)

        def call(*args, **options):
            try:
                expected = decoded(*args, **options)
            except (ValueError, rb.NotEnoughData) as error:
                with pytest.raises(type(error)):
                    lazy(*args, **options)
                raise
            got = lazy(*args, **options)
            for one, other in zip(got, expected, strict=True) if type(got) is tuple else [(got, expected)]:
                assert_same(one, other)
            return got

        return call if callable(lazy) else lazy


def as_written_by_steps(episode):
    """Give a dataset's episode the action, reward and extras of `Steps`."""
    n = np.arange(len(episode.action), dtype=np.int32) + np.int32(episode.action[0].sum() * 10)
    return episode._replace(action=n, reward=np.float32(n), extras={"n": n, "state": np.float32([n, -n]).T})


@dataclass
class LazySetup(Setup):
    path: Path | None = None
    takes_steps = False

    def load(self, video, **more):
        options = {"num_envs": self.num_envs, "last_row": "keep", "seed": 0, "video": video}
        return rb.ReplayBuffer.from_dataset(
            self.path, transform=as_written_by_steps, **options | self.options | more
        )

    @cached_property
    def twins(self):
        """The lazy buffer and the decoded one as they were loaded. A machine changes only copies of them."""
        return self.load("lazy"), self.load("decoded", cache=None)

    def pair(self, runtime, example):
        """The model is given the decoded buffer's steps."""
        lazy, decoded = copy.deepcopy(self.twins)
        steps, envs = decoded.contents(), np.arange(self.num_envs)
        pair = Pair(Twins(lazy, decoded), take(steps, 0))
        for number, env in enumerate(envs.repeat(decoded.sizes())):
            pair.model.add(take(steps, [number] * len(envs)), envs == env)
        pair.learn_ids()
        assert "video='lazy'" in repr(pair.buffer.lazy)
        return pair


def lazy_machine(setup):
    """Return a machine that does all but add steps to a lazy buffer and its decoded twin."""

    class Lazy(reading_machine(HOST, setup)):
        @rule(is_pickled=st.booleans())
        def duplicate(self, is_pickled):
            twins = self.pair.buffer
            self.pair.buffer = Twins(*(duplicated(each, is_pickled) for each in (twins.lazy, twins.decoded)))
            assert "video='lazy'" in repr(self.pair.buffer.lazy)

        @rule(runtime=st.sampled_from([HOST, TORCH]), background=st.booleans(), data=st.data())
        def save(self, runtime, background, data):
            with tempfile.TemporaryDirectory() as folder:
                saving, saved = (
                    self.pair.buffer.lazy.save(folder, background=background),
                    copy.copy(self.pair),
                )
                if background:
                    saved.model, saved.named = copy.deepcopy((saved.model, saved.named))
                    self.update(data)
                    saving.result()
                saved.buffer = load(runtime, folder)
                assert rb.load(folder).metadata == self.pair.buffer.decoded.metadata
            saved.check_contents()
            saved.check_sample(setup.views[0], 256)

        @precondition(lambda self: all(view.shares(self.pair.model) for view in setup.views))
        @rule(view=st.sampled_from(setup.views), priority=st.sampled_from(PRIORITIES))
        def mix(self, view, priority):
            pair, others = self.pair, [copy.deepcopy(setup.twins[1]) for _ in range(2)]
            members = zip((pair.buffer.lazy, pair.buffer.decoded), others, strict=True)
            mixture = Twins(*(rb.Mixture(each, [0.5, 0.5]) for each in members))
            drawn = view.sample(mixture, 8)
            ids = drawn.start if isinstance(view, Window) else drawn.ids
            view.get(mixture, ids)
            ours = pair.entries(ids[drawn.source == 0, :2])
            assert len(ours) == 4 and set(ours) <= view.shares(pair.model).keys()
            if setup.is_prioritized:
                mixture.update_priorities(ids, np.full(8, priority, np.float32))
                pair.model.update_priorities(ours, [priority] * 4)

    return Lazy


FRAME_CHUNKS = Chunk({"obs": [-1, 0, 0], f"next_obs/{CAMERA}": 2, "extras/state": [0, 1]}, "zero", (0, 1))
LAZY = {
    "weighted images": ("image", 2, {"sampler": rb.Weighted()}),
    "prioritized video in stacks, cached": (
        "video",
        3,
        {"sampler": EXACT, "frame_stack": {CAMERA: 3}, "stack_axis": {CAMERA: -1}, "cache": "cache"},
    ),
    "recent video, compressed": ("video", 1, {"sampler": rb.Recent(newest=9), "compress": ["obs", "extras"]}),
}


@pytest.mark.parametrize(("camera", "num_envs", "options"), LAZY.values(), ids=LAZY)
def test_lazy_buffer_follows_the_model_and_its_decoded_twin(camera, num_envs, options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # For the cache.
    path = lerobot(tmp_path / "set", demos((4, 1, 5, 3, 2)), camera=camera)
    views = [NStep(3), FRAME_CHUNKS, WINDOWS[1], EPISODES]
    setup = LazySetup("ReplayBuffer", 0, num_envs, views, options | {"image_size": (8, 8)}, path=path)
    run_state_machine_as_test(
        lazy_machine(setup), settings=settings(max_examples=settings().max_examples // 10)
    )
