"""The PettingZoo Stepper, on scripted envs with known answers and against real envs stepped by hand."""

import gymnasium
import numpy as np
import optree
import pytest
from gymnasium import spaces
from mpe2 import simple_speaker_listener_v4, simple_spread_v4
from pettingzoo import ParallelEnv
from pettingzoo.test import parallel_api_test

import replaybank as rb
from replaybank.integrations.pettingzoo import Stepper

NUMBER = spaces.Box(0, 1000, (), np.float32)


class Scripted(ParallelEnv):
    """Each agent has `(joins, leaves, flag)`. At time t the i-th sees 10 * (i + 1) + t, and earns 1."""

    metadata = {"name": "scripted"}  # noqa: RUF012

    def __init__(self, obs_space=NUMBER, action_space=None, **lives):
        self.lives, self.possible_agents, self.received, self.seeds = lives, list(lives), [], []
        self.observation_spaces = dict.fromkeys(lives, obs_space)
        self.action_spaces = dict.fromkeys(lives, action_space or spaces.Discrete(3, start=1))

    def observation_space(self, agent):
        return self.observation_spaces[agent]

    def action_space(self, agent):
        return self.action_spaces[agent]

    def see(self, agent):
        return 10 * (self.possible_agents.index(agent) + 1) + self.time

    def present(self):
        return [agent for agent, (joins, leaves, _) in self.lives.items() if joins <= self.time < leaves]

    def reset(self, seed=None, options=None):
        self.seeds.append(seed)
        self.time = 0
        self.agents = self.present()
        return {agent: self.see(agent) for agent in self.agents}, {
            agent: {"time": 0} for agent in self.agents
        }

    def step(self, actions):
        self.received.append(actions)
        self.time += 1
        acted, self.agents = self.agents, self.present()
        told = [*acted, *self.agents]
        flags = (
            {agent: self.lives[agent][1] == self.time and flag in self.lives[agent][2] for agent in told}
            for flag in ("terminated", "truncated")
        )
        obs, infos = (
            {agent: self.see(agent) for agent in told},
            {agent: {"time": self.time} for agent in told},
        )
        return obs, {agent: float(agent in acted) for agent in told}, *flags, infos


def dies(time, joins=0):
    return joins, time, "terminated"


def stops(time):
    return 0, time, "truncated"


def started(envs):
    stepper = Stepper(envs)
    stepper.reset(seed=0)
    return stepper


def play(env, count):
    """Return the steps along a leading axis, and a buffer of them."""
    stepper = started(env)
    buffer = rb.ReplayBuffer(100, example=stepper.example())
    steps = []
    for _ in range(count):
        alive = stepper.alive
        step, mask = stepper.step(np.full(len(env.possible_agents), 2))
        assert mask.shape == () and mask
        assert step.extras["alive"].tolist() == alive.tolist()
        buffer.add(step, mask)
        steps.append(step)
    assert buffer.noticed_cuts == 0
    return optree.tree_map(lambda *leaves: np.stack(leaves), *steps), buffer


def test_the_scripted_env_keeps_pettingzoos_rules():
    parallel_api_test(Scripted(a=stops(4), b=dies(2), c=dies(3, joins=1)))


def test_an_agent_that_ends_early_is_zeros_and_stays_terminated():
    env = Scripted(a=dies(4), b=dies(2))
    steps, _ = play(env, 5)

    assert steps.obs.tolist() == [[10, 20], [11, 21], [12, 0], [13, 0], [10, 20]]
    assert steps.next_obs.tolist() == [[11, 21], [12, 0], [13, 0], [14, 0], [11, 21]]
    assert steps.action.tolist() == [[2, 2], [2, 2], [2, 0], [2, 0], [2, 2]]
    assert steps.reward.tolist() == steps.extras["alive"].tolist() == [[1, 1], [1, 1], [1, 0], [1, 0], [1, 1]]
    assert steps.terminated.tolist() == [[0, 0], [0, 1], [0, 1], [1, 1], [0, 0]]
    assert not steps.truncated.any()
    assert env.received[1:3] == [{"a": 2, "b": 2}, {"a": 2}]


def test_sums_stop_for_each_agent_and_at_the_teams_end():
    _, buffer = play(Scripted(a=dies(4), b=dies(2)), 6)
    batch = buffer.get(buffer.ids()[[0, 2]], gamma=0.5, n_step=3)

    assert batch.reward.tolist() == [[1.75, 1.5], [1.5, 0]]
    assert batch.discount.tolist() == [[0.125, 0], [0, 0]]
    assert batch.steps.tolist() == [3, 2]
    assert batch.done.tolist() == [False, True]


def test_a_late_agent_is_absent_and_not_terminated_until_it_joins():
    steps, _ = play(Scripted(a=dies(2), b=dies(4, joins=2)), 4)

    assert steps.obs.tolist() == [[10, 0], [11, 0], [0, 22], [0, 23]]
    assert steps.extras["alive"].tolist() == [[1, 0], [1, 0], [0, 1], [0, 1]]
    assert steps.terminated.tolist() == [[0, 0], [1, 0], [1, 0], [1, 1]]


def test_an_episode_ends_although_an_agent_never_joined():
    steps, buffer = play(Scripted(a=dies(2), b=dies(9, joins=8)), 3)

    assert steps.terminated.tolist() == [[0, 0], [1, 1], [0, 0]]
    assert buffer.get(buffer.ids()[:1], gamma=1.0, n_step=3).reward.tolist() == [[2, 0]]


def test_a_time_limit_keeps_the_final_observation_of_those_still_in():
    steps, buffer = play(Scripted(a=stops(2), b=dies(1), c=dies(2), d=dies(9, joins=8)), 3)
    batch = buffer.get(buffer.ids()[:1], gamma=0.5, n_step=3)

    assert steps.truncated.tolist() == [False, True, False]
    assert steps.terminated[1].tolist() == [False, True, True, False]
    assert batch.next_obs.tolist() == [[12, 0, 32, 0]]
    assert batch.discount[0, :3].tolist() == [0.25, 0, 0]


def test_an_agent_with_both_flags_is_terminated_while_others_go_on():
    steps, _ = play(Scripted(a=dies(3), b=(0, 1, "terminated and truncated")), 2)

    assert steps.terminated.tolist() == [[0, 1], [0, 1]]
    assert not steps.truncated.any()


def test_an_env_that_never_empties_its_list_of_agents_is_reset_by_its_flags():
    env = Scripted(a=stops(2), b=stops(2))
    env.present = lambda: ["a", "b"]

    assert play(env, 3)[0].obs.tolist() == [[10, 20], [11, 21], [10, 20]]


def test_envs_of_a_list_are_seeded_and_reset_apart():
    envs = [Scripted(a=dies(1), b=dies(1)), Scripted(a=dies(3), b=dies(1))]
    stepper = Stepper(envs)
    stepper.reset(seed=np.int64(5))
    step, mask = stepper.step([[1, 2], [3, 1]], extras={"value": np.zeros((2, 2))})

    assert [env.seeds for env in envs] == [[5, None], [6]]
    assert [env.received for env in envs] == [[{"a": 1, "b": 2}], [{"a": 3, "b": 1}]]
    assert mask.tolist() == [True, True]
    assert set(step.extras) == {"alive", "value"}
    assert step.next_obs.tolist() == [[11, 21], [11, 0]]
    assert stepper.obs.tolist() == [[10, 20], [11, 0]]
    assert stepper.alive.tolist() == [[True, True], [True, False]]
    assert stepper.info[0]["a"] == {"time": 0}
    assert stepper.info[0]["final_info"]["a"] == stepper.info[1]["a"] == {"time": 1}
    rb.ReplayBuffer(8, stepper.num_envs, example=stepper.example({"value": np.zeros(2)})).add(step, mask)

    stepper.reset(seed=[9, None])
    assert [env.seeds[-1] for env in envs] == [9, None]


def test_unlike_spaces_give_dicts_in_which_absent_agents_are_zeros():
    env = Scripted(a=dies(3), b=dies(1))
    env.observation_spaces["b"], env.action_spaces["b"] = spaces.Discrete(99), spaces.Box(-1, 1, (2,))
    stepper = started(env)
    with pytest.raises(ValueError, match=r"keys \['a', 'b'\].*got \['a'\]"):
        stepper.step({"a": 1})
    stepper.step({"a": 1, "b": [0.5, 1]})
    step, _ = stepper.step({"a": 3})

    assert step.obs == {"a": 11, "b": 0}
    assert (step.obs["a"].dtype, step.obs["b"].dtype) == (np.float32, np.int64)
    assert step.action["b"].tolist() == [0, 0]
    assert env.received[0]["b"].dtype == step.action["b"].dtype == np.float32


def test_each_array_of_a_nested_space_gets_the_agent_axis():
    obs_space = spaces.Dict(observation=NUMBER, action_mask=spaces.MultiBinary(2))
    env = Scripted(obs_space, spaces.Tuple([spaces.Discrete(2), NUMBER]), a=dies(3), b=dies(1))
    env.see = lambda agent: {"observation": env.time, "action_mask": [1, 0]}
    step, _ = started([env]).step(([[0, 1]], [[2.5, 3.5]]))

    assert step.next_obs["action_mask"].tolist() == [[[1, 0], [0, 0]]]
    assert env.received == [{"a": (0, 2.5), "b": (1, 3.5)}]


def test_changing_arrays_in_place_reaches_no_step():
    env = Scripted(spaces.Box(0, 9, (1,)), spaces.Box(0, 9, (1,)), a=dies(5))
    seen, plain_step = np.zeros(1, np.float32), env.step
    env.see = lambda agent: seen

    def step(actions):
        actions["a"][:] = 0
        seen[:] += 1
        return plain_step(actions)

    env.step = step
    stepper, action = started(env), np.float32([[7]])
    stepper.obs[:] = -1
    first, _ = stepper.step(action)
    first.next_obs[:] = -1
    second, _ = stepper.step(action)

    assert [x.item() for x in (first.obs, second.obs, second.next_obs, second.action, action)] == [
        0,
        1,
        2,
        7,
        7,
    ]


@pytest.mark.parametrize(
    ("action", "message"),
    [
        ([[1, 1], [1, 4]], r"action of 'b': expected a member of Discrete\(3, start=1\)"),
        ([[1, 1], [1, 1.5]], "int64 can hold, got 1.5"),
        ([1, 1], r"expected shape \(2, 2\), got \(2,\)"),
        ({"a": [1, 1], "b": [1, 1]}, "along one axis"),
    ],
)
def test_a_bad_action_is_refused_before_any_env_moves(action, message):
    envs = [Scripted(a=dies(3), b=dies(3)) for _ in range(2)]
    stepper = started(envs)
    with pytest.raises((TypeError, ValueError), match=message):
        stepper.step(action)

    assert [env.received for env in envs] == [[], []]
    assert stepper.step(np.ones((2, 2), int))[0].obs.tolist() == [[10, 20]] * 2


def test_an_absent_agents_action_need_not_be_in_its_space():
    assert started(Scripted(a=dies(3), b=dies(3, joins=1))).step([1, -1])[0].action.tolist() == [1, 0]


def test_one_agent_truncated_while_others_go_on_is_refused_until_a_reset():
    stepper = started([Scripted(a=dies(3), b=dies(3)), Scripted(a=dies(3), b=stops(1))])
    with pytest.raises(ValueError, match=r"envs\[1\].*\['b'\] while \['a'\] go on.*agents as envs"):
        stepper.step(np.ones((2, 2), int))
    with pytest.raises(ValueError, match=r"Call reset\(\) first"):
        stepper.step(np.ones((2, 2), int))
    assert stepper.reset()[0].tolist() == [[10, 20]] * 2


@pytest.mark.parametrize(
    ("agents", "message"),
    [
        ([["a", "b"], ["b"]], r"neither for \['a'\]"),
        ([["a", "b"], ["a"], ["a", "b"]], r"\['b'\] back in env.agents"),
        ([[]], "at least one agent"),
    ],
)
def test_agents_that_come_and_go_against_the_rules_are_refused(agents, message):
    env = Scripted(a=dies(9), b=dies(1))
    env.present = lambda: agents[env.time]
    with pytest.raises(ValueError, match=message):
        play(env, 2)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda obs, *rest: ({}, *rest), r"an observation.*none for \['a'\]"),
        (lambda obs, *rest: ({"a": [1, 2]}, *rest), r"obs\['a'\]: expected shape \(\), got \(2,\)"),
        (lambda obs, _, *rest: (obs, {"a": [1, 2]}, *rest), r"rewards\['a'\]: expected one number"),
        (lambda *result: result[:4], "each a dict by agent"),
    ],
)
def test_a_malformed_result_is_refused(spoil, message):
    env = Scripted(a=stops(1))
    env.step = lambda actions: spoil(*Scripted.step(env, actions))
    with pytest.raises((TypeError, ValueError), match=message):
        play(env, 1)


@pytest.mark.parametrize(
    ("envs", "message"),
    [
        (list, "at least one env"),
        (lambda: [Scripted(a=dies(1))] * 2, "the same one twice"),
        (simple_spread_v4.env, "aec_to_parallel"),
        (lambda: gymnasium.make("CartPole-v1"), "gymnasium.Stepper"),
        (Scripted, "every agent that can appear"),
        (lambda: [Scripted(a=dies(1)), Scripted(b=dies(1))], r"envs\[1\].possible_agents"),
        (
            lambda: [Scripted(a=dies(1)), Scripted(spaces.Discrete(2), a=dies(1))],
            r"envs\[1\].observation_space",
        ),
        (lambda: Scripted(spaces.Sequence(NUMBER), a=dies(1)), "fixed shape"),
    ],
)
def test_envs_that_cannot_be_stepped_are_refused(envs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Stepper(envs())


def test_bad_extras_and_seeds_are_refused_and_change_nothing():
    stepper = started(Scripted(a=dies(3)))
    with pytest.raises(ValueError, match='no key "alive"'):
        stepper.step([1], extras={"alive": 1})
    with pytest.raises(TypeError, match="expected a dict"):
        stepper.step([1], extras=np.zeros(1))
    with pytest.raises(ValueError, match="one for each env"):
        stepper.reset(seed=[1, 2])
    assert stepper.step([1])[0].obs.tolist() == [10]


def zombies():
    make = pytest.importorskip("pettingzoo", minversion="1.28").make
    return make(
        "parallel", "butterfly/knights_archers_zombies-v11", line_death=True, max_cycles=40, spawn_delay=2
    )


def speaker_and_listener():
    return simple_speaker_listener_v4.parallel_env(max_cycles=7)


@pytest.mark.parametrize("make_env", [zombies, speaker_and_listener])
def test_a_real_env_gives_what_its_twin_gives_when_stepped_by_hand(make_env):
    rng, twin, stepper = np.random.default_rng(0), make_env(), started(make_env())
    agents, buffer = twin.possible_agents, rb.ReplayBuffer(200, example=stepper.example())
    obs, _ = twin.reset(seed=0)
    early_ends = truncations = 0
    for _ in range(120):
        action = {agent: int(rng.integers(twin.action_space(agent).n)) for agent in agents}
        action[agents[0]] = 1  # The first archer walks backward, off the field.
        step, mask = stepper.step(list(action.values()) if make_env is zombies else action)
        buffer.add(step, mask)
        acted = list(twin.agents)
        next_obs, reward, terminated, truncated, _ = twin.step({agent: action[agent] for agent in acted})

        for i, agent in enumerate(agents):
            place = i if make_env is zombies else agent
            np.testing.assert_array_equal(step.obs[place], obs[agent] if agent in acted else 0)
            shown = agent in (twin.agents or acted)
            np.testing.assert_array_equal(step.next_obs[place], next_obs[agent] if shown else 0)
            assert step.reward[i] == np.float32(reward.get(agent, 0))
            assert step.terminated[i] == terminated.get(agent, True)
            assert step.extras["alive"][i] == (agent in acted)
        assert step.truncated == any(truncated.values())
        early_ends += any(terminated.values()) and bool(twin.agents)
        truncations += step.truncated
        obs = next_obs if twin.agents else twin.reset()[0]

    assert truncations and buffer.noticed_cuts == 0
    assert early_ends or make_env is not zombies
