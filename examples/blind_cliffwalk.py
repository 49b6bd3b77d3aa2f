"""Blind Cliffwalk (Schaul et al. 2016): prioritized replay finds the rare steps that matter.

In each of n states one action moves on and the other ends the episode. Only n right moves in a row earn a
reward. The buffer holds the episodes of all 2**n action sequences, so just one of its steps is rewarded.
Tabular Q-learning replays one step at a time until its values are right.

Score: at the largest size, uniform replay needs at least 5 times the updates that prioritized replay does,
in the median of 5 trials.
"""

import argparse
import itertools
import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from tqdm import tqdm

import replaybank as rb

SIZES = (2, 4, 6, 8, 10, 12)
TRIALS = 5
STEP_SIZE = 0.25
TOLERANCE = 1e-3  # On the mean squared error of the values.
SAMPLERS = {"uniform": rb.Uniform(), "prioritized": rb.Prioritized(alpha=1.0, beta=0.0, eps=1e-4)}
GOAL = 5


def every_episode(n: int, rng: np.random.Generator) -> rb.Step:
    """Play all action sequences in random order. The right action in state s is `s % 2`."""
    rows = []
    for actions in rng.permutation(list(itertools.product((0, 1), repeat=n))):
        for state, action in enumerate(actions):
            fell, last = action != state % 2, state == n - 1
            rows.append(
                (state, action, float(last and not fell), 0 if fell or last else state + 1, fell or last)
            )
            if fell:
                break
    return rb.Step(*map(np.array, zip(*rows, strict=True)))


def updates_needed(n: int, sampler: rb.Uniform | rb.Prioritized, rng: np.random.Generator) -> int:
    steps = every_episode(n, rng)
    buffer = rb.ReplayBuffer(len(steps.obs), sampler=sampler, seed=int(rng.integers(2**31)))
    buffer.extend(steps)

    gamma = 1 - 1 / n
    true_q = np.zeros((n, 2))
    true_q[np.arange(n), np.arange(n) % 2] = gamma ** np.arange(n)[::-1]
    q = rng.normal(0, 0.1, (n, 2))
    squared_error = float(((q - true_q) ** 2).sum())
    q, true_q = q.tolist(), true_q.tolist()  # One entry at a time, lists are faster than arrays.

    prioritized = isinstance(sampler, rb.Prioritized)
    updates = 0
    while True:
        # Uniform draws do not depend on what has been learnt, so many can be made at once.
        batch = buffer.sample(1 if prioritized else 1024, gamma=gamma)
        columns = batch.obs, batch.action, batch.reward, batch.next_obs, batch.discount
        for s, a, reward, next_s, discount in zip(*(column.tolist() for column in columns), strict=True):
            td_error = reward + discount * max(q[next_s]) - q[s][a]
            squared_error -= (q[s][a] - true_q[s][a]) ** 2
            q[s][a] += STEP_SIZE * td_error
            squared_error += (q[s][a] - true_q[s][a]) ** 2
            updates += 1
            if squared_error < TOLERANCE * 2 * n:
                return updates
        if prioritized:
            buffer.update_priorities(batch.ids, np.array([abs(td_error)]))


def plot(sizes: tuple[int, ...], results: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    stored = 2 ** (np.array(sizes) + 1) - 2
    for name, updates in results.items():
        axes.loglog(stored, np.median(updates, 1), marker="o", label=name)
        axes.fill_between(stored, updates.min(1), updates.max(1), alpha=0.2)
    title = f"Blind Cliffwalk: median and range of {TRIALS} trials"
    axes.set(title=title, xlabel="steps in the buffer", ylabel="updates needed")
    axes.legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out"), help="the folder for the plot")
    parser.add_argument("--brief", action="store_true", help="run a few steps, and do not judge the score")
    args = parser.parse_args()
    sizes = SIZES[:2] if args.brief else SIZES
    rng = np.random.default_rng(args.seed)

    results = {name: np.zeros((len(sizes), TRIALS)) for name in SAMPLERS}
    for row, trial in tqdm(list(np.ndindex(len(sizes), TRIALS)), desc="trials"):
        for name, sampler in SAMPLERS.items():
            results[name][row, trial] = updates_needed(sizes[row], sampler, rng)

    path = args.out / "blind_cliffwalk.png"
    plot(sizes, results, path)
    uniform, prioritized = np.median(results["uniform"][-1]), np.median(results["prioritized"][-1])
    print(
        f"Updates needed with {sizes[-1]} states: {uniform:,.0f} uniform, {prioritized:,.0f} prioritized, "
        f"a ratio of {uniform / prioritized:.1f} (goal {GOAL}). Plot: {path}"
    )
    if not args.brief and uniform < GOAL * prioritized:
        sys.exit("The goal was missed.")


if __name__ == "__main__":
    main()
