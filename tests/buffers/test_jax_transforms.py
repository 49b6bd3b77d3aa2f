"""The JAX buffers under jit, scan and vmap."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import JAX, Item, NStep, Pair, Rows, Steps, Window, assert_same, stack, step, take
from support.adapter import OnJax, to_numpy

import replaybank as rb
import replaybank.jax as rbx

INT = np.int32(0)
HISTORY = ["..", ".T", "-.", "U.", "..", "j-", "..", ".x", ".."]


def replayed(buffer, example, writes):
    """A pair given `writes` one at a time, outside jit."""
    pair = Pair(OnJax(buffer, buffer.init(example)), example)
    for t in range(len(writes[1])):
        x, mask, options = take(writes, t)
        pair.add(x, mask, **options)
    return pair


def test_buffers_are_frozen_hashable_values():
    def make(capacity=8):
        return rbx.ReplayBuffer(capacity, 2, {"pixels": 2}, {"pixels": 1}, sampler=rb.Prioritized())

    assert len({make(), make(), make(10)}) == 2
    assert rbx.ItemBuffer(4) != rbx.SequenceBuffer(4)
    with pytest.raises(AttributeError):
        make().capacity = 3


def test_buffer_is_a_jit_argument_and_compiles_once_however_full():
    traces = []

    @jax.jit
    def iteration(buffer, state, x, mask, gamma, beta):
        traces.append(buffer)
        state = buffer.add(state, x, mask)
        batch = buffer.sample(state, jax.random.key(0), 64, gamma=gamma, n_step=2, beta=beta)
        return buffer.update_priorities(state, batch.ids, batch.reward), batch, buffer.can_sample(state)

    def make():
        return rbx.ReplayBuffer(8, 2, min_size=3, sampler=rb.Prioritized(), episode_length=1)

    steps = Steps(2)
    pair = Pair(OnJax(make(), make().init(steps.example)), steps.example)
    for t, word in enumerate(["--", *HISTORY]):
        x, mask, _ = steps.one(word)
        gamma, beta = 1 - t / 16, t / 16
        pair.buffer.state, batch, ready = iteration(make(), pair.buffer.state, x, mask, gamma, beta)
        batch = to_numpy(batch)
        pair.model.add(x, mask)
        pair.learn_ids()
        pair.check_record(batch, NStep(2, gamma), batch.ids, beta)
        assert batch.mask.all() == (t > 0)
        assert ready == (len(pair.model) >= 3)
        pair.model.update_priorities(pair.entries(batch.ids), batch.reward)
    pair.check_contents()
    assert len(traces) == 1


@pytest.mark.parametrize(
    ("buffer", "source", "view"),
    [
        (rbx.ItemBuffer(8, 2, sampler=rb.Recent(half_life=4)), Rows(2, episodes=False), Item()),
        (rbx.SequenceBuffer(8, 2, sampler=rb.Prioritized()), Rows(2), Window(3, "within")),
        (rbx.ReplayBuffer(8, 2, 2, episode_length=1), Steps(2, np.float32, depth=2), NStep(3)),
    ],
    ids=["items", "rows", "steps"],
)
def test_scan_under_vmap_keeps_one_buffer_per_seed(buffer, source, view):
    def run(key, writes):
        def write(state, arguments):
            x, mask, options = arguments
            return buffer.add(state, x, mask, **options), None

        state, _ = jax.lax.scan(write, buffer.init(source.example), writes)
        arguments = (view.length, view.boundaries) if isinstance(view, Window) else ()
        options = {"gamma": view.gamma, "n_step": view.n_step} if isinstance(view, NStep) else {}
        return state, buffer.sample(state, key, 256, *arguments, **options)

    histories = [HISTORY, [".-"] * 3 + ["--"] * 6, ["--"] * 9]
    writes = [source.many(history) for history in histories]
    states, records = jax.jit(jax.vmap(run))(jax.random.split(jax.random.key(0), 3), stack(writes))
    for seed, each in enumerate(writes):
        pair = replayed(buffer, source.example, each)
        pair.buffer.state, record = jax.tree.map(lambda x, seed=seed: np.array(x)[seed], (states, records))
        pair.check_contents()
        starts = getattr(record, "start", record.ids)
        pair.check_record(record, view, starts)
        assert set(pair.entries(starts)) == (set(pair.model.shares(view.length, view.boundaries)) or {None})


def test_shard_map_keeps_one_buffer_per_device():
    buffer, split = rbx.SequenceBuffer(4, sampler=rb.Prioritized()), jax.sharding.PartitionSpec("device")

    def run(rows):
        state = buffer.extend(buffer.init(INT), rows, done=rows == 4)
        return buffer.sample(state, jax.random.key(0), 2, 3, "within").data

    mesh = jax.sharding.Mesh(jax.devices()[:1], ("device",))
    windows = jax.jit(jax.shard_map(run, mesh=mesh, in_specs=split, out_specs=split))(
        np.arange(6, dtype=np.int32)
    )
    assert windows.tolist() == [[2, 3, 4]] * 2


@pytest.mark.parametrize("write", ["add", "extend", "cut", "clear", "update", "update_priorities"])
def test_write_outside_jit_donates_the_state_but_not_the_input(write):
    buffer = rbx.SequenceBuffer(1000, sampler=rb.Prioritized())
    rows = jnp.ones((1, 16))
    state = buffer.add(buffer.init(rows[0]), rows[0])
    ids = buffer.ids(state, newest=1)
    arguments = {
        "add": [rows[0]],
        "extend": [rows],
        "update": [ids, rows],
        "update_priorities": [ids, rows[:, 0]],
    }
    arguments = arguments.get(write, [])

    def storage(state):
        return max(jax.tree.leaves(state), key=lambda leaf: leaf.nbytes).unsafe_buffer_pointer()

    address = storage(state)
    assert storage(getattr(buffer, write)(state, *arguments)) == address
    assert not any(argument.is_deleted() for argument in arguments)


def test_write_under_jit_and_any_read_leave_the_given_state_usable():
    buffer = rbx.ItemBuffer(8)
    state = buffer.add(buffer.init(INT), 1)
    later = jax.jit(buffer.add)(state, INT + 2)
    buffer.sample(state, jax.random.key(0), 1024)
    assert (buffer.contents(state).tolist(), buffer.contents(later).tolist()) == ([1], [1, 2])


def test_what_was_read_survives_later_writes():
    buffer = rbx.ItemBuffer(2)
    state = buffer.extend(buffer.init(INT), [1, 2])
    read = buffer.contents(state), buffer.size(state), buffer.is_full(state)
    buffer.clear(buffer.extend(state, [3, 4]))
    assert [np.asarray(each).tolist() for each in read] == [[1, 2], 2, True]


@pytest.mark.parametrize(
    ("value", "words"),
    [(np.int32(1), "uint8.*int32"), (np.float32(1), "uint8.*float32"), (np.uint8([1]), r"uint8\[1\]")],
)
def test_traced_value_is_refused_by_its_shape_and_dtype(value, words):
    buffer = rbx.ItemBuffer(2)
    with pytest.raises((ValueError, TypeError), match=rf"'x'.*{words}"):
        jax.jit(buffer.add)(buffer.init({"x": np.uint8(0)}), {"x": value})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda b, state, n: b.contents(state), "jit"),
        (lambda b, state, n: b.ids(state), "newest"),
        (lambda b, state, n: b.sample(state, jax.random.key(0), n, gamma=0.5), "batch_size.*static"),
        (lambda b, state, n: b.sample(state, jax.random.key(0), 1, gamma=0.5, n_step=n), "n_step.*static"),
    ],
)
def test_what_cannot_be_traced_says_so(call, message):
    buffer = rbx.ReplayBuffer(4)
    with pytest.raises((ValueError, TypeError), match=message):
        jax.jit(call)(buffer, buffer.init(step(0, 0)), 2)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Carry:
    hidden: object
    count: object
    name: str = dataclasses.field(default="lstm", metadata={"static": True})


def test_registered_dataclass_is_an_item():
    buffer = rbx.ItemBuffer(2)
    state = buffer.init(Carry(np.zeros(2, np.float32), INT))
    state = buffer.add(state, Carry(np.float32([1, 2]), INT + 3))
    state = jax.jit(buffer.add)(state, Carry(np.float32([4, 5]), INT + 6))
    expected = Carry(np.float32([[1, 2], [4, 5]]), np.int32([3, 6]))
    for got in buffer.contents(state), buffer.get(state, buffer.ids(state)).data:
        assert type(got) is Carry
        assert_same(got, expected)


def test_x64_changes_no_dtype_and_no_answer(x64):
    steps = Steps(2, np.float64, depth=2)
    pair = Pair.make(JAX, "ReplayBuffer", 8, 2, 2, example=steps.example, sampler=rb.Prioritized())
    steps.play(pair, HISTORY[:3])
    steps.extend(pair, HISTORY[3:])
    pair.update_priorities(pair.slot_ids(), np.arange(8.0).reshape(4, 2))
    pair.check_contents()
    pair.check_sample(NStep(2))
    pair.check_sample(Window(2, "within"))
    assert pair.slot_ids().dtype == np.int32


@pytest.mark.parametrize("depth", [1, 3])
def test_short_episodes_evict_early_and_typical_ones_fill_the_buffer_again(depth):
    steps = Steps(None, np.float32, depth)
    buffer = JAX.ReplayBuffer(60, None, depth, example=steps.example, episode_length=10)
    written = []
    for episode, keeps_all in ("." * 9 + "T", True), ("T", False), ("." * 9 + "U", True):
        for letter in (episode * 130)[:130]:
            written.append(steps.one(letter)[0])
            buffer.add(written[-1])
            assert buffer.is_full() == (len(written) >= 60)
        size = len(buffer)
        assert size == 60 if keeps_all else 0 < size < 60
        kept = stack(written[-size:])
        assert_same(buffer.contents(), kept)
        assert set(buffer.sample(1024, gamma=0.5).action) == set(kept.action)
