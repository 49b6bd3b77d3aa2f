"""Stepper on spaces whose values are not plain arrays of the declared dtype."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from support import assert_same

import replaybank as rb
from replaybank.integrations.gymnasium import Stepper

MODES = pytest.mark.parametrize("mode", [None, *AutoresetMode])
PAIR = spaces.Box(-9, 9, (2,), np.float32)


class TwoViews(gymnasium.Env):
    """Shows `first` at a reset and `last` after its one step."""

    def __init__(self, observation_space, first, last, action_space=None):
        self.observation_space, self.action_space = observation_space, action_space or spaces.Discrete(2)
        self.first, self.last, self.actions = first, last, []

    def reset(self, *, seed=None, options=None):
        return self.first, {}

    def step(self, action):
        self.actions.append(action)
        return self.last, 1.0, False, True, {}


def started(mode, *args):
    env = Stepper(
        TwoViews(*args) if mode is None else SyncVectorEnv([lambda: TwoViews(*args)] * 2, autoreset_mode=mode)
    )
    env.reset()
    return env


def stored(runtime, env, action=0):
    buffer = runtime.ReplayBuffer(8, env.num_envs, example=env.example())
    for _ in range(3):
        buffer.add(*env.step(action if env.num_envs is None else (action, action)))
    return buffer.contents()


@pytest.mark.parametrize("zeros", [np.zeros(2, int), [0, 0], np.zeros(2, np.uint8), np.zeros(2, bool)])
def test_integers_take_the_dtype_of_a_float_space_and_floats_keep_theirs(zeros):
    env = started(None, spaces.Dict(x=PAIR), {"x": zeros}, {"x": np.array([0.1, 0.5])}, PAIR)
    buffer = rb.ReplayBuffer(4)
    step, _ = env.step([0, 1])
    assert (step.obs["x"].dtype, step.action.dtype, step.next_obs["x"].dtype) == (
        np.float32,
        np.float32,
        np.float64,
    )
    buffer.add(step)
    buffer.add(*env.step([0.5, 1]))
    assert_same(buffer.contents().next_obs["x"][0], np.float32([0.1, 0.5]))
    assert buffer.contents().action.tolist() == [[0, 1], [0.5, 1]]


@MODES
def test_text_is_stored_as_zero_padded_utf8(runtime, mode):
    space = spaces.Dict(goal=spaces.Text(3, min_length=0, charset="aé"))
    env = started(mode, space, {"goal": ""}, {"goal": "aéé"}, spaces.Text(2))
    steps = stored(runtime, env, "up")
    assert_same(steps.obs["goal"][-1], np.zeros(6, np.uint8))
    assert_same(steps.next_obs["goal"][-1], np.uint8([97, 195, 169, 195, 169, 0]))
    assert (
        bytes(steps.action[0]) == b"up" and (env.env if mode is None else env.env.envs[0]).actions[0] == "up"
    )


def test_text_that_does_not_fit_is_refused_not_shortened():
    with pytest.raises(ValueError, match="obs: expected text of at most 3 bytes in UTF-8, got 4"):
        started(None, spaces.Text(3), "abcd", "")
    with pytest.raises(TypeError, match="obs: expected a str"):
        started(None, spaces.Text(3), 7, "")


def graph(value, edges, nodes=3):
    links = np.int32([[0, 1]]) if edges else None
    return spaces.GraphInstance(np.full((nodes, 2), value), np.int32([1]) if edges else None, links)


@MODES
@pytest.mark.parametrize("edges", [True, False])
def test_graph_of_a_fixed_size_is_stored(runtime, mode, edges):
    space = spaces.Graph(PAIR, spaces.Discrete(2) if edges else None)
    steps = stored(runtime, started(mode, space, graph(0, edges), graph(np.float32(0.5), edges)))
    assert type(steps.obs) is spaces.GraphInstance and not steps.obs.nodes.any()
    assert_same(steps.next_obs.nodes, np.full((len(steps.reward), 3, 2), 0.5, np.float32))
    assert steps.next_obs.edge_links[0].tolist() == [[0, 1]] if edges else steps.next_obs.edge_links is None


@MODES
def test_graph_of_varying_size_is_refused_with_that_cause(mode):
    env = started(mode, spaces.Graph(PAIR, None), graph(0, False), graph(0, False, nodes=4))
    with pytest.raises(ValueError, match="size varies"):
        rb.ReplayBuffer(4, env.num_envs).add(*env.step(0 if mode is None else [0, 0]))


def test_example_of_a_graph_asks_for_a_reset():
    with pytest.raises(TypeError, match=r"fixed shape, got Graph.*Call reset\(\)"):
        Stepper(TwoViews(spaces.Graph(PAIR, None), None, None)).example()


@pytest.mark.parametrize("bad", [7, -1, 0.5, np.nan])
@pytest.mark.parametrize("nest", [lambda x: x, lambda x: {"move": x}])
def test_vector_env_of_multidiscrete_refuses_what_is_no_member(nest, bad):
    space = nest(spaces.MultiDiscrete([2, 2]))
    env = started(
        "SameStep", PAIR, np.zeros(2), np.ones(2), spaces.Dict(space) if type(space) is dict else space
    )
    with pytest.raises((TypeError, ValueError), match=r"action.*MultiDiscrete"):
        env.step(nest([[0, 1], [1, bad]]))
    assert not env.env.envs[0].actions
    for whole in (1, 1.0):
        assert env.step(nest([[0, 1], [1, whole]]))[1].all()


def test_env_may_change_its_action_space_between_steps():
    env = started(None, PAIR, np.zeros(2), np.ones(2))
    env.env.action_space = spaces.Discrete(5)
    assert env.step(4)[0].action == 4
    env.env.action_space.n = 6
    assert env.step(5)[0].action == 5
