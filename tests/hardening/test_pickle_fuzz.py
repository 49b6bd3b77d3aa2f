"""Pickles with damaged numbers and bytes, in today's form and in that of 0.1.0.

A pickle has no checksum, so damaged data may open. But it must then be a buffer whose calls end, and which holds just
what the model does once new steps have replaced the old.
"""

import copy
import io
import pickle
import random
import warnings

import numpy as np
import pytest
from released.recipes import KEPT, RECIPES
from support import assert_same
from support.limits import run_limited

import replaybank as rb

NAMES = ["items-prioritized", "sequences-recent", "steps-stacks-prioritized", "steps-pixels"]
TRIALS = 100


class State:
    """Takes the place of a buffer in a pickle, and keeps its state unopened."""


class Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        found = super().find_class(module, name)
        return State if found in (rb.ItemBuffer, rb.SequenceBuffer, rb.ReplayBuffer) else found


def other_number(value, rng):
    return rng.choice(
        [0, 1, -1, value + 1, value - 1, -value, 2 * value, 1000, -1000, 2**31 - 1, 2**31, 2**62, 2**64]
    )


def damaged(value, rng):
    """Return a copy of numbers, bytes or a container of those, with one thing changed."""
    if isinstance(value, bytes):
        return damaged(np.frombuffer(value, "<i8" if len(value) % 72 == 0 else np.uint8), rng).tobytes()
    if isinstance(value, float):
        return rng.choice([np.nan, np.inf, -1.0, 0.0, 1e300])
    if isinstance(value, int):
        return other_number(value, rng)
    if not len(value) or (rng.random() < 0.1 and not isinstance(value, tuple)):
        return rng.choice([value[1:], value[:-1], value[::-1]])
    if isinstance(value, np.ndarray):
        flat = value.flatten()
        for place in rng.choices(range(flat.size), k=rng.choice([1, 1, 8]) if flat.size else 0):
            number = damaged(flat[place].item(), rng)
            flat[place] = np.array(
                -(2**63) if abs(number) >= 2**63 and flat.dtype.kind != "f" else number
            ).astype(flat.dtype)
        return flat.reshape(value.shape)
    place = rng.randrange(len(value))
    return type(value)([*value[:place], damaged(value[place], rng), *value[place + 1 :]])


def damage(state, rng):
    if "_engine" in state:
        form = state["_engine"]
        names = [
            "written",
            "sizes",
            "next_since",
            "table",
            "pieces",
            "priorities",
            "largest_priority",
            "noticed_cuts",
        ]
        places = [(form, name) for name in names] + [(form["options"], "capacity")]
    else:
        parts = [vars(state[name]) for name in ("_store", "_sampler")]
        names = ["rows", "cursors", "spill", "priorities", "known", "settings"]
        places = [(part, name) for part in parts for name in names if name in part]
    holder, name = rng.choice(places)
    holder[name] = damaged(holder[name], rng)
    return name


def read_in_every_way(buffer):
    ids = buffer.ids()
    assert len(ids) == len(buffer) <= buffer.capacity + (buffer.num_envs or 1)
    buffer.contents()
    if isinstance(buffer, rb.ReplayBuffer):
        buffer.get(ids, gamma=0.5, n_step=3)
    if not isinstance(buffer, rb.ItemBuffer):
        for boundaries in ("within", "pad", "align_end"):
            getattr(buffer, "get_sequences", buffer.get)(ids, 3, boundaries)
            buffer.can_sample(4, boundaries)
    assert_same(copy.deepcopy(buffer).ids(), ids)


def open_damaged(name, released):
    """Return how many damaged pickles opened."""
    warnings.simplefilter("ignore")
    recipe, rng, opened = RECIPES[name], random.Random(name), 0
    data = (KEPT / f"0.1.0/pickles/{name}.5.pkl").read_bytes()
    data = data if released else pickle.dumps(pickle.loads(data))
    model, source = recipe.model()
    first, later = ([letter * (source.num_envs or 1) for letter in word] for word in ("..", "T" + "." * 6))
    writes = [source.many(first), source.many(later * (model.slots // 3 + 1))]
    for tree, mask, options in writes:
        model.extend(tree, mask, **options)
    expected = model.contents()

    for trial in range(TRIALS):
        state, buffer = vars(Unpickler(io.BytesIO(data)).load()), object.__new__(getattr(rb, recipe.kind))
        print(trial, place := damage(state, rng), flush=True)
        try:
            buffer.__setstate__(state)
        except (MemoryError, ValueError) as error:
            assert "pickled buffer is damaged" in str(error) or place == "capacity"
            continue
        opened += 1
        read_in_every_way(buffer)
        for tree, mask, options in writes:
            buffer.extend(tree, mask, **options)
            read_in_every_way(buffer)
        if buffer.capacity == recipe.capacity:
            assert_same(buffer.contents(), expected)
    return opened


@pytest.mark.parametrize("released", [False, True], ids=["today's form", "0.1.0"])
@pytest.mark.parametrize("name", NAMES)
def test_a_damaged_pickle_is_refused_or_gives_a_buffer_that_works(name, released):
    assert 0 < run_limited(open_damaged, name, released, cpu_seconds=30) < TRIALS
