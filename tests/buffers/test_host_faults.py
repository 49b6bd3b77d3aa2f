"""What only a host buffer does: reseeding, warnings, other processes, and the memory of growth and of pickles."""

import io
import multiprocessing
import pickle
import subprocess
import sys
import textwrap
import tracemalloc
import warnings

import numpy as np
import pytest
from support import assert_same, chain, stack, step

import replaybank as rb


def run(script, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(script), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result


class Mine(rb.Prioritized):
    pass


def test_a_subclass_of_prioritized_gives_weights(runtime):
    sampler = Mine(alpha=1.0, beta=1.0, eps=0.0)
    items = runtime.ItemBuffer(2, example=np.int32(0), sampler=sampler)
    items.extend(np.int32([0, 1]), priority=np.float32([1, 3]))
    rows = runtime.SequenceBuffer(2, example=np.int32(0), sampler=sampler)
    rows.extend(np.int32([0, 1]), priority=np.float32([1, 3]))
    steps = runtime.ReplayBuffer(2, example=step(0, 1), sampler=sampler)
    steps.extend(stack(chain(0, 1, 2)), priority=np.float32([1, 3]))
    for record in items.get(items.ids()), rows.get(rows.ids(), 1), steps.get(steps.ids(), gamma=0.5):
        np.testing.assert_allclose(record.weight, [1, 1 / 3], rtol=1e-6)


def test_ranks_that_load_one_checkpoint_draw_apart_with_seeds_of_their_own(tmp_path):
    def filled(seed):
        buffer = rb.ItemBuffer(1000, seed=seed)
        buffer.extend(np.arange(1000))
        return buffer

    filled(0).save(tmp_path)
    for seed in (0, 1, [7, 2]):
        reseeded = filled(99)
        reseeded.reseed(seed)
        expected = filled(seed).sample(32).data
        assert_same(rb.load(tmp_path, seed=seed).sample(32).data, expected)
        assert_same(reseeded.sample(32).data, expected)
    assert (rb.load(tmp_path, seed=1).sample(32).data != rb.load(tmp_path, seed=2).sample(32).data).any()


def test_a_bad_seed_is_refused_and_leaves_the_generator_and_the_folder_alone(tmp_path):
    buffer, twin = rb.ItemBuffer(99, seed=0), rb.ItemBuffer(99, seed=0)
    for each in (buffer, twin):
        each.extend(np.arange(99))
    buffer.save(tmp_path / "saved")
    with pytest.raises(ValueError, match="seed: expected"):
        buffer.reseed(-1)
    with pytest.raises(ValueError, match="seed: expected") as _kept:
        rb.load(tmp_path / "saved", seed="one", folder=tmp_path / "maps")
    assert_same(buffer.sample(8).data, twin.sample(8).data)
    assert len(rb.load(tmp_path / "saved", folder=tmp_path / "maps")) == 99


def flat_envs(envs=16, length=3):
    obs = np.float32(100 * np.arange(envs) + np.arange(length)[:, None]).ravel()
    return rb.Step(obs, obs, np.ones_like(obs), obs + 1, obs < 0)


@pytest.mark.parametrize(
    "read",
    [
        lambda buffer: buffer.sample(4, gamma=0.5, n_step=3),
        lambda buffer: buffer.get(buffer.ids(), gamma=0.5, n_step=2),
        lambda buffer: buffer.sample_sequences(4, 3),
        lambda buffer: buffer.get_sequences(buffer.ids(), 3, "pad"),
        lambda buffer: buffer.sample_chunks(4, {"obs": 0, "action": [0, 1]}),
        lambda buffer: buffer.unread(buffer.cursor(), 4, 2),
        lambda buffer: buffer.future_ids(buffer.ids()),
    ],
)
def test_reading_consecutive_steps_of_a_flat_batch_of_envs_warns_once(read):
    buffer = rb.ReplayBuffer(100)
    buffer.extend(flat_envs())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        buffer.sample(4, gamma=0.5)
        assert not caught
        read(buffer)
        read(buffer)
    (warning,) = caught
    assert "47 of this buffer's 48" in str(warning.message) and "num_envs=" in str(warning.message)
    assert warning.filename == __file__


def test_a_flat_batch_of_envs_is_named_when_no_window_can_be_drawn_from_it():
    buffer = rb.ReplayBuffer(100)
    buffer.extend(flat_envs())
    with pytest.warns(UserWarning, match="flat batch"), pytest.raises(rb.NotEnoughData):
        buffer.sample_sequences(4, 3, "within")


@pytest.mark.filterwarnings("error")
def test_short_episodes_that_are_flagged_give_no_warning():
    buffer, steps = rb.ReplayBuffer(100), flat_envs()
    buffer.extend(steps._replace(terminated=steps.obs >= 0))
    assert buffer.sample(4, gamma=0.5, n_step=3).steps.tolist() == [1] * 4 and buffer.noticed_cuts == 0


CHILD = """
import copy, multiprocessing, sys
import replaybank as rb

def act(buffer, own=False):
    buffer, refusals = copy.deepcopy(buffer) if own else buffer, 0
    buffer.sample(1)
    for write, data in (buffer.add, 2), (buffer.extend, [3]):
        try:
            write(data)
        except RuntimeError as error:
            refusals += "shared=True" in str(error) and "copy.deepcopy" in str(error)
    print(refusals, len(buffer), flush=True)
    return buffer

if __name__ == "__main__":
    context, buffer = multiprocessing.get_context(sys.argv[1]), rb.ItemBuffer(8)
    buffer.add(1)
    for own in (False, True):
        child = context.Process(target=act, args=[buffer, own])
        child.start()
        child.join()
    with context.Pool(1) as pool:
        returned = pool.apply(act, [buffer])
    act(returned)
    act(buffer)
"""


@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods())
def test_a_child_process_may_add_only_to_a_deep_copy_of_its_parents_buffer(method, tmp_path):
    (script := tmp_path / "child.py").write_text(CHILD)
    result = subprocess.run([sys.executable, script, method], capture_output=True, text=True, timeout=300)
    assert result.stdout.splitlines() == ["2 1", "0 3", "2 1", "0 3", "0 3"], result.stderr


@pytest.mark.parametrize("change", ["update(ids, reward=[7])", "update(ids, {'a': [7]})", "cut()", "clear()"])
def test_a_forked_reader_of_a_mapped_buffer_is_refused_after_any_change_by_its_parent(change, tmp_path):
    script = f"""
        import os, sys, replaybank as rb
        buffer = rb.ReplayBuffer(4, folder=sys.argv[1])
        buffer.add(rb.Step(0, 0, 0.0, 1, False, extras={{"a": 0}}))
        ids = buffer.ids()
        waiting, go = os.pipe()
        if os.fork() == 0:
            os.read(waiting, 1)
            try:
                buffer.get(ids, gamma=1.0)
            except RuntimeError as error:
                print(error, flush=True)
            os._exit(0)
        buffer.{change}
        os.write(go, b".")
        os.wait()
    """
    assert "has changed it since the fork" in run(script, tmp_path).stdout


def test_a_forked_reader_never_gets_a_row_that_mixes_two_updates(tmp_path):
    script = """
        import os, sys, numpy as np, replaybank as rb
        buffer = rb.ItemBuffer(64, folder=sys.argv[1])
        buffer.extend({"a": np.zeros((64, 4096)), "b": np.zeros((64, 4096))})
        ids, torn = buffer.ids(), 0
        for turn in range(1, 30):
            values = np.full((64, 4096), float(turn))
            waiting, go = os.pipe()
            if os.fork() == 0:
                os.write(go, b".")
                try:
                    for _ in range(1000):
                        data = buffer.get(ids).data
                        if data["a"].min() != data["b"].max() or data["a"].max() != data["b"].min():
                            os._exit(1)
                except RuntimeError:
                    pass
                os._exit(0)
            os.read(waiting, 1)
            buffer.update(ids, {"a": values, "b": values})
            torn += os.wait()[1] != 0
        print(torn)
    """
    assert run(script, tmp_path).stdout == "0\n"


def peak_growth(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_stacks_that_never_follow_need_no_more_memory_on_the_way_than_at_the_end():
    stacks = np.random.default_rng(0).integers(256, size=(7, 4, 32, 32), dtype=np.uint8)
    buffer = rb.ReplayBuffer(2000, frame_stack=4)

    def fill():
        for number in range(2000):
            buffer.add(rb.Step(stacks[number % 3], 0, 0.0, stacks[3 + number % 4], False))

    assert peak_growth(fill) < 1.05 * buffer.nbytes
    numbers = np.arange(2000)
    assert_same(
        (buffer.contents().obs, buffer.contents().next_obs), (stacks[numbers % 3], stacks[3 + numbers % 4])
    )


@pytest.mark.parametrize("protocol", [4, 5])
def test_pickling_to_a_file_makes_one_further_copy_at_most(protocol, tmp_path):
    buffer = rb.ItemBuffer(5000)
    buffer.extend(np.ones((5000, 1000)))
    with open(tmp_path / "buffer", "wb") as file:
        assert peak_growth(lambda: pickle.dump(buffer, file, protocol)) < 1.1 * buffer.nbytes
    assert_same(pickle.loads((tmp_path / "buffer").read_bytes()).contents(), buffer.contents())


def test_a_pickle_names_none_of_the_engines_insides_and_a_newer_form_is_refused():
    buffer = rb.ReplayBuffer(8, frame_stack=2, sampler=rb.Prioritized())
    buffer.extend(stack(chain([0, 1], [1, 2], [2, 3])))
    named = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickle.dumps(buffer))).load()
    stable = {"host.replay.ReplayBuffer", "core.options.Prioritized", "core.records.Step"}
    assert {name for name in named if name.startswith("replaybank")} == {
        f"replaybank.{name}" for name in stable
    }
    state = buffer.__getstate__()
    state["_engine"]["version"] += 1
    with pytest.raises(ValueError, match="Upgrade replaybank"):
        rb.ReplayBuffer(1).__setstate__(state)


@pytest.mark.parametrize(
    "read",
    [
        lambda buffer, ids: buffer.sample(4, gamma=0.5),
        lambda buffer, ids: buffer.get(ids, gamma=0.5),
        lambda buffer, ids: buffer.sample_sequences(4, 1).data,
    ],
)
def test_a_dict_observation_can_be_sampled_inside_torch_compile(read):
    torch = pytest.importorskip("torch")
    buffer = rb.ReplayBuffer(4)
    obs, next_obs = {"x": np.float32([1, 2]), "y": 3.0}, {"x": np.float32([4, 5]), "y": 6.0}
    buffer.add(rb.Step(obs, 0, 0.0, next_obs, False))
    ids = buffer.ids()[[0] * 4]
    total = torch.compile(lambda: torch.as_tensor(read(buffer, ids).obs["x"]).sum(), backend="eager")
    assert [total().item(), total().item()] == [12, 12]


def test_a_reseeded_mixture_repeats_its_draws_and_its_members_draw_apart():
    members = [rb.ItemBuffer(1000), rb.ItemBuffer(1000)]
    for member in members:
        member.extend(np.arange(1000))
    mixture, batches = rb.Mixture(members, [0.5, 0.5]), []
    for seed in (1, 1, 2):
        mixture.reseed(seed)
        batches.append(mixture.sample(64))
    first, again, other = (batch.data.tolist() for batch in batches)
    assert first == again != other
    assert (
        batches[0].data[batches[0].source == 0].tolist() != batches[0].data[batches[0].source == 1].tolist()
    )
