"""A loaded buffer is the one that was saved, on either runtime."""

import pickle
import subprocess
import sys

import jax
import numpy as np
import pytest
from support import HOST, JAX, Item, NStep, Pair, Steps, Window, assert_same, chain, step
from support.adapter import OnJax
from support.checkpoints import load, read_manifest, stream, words

import replaybank as rb
import replaybank.jax as rbx
from replaybank import checkpoint
from replaybank.host.buffer import engine_of

VIEWS = {"ItemBuffer": Item(), "SequenceBuffer": Window(3, "pad"), "ReplayBuffer": Window(3, "pad")}
PRIORITIES = np.arange(24, dtype=np.float32).reshape(12, 2)


def played(runtime, kind, count, **more):
    source, letters, options = stream(kind)
    pair = Pair.make(runtime, kind, 24, 2, example=source.example, **options, **more)
    source.play(pair, words(0, count, letters))
    return pair, source, letters


def check(pair, kind):
    pair.learn_ids()
    pair.check_contents()
    pair.check_get(VIEWS[kind])


@pytest.mark.parametrize("kind", VIEWS)
def test_a_buffer_loaded_again_and_again_goes_on_as_the_model_does(runtime, kind, tmp_path):
    pair, source, letters = played(runtime, kind, 0)
    for turn, count in enumerate([0, 1, 4, 30, 7, 2, 13, 1, 1, 1, 1, 5, 9, 3]):
        source.play(pair, words(turn, count, letters))
        pair.update_priorities(pair.slot_ids(), PRIORITIES % (9 - turn % 7))
        if turn == 4 and kind != "ItemBuffer":
            pair.cut(np.array([True, False]))
        if turn == 5:
            pair.clear()
        pair.buffer.save(tmp_path)
        pair.buffer = load(runtime, tmp_path, cut=False)
        check(pair, kind)
    pair.check_sample(VIEWS[kind])


@pytest.mark.parametrize("kind", VIEWS)
def test_each_runtime_loads_what_the_other_saved(runtime, kind, tmp_path):
    pair, source, _ = played(runtime, kind, 30)
    pair.update_priorities(pair.slot_ids(), PRIORITIES)
    source.play(pair, [".."])
    pair.buffer.save(tmp_path)
    pair.buffer = load(HOST if runtime.is_jax else JAX, tmp_path, cut=False)
    check(pair, kind)
    source.play(pair, [".."])
    check(pair, kind)


@pytest.mark.parametrize("kind", VIEWS)
def test_both_runtimes_write_the_same_files_for_the_same_writes(kind, tmp_path):
    for runtime in (HOST, JAX):
        played(runtime, kind, 40)[0].buffer.save(tmp_path / runtime.name)
    host, device = (read_manifest(tmp_path / name) for name in ("host", "jax"))
    assert {key for key in host if host[key] != device[key]} <= {"generator", "options", "checksum"}


def go_on(buffer, writes):
    batches = []
    for steps, mask, _ in writes:
        buffer.add(steps, mask)
        batches.append(batch := buffer.sample(16, gamma=0.9, n_step=2))
        buffer.update_priorities(batch.ids, batch.reward * np.float32(0.37))
    return batches


SCRIPT = """
import pickle, sys
import replaybank as rb

buffer, batches = rb.load(sys.argv[1]), []
for steps, mask, _ in pickle.load(sys.stdin.buffer):
    buffer.add(steps, mask)
    batches.append(batch := buffer.sample(16, gamma=0.9, n_step=2))
    buffer.update_priorities(batch.ids, batch.reward * 0.37)
pickle.dump(batches, sys.stdout.buffer)
assert "jax" not in sys.modules
"""


def test_a_new_process_gives_the_batches_of_a_buffer_never_saved(tmp_path):
    source, letters, options = stream("ReplayBuffer")
    writes = [source.one(word) for word in ["..", *words(1, 60, letters)]]
    saved, never = (rb.ReplayBuffer(24, 2, seed=3, **options) for _ in range(2))
    for buffer in (saved, never):
        go_on(buffer, writes[:30])
        buffer.add(*writes[30][:2])  # Its priority is still to be caught up on.
    saved.save(tmp_path)
    command = [sys.executable, "-c", SCRIPT, tmp_path]
    output = subprocess.run(
        command, input=pickle.dumps(writes[31:]), stdout=subprocess.PIPE, check=True
    ).stdout
    batches = zip(pickle.loads(output), go_on(saved, writes[31:]), go_on(never, writes[31:]), strict=True)
    for resumed, kept, expected in batches:
        assert_same(resumed, expected)
        assert_same(kept, expected)


def test_a_jax_state_that_has_lapped_gives_the_same_batches_for_the_same_keys(tmp_path):
    source = Steps(2)
    writes = [source.one(word) for word in ["..", *words(2, 500, "TTj-")]]
    buffer = rbx.ReplayBuffer(400, 2, min_size=5, sampler=rb.Prioritized(), episode_length=50)
    first = OnJax(buffer, buffer.init(source.example))
    go_on(first, writes[:400])
    first.update_priorities(np.zeros((16, 2), np.int32), np.full(16, np.nan, np.float32))
    assert len(first) < 400
    first.save(tmp_path)
    resumed, never = load(JAX, tmp_path), OnJax(buffer, first.state)
    assert resumed.buffer == buffer
    assert jax.tree.structure(resumed.state) == jax.tree.structure(never.state)
    assert (len(resumed), resumed.is_full(), resumed.ignored_priorities()) == (len(never), True, 16)
    assert_same(resumed.state.priorities.levels, never.state.priorities.levels)
    for got, expected in zip(go_on(resumed, writes[400:]), go_on(never, writes[400:]), strict=True):
        assert_same(got, expected)
    assert_same(resumed.contents(), never.contents())


def test_each_save_loads_as_the_newest_four(runtime, tmp_path):
    buffer = runtime.ItemBuffer(4, example=np.int32(0))
    for items in np.arange(8, dtype=np.int32).reshape(2, 4):
        buffer.extend(items)
        buffer.save(tmp_path)
        assert_same(load(runtime, tmp_path).contents(), items)


def test_the_episode_in_progress_goes_on_and_a_jump_cuts_it(runtime, tmp_path):
    buffer = runtime.ReplayBuffer(8, example=step(0, 0))
    buffer.add(step(0, 1, reward=1))
    buffer.save(tmp_path)
    for obs, reward in ((1, 3), (50, 1)):
        loaded = load(runtime, tmp_path)
        loaded.add(step(obs, 2, reward=2))
        assert loaded.get(loaded.ids(), gamma=1.0, n_step=2).reward.tolist() == [reward, 2]


def test_short_episodes_from_the_host_all_fit_on_jax(tmp_path):
    buffer = rb.ReplayBuffer(40, example=step(0, 0))
    for start in range(0, 500, 10):
        buffer.add(*chain(start, start + 1, terminated=True))
    buffer.save(tmp_path)
    loaded = load(JAX, tmp_path)
    assert_same(loaded.contents(), buffer.contents())
    assert load(JAX, tmp_path, episode_length="fit").episode_length == 1


@pytest.mark.parametrize("kind", VIEWS)
def test_resizing_keeps_the_newest_steps_and_their_ids(kind, tmp_path):
    for capacity in (1, 5, 14, 23, 60):
        check_resized(kind, capacity, tmp_path)


def test_jax_resizes_too(tmp_path):
    buffer = rb.ReplayBuffer(20, example=step(0, 0))
    for one in chain(*range(30)):
        buffer.add(one)
    buffer.save(tmp_path)
    loaded = load(JAX, tmp_path, capacity=8)
    assert_same(loaded.ids(), buffer.ids()[-8:])
    assert loaded.contents().obs.tolist() == list(range(21, 29))


def check_resized(kind, capacity, folder):
    pair, source, letters = played(HOST, kind, 30)
    pair.update_priorities(pair.slot_ids(), PRIORITIES[::-1])
    pair.buffer.save(folder)
    pair.buffer, model = rb.load(folder, capacity=capacity, cut=False), pair.model
    model.slots = -(-capacity // 2)
    for rows in model.envs:
        del rows[: -model.slots]
    for count in (0, 1, 30):
        source.play(pair, words(count, count, letters))
        pair.learn_ids()
        pair.check_contents()
        pair.check_get(Item() if kind == "ItemBuffer" else Window(1) if capacity < 5 else VIEWS[kind])
    assert pair.buffer.capacity == capacity


def test_resizing_rebuilds_a_stack_whose_frames_lie_in_several_blocks(tmp_path):
    source = Steps(None, lambda frames: np.repeat(np.int32(frames)[:, None], 600, axis=1), depth=4)
    buffer = rb.ReplayBuffer(30, frame_stack=4, min_size=20)
    source.play(buffer, "......x.....o..T..........j......x..")
    buffer.save(tmp_path)
    for capacity in range(1, 30):
        loaded = rb.load(tmp_path, capacity=capacity)
        assert loaded.min_size == min(20, capacity)
        assert_same(loaded.get(loaded.ids(), gamma=0.5), buffer.get(buffer.ids()[-capacity:], gamma=0.5))


def test_a_buffer_without_a_layout_keeps_its_options_and_generator(tmp_path):
    buffer = rb.ReplayBuffer(9, min_size=2, sampler=rb.Recent(4, 2.5), seed=1)
    buffer.save(tmp_path)
    loaded = rb.load(tmp_path)
    assert (repr(loaded), loaded.nbytes) == (repr(buffer), 0)
    for each in (buffer, loaded):
        for one in chain(*range(8)):
            each.add(one)
    assert_same(NStep().sample(loaded, 32), NStep().sample(buffer, 32))
    with pytest.raises(ValueError, match="example: expected one"):
        rbx.load(tmp_path)
    assert len(load(JAX, tmp_path, example=step(0, 0))) == 0


def test_counters_past_32_bits_survive(runtime, tmp_path):
    buffer = rb.ItemBuffer(4, example=np.int32(0))
    engine_of(buffer).store.cursors["head"] = 2**32 - 2
    buffer.extend(np.int32([1, 2, 3]))
    buffer.save(tmp_path)
    loaded = load(runtime, tmp_path)
    loaded.save(tmp_path)
    assert_same(rb.load(tmp_path).ids(), buffer.ids())
    assert loaded.get(buffer.ids()).data.tolist() == [1, 2, 3]


def test_orbax_restores_a_jax_state(tmp_path):
    import orbax.checkpoint as ocp

    pair, source, letters = played(JAX, "ReplayBuffer", 30)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", pair.buffer.state)
        checkpointer.wait_until_finished()
        pair.buffer.state = checkpointer.restore(tmp_path / "state", pair.buffer.init(source.example))
    source.play(pair, words(1, 3, letters))
    check(pair, "ReplayBuffer")


def test_summary_and_progress_describe_the_checkpoint(tmp_path):
    buffer, calls = rb.ItemBuffer(2000, 2), {"save": [], "load": [], "verify": []}
    buffer.extend({"x": np.ones((700, 2, 500), np.float32)})
    assert not checkpoint.is_checkpoint(tmp_path)
    buffer.save(tmp_path, progress=lambda *pair: calls["save"].append(pair))
    rb.load(tmp_path, progress=lambda *pair: calls["load"].append(pair))
    checkpoint.verify(tmp_path, progress=lambda *pair: calls["verify"].append(pair))
    for pairs in calls.values():
        assert len(pairs) > 1 and pairs == sorted(pairs) and pairs[-1] == (2_800_000, 2_800_000)
    sizes = [path.stat().st_size for path in tmp_path.glob("*.npy")]
    for path in tmp_path.glob("*.npy"):
        path.unlink()
    facts = checkpoint.summary(tmp_path)
    assert checkpoint.is_checkpoint(tmp_path)
    assert (facts["kind"], facts["size"], facts["options"]["capacity"]) == ("ItemBuffer", 1400, 2000)
    assert facts["fields"] == [{"path": "item['x']", "dtype": "float32", "shape": [500]}]
    assert (facts["files"], facts["bytes"]) == (len(sizes), sum(sizes))
