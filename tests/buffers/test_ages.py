"""The calls that a sampling rule is made of: `ids_at`, `age`, `sizes` and `sample_ids`, and `contents(fields)`."""

import numpy as np
import pytest
from support import HOST, TORCH, Pair, Rows, assert_same, assert_shares
from support.filled import HISTORIES, filled, rows_of, samplers
from support.mixtures import mix

import replaybank as rb
import replaybank.torch as rbt

NULL = [-1, -1]


def six_steps(runtime):
    """Capacity 4, after steps 0 to 5."""
    return rows_of(runtime, range(6), capacity=4, running=True)


def three_envs(runtime, kind="ReplayBuffer", sampler="uniform"):
    if kind != "ItemBuffer":
        return filled(runtime, kind, samplers(period=2)[sampler])
    source = Rows(3, episodes=False)
    pair = Pair.make(runtime, kind, 33, 3, example=source.example, sampler=samplers()[sampler])
    source.play(pair, zip(*HISTORIES, strict=True))
    return pair


def test_ages_count_back_from_the_newest_step(runtime):
    buffer = six_steps(runtime)
    ids = buffer.ids_at([0, 3, 4])
    assert buffer.get(ids, 1).data["obs"][:2, 0].tolist() == [5, 2] and ids[2].tolist() == NULL
    assert_same(buffer.age(ids), np.int32([0, 3, -1]))
    assert_same(buffer.sizes(), np.array(4, np.int32))
    buffer.add({"obs": np.int32(6), "action": np.int32(6)})
    assert buffer.age(ids).tolist() == [1, -1, -1]
    buffer.clear()
    assert buffer.ids_at([0, 3, 4]).tolist() == [NULL] * 3 and buffer.sizes() == 0


@pytest.mark.parametrize("kind", ["ItemBuffer", "SequenceBuffer", "ReplayBuffer"])
def test_every_age_of_every_env_is_as_in_the_model(runtime, kind):
    three_envs(runtime, kind).check_ages()


def test_an_age_that_no_step_has_gives_a_null_id_and_never_wraps(runtime):
    buffer = six_steps(runtime)
    for ages in ([-1, 2**31 - 1, -(2**31)], [2**32, 2**32 + 1, -(2**63)], np.uint64([2**63, 2**64 - 1, 4])):
        assert buffer.ids_at(ages).tolist() == [NULL] * 3


def test_ages_come_in_any_integer_dtype_order_and_shape(runtime):
    buffer = six_steps(runtime)
    newest_first = buffer.ids()[::-1]
    for ages in (np.uint8([3, 0, 1]), np.arange(6, dtype=">i2")[2::-1], range(3), 2, np.int8(1), []):
        assert_same(buffer.ids_at(ages), newest_first[np.array(ages, int)])
    assert_same(buffer.ids_at([3, 0, 1], [0, 0, 0]), newest_first[[3, 0, 1]])
    assert buffer.age(buffer.ids_at(2)).tolist() == 2


def test_one_age_or_one_env_stands_for_all(runtime):
    pair = three_envs(runtime)
    envs = pair.model.envs
    assert pair.entries(pair.buffer.ids_at(1, [2, 0, 1])) == [envs[2][-2], envs[0][-2], envs[1][-2]]
    assert pair.entries(pair.buffer.ids_at([0, 2, 1], 1)) == [envs[1][-1], envs[1][-3], envs[1][-2]]


@pytest.mark.parametrize("runtime", [HOST, TORCH], ids=["host", "torch"])
def test_a_buffer_without_a_layout_has_no_steps(runtime):
    buffer = runtime.ReplayBuffer(8, 2, example=None)
    assert buffer.sizes().tolist() == [0, 0] and buffer.ids_at([0], [1]).tolist() == [NULL]
    with pytest.raises(ValueError, match="env: expected numbers from 0 to 1, got 2"):
        buffer.ids_at([0], [2])
    with pytest.raises(rb.NotEnoughData):
        buffer.sample_ids(4)


def test_bad_arguments_are_refused(runtime):
    buffer = three_envs(runtime).buffer
    for error, message, call in [
        (TypeError, "age: expected integers, got float64", lambda: buffer.ids_at([0.5], [0])),
        (TypeError, "age: expected integers, got bool", lambda: buffer.ids_at([True], [0])),
        (TypeError, "age: expected an array of numbers", lambda: buffer.ids_at(None, 0)),
        (TypeError, "env: expected integers, got float64", lambda: buffer.ids_at(0, 1.5)),
        (ValueError, "env: expected each age's env, as the buffer has 3", lambda: buffer.ids_at([0])),
        (ValueError, "env: expected numbers from 0 to 2, got 3", lambda: buffer.ids_at([0, 0], [0, 3])),
        (ValueError, "env: expected numbers from 0 to 2, got -1", lambda: buffer.ids_at([0], -1)),
        (ValueError, "from 0 to 2, got 4294967296", lambda: buffer.ids_at([0], [2**32])),
        (ValueError, r"env: expected the shape of age, \[2\]", lambda: buffer.ids_at([0, 1], [0, 1, 2])),
        (ValueError, r"ids: expected int32\[..., 2\]", lambda: buffer.age([0, 1, 2])),
        (ValueError, "batch_size: expected", lambda: buffer.sample_ids(0)),
        (ValueError, "margin: expected it alone", lambda: buffer.sample_ids(4, 2, margin=(0, 1))),
        (ValueError, "fields: .* got 'obs/pixel'.*'obs/pixels'", lambda: buffer.contents(["obs/pixel"])),
        (TypeError, "fields: expected a list of paths", lambda: buffer.contents("reward")),
        (TypeError, "fields: expected a list of paths", lambda: buffer.contents([0])),
        (ValueError, "at: expected one of 'oldest', 'newest'", lambda: buffer.cursor(at="end")),
        (ValueError, "overflow: expected one of", lambda: buffer.future_ids(buffer.ids(), overflow="wrap")),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.parametrize("sampler", samplers())
def test_ids_are_drawn_with_the_samplers_chances(runtime, sampler):
    pair = three_envs(runtime, sampler=sampler)
    draw, model = pair.buffer.sample_ids, pair.model
    assert_shares(pair.entries(draw(2000)), model.shares())
    if not runtime.is_jax:  # PyTorch runs the same engine, and needs no compiling.
        assert_shares(pair.entries(draw(2000, 3, "within")), model.shares(3, "within"))
        assert_shares(pair.entries(draw(2000, 3)), model.shares(3))
        assert_shares(pair.entries(draw(2000, margin=(1, 1))), model.chunk_shares(1, 1))


@pytest.mark.parametrize(
    "sampler", [rb.Weighted(), rb.Prioritized(alpha=1, eps=0)], ids=["weighted", "prioritized"]
)
def test_excluded_steps_are_never_drawn_but_keep_their_ages(runtime, sampler):
    buffer = rows_of(runtime, range(6), capacity=4, running=True, sampler=sampler)
    buffer.update_priorities(buffer.ids_at(range(4)), np.float32([1, 3, 5, 0]))
    buffer.exclude(buffer.ids_at([2, 9, 9, 9]))
    assert_shares(buffer.age(buffer.sample_ids(2000)), {0: 1, 1: 3})
    buffer.exclude(buffer.ids_at(range(4)))
    assert buffer.age(buffer.ids_at(range(4))).tolist() == [0, 1, 2, 3]
    with pytest.raises(rb.NotEnoughData):
        buffer.sample_ids(2000)


def test_the_ids_of_items_are_those_that_sample_would_draw(runtime):
    one, other = (three_envs(runtime, "ItemBuffer").buffer for _ in range(2))
    for _ in range(2):
        assert_same(one.sample_ids(64), other.sample(64).ids)


def test_the_host_refuses_more_ids_than_fit_in_memory(monkeypatch):
    buffer = six_steps(HOST)
    monkeypatch.setattr("replaybank.core.memory.machine_memory", lambda: 1000)
    with pytest.raises(ValueError, match="batch_size: expected data that fits in 1,000 bytes"):
        buffer.sample_ids(1000)


def test_the_host_warns_before_drawing_starts_among_steps_that_do_not_follow_each_other():
    buffer, obs = rb.ReplayBuffer(2000), np.arange(2000)
    buffer.extend(rb.Step(obs, obs, np.zeros(2000), -obs, np.zeros(2000, bool)))
    buffer.add(rb.Step(-1999, 0, 0.0, 0, False))
    with pytest.warns(UserWarning, match="obs was not the next_obs"):
        buffer.sample_ids(1, 2, "within")


def test_with_no_such_window_no_id_is_drawn(runtime):
    with pytest.raises(rb.NotEnoughData):
        rows_of(runtime, range(2), range(2), capacity=4).sample_ids(8, 3, "within")


def test_contents_gives_the_named_fields_by_path_in_the_order_given(runtime):
    pair = three_envs(runtime)
    steps = pair.model.contents()
    expected = {
        "reward": steps.reward,
        "next_obs/pixels": steps.next_obs["pixels"],
        "extras": steps.extras,
        "terminated": steps.terminated,
    }
    got = pair.buffer.contents([*expected, "reward"])
    assert_same(got, expected)
    assert runtime.is_jax or list(got) == list(expected)  # The adapter for JAX sorts the keys.
    assert pair.buffer.contents([]) == {}


def test_contents_gives_the_named_fields_of_items(runtime):
    pair = three_envs(runtime, "ItemBuffer")
    assert_same(pair.buffer.contents(("state/1",)), {"state/1": pair.model.contents()["state"][1]})


def test_a_mixture_gives_each_id_its_age_in_its_own_member(runtime):
    members = [six_steps(runtime), six_steps(runtime)]
    mixture = mix(members)
    windows = mixture.sample(64, 1)
    members[1].add({"obs": np.int32(6), "action": np.int32(6)})
    age = np.int32(5 + windows.source - windows.data["obs"][:, 0])
    assert_same(mixture.age(windows.start), np.where(age < 4, age, -1))
    assert set(age.tolist()) == {0, 1, 2, 3, 4}


def test_a_shared_buffer_counts_what_another_handle_adds():
    owner = rb.ReplayBuffer(8, 2, example=rb.Step(0, 0, 0.0, 0, False), shared=True)
    other, cursor = rb.attach(owner.name), owner.cursor(at="newest")
    for t in range(6):
        other.add(rb.Step(t, 0, float(t), t + 1, False), env=1)
    assert owner.sizes().tolist() == [0, 4] and owner.backlog(cursor).tolist() == [0, 4]
    assert owner.get(owner.ids_at([0, 3], 1), gamma=1).obs.tolist() == [5, 2]
    assert set(other.age(owner.sample_ids(200)).tolist()) == {0, 1, 2, 3}
    assert owner.contents(["reward"])["reward"].tolist() == [2, 3, 4, 5]


@pytest.mark.parametrize("load", [rb.load, rbt.load], ids=["host", "torch"])
def test_a_loaded_buffer_gives_the_same_ids_at_each_age(runtime, load, tmp_path):
    buffer = six_steps(runtime)
    buffer.save(tmp_path)
    assert load(tmp_path).ids_at(range(5)).tolist() == buffer.ids_at(range(5)).tolist()


def test_a_cursor_at_the_newest_step_reads_only_what_comes_later(runtime):
    buffer = six_steps(runtime)
    cursor = buffer.cursor(at="newest")
    assert buffer.backlog(cursor) == 0
    for number in np.int32([6, 7, 8]):
        buffer.add({"obs": number, "action": number})
    windows, cursor = buffer.unread(cursor, 2, 2)
    assert windows.data["obs"][0].tolist() == [6, 7] and not windows.mask[1].any() and cursor.skipped == 0
