"""Each block of docs/recipes.md runs against the real library, and does what the page says.

gymnax and rsl_rl are skipped where they are missing. `make test-simulators` installs them.
"""

from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest
from support import assert_same
from support.manual import run, sections

PAGE = sections("recipes.md")


def recipe(heading):
    return run(*PAGE[heading])


def address(state):
    """Where the state's largest array is."""
    return max(jax.tree.leaves(state), key=lambda leaf: leaf.nbytes).unsafe_buffer_pointer()


def assert_follows_cartpole(obs, action, next_obs, terminated):
    env = gymnasium.make("CartPole-v1").unwrapped
    for row in zip(*map(np.asarray, (obs, action, next_obs, terminated)), strict=True):
        env.reset()
        env.state = row[0].astype(float)
        expected, _, fell, _, _ = env.step(int(row[1]))
        np.testing.assert_allclose(row[2], expected, atol=1e-5)
        assert row[3] == fell
    assert terminated.any()


def test_every_section_has_a_test():
    source = Path(__file__).read_text("utf-8")
    assert [heading for heading in PAGE if f'recipe("{heading}")' not in source] == []


def test_gymnax_steps_keep_their_final_observations():
    pytest.importorskip("gymnax")
    page = recipe("gymnax")
    steps = page.buffer.contents(page.state)
    assert (len(steps.obs), page.buffer.noticed_cuts(page.state)) == (400, 0)
    assert_follows_cartpole(steps.obs, steps.action, steps.next_obs, steps.terminated)


def test_nnx_critic_learns_the_reward_and_the_state_is_written_in_place():
    page = recipe("Flax NNX")
    assert page.buffer.size(page.state) == 20
    np.testing.assert_allclose(page.critic(page.step.obs), 5, atol=0.01)

    before = address(page.state)
    assert address(page.train(page.critic, page.optimizer, page.state, page.step, page.key)) == before


def test_equinox_critic_learns_the_reward_and_the_state_is_written_in_place():
    page = recipe("Equinox")
    assert page.buffer.size(page.state) == 20
    np.testing.assert_allclose(page.critic(page.step.obs), 5, atol=0.01)

    before = address(page.state)
    assert address(page.train((page.step, page.key), page.critic, page.state)[1]) == before


def test_tensordict_comes_back_whole_and_torchrl_steps_follow_each_other():
    page = recipe("TensorDict")
    assert_same(page.items.contents(), page.rollout.to_dict())
    assert all((page.rollout["observation"] == obs).all(1).any() for obs in page.sample["observation"])
    assert page.sample["next", "reward"].shape == (32, 1)

    steps = page.buffer.contents()
    assert (len(steps.obs), page.buffer.noticed_cuts) == (200, 0)
    assert_follows_cartpole(steps.obs, steps.action.argmax(1), steps.next_obs, steps.terminated)


def test_qrdqn_trains_on_three_step_returns():
    model = recipe("sb3-contrib").model
    assert model._n_updates > 0
    batch = model.replay_buffer.sample(64)
    assert batch.rewards.max().item() == pytest.approx(1 + 0.99 + 0.99**2)
    assert batch.discounts.min().item() == pytest.approx(0.99**3)


@pytest.mark.parametrize(
    ("name", "env"), [("QRDQN", "CartPole-v1"), ("TQC", "Pendulum-v1"), ("CrossQ", "Pendulum-v1")]
)
def test_sb3_contrib_stores_what_its_own_buffer_does_and_trains(name, env):
    import sb3_contrib

    from replaybank.integrations.sb3 import ReplayBuffer

    options = {"buffer_size": 100, "learning_starts": 40, "batch_size": 8, "seed": 0}
    theirs, ours = (
        getattr(sb3_contrib, name)(
            "MlpPolicy", env, replay_buffer_class=kind, policy_kwargs={"net_arch": [8]}, **options
        ).learn(44)
        for kind in (None, ReplayBuffer)
    )
    assert ours._n_updates == theirs._n_updates > 0
    for field in "observations", "actions", "rewards", "next_observations", "dones":
        # After the first update, the two have trained on different draws.
        assert_same(getattr(ours.replay_buffer, field)[:40], getattr(theirs.replay_buffer, field)[:40])


def test_padded_observations_come_back_whole_and_the_padding_takes_little_memory():
    page = recipe("Observations of varying size")
    stored = page.buffer.contents().obs
    for cloud, points, length in zip(page.clouds[:-1], stored["points"], stored["length"], strict=True):
        assert_same(points[:length], cloud)
    known = {cloud.tobytes() for cloud in page.clouds}
    assert all(points[real].tobytes() in known for points, real in zip(page.points, page.real, strict=True))

    real_bytes = sum(cloud.nbytes for cloud in page.clouds)
    assert stored["points"].nbytes > 9 * real_bytes
    assert page.buffer.nbytes < 1.25 * real_bytes


def test_rsl_rl_sac_learns_from_our_buffer_and_gets_the_targets_that_its_own_gives():
    pytest.importorskip("rsl_rl")
    page = recipe("rsl_rl")
    sac, torch, obs = page.runner.alg, page.torch, page.Mimic().get_observations()
    assert (len(sac.storage.buffer), sac.storage.buffer.noticed_cuts, sac.storage.observations) == (
        4096,
        0,
        None,
    )
    assert (
        page.runner.get_inference_policy()(obs) - obs["policy"]
    ).abs().mean() < 0.08  # Doing nothing: 0.25.

    # Both storages get the same steps, for more than one lap. Some of their episodes terminate.
    sac.storage = own = page.ReplayBuffer(32, 256)
    ours, env = page.Storage(sac), page.Mimic()
    for time in range(12):
        step = own.Transition()
        step.observations, step.actions = env.get_observations() if time == 0 else obs, torch.rand(32, 1)
        obs, step.rewards, step.dones, extras = env.step(step.actions)
        step.next_observations, step.terminated = extras["final_obs"], step.dones & (torch.rand(32) < 0.5)
        own.add_transition(step)
        ours.add_transition(step)
    assert ours.write_index == own.write_index
    assert ours.latest_observations(3)["policy"].equal(own.latest_observations(3)["policy"])

    def targets(storage):
        sac.storage, sac.batch_size = storage, 10_000
        batch = sac._sample_batch()
        seen = batch.observations["policy"], batch.actions, batch.next_observations["policy"]
        rows = torch.column_stack([*seen, batch.rewards, batch.bootstrap_discounts])
        return [row for _, row in sorted({tuple(row[:2]): row for row in rows.tolist()}.items())]

    np.testing.assert_allclose(targets(ours), targets(own), atol=1e-6)
