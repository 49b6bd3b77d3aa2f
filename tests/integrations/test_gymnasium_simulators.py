"""Stepper on batched envs that are no plain VectorEnv. tests/simulators runs the real ones that need no GPU."""

import gymnasium
import numpy as np
import optree
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import OrderEnforcing, vector
from support.simulators import (
    ENVS,
    IsaacLab,
    ManiSkill,
    ManiSkillVectorEnv,
    Mjlab,
    Playground,
    box,
    true_steps,
    two_flags,
)

import replaybank as rb
from replaybank.integrations.gymnasium import Stepper

NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
CUDA = pytest.param("cuda", marks=NEEDS_CUDA)

SAME_STEP = {
    "Isaac Lab": IsaacLab,
    "Isaac Lab, direct and wrapped": lambda device: OrderEnforcing(IsaacLab(device, direct=True)),
    "ManiSkill": ManiSkillVectorEnv,
}
RESET_BY_STEPPER = {
    "ManiSkill, bare": ManiSkill,
    "ManiSkill, bare, once wrapped": lambda device: ManiSkillVectorEnv(device).unwrapped,
    "ManiSkill without auto_reset": lambda device: ManiSkillVectorEnv(device, auto_reset=False),
    "mjlab without auto_reset": lambda device: Mjlab(device, auto_reset=False),
}
HIDING = {
    "Isaac Lab 2": lambda device: IsaacLab(device, compute_final_obs=False, declares_mode=False),
    "mjlab": Mjlab,
    "Playground": lambda device: two_flags(Playground(device)),
}


def started(env, **options):
    stepper = Stepper(env, **options)
    stepper.reset(seed=0)
    return stepper


def played(env, count, device):
    """Step with the reward of step t as action, and read nothing until the end."""
    actions = [np.full((ENVS, 2), t, np.float32) for t in range(count)]
    return [(*env.step(a if device is None else torch.tensor(a, device=device)), env.cuts) for a in actions]


def rows_of(log, env):
    return [
        (
            s.obs["policy"][env, 0].item(),
            s.next_obs["critic"][env, 0].item(),
            s.terminated[env],
            s.truncated[env],
        )
        for s, mask, _ in log
        if mask[env]
    ]


def all_on(device, tree):
    leaves = optree.tree_leaves(tree)
    if device is None:
        return all(isinstance(leaf, np.ndarray | np.generic) for leaf in leaves)
    return all(isinstance(leaf, torch.Tensor) and leaf.device.type == device for leaf in leaves)


@pytest.fixture
def no_numpy(monkeypatch):
    for name in ("numpy", "__array__"):
        monkeypatch.setattr(torch.Tensor, name, lambda *_, **__: pytest.fail("a tensor went through NumPy"))


@pytest.mark.parametrize("device", [None, "cpu", CUDA])
@pytest.mark.parametrize("name", SAME_STEP | RESET_BY_STEPPER)
def test_simulators_that_overwrite_their_tensors_give_true_steps(name, device, request):
    if device is not None:
        request.getfixturevalue("no_numpy")
    env = Stepper((SAME_STEP | RESET_BY_STEPPER)[name](device or "cpu"), device=device)
    example = env.example(extras=7)
    assert env.num_envs == ENVS and all_on(device, example._replace(extras=None)) and example.extras == 7
    assert (example.obs["critic"].shape, example.action.shape, example.reward.shape) == ((5,), (2,), ())
    env.reset(seed=0)
    log = played(env, 9, device)
    assert [rows_of(log, i) for i in range(ENVS)] == [true_steps(i, 9) for i in range(ENVS)]
    assert [(s.action[1, 1], s.reward[1]) for s, _, _ in log] == [(t, t) for t in range(9)]
    assert all_on(device, (log, env.obs)) and not any(cuts.any() for _, _, cuts in log)


@pytest.mark.parametrize("device", [None, "cpu", CUDA])
@pytest.mark.parametrize("name", HIDING)
def test_hidden_truncations_are_masked_out_and_cut(name, device):
    env = started(HIDING[name](device or "cpu"), device=device, final_obs=False)
    buffer = rb.ReplayBuffer(30, env.num_envs, example=env.example())
    log = played(env, 4, device)
    for step, mask, cuts in log:
        buffer.add(step, mask)
        buffer.cut(cuts)
    assert [cuts.tolist() for _, _, cuts in log] == [[False] * 3, [True, False, False]] * 2
    batch = buffer.get(buffer.ids(), gamma=0.5)
    assert batch.obs["policy"][:, 0].tolist() == [0, 100, 0, 1, 2, 100, 0, 1, 2, 3]
    assert batch.discount.tolist() == [0.5, 0.5, 0.5, 0.5, 0, 0.5, 0.5, 0.5, 0.5, 0]
    assert batch.done.nonzero()[0].tolist() == [0, 1, 4, 9]
    assert (batch.next_obs["policy"] == batch.obs["policy"] + 1)[batch.discount > 0].all()
    env.reset()
    assert not env.cuts.any()


class Scripted(gymnasium.Env):
    """One env with an env axis, which plays rows of (obs, reward, terminated, truncated). Its spaces lack the axis."""

    num_envs, observation_space, action_space = 1, box(2), spaces.Discrete(2)

    def __init__(self, *rows):
        self.rows = iter(rows)

    def reset(self, *, seed=None, options=None):
        return torch.zeros(self.num_envs, 2), {}

    def step(self, action):
        obs, *rest = (torch.tensor([value] * self.num_envs) for value in next(self.rows))
        return obs[:, None].expand(-1, 2), *rest, {}


@pytest.mark.parametrize("device", [None, "cpu"])
def test_cuts_end_an_episode_whose_successor_starts_from_the_same_observation(device):
    rows = (0, 1, False, False), (0, 7, False, True), (1, 50, False, False)
    env = started(Scripted(*rows), device=device, final_obs=False)
    buffer = rb.ReplayBuffer(8, env.num_envs)
    for _ in rows:
        buffer.add(*env.step([0]))
        buffer.cut(env.cuts)
    assert buffer.get(buffer.ids(), gamma=1, n_step=3).reward.tolist() == [1, 50]


@pytest.mark.parametrize("device", [None, "cpu"])
def test_env_that_hides_final_observations_is_an_error_at_its_first_truncation(device):
    rows = (100, 0, True, False), (200, 0, True, True), (300, 0, False, True)
    env = started(Scripted(*rows), device=device, autoreset_mode="SameStep")
    assert env.step([0])[1].all() and env.step([0])[1].all()
    with pytest.raises(ValueError, match=r"final_obs.*env 0.*compute_final_obs.*final_obs=False.*cuts"):
        env.step([0])


@NEEDS_CUDA
def test_on_cuda_a_hidden_truncation_is_masked_out_until_the_error_arrives():
    env, log = started(Mjlab("cuda"), device="cuda"), []
    with pytest.raises(ValueError, match=r"env 0.*final_obs=False"):
        for _ in range(3):
            log += played(env, 1, "cuda")
            torch.cuda.synchronize()
    assert rows_of(log, 0) == [(0, 1, False, False)]


@pytest.mark.parametrize("device", ["meta", CUDA])
@pytest.mark.parametrize("name", SAME_STEP | HIDING)
def test_a_step_never_waits_for_the_device(name, device, no_numpy):
    """A meta tensor has no values, so whatever would wait for one raises."""
    options = {"final_obs": False} if name in HIDING else {}
    env = started((SAME_STEP | HIDING)[name](device), device=device, **options)
    action = torch.ones(ENVS, 2, device=device)
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        log = [(*env.step(action), env.cuts) for _ in range(6)]
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")
    assert all_on(device, (log, env.obs, env.example()))


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("key", ["final_observations", "terminal_observation", "before_reset"])
def test_final_observations_are_found_under_usual_and_given_keys(key, device):
    env = started(IsaacLab(key=key), device=device, final_obs=key if key == "before_reset" else None)
    assert rows_of(played(env, 7, device), 0) == true_steps(0, 7)


@pytest.mark.parametrize("device", [None, "cpu"])
def test_final_observations_may_be_listed_by_env(device):
    class Listing(gymnasium.Wrapper):
        def step(self, action):
            *rest, info = self.env.step(action)
            ended, final = rest[2] | rest[3], np.full(ENVS, None)
            for i in ended.nonzero()[:, 0]:
                final[i] = {name: group[i] for name, group in info["final_obs"].items()}
            return *rest, {"final_obs": final}

    log = played(started(Listing(IsaacLab()), device=device), 7, device)
    assert [rows_of(log, i) for i in range(ENVS)] == [true_steps(i, 7) for i in range(ENVS)]


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"final_obs": torch.zeros(2, 2)}, r"a row for each of 1 envs, got \(2, 2\)"),
        ({"final_obs": {"policy": torch.zeros(1, 2)}}, r"expected shapes \(2,\), got \{'policy'"),
        ({"final_obs": torch.zeros(1, 2), "_final_obs": torch.tensor([False])}, "last observation of env 0"),
    ],
)
def test_final_observation_of_another_shape_or_marked_absent_is_refused(info, message, device):
    scripted = Scripted((1, 0, False, True))
    scripted.step = lambda action: (*Scripted.step(scripted, action)[:4], info)
    with pytest.raises(ValueError, match=message):
        started(scripted, device=device, autoreset_mode="SameStep").step([0])


@pytest.mark.parametrize("device", [None, "cpu"])
def test_info_of_a_partial_reset_lies_over_that_of_the_step(device):
    env = started(ManiSkill(), device=device)
    played(env, 2, device)
    assert (env.info["count"].tolist(), env.info["final_info"]["count"].tolist()) == ([100, 2, 2], [2, 2, 2])
    env = started(Mjlab(auto_reset=False))
    played(env, 2, None)
    assert (env.info["log"], env.info["final_info"]["log"]) == ({"episode_length": 1.0}, {})


def test_changes_in_place_by_the_caller_do_not_reach_the_next_step():
    env, action = started(IsaacLab(), device="cpu"), torch.ones(ENVS, 2, requires_grad=True)
    with torch.inference_mode():
        first, _ = env.step(action)
    assert action.all() and not first.action.requires_grad
    with torch.inference_mode():
        env.obs["policy"].fill_(-1), first.next_obs["policy"].fill_(-1)
    assert env.step(action)[0].obs["policy"][:, 0].tolist() == [1, 1, 1]


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("tensor_obs", [False, True])
def test_gymnasiums_envs_give_the_same_steps_as_tensors(mode, tensor_obs, device):
    def cartpole():
        return gymnasium.make("CartPole-v1", max_episode_steps=3)

    def make():
        if mode is None:
            return cartpole()
        envs = SyncVectorEnv([cartpole] * 2, autoreset_mode=mode)
        if tensor_obs and mode is not AutoresetMode.SAME_STEP:  # There Gymnasium refuses to transform them.
            return vector.TransformObservation(vector.TransformAction(envs, np.asarray), torch.from_numpy)
        return envs

    plain, env = started(make()), started(make(), device=device)
    action = torch.ones(() if mode is None else (2,), dtype=torch.long)
    for _ in range(8):
        got, expected = (env.step(action), env.obs), (plain.step(action), plain.obs)
        assert all_on(device, got)
        torch.testing.assert_close(
            got, optree.tree_map(torch.as_tensor, expected), check_device=False, atol=0, rtol=0
        )


@pytest.mark.parametrize("count", [1, 2, 5])
@pytest.mark.parametrize("of_all", [False, True])
def test_spaces_may_describe_one_env_or_all(of_all, count):
    scripted = Scripted((1, 0, False, False))
    scripted.num_envs, scripted.metadata = count, {"autoreset_mode": AutoresetMode.NEXT_STEP}
    scripted.action_space = box(2)
    if of_all:
        scripted.observation_space = scripted.action_space = gymnasium.vector.utils.batch_space(box(2), count)
    env = Stepper(scripted)
    assert (env.num_envs, env.example().obs.shape, env.example().action.shape) == (count, (2,), (2,))
    env.reset()
    with pytest.raises(ValueError, match=rf"action: expected shape \({count}, 2\)"):
        env.step(np.zeros((count, 3)))
    step, _ = env.step(np.zeros((count, 2)))
    assert (step.next_obs.shape, step.next_obs.dtype) == ((count, 2), np.float32)


@pytest.mark.parametrize("count", [1, 4, 8])
def test_env_whose_observations_lack_the_axis_is_single_despite_its_num_envs(count):
    cartpole = gymnasium.make("CartPole-v1")
    cartpole.unwrapped.num_envs = count
    env = Stepper(cartpole)
    assert env.num_envs is None
    env.reset()
    assert env.num_envs is None and env.step(0)[0].obs.shape == (4,)


@pytest.mark.parametrize("space", [box(2), gymnasium.spaces.Box(-9, 9, (1, 2))])
def test_one_env_that_names_no_mode_is_refused_with_both_readings(space):
    scripted = Scripted((1, 5, False, True), (2, 7, False, False))
    scripted.observation_space = space
    with pytest.raises(ValueError, match=r"autoreset_mode=.*single env, remove its num_envs"):
        started(scripted)
    assert started(scripted, autoreset_mode="Disabled").num_envs == 1


@pytest.mark.parametrize("device", [None, "cpu"])
def test_bare_maniskill_with_one_env_is_a_batch_of_one(device):
    scripted = Scripted((1, 5, False, True))
    scripted.reconfiguration_freq, scripted.observation_space = 0, gymnasium.spaces.Box(-9, 9, (1, 2))
    env = started(scripted, device=device)
    assert (env.num_envs, env.autoreset_mode) == (1, AutoresetMode.DISABLED)
    assert env.step([0])[0].next_obs.tolist() == [[1, 1]]


def test_example_follows_groups_and_images_that_the_spaces_do_not_describe():
    isaac = IsaacLab()
    isaac.groups["camera"] = torch.zeros(ENVS, 4, 4, 3, dtype=torch.uint8)
    isaac.groups["unnamed"] = torch.zeros(ENVS, 1)
    isaac.single_observation_space["camera"] = spaces.Box(-np.inf, np.inf, (4, 4, 3))
    env = started(isaac, device="cpu")
    buffer = rb.ReplayBuffer(9, ENVS, example=env.example())
    buffer.add(*env.step(torch.zeros(ENVS, 2)))
    assert buffer.contents().obs["camera"].dtype == np.uint8 and len(buffer.contents().obs) == 4


@pytest.mark.parametrize("action", [torch.tensor([2]), torch.tensor([-1]), torch.tensor([0.5])])
def test_bad_discrete_tensor_is_refused_before_the_env_moves(action):
    env = started(Scripted((1, 0, False, False)), device="cpu", final_obs=False)
    with pytest.raises((TypeError, ValueError), match="action: expected"):
        env.step(action)
    assert env.step(torch.tensor([1]))[0].next_obs.tolist() == [[1, 1]]


def test_options_that_do_not_fit_the_env_are_refused():
    with pytest.raises(TypeError, match="final_obs: expected a key"):
        Stepper(IsaacLab(), final_obs=True)
    with pytest.raises(ValueError, match="final_obs: expected None for a single env"):
        Stepper(gymnasium.make("CartPole-v1"), final_obs=False)
    with pytest.raises(ValueError, match="final_obs: expected None in NextStep mode"):
        Stepper(gymnasium.make_vec("CartPole-v1", 2), final_obs=False)
    with pytest.raises(ValueError, match="device: expected a PyTorch device, got 'gpu'"):
        Stepper(IsaacLab(), device="gpu")
    several = Scripted()
    several.num_envs = 3
    with pytest.raises(ValueError, match="autoreset_mode="):
        started(several)


def test_wrapper_with_one_done_is_sent_to_the_recipe():
    playground = Playground()
    playground.reset = lambda **_: (playground.get_observations(), {})
    with pytest.raises(TypeError, match=r"env\.step: .*got 4 values.*time_outs"):
        started(playground, final_obs=False).step(torch.zeros(ENVS, 2))
