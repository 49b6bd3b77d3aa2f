"""JAX and PyTorch buffers whose arrays depend on `episode_length`, as kept since 0.2.0. It must stay as it is."""

import json
from dataclasses import replace

from released.checks import check_whole
from released.recipes import KEPT, PRIORITIZED, RECIPES, STEPS, Recipe, first_env, pixels
from support import Steps

import replaybank as rb

_PLAIN = Recipe("ReplayBuffer", 40, lambda: Steps(2), f"{STEPS} {STEPS}", episode_length=None)
_STACKED = replace(
    RECIPES["steps-pixels"],
    text=f"{STEPS} {STEPS} rank .T ..",
    options={"frame_stack": 4, "stack_axis": -1, "sampler": PRIORITIZED},
)
DATASET = ". . . . . T . . . . . . . U . . . . . . . . . T"
_LOADED = Recipe("ReplayBuffer", len(DATASET.split()), Steps, DATASET, episode_length=None)
_LOADED_STACKED = replace(_LOADED, source=lambda: Steps(None, pixels, depth=4), options=_STACKED.options)

ROOMS = {
    "default": _PLAIN,
    "default-stacked": _STACKED,
    "one": replace(_PLAIN, episode_length=1),
    "one-stacked": replace(_STACKED, episode_length=1),
    "dataset": _LOADED,
    "dataset-stacked": _LOADED_STACKED,
    # It has spare capacity, and was written to until it wrapped.
    "dataset-spare": replace(_LOADED_STACKED, capacity=32, text=f"{DATASET} {first_env(STEPS)} rank ."),
}
"""Each way to set the room for first observations. Those named `dataset` begin as `from_dataset` of `DATASET`."""

ON_TORCH = ROOMS | {name: RECIPES[name] for name in ("items-prioritized", "sequences-prioritized")}


def made(runtime, recipe, **more):
    """Return a buffer as the program that saved it made it, before any write."""
    options = {name: value for name, value in recipe.arguments(runtime.name).items() if value is not None}
    options |= more
    cls, example = getattr(runtime.module, recipe.kind), recipe.source().example
    if recipe.text.startswith(DATASET):
        episodes = rb.ReplayBuffer(_LOADED.capacity)
        replace(recipe, text=DATASET).play(episodes)
        if recipe.text == DATASET:
            del options["capacity"]
        return runtime.adapted(cls.from_dataset, episodes, **options, extras=True, example=example)
    if runtime.is_jax:
        return runtime.adapted(lambda: (buffer := cls(**options), buffer.init(example)))
    return runtime.adapted(cls, **options, seed=0)


def filled(runtime, name):
    recipe = ON_TORCH[name]
    buffer = made(runtime, recipe)
    recipe.play(buffer, skip=len(DATASET.split()) if recipe.text.startswith(DATASET) else 0)
    return buffer


def notes(release, runtime, name):
    """The `ids` and the `episode_length` of the buffer when it was saved."""
    return json.loads((KEPT / release / f"{runtime.name}-states.json").read_text())[name]


def check_opened(release, runtime, name, buffer, views=True):
    recipe = ON_TORCH[name]
    is_fitted = recipe.text == DATASET  # It has room only for episodes as long as the dataset's.
    ids = notes(release, runtime, name)["ids"]
    evicts = is_fitted or recipe.evicts(release)
    check_whole(buffer, recipe, ids, evicts=evicts, is_cut=recipe.is_cut(release), views=views)
