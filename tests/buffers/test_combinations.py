"""Every sampler with every buffer and view, on wrapped, masked buffers of several envs, against the model."""

import functools
import itertools

import numpy as np
import pytest
from support import HOST, JAX, TORCH, Item, NStep, Pair, Rows, Steps, Window
from support.streams import with_goals

import replaybank as rb

SAMPLERS = {
    "uniform": rb.Uniform(),
    "prioritized": rb.Prioritized(),
    "recent": rb.Recent(newest=18, half_life=6),
}


def closeness(achieved, desired, extras):
    return 1 / (1 + abs(achieved - desired).sum(-1)) + extras["n"]


def success(achieved, desired, extras):
    return (achieved == desired).all(-1)


def hindsight(strategy, **options):
    return rb.Hindsight(closeness, strategy, with_extras=True, **options)


WINDOWS = {name: Window(3, name) for name in ("cross", "within", "pad", "align_end")}
VIEWS = {
    "ItemBuffer": {"items": Item()},
    "SequenceBuffer": WINDOWS,
    "ReplayBuffer": WINDOWS
    | {
        "1-step": NStep(1, 0.9),
        "3-step": NStep(3, 0.9),
        "future": NStep(3, 0.9, hindsight("future", terminated_fn=success)),
        "final": NStep(1, 0.9, hindsight("final")),
        "episode": NStep(2, 0.9, hindsight("episode", terminated_fn=success)),
        "geometric": NStep(2, 0.9, hindsight("geometric", decay=0.6)),
    },
}
HISTORIES = [
    "..T.....U..-...T.x...",
    ".T..j.-.-T..-.U.j....",
    "--.---.---T----.--.--",
]


@functools.cache
def filled(runtime, kind, sampler):
    if kind == "ReplayBuffer":
        source, options = Steps(3, with_goals, depth=2), {"frame_stack": {"observation": 2}}
    else:
        source, options = Rows(3, episodes=kind == "SequenceBuffer"), {}
    pair = Pair.make(runtime, kind, 25, 3, example=source.example, sampler=SAMPLERS[sampler], **options)
    source.play(pair, zip(*HISTORIES, strict=True))
    if sampler == "prioritized":
        pair.update_priorities(pair.slot_ids(), np.random.default_rng(0).exponential(size=(9, 3)) ** 2)
    return pair


# Each case is a compile on JAX. There these variants of "3-step" and "future" meet one sampler each.
VARIANTS = {"1-step": "recent", "final": "recent", "episode": "prioritized", "geometric": "uniform"}
CASES = [
    pytest.param(runtime, sampler, kind, view, id=f"{runtime.name}-{sampler}-{kind}-{view}")
    for runtime, sampler, kind in itertools.product([HOST, JAX, TORCH], SAMPLERS, VIEWS)
    for view in VIEWS[kind]
    if not runtime.is_jax or VARIANTS.get(view, sampler) == sampler
]


@pytest.mark.parametrize(("runtime", "sampler", "kind", "view"), CASES)
def test_draws_match_the_model_in_content_frequency_and_weight(runtime, sampler, kind, view):
    pair, view = filled(runtime, kind, sampler), VIEWS[kind][view]
    pair.check_sample(view, 4096, ask=not runtime.is_jax)
    if not runtime.is_jax or (sampler == "prioritized" and view == VIEWS["ReplayBuffer"]["future"]):
        pair.check_get(view, **{"beta": 0.9} if sampler == "prioritized" else {})
