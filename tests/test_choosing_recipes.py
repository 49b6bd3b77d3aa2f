"""Each recipe of docs/choosing-steps.md draws what the page says. A step's `obs` is its episode and its time."""

from pathlib import Path

import numpy as np
from support import assert_drawn_evenly, assert_shares
from support.manual import BLOCK, DOCS, sections

PAGE = sections("choosing-steps.md")
SET_UP = PAGE.pop("Weights, exclusion and late labels")
LENGTHS = [20, 100, 20, 100]
STEPS = [(episode, t) for episode, length in enumerate(LENGTHS) for t in range(length)]


def recipe(heading, runs=1):
    """The variables that each run leaves. Its NumPy generator goes on from the run before."""
    variables = {}
    exec(*SET_UP, variables)
    return [exec(*PAGE[heading], variables) or dict(variables) for _ in range(runs)]


def steps(obs):
    return list(map(tuple, obs.astype(int).tolist()))


def test_every_recipe_has_a_test_and_at_most_ten_lines():
    source = Path(__file__).read_text("utf-8")
    assert [heading for heading in PAGE if f'recipe("{heading}"' not in source] == []
    assert (
        max(code.count("\n") for code in BLOCK.findall((DOCS / "choosing-steps.md").read_text("utf-8"))[1:])
        <= 10
    )


def test_the_last_update_draws_evenly_from_the_smallest_window():
    runs = recipe("Emphasising recent experience", 4)
    drawn = [step for page in runs for step in steps(page["batch"].obs)]
    assert_shares(drawn, dict.fromkeys(STEPS[-25:], 1))


def test_the_window_is_never_longer_than_a_buffer_that_has_just_begun():
    variables = {}
    exec(*SET_UP, variables)
    variables["played"] = variables["played"][:1]
    exec(*PAGE["Emphasising recent experience"], variables)
    assert_shares(steps(variables["batch"].obs), dict.fromkeys(STEPS[:20], 1))
    assert variables["batch"].mask.all()


def test_each_of_dreamers_selectors_draws_full_windows_with_its_own_chances():
    runs, starts = recipe("DreamerV3's mix of selectors", 20), STEPS[:-7]
    assert all(page["windows"].mask.all() for page in runs)
    drawn = np.concatenate([page["windows"].data.obs[:, 0] for page in runs])
    chosen = np.concatenate([page["chosen"] for page in runs])
    assert_shares(chosen, {0: 2, 1: 1, 2: 1})
    assert_shares(steps(drawn[chosen == 0]), dict.fromkeys(starts, 1))
    assert_shares(
        steps(drawn[chosen == 1]), {step: 1 / (age + 1.47) for age, step in enumerate(starts[::-1])}
    )
    assert set(steps(drawn[chosen == 2])) <= set(starts)


def test_short_and_long_episodes_give_equally_many_windows():
    (page,) = recipe("An episode, then a window")
    windows = page["buffer"].sample_sequences(8000, 4, "within")
    shares = {(episode, t): 1 / (LENGTHS[episode] - 3) for episode, t in STEPS if t + 4 <= LENGTHS[episode]}
    assert_shares(steps(windows.data.obs[:, 0]), shares)


def test_mrq_never_draws_the_steps_just_before_a_time_limit_and_lap_clips_priorities():
    (page,) = recipe("LAP and MR.Q")
    np.testing.assert_allclose(page["scale"], 2 / 240, rtol=1e-6)
    shares = {(episode, t): 1.0 for episode, t in STEPS if LENGTHS[episode] == 20 or t < 95}
    for episode, t in steps(page["batch"].obs):
        if LENGTHS[episode] == 20 and t >= 17:
            shares[episode, t] = (120 * 0.99 ** (19 - t)) ** 0.4
    assert max(shares.values()) > 1
    batch = page["buffer"].sample(8000, gamma=0.99)
    assert_shares(steps(batch.obs), shares)
    assert (batch.weight == 1).all()


def test_a_reservoir_holds_early_and_late_items_equally_often():
    held = np.stack([page["reservoir"].contents() for page in recipe("A reservoir", 30)])
    assert all(len(set(items)) == 50 for items in held)
    assert_drawn_evenly(held.ravel() // 25, range(20))


def test_every_step_gets_the_discounted_rest_of_its_episode():
    (page,) = recipe("Returns to go")
    expected = [0.99 ** (19 - t) if LENGTHS[episode] == 20 else 0 for episode, t in STEPS]
    np.testing.assert_allclose(page["buffer"].contents().extras["to_go"], expected, rtol=1e-5)


def test_half_of_a_robots_batch_is_successes_and_none_is_idle_or_struck_out():
    runs = recipe("On a real robot", 4)
    kept = [(episode, t) for episode, t in STEPS if t >= 5 and episode != 3]
    drawn = np.stack([page["chunks"].data["obs"] for page in runs])
    assert_shares(steps(drawn[:, :128].reshape(-1, 2)), {step: 1 for step in kept if step[0] != 1})
    assert_shares(steps(drawn[:, 128:].reshape(-1, 2)), {step: 1 for step in kept if step[0] == 1})
    assert set(steps(runs[0]["buffer"].sample(4000, gamma=0.99).obs)) == set(kept)
