"""Mixture: exact shares, and ids that find their way back."""

import copy
import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import HOST, JAX, Steps, assert_drawn_evenly, assert_same, assert_shares, chain, stack, step
from support.checkpoints import load
from support.mixtures import mix

import replaybank as rb
import replaybank.jax as rbx
from replaybank.jax import sharding

EXACT = rb.Prioritized(alpha=1.0, beta=1.0, eps=0.0)
UNIFORM = rb.Uniform()
HALVES = [0.5, 0.5]


def hundred(runtime, first, sampler=EXACT):
    """The items `first` to `first + 99`."""
    buffer = runtime.ItemBuffer(100, example=np.int32(0), sampler=sampler, seed=first)
    buffer.extend(np.arange(first, first + 100, dtype=np.int32))
    return buffer


def stored(buffer):
    return buffer.priorities(buffer.ids())


def test_two_prioritized_buffers_give_128_rows_each_and_every_item_comes_up(runtime):
    mixture = mix([hundred(runtime, 0), hundred(runtime, 100)])
    batches = [mixture.sample(256) for _ in range(30)]
    for batch in batches:
        assert isinstance(batch, rb.Batch)
        assert_same(batch.source, np.int32([0, 1] * 128))
        assert_same(batch.data // 100, batch.source)
        assert batch.mask.all() and (batch.weight == 1).all()
    drawn = np.concatenate([batch.data for batch in batches])
    assert_drawn_evenly(drawn, range(200))
    assert (drawn[::2] == drawn[1::2] - 100).mean() < 0.05, "the members draw the same positions"
    assert len(mixture) == 200


def test_every_prefix_is_less_than_a_row_from_the_shares():
    random = np.random.default_rng(0)
    members = [hundred(HOST, 100 * number, UNIFORM) for number in range(6)]
    cases = [[1.0], [0.1, 0.9], [1 / 3] * 3, [0.25, 0, 0.75], np.float32([0.7, 0.2, 0.1])]
    for shares in cases + [random.dirichlet([0.5] * random.integers(2, 7)) for _ in range(200)]:
        size = random.choice([1, 2, 3, 5, 8, 13, 300])
        batch = rb.Mixture(members[: len(shares)], shares).sample(size)
        counts = np.cumsum(batch.data[:, None] // 100 == np.arange(len(shares)), axis=0)
        assert np.abs(counts - np.arange(1, size + 1)[:, None] * np.array(shares)).max() < 1


@pytest.mark.parametrize(
    ("shares", "size"), [([0.1] * 10, 8), ([0.99, 0.01], 32), ([0.3, 0, 0.7], 1), ([0.5, 0.15, 0.35], 10)]
)
def test_each_member_gives_its_share_rounded_down_or_up_and_exactly_on_average(runtime, shares, size):
    mixture = mix([hundred(runtime, 100 * number, UNIFORM) for number in range(len(shares))], shares)
    if runtime.is_jax:
        draw = jax.jit(jax.vmap(lambda key: mixture.buffer.sample(mixture.state, key, size)))
        batches = jax.device_get(draw(jax.random.split(jax.random.key(0), 600)))
    else:
        batches = jax.tree.map(lambda *rows: np.stack(rows), *(mixture.sample(size) for _ in range(600)))
    assert_same(batches.data // 100, batches.source)
    assert batches.mask.all() and (batches.weight == 1).all()
    for member, part in enumerate(np.multiply(shares, size)):
        rows, low = (batches.source == member).sum(axis=1), int(part)
        assert_shares(rows, {low: low + 1 - part, low + 1: part - low} if part > low else {low: 1})


def test_a_rounded_members_weights_are_scaled_among_the_rows_that_it_gives(runtime):
    members = [hundred(runtime, 0), hundred(runtime, 100)]
    for member in members:
        member.update_priorities(member.ids(), np.arange(1, 101, dtype=np.float32))
    mixture = mix(members)
    for _ in range(20):
        batch = mixture.sample(3)
        priority = batch.data % 100 + 1
        least = [priority[batch.source == source].min() for source in batch.source]
        np.testing.assert_allclose(batch.weight, least / priority, rtol=1e-5)


def test_an_empty_member_stops_every_draw_even_if_its_part_is_under_one_row(runtime):
    members = [hundred(runtime, 0), runtime.ItemBuffer(100, example=np.int32(0))]
    for _ in range(5):
        with pytest.raises(rb.NotEnoughData):
            mix(members, [0.99, 0.01]).sample(4)


def test_the_members_seeds_fix_the_rounding_even_if_each_batch_has_a_new_mixture(runtime):
    def sources():
        members = [hundred(runtime, 0, UNIFORM), hundred(runtime, 100, UNIFORM)]
        kept = mix(members)  # On JAX it holds the keys.
        return [(kept if runtime.is_jax else mix(members)).sample(1).source.item() for _ in range(20)]

    assert sources() == sources() and set(sources()) == {0, 1}


def test_shards_of_a_mixture_keep_weight_1_when_a_part_is_rounded_to_no_row():
    members = [hundred(JAX, 0, UNIFORM), hundred(JAX, 100, UNIFORM)]
    mixture = mix(members)

    def shard(_):
        return sharding.sample(mixture.buffer, mixture.state, jax.random.key(0), 1, axis="shard")

    batch = jax.vmap(shard, axis_name="shard")(jnp.arange(16))
    assert set(batch.source.ravel().tolist()) == {0, 1} and (batch.weight == 1).all()


def test_priorities_go_to_the_member_that_the_row_came_from(runtime):
    members = [hundred(runtime, 0), hundred(runtime, 100)]
    mixture = mix(members)
    batch = mixture.sample(256)
    mixture.update_priorities(batch.ids, np.float32(batch.data + 2))
    expected = np.ones(200, np.float32)
    expected[batch.data] = batch.data + 2
    assert_same(np.concatenate([stored(member) for member in members]), expected)
    assert_same(mixture.priorities(batch.ids), expected[batch.data])


def test_uniform_members_are_skipped_and_each_member_scales_its_own_weights(runtime):
    offline, online = hundred(runtime, 0, UNIFORM), hundred(runtime, 100)
    online.update_priorities(online.ids(), np.float32([1, 3] + [0] * 98))
    mixture = mix([offline, online])
    for options, weight in ({}, 1 / 3), ({"beta": 0.5}, 3**-0.5):
        batch = mixture.sample(256, **options)
        assert_shares(batch.data[batch.source == 1], {100: 1, 101: 3})
        np.testing.assert_allclose(batch.weight, np.where(batch.data == 101, weight, 1), rtol=1e-5)
        assert_same(mixture.get(batch.ids, **options), batch)
    mixture.update_priorities(batch.ids, np.float32(np.where(batch.source, 5, 9)))
    assert stored(online).tolist() == [5, 5] + [0] * 98
    assert mixture.priorities(batch.ids).tolist() == [0, 5] * 128


def test_update_and_get_follow_ids_and_skip_the_stale(runtime):
    members = [hundred(runtime, 0), hundred(runtime, 100)]
    mixture = mix(members)
    batch = mixture.sample(256)
    members[1].extend(np.arange(200, 300, dtype=np.int32))
    mixture.update(batch.ids, -batch.data)
    expected = np.arange(100, dtype=np.int32)
    expected[batch.data[::2]] *= -1
    assert_same(members[0].contents(), expected)
    assert members[1].contents().tolist() == list(range(200, 300))
    again = mixture.get(batch.ids)
    assert_same(again.mask, batch.source == 0)
    assert_same(again.data, np.where(batch.source, 0, -batch.data))


def test_transitions_from_buffers_of_different_envs_take_the_calls_options(runtime):
    offline = runtime.ReplayBuffer(4, example=step(0, 0))
    offline.extend(stack(chain(0, 1, 2, rewards=[1, 2], terminated=True)))
    online = runtime.ReplayBuffer(8, 1, example=step(0, 0), sampler=EXACT)
    online.extend(stack([stack([each]) for each in chain(10, 11, 12, rewards=[4, 8])]))
    mixture = mix([offline, online], [0.25, 0.75])
    batch = mixture.sample(128, gamma=0.5, n_step=2)
    assert isinstance(batch, rb.Transitions) and batch.source.sum() == 96
    rows = zip(batch.source, batch.obs, batch.reward, batch.next_obs, batch.discount, strict=True)
    assert set(rows) == {(0, 0, 2, 2, 0), (0, 1, 2, 2, 0), (1, 10, 8, 12, 0.25), (1, 11, 8, 12, 0.5)}

    windows = mixture.sample_sequences(128, 2, "pad")
    rows = zip(windows.source, *windows.data.next_obs.T, strict=True)
    assert set(rows) == {(0, 1, 2), (0, 2, 0), (1, 11, 12), (1, 12, 0)}
    assert_same(mixture.get_sequences(windows.start, 2, "pad"), windows)


def test_windows_route_by_start_and_by_step_and_padding_is_ignored(runtime):
    members = [runtime.SequenceBuffer(4, example=np.int32(0), sampler=EXACT) for _ in range(2)]
    mixture = mix(members)
    members[0].extend(np.int32([1, 2]))
    assert not mixture.can_sample(2, "pad")
    members[1].extend(np.int32([11, 12]))
    assert mixture.can_sample(2, "pad") and not mixture.can_sample(length=3)
    windows = mixture.sample(64, length=2, boundaries="pad")
    assert (windows.ids.shape, windows.start.shape) == ((64, 2, 3), (64, 3))
    mixture.update_priorities(windows.start, np.float32(windows.data[:, 0]))
    mixture.update(windows.ids, windows.data + 100)
    assert [stored(member).tolist() for member in members] == [[1, 2], [11, 12]]
    assert [member.contents().tolist() for member in members] == [[101, 102], [111, 112]]


def test_members_may_store_one_layout_with_and_without_frame_sharing():
    members = [rb.ReplayBuffer(8, frame_stack=depth, seed=0) for depth in (1, 3)]
    for member in members:
        Steps(observe=np.int16, depth=3).play(member, "..T..")
    batch = rb.Mixture(members, HALVES).sample(32, gamma=1.0)
    assert_same(batch.obs[::2], batch.obs[1::2])


def test_empty_member_stops_the_draw_unless_its_share_is_0():
    full, twin, empty = hundred(HOST, 0), hundred(HOST, 0), rb.ItemBuffer(4)
    assert not mix([full, empty]).can_sample()
    with pytest.raises(rb.NotEnoughData, match=r"buffers\[1\]"):
        mix([full, empty]).sample(8)
    mixture = mix([full, empty], [1, 0])
    assert mixture.can_sample()
    batch = mixture.sample(8)
    assert_same(batch.data, twin.sample(8).data)
    assert_same(mixture.get(batch.ids), batch)
    assert mixture.get(batch.ids[:0]).data.shape == (0,)


def test_empty_member_empties_the_whole_jax_batch():
    members = [hundred(JAX, 1), JAX.ItemBuffer(100, example=np.int32(0), sampler=EXACT)]
    mixture = mix(members)
    assert not mixture.can_sample()
    batch = mixture.buffer.sample(mixture.state, jax.random.key(0), 256)
    assert not (batch.mask.any() or batch.weight.any() or batch.data.any())
    mixture.update_priorities(batch.ids, np.full(256, 7, np.float32))
    assert (stored(members[0]) == 1).all()


def test_jax_mixture_is_an_argument_of_jit_and_its_state_a_carry():
    mixed = mix([hundred(JAX, 0, UNIFORM), hundred(JAX, 100)])
    mixture = mixed.buffer
    assert {mixture: 1}[rbx.Mixture(mixture.buffers, HALVES)]
    assert mixture != rbx.Mixture(mixture.buffers, [0.25, 0.75])

    @jax.jit
    def train(mixture, state):
        def update(state, key):
            batch = mixture.sample(state, key, 8)
            return mixture.update_priorities(state, batch.ids, batch.data.astype(jnp.float32)), batch

        return jax.lax.scan(update, state, jax.random.split(jax.random.key(0), 3))

    mixed.state, batches = train(mixture, mixed.state)
    drawn = np.unique(np.asarray(batches.data)[:, 1::2])
    assert stored(mixed.members[1]).tolist() == [n if n in drawn else 1 for n in range(100, 200)]


def test_host_mixture_survives_pickle_and_deepcopy():
    mixture = mix([hundred(HOST, 0), hundred(HOST, 100)])
    copies = [pickle.loads(pickle.dumps(mixture)), copy.deepcopy(mixture)]
    expected = mixture.sample(16)
    for each in copies:
        assert_same(each.sample(16), expected)


@pytest.mark.parametrize("module", [rb, rbx])
def test_bad_members_and_shares_are_refused(module):
    one, two = module.ItemBuffer(4), module.ItemBuffer(4)
    foreign = (rbx if module is rb else rb).ItemBuffer(4)
    for buffers, shares, error, message in [
        ([one, two], [0.5, 0.6], ValueError, "sum of 1, got 1.1"),
        ([one, two], [1.5, -0.5], ValueError, r"shares\[0\]"),
        ([one, two], [np.nan, 1], ValueError, r"shares\[0\]"),
        ([one, two], [1], ValueError, "one for each buffer"),
        ([one, two], 0.5, TypeError, "shares: expected a list"),
        ([], [], ValueError, "at least one"),
        (one, [1], TypeError, "buffers: expected a list"),
        ([one, module.SequenceBuffer(4)], HALVES, TypeError, r"buffers\[1\].*ItemBuffer.*SequenceBuffer"),
        ([foreign, one], HALVES, TypeError, r"buffers\[0\]"),
    ]:
        with pytest.raises(error, match=message):
            module.Mixture(buffers, shares)


@pytest.mark.parametrize("other", [np.float32(0), np.int32([0, 0]), {"x": np.int32(0)}])
def test_different_layouts_are_refused(runtime, other):
    with pytest.raises(ValueError, match=r"buffers\[1\]: expected the layout of buffers\[0\].*int32\[\]"):
        mix([hundred(runtime, 0), runtime.ItemBuffer(4, example=other)]).sample(8)


def test_layout_that_comes_with_a_later_write_is_checked_too():
    late = rb.ItemBuffer(4)
    mixture = mix([hundred(HOST, 0), late])
    late.add(0.5)
    with pytest.raises(ValueError, match="float64"):
        mixture.sample(8)
    with pytest.raises(ValueError, match="each buffer once"):
        mix([late, late])


def test_refused_calls_change_no_member(runtime):
    members = [hundred(runtime, 0), hundred(runtime, 100)]
    mixture = mix(members)
    ids, twos = mixture.sample(256).ids, np.full(256, 2, np.float32)
    with pytest.raises(ValueError, match=r"int32\[\.\.\., 3\]"):
        mixture.update_priorities(ids[:, :2], twos)
    with pytest.raises(ValueError, match=r"int32\[\.\.\., 2\]"):
        members[0].update_priorities(ids, twos)
    with pytest.raises(ValueError, match="one for each id"):
        mixture.update_priorities(ids, twos[1:])
    with pytest.raises(TypeError, match="expected int32"):
        mixture.update(ids, twos)
    with pytest.raises(TypeError, match="mixture of ReplayBuffers"):
        mixture.sample_sequences(8, 2)
    for number, member in enumerate(members):
        assert (stored(member) == 1).all()
        assert member.contents().tolist() == list(range(100 * number, 100 * number + 100))


@pytest.mark.parametrize(("word", "value", "priority"), [(2, 2, 2), (2, -1, 2), (0, 5000, 2), (2, 1, np.nan)])
def test_one_bad_row_changes_nothing_on_the_host_and_is_skipped_on_a_device(runtime, word, value, priority):
    members = [hundred(runtime, 0), hundred(runtime, 100)]
    mixture = mix(members)
    batch, priorities = mixture.sample(256), np.float32([2] * 255 + [priority])
    batch.ids[-1, word] = value
    expected = np.ones(200, np.float32)
    if not runtime.is_host:
        mixture.update_priorities(batch.ids, priorities)
        expected[batch.data[:-1]] = 2
        assert mixture.ignored_priorities() == np.isnan(priority)
    else:
        with pytest.raises(ValueError, match=r"gave out|finite"):
            mixture.update_priorities(batch.ids, priorities)
    assert_same(np.concatenate([stored(member) for member in members]), expected)


def test_priority_calls_need_a_prioritized_member(runtime):
    mixture = mix([hundred(runtime, 0, UNIFORM), hundred(runtime, 100, UNIFORM)])
    ids = mixture.sample(256).ids
    for call in (
        lambda: mixture.update_priorities(ids, np.ones(256)),
        lambda: mixture.priorities(ids),
        lambda: mixture.sample(256, beta=0.5),
    ):
        with pytest.raises(ValueError, match="Prioritized"):
            call()


def test_jax_state_must_be_the_tuple_of_the_members():
    mixed = mix([hundred(JAX, 0, UNIFORM), hundred(JAX, 100)])
    first, second = mixed.state
    for state, error in (first, TypeError), ((first,), ValueError), ((second, first), ValueError):
        with pytest.raises(error, match="state: expected"):
            mixed.buffer.can_sample(state)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Pose:
    y: np.int32
    x: np.int32


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("runtime", [HOST, JAX], ids=["host", "jax"])
def test_a_dataclass_mixes_with_the_named_tuple_that_a_load_makes_of_it(runtime, order, tmp_path):
    live = runtime.ItemBuffer(4, example=Pose(np.int32(0), np.int32(0)))
    live.add(Pose(np.int32(1), np.int32(2)))
    live.save(tmp_path)
    mixture = mix([live, load(runtime, tmp_path)][::order], HALVES)
    batch = mixture.sample(2)
    for data in batch.data, mixture.get(batch.ids).data:
        assert (data.y.tolist(), data.x.tolist()) == ([1, 1], [2, 2])
