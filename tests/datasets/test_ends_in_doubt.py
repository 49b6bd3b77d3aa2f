"""Sources that do not say how their episodes ended, and the options that decide it."""

import ast
import copy
import functools
import itertools
import pickle
import re

import numpy as np
import pytest
from support import HOST, TORCH
from support import robot_files as robots
from support.dataset_files import counting, play
from support.interrupts import interrupted

import replaybank as rb
from replaybank import datasets
from replaybank.cli import main

IN_DOUBT = "left that in doubt"
GAMMA = 0.99


def recording(folder, outcomes, length=10, usual=0.0, **flags):
    """LeRobot episodes whose last rows have the rewards `outcomes`. Each flag is set on some of those rows."""

    def edit(columns):
        number, last = columns["episode_index"][0], columns["frame_index"] == length - 1
        reward = np.float32(np.where(last, outcomes[number], usual))
        more = {f"next.{name}": last & bool(values[number]) for name, values in flags.items()}
        return columns | {"next.reward": reward, "next.done": last} | more

    return robots.lerobot(folder, robots.demos([length] * len(outcomes)), camera=None, edit=edit)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Four episodes end rewarded and two time out."""
    return recording(tmp_path_factory.mktemp("mixed"), [1, 0, 1, 1, 0, 1])


def home_made(lengths=(50, 50, 20, 50), name="dones", **more):
    done = np.isin(np.arange(1, sum(lengths) + 1), np.cumsum(lengths))
    obs = np.float32(np.arange(len(done)) + 100 * (np.cumsum(done) - done))
    arrays = {"states": obs, "next_states": obs + 1, "actions": obs, "rewards": np.ones_like(obs)}
    return arrays | {name: ~done if name.startswith("not") else done} | more


def load(runtime, source, **options):
    return runtime.adapted(runtime.module.ReplayBuffer.from_dataset, source, **options)


def first_value(buffer):
    """What a tabular critic learns for the first step, by value iteration over all stored steps."""
    got = buffer.get(buffer.ids(), gamma=GAMMA)
    rows = {state.tobytes(): row for row, state in enumerate(states(got.obs))}
    following = np.array([rows.get(state.tobytes(), -1) for state in states(got.next_obs)])
    values = np.zeros(len(rows) + 1)
    for _ in range(3000):
        values[:-1] = got.reward + got.discount * values[following]
    return values[0]


def states(obs):
    return obs["state"] if isinstance(obs, dict) else obs


def refusal(buffer):
    with pytest.raises(ValueError, match=IN_DOUBT) as caught:
        buffer.sample(4, gamma=GAMMA)
    return str(caught.value)


def remedies(message):
    return [{name: ast.literal_eval(value)} for name, value in re.findall(r"(\w+)=('\w+'|\d+)", message)]


@pytest.mark.parametrize("exported", [False, True])
def test_success_on_a_last_row_is_a_termination(exported, tmp_path):
    source = recording(tmp_path / "a", [1, 1], success=[1, 1])
    source = datasets.write_d4rl(source, tmp_path / "b") if exported else source
    assert first_value(rb.ReplayBuffer.from_dataset(source)) == pytest.approx(GAMMA**9)


def test_the_failures_beside_successes_stay_in_doubt_until_they_are_dropped(tmp_path):
    source = recording(tmp_path, [1, 0], success=[1, 0], truncated=[0, 1])
    refusal(rb.ReplayBuffer.from_dataset(source))
    dataset = datasets.read(source, last_row="drop")
    assert (dataset.lengths.tolist(), dataset.terminated.tolist()) == ([10, 9], [True, False])
    rb.ReplayBuffer.from_dataset(datasets.read(source), episodes=[0]).sample(1, gamma=GAMMA)


@pytest.mark.filterwarnings("error")
def test_chunks_and_windows_are_served_and_a_critics_read_is_refused(runtime, mixed):
    buffer = load(runtime, mixed)
    assert len(buffer) == 60
    assert buffer.sample_chunks(4, {"action": range(3)}).data["action"].shape[:2] == (4, 3)
    assert buffer.sample_sequences(4, 3, "within").mask.all()
    assert "last_row='terminate_if_rewarded'" in refusal(buffer)
    with pytest.raises(ValueError, match=IN_DOUBT):
        buffer.get(buffer.ids(), gamma=GAMMA, n_step=3)


def test_terminating_the_rewarded_last_rows_keeps_every_reward(runtime, mixed):
    buffer = load(runtime, mixed, last_row="terminate_if_rewarded")
    steps = buffer.contents()
    assert (len(buffer), steps.terminated.sum(), steps.reward[steps.terminated].sum()) == (58, 4, 4)
    assert first_value(buffer) == pytest.approx(GAMMA**9)


@pytest.mark.parametrize(
    ("last_row", "lengths", "terminated"),
    [
        ("terminate", [4, 4, 4], [1, 1, 1]),
        ("terminate_if_rewarded", [4, 3, 3], [1, 0, 0]),
        ("keep", [4, 4, 4], [0, 0, 0]),
    ],
)
def test_rewarded_means_above_the_reward_of_the_earlier_rows(last_row, lengths, terminated, tmp_path):
    dataset = datasets.read(recording(tmp_path, [0, -1, -5], 4, usual=-1), last_row=last_row)
    assert (dataset.lengths.tolist(), dataset.terminated.tolist()) == (lengths, terminated)
    rb.ReplayBuffer.from_dataset(dataset).sample(1, gamma=GAMMA)


def test_a_time_limit_is_spared_when_the_last_rows_terminate():
    arrays = home_made((3, 5, 2), "timeouts")
    del arrays["next_states"]
    dataset = datasets.read(arrays, last_row="terminate", time_limit=5)
    assert (dataset.lengths.tolist(), dataset.terminated.tolist()) == ([3, 4, 2], [True, False, True])


def test_options_that_would_lose_the_rewards_are_refused(mixed, tmp_path):
    with pytest.raises(ValueError, match="'drop' would erase a sparse reward"):
        datasets.read(mixed, last_row="drop")
    with pytest.raises(ValueError, match="but they vary"):
        datasets.read(recording(tmp_path / "a", [1, 1], 3, np.arange(3)), last_row="terminate_if_rewarded")
    with pytest.raises(ValueError, match="none are stored"):
        datasets.read(
            robots.lerobot(tmp_path / "b", robots.demos(), camera=None), last_row="terminate_if_rewarded"
        )


def test_a_format_that_drops_last_rows_keeps_them_if_they_have_all_the_reward():
    arrays = counting(range(6), timeouts=[2, 5]) | {"rewards": np.float32([0, 0, 1, 0, 0, 0])}
    buffer = rb.ReplayBuffer.from_dataset(arrays)
    assert buffer.contents().reward.tolist() == [0, 0, 1, 0, 0, 0]
    refusal(buffer)
    assert datasets.read(arrays | {"rewards": np.float32([0, 1, 1, 0, 0, 0])}).lengths.tolist() == [2, 2]


def test_a_sparse_reward_that_earlier_episodes_terminate_on_survives_a_drop(tmp_path):
    source = recording(tmp_path, [1, 1], success=[1, 0])
    assert [episode.reward.sum() for episode in datasets.read(source, last_row="drop")] == [1, 0]


def test_a_sparse_reward_is_found_however_late_in_a_file_it_comes():
    rows = 70_000
    arrays = counting(range(rows), timeouts=[9, rows - 1]) | {
        "rewards": np.float32(np.arange(rows) == rows - 1)
    }
    dataset = datasets.read(arrays, last_row="terminate_if_rewarded")
    assert (dataset.lengths.tolist(), dataset.terminated.tolist()) == ([9, rows - 10], [False, True])


def test_a_transform_that_rewards_only_an_early_episode_raises_the_doubt(tmp_path):
    def rewarded_if_short(episode):
        episode.reward[-1] = len(episode.reward) < 5
        return episode

    source = robots.lerobot(tmp_path, robots.demos([3, 10]), camera=None)
    refusal(rb.ReplayBuffer.from_dataset(source, transform=rewarded_if_short))


def test_a_source_without_rewards_is_in_doubt_only_once_a_transform_gives_it_some(tmp_path):
    def rewarded(episode):
        episode.reward[-1] = 1
        return episode

    source = robots.lerobot(tmp_path, robots.demos([10, 10]), camera=None)
    rb.ReplayBuffer.from_dataset(source, transform=lambda episode: episode).sample(1, gamma=GAMMA)
    refusal(rb.ReplayBuffer.from_dataset(source, transform=rewarded))
    buffer = rb.ReplayBuffer.from_dataset(source, transform=rewarded, last_row="terminate")
    assert first_value(buffer) == pytest.approx(GAMMA**9)


@pytest.mark.parametrize("name", ["dones", "not_dones", "done"])
def test_done_flags_that_pile_up_need_an_option(name):
    source = home_made(name=name)
    assert "time_limit=50" in refusal(rb.ReplayBuffer.from_dataset(source))
    refusal(rb.ReplayBuffer.from_dataset(source, episodes=[1]))
    for options, discounts in [
        ({"time_limit": 50}, [1, 1, 0, 1]),
        ({"terminals": "terminate"}, [0, 0, 0, 0]),
        ({"terminals": "truncate"}, [1, 1, 1, 1]),
    ]:
        buffer = rb.ReplayBuffer.from_dataset(source, **options)
        assert buffer.get(buffer.ids()[[49, 99, 119, 169]], gamma=1.0).discount.tolist() == discounts


def test_a_buffers_doubt_about_a_time_limit_is_that_of_its_dataset():
    doubted = rb.ReplayBuffer.from_dataset(home_made())
    refusal(rb.ReplayBuffer.from_dataset(doubted, last_row="keep"))
    assert rb.ReplayBuffer.from_dataset(doubted, episodes=[2]).sample(1, gamma=GAMMA).mask.all()


@pytest.mark.parametrize("lengths", [(50, 50), (50, 49, 50, 50)], ids=["two of two", "three beside one"])
def test_the_least_that_counts_as_a_pile_needs_an_option(lengths):
    assert "time_limit=50" in refusal(rb.ReplayBuffer.from_dataset(home_made(lengths)))


def test_imitations_terminal_at_one_length_needs_an_option(tmp_path):
    episodes = [episode._replace(terminated=True) for episode in play([5, 5, 5])]
    assert "time_limit=5" in refusal(
        rb.ReplayBuffer.from_dataset(robots.imitation_npz(tmp_path / "a", episodes))
    )


@pytest.mark.parametrize(
    "source",
    [
        counting(range(150), terminals=[49, 99, 149]),
        home_made(name="terminated"),
        home_made((50, 49, 20, 48)),
        home_made((50, 49, 50, 49, 50, 50)),
        home_made(timeouts=np.isin(np.arange(170), [49, 99])),
        home_made((5,) * 4, dones=np.isin(np.arange(20), [9, 14, 19]), episode=np.arange(20) // 5),
        {name: array for name, array in home_made().items() if name != "rewards"},
    ],
    ids=[
        "d4rl",
        "terminated",
        "no pile",
        "a gentle rise",
        "with timeouts",
        "one stops unflagged",
        "no rewards",
    ],
)
def test_flags_that_say_what_they_mean_raise_no_doubt(source):
    assert rb.ReplayBuffer.from_dataset(source).sample(4, gamma=GAMMA).mask.all()


@pytest.mark.parametrize("kind", ["sparse", "dense", "unrewarded", "dones"])
def test_every_option_that_a_refusal_names_settles_the_doubt(kind, mixed, tmp_path):
    source = {
        "sparse": lambda: mixed,
        "dense": lambda: recording(tmp_path / "a", [1, 0], 4, np.arange(4)),
        "unrewarded": lambda: recording(tmp_path / "a", [0, 0]),
        "dones": home_made,
    }[kind]()
    doubted = rb.ReplayBuffer.from_dataset(source)
    offered = remedies(refusal(doubted))
    assert len(offered) >= 2
    for options in offered:
        direct, again = (rb.ReplayBuffer.from_dataset(each, **options) for each in (source, doubted))
        first, second = (buffer.get(buffer.ids(), gamma=GAMMA) for buffer in (direct, again))
        assert (first.reward.tolist(), first.discount.tolist()) == (
            second.reward.tolist(),
            second.discount.tolist(),
        )
    for finding in datasets.read(source).report():
        for options in [finding.options, *remedies(finding.remedy)]:
            datasets.read(source, **options)


def test_the_doubt_survives_a_checkpoint_and_a_read_of_the_buffer(runtime, mixed, tmp_path):
    load(runtime, mixed).save(tmp_path)
    loaded = runtime.adapted(runtime.module.load, tmp_path)
    refusal(loaded)
    refusal(rb.load(tmp_path))
    source = (loaded.buffer, loaded.state) if runtime.is_jax else getattr(loaded, "buffer", loaded)
    refusal(rb.ReplayBuffer.from_dataset(source))
    assert datasets.read(source, last_row="terminate_if_rewarded").terminated.sum() == 4


def test_the_doubt_survives_copies_and_sharing(mixed):
    buffer = rb.ReplayBuffer.from_dataset(mixed)
    refusal(pickle.loads(pickle.dumps(buffer)))
    refusal(copy.deepcopy(buffer))
    shared = rb.ReplayBuffer.from_dataset(mixed, shared=True)
    refusal(rb.attach(shared.name))


def test_the_doubt_survives_pytorchs_state_dict_pickle_and_mixture():
    rbt = pytest.importorskip("replaybank.torch")
    doubted, settled = (rbt.ReplayBuffer.from_dataset(home_made(), time_limit=each) for each in (None, 50))
    refusal(pickle.loads(pickle.dumps(doubted)))
    refusal(rbt.Mixture([settled, doubted], [0.5, 0.5]))
    state = copy.deepcopy(settled.state_dict())
    settled.load_state_dict(doubted.state_dict())
    refusal(settled)
    doubted.load_state_dict(state)
    assert doubted.get(doubted.ids()[[49, 119]], gamma=1.0).discount.tolist() == [1, 0]


def test_ctrl_c_in_load_state_dict_never_leaves_steps_in_doubt_without_their_doubt():
    rbt = pytest.importorskip("replaybank.torch")
    state = rbt.ReplayBuffer.from_dataset(home_made((3, 3, 3)), episode_length=1).state_dict()
    settled = rbt.ReplayBuffer.from_dataset(home_made((3, 3, 3)), episode_length=1, time_limit=3)
    for at in itertools.count():
        buffer = copy.deepcopy(settled)
        if not interrupted(functools.partial(buffer.load_state_dict, state), at, "torch/changes.py"):
            break
        if buffer.contents().terminated.any():
            refusal(buffer)


@pytest.mark.parametrize("runtime", [HOST, TORCH], ids=["host", "torch"])
def test_ctrl_c_in_clear_never_leaves_the_steps_without_their_doubt(runtime):
    doubted = runtime.module.ReplayBuffer.from_dataset(home_made((3, 3, 3)))
    for at in itertools.count():
        buffer = copy.deepcopy(doubted)
        if not interrupted(buffer.clear, at, runtime.name):
            break
        if len(buffer):
            refusal(buffer)


def test_jax_refuses_a_call_that_it_compiled_for_a_settled_buffer_of_the_same_shape():
    jax, rbx = pytest.importorskip("jax"), pytest.importorskip("replaybank.jax")
    draw = jax.jit(lambda buffer, state: buffer.sample(state, jax.random.key(0), 4, gamma=GAMMA))
    draw.trace(*rbx.ReplayBuffer.from_dataset(home_made(), time_limit=50))
    doubted, state = rbx.ReplayBuffer.from_dataset(home_made())
    for pair in ((pickle.loads(pickle.dumps(doubted)), state), (rbx.Mixture([doubted], [1]), (state,))):
        with pytest.raises(ValueError, match=IN_DOUBT):
            draw(*pair)


def test_a_buffer_that_is_cleared_is_in_no_doubt(runtime):
    if runtime.is_jax:
        pytest.skip("The doubt is in the frozen buffer, and clear changes only the state.")
    buffer = load(runtime, home_made())
    buffer.clear()
    buffer.add(rb.Step(0.0, 0.0, 1.0, 1.0, False))
    assert buffer.sample(1, gamma=0.5).discount.tolist() == [0.5]


def test_the_doubt_survives_a_transform_that_hides_it(mixed):
    def noisy(episode):
        return episode._replace(next_obs={"state": episode.next_obs["state"] + episode.truncated[:, None]})

    buffer = rb.ReplayBuffer.from_dataset(mixed, transform=noisy)
    refusal(rb.ReplayBuffer.from_dataset(buffer))


def test_a_mixture_and_hindsight_are_critics_reads_too(mixed):
    doubted, settled = (rb.ReplayBuffer.from_dataset(mixed, last_row=each) for each in (None, "terminate"))
    mixture = rb.Mixture([settled, doubted], [0.5, 0.5])
    refusal(mixture)
    assert mixture.sample_chunks(4, {"action": [0]}).mask.all()
    with pytest.raises(ValueError, match=IN_DOUBT):
        doubted.sample(4, gamma=GAMMA, hindsight=rb.Hindsight(lambda achieved, goal: achieved[..., 0]))


@pytest.mark.parametrize("write", [datasets.write_d4rl, datasets.write_minari])
def test_an_export_of_ends_in_doubt_is_refused(write, mixed, tmp_path):
    for source in (mixed, rb.ReplayBuffer.from_dataset(mixed), home_made()):
        with pytest.raises(ValueError, match="cannot record that an episode's end is in doubt") as caught:
            write(source, tmp_path / "a")
        assert not list(tmp_path.iterdir())
    write(home_made(), tmp_path / "a", **remedies(str(caught.value))[0])
    assert datasets.read(tmp_path / "a").terminated.tolist() == [False, False, True, False]


def test_the_command_keeps_the_doubt_in_a_checkpoint_and_names_flags_that_settle_it(mixed, tmp_path, capsys):
    saved, exported = str(tmp_path / "saved"), str(tmp_path / "a.hdf5")
    assert main(["convert", str(mixed), saved]) == 0 and "in doubt" in capsys.readouterr().out
    refusal(rb.load(saved))
    assert main(["convert", saved, exported]) != 0
    flags = re.findall(r"--last-row\s+\w+", capsys.readouterr().err)
    for flag, terminations in zip(flags, [4, 6, 0], strict=True):
        assert main(["convert", saved, exported, "--overwrite", *flag.split()]) == 0
        dataset = datasets.read(exported)
        assert (dataset.terminated.sum(), len(dataset.tasks), dataset.fps) == (terminations, 2, robots.FPS)
