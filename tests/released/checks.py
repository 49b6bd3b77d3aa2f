"""Holding an opened buffer against the model of what was written to it."""

import json
import pickle

import numpy as np
from released.recipes import KEPT
from support import Item, NStep, Pair, Window, assert_same, stack, take

MORE = "..T.-..."


def unpickle(release, name):
    with open(KEPT / release / f"pickles/{name}.pkl", "rb") as file:
        return pickle.load(file)


def saved_ids(release, runtime, name):
    """The ids that the release gave out, which a user may have kept beside the buffer."""
    return json.loads((KEPT / release / runtime / "ids.json").read_text())[name]


def drop_evicted(model, ids):
    """Drop the steps that a JAX buffer let go early, for want of room for first observations."""
    ids = np.reshape(ids, (-1, 2))
    breaks = np.flatnonzero(np.abs(np.diff(ids, axis=0)).sum(axis=1) != 1) + 1
    for rows, kept in zip(model.envs, np.split(ids, breaks), strict=True):
        del rows[: len(rows) - len(kept)]


def check_whole(buffer, recipe, ids=None, *, evicts=False, is_cut=False, views=True):
    """Assert that `buffer` is what `recipe` made, and that it goes on as the model does.

    Args:
        ids: Those that the release gave out.
        evicts: The buffer may hold fewer steps than its capacity allows, as on JAX.
        is_cut: Its next write begins new episodes.
        views: Also read windows and draw batches, each of which costs a compilation on JAX.
    """
    model, source = recipe.model()
    assert (buffer.capacity, buffer.num_envs) == (recipe.capacity, source.num_envs)
    assert (buffer.min_size, buffer.sampler) == (model.min_size, model.sampler or type(buffer.sampler)())
    pair = Pair(buffer, source.example)
    pair.model = model
    if evicts:
        drop_evicted(model, ids)
    if len(model):
        assert ids is None or buffer.ids().tolist() == ids
        pair.learn_ids()
        check_reads(pair, recipe.kind, views)
    else:
        assert len(buffer) == 0 and not buffer.can_sample()

    if is_cut:
        model.cut()
    # The first write goes on with any open episodes, and the rest wrap the ring once more.
    for time in range(model.slots + 2):
        word = "".join(MORE[(time + 3 * env) % len(MORE)] if time else "." for env in range(len(model.envs)))
        step, mask, options = source.one(word)
        for target in buffer, model:
            target.add(step, mask, **options)
        if evicts:
            drop_evicted(model, buffer.ids())
        pair.learn_ids()
        if time in (0, model.slots + 1):
            check_reads(pair, recipe.kind, views)


def check_reads(pair, kind, views):
    pair.check_contents()
    if not views:
        return
    if kind != "ItemBuffer":
        pair.check_get(Window(3, "pad"))
    view = {"ItemBuffer": Item(), "SequenceBuffer": Window(2), "ReplayBuffer": NStep(3)}[kind]
    pair.check_sample(view)


def check_rollout(rollout, rows, first):
    steps, mask, value = stack(rows)
    assert_same((rollout.mask, rollout.value[mask]), (mask, value[mask]))
    assert_same(take(rollout.steps, mask), take(steps, mask))
    assert np.argwhere(rollout.first).tolist() == first
