"""PrioritizedDQN."""

import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.logger import Logger
from support.sb3_envs import envs, model

import replaybank as rb
from replaybank.integrations.sb3 import PrioritizedDQN, ReplayBuffer


def priorities(agent):
    buffer = agent.replay_buffer.buffer
    return buffer.priorities(buffer.ids()).tolist()


def test_worked_update_weighs_the_loss_and_sets_priorities_to_the_td_errors():
    policy = {"net_arch": [], "optimizer_class": torch.optim.SGD}
    sampler = rb.Prioritized(alpha=1.0, beta=1.0, eps=0.0)
    agent = model(PrioritizedDQN, envs(), sampler=sampler, policy_kwargs=policy, gamma=0.5, learning_rate=1.0)
    agent.set_logger(Logger(None, []))
    # Observations are zero, so the values are the biases: 0 and 0 now, 1 and 4 in the target.
    bias = agent.q_net.q_net[0].bias
    bias.data[:], agent.q_net_target.q_net[0].bias.data[:] = torch.zeros(2), torch.tensor([1.0, 4.0])
    zeros, replay = np.zeros((1, 3)), agent.replay_buffer
    replay.add(zeros, zeros, np.array([0]), [-0.5], [True], [{}])
    replay.add(zeros, zeros, np.array([1]), [1.0], [True], [{"TimeLimit.truncated": True}])
    replay.buffer.update_priorities(replay.buffer.ids(), [1, 3])

    agent.train(1, 20_000)

    assert priorities(agent) == [0.5, 3]
    # A quarter of the rows with weight 1, and three quarters with weight 1/3. Huber's slopes are -0.5 and 1.
    np.testing.assert_allclose(bias.detach(), [-0.5 / 4, 1 / 4], rtol=0.05)
    assert agent.logger.name_to_value["train/loss"] == pytest.approx((0.125 + 2.5) / 4, rel=0.05)


def test_with_equal_priorities_it_learns_just_as_dqn_does():
    flat, options = rb.Prioritized(alpha=0.0), {"gamma": 0.9, "learning_rate": 0.01, "train_freq": 4}
    ours = model(PrioritizedDQN, envs(2), sampler=flat, n_steps=3, **options).learn(60)
    plain = model(DQN, envs(2), ReplayBuffer, {"sampler": flat, "n_steps": 3}, **options)
    plain.replay_buffer.sample = lambda size, env: plain.replay_buffer.sample_with_weights(size, env)[0]
    plain.learn(60)
    assert ours._n_updates == 7
    torch.testing.assert_close(ours.policy.state_dict(), plain.policy.state_dict())


def test_beta_moves_to_its_final_value_and_stays_there(monkeypatch):
    agent = model(PrioritizedDQN, envs(), sampler=rb.Prioritized(beta=0.2), final_beta=0.9)
    betas, draw = [], agent.replay_buffer.buffer.sample
    monkeypatch.setattr(
        agent.replay_buffer.buffer, "sample", lambda size, **kw: betas.append(kw["beta"]) or draw(size, **kw)
    )
    agent.learn(70)
    assert betas == pytest.approx([0.4, 0.6, 0.8, 0.9])


@pytest.mark.filterwarnings("error")
def test_options_and_priorities_survive_saving(tmp_path):
    sampler = rb.Prioritized(alpha=0.5)
    agent = model(PrioritizedDQN, envs(), sampler=sampler, final_beta=0.8, n_steps=2).learn(40)
    agent.save(tmp_path / "model")
    agent.save_replay_buffer(tmp_path / "buffer")
    loaded = PrioritizedDQN.load(tmp_path / "model", envs(), gamma=0.5)
    replay = loaded.replay_buffer
    assert (replay.buffer.sampler, replay.n_steps, replay.gamma, loaded.final_beta) == (sampler, 2, 0.5, 0.8)
    loaded.load_replay_buffer(tmp_path / "buffer")
    assert priorities(loaded) == priorities(agent) and len(set(priorities(agent))) > 5
    assert loaded.learn(20, reset_num_timesteps=False)._n_updates == 3


@pytest.mark.parametrize("n_steps", [1, 3])
def test_it_goes_on_from_a_plain_dqn_and_its_buffer(tmp_path, n_steps):
    plain = model(DQN, envs(), n_steps=n_steps).learn(20)
    plain.save(tmp_path / "model")
    agent = PrioritizedDQN.load(tmp_path / "model", envs())
    agent.replay_buffer.extend_from(plain.replay_buffer)
    assert agent.replay_buffer.n_steps == n_steps and priorities(agent) == [1] * 20
    assert len(set(priorities(agent.learn(20, reset_num_timesteps=False)))) > 2


def test_buffers_without_priorities_are_refused(tmp_path):
    with pytest.raises(TypeError, match="replay_buffer_class"):
        model(PrioritizedDQN, envs(), HerReplayBuffer)
    with pytest.raises(TypeError, match="sampler"):
        model(PrioritizedDQN, envs(), sampler=rb.Uniform())
    with pytest.raises(ValueError, match="final_beta"):
        model(PrioritizedDQN, envs(), final_beta=2)
    model(DQN, envs()).save_replay_buffer(tmp_path / "buffer")
    agent = model(PrioritizedDQN, envs())
    kept = agent.replay_buffer
    with pytest.raises(ValueError, match="without priorities"):
        agent.load_replay_buffer(tmp_path / "buffer")
    assert agent.replay_buffer is kept
