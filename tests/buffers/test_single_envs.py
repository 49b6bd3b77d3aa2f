"""`env=` on the host: a write for some envs is the masked write for all."""

import numpy as np
import optree
import pytest
from support import Chunk, NStep, Pair, Rows, Steps, Window, assert_same, take
from support.checkpoints import STACKS, stacked

import replaybank as rb

ENVS = 5
SOURCES = {
    "items": lambda: ("ItemBuffer", Rows(ENVS, episodes=False), ".-", {}),
    "rows": lambda: ("SequenceBuffer", Rows(ENVS), "....T-", {}),
    "steps": lambda: ("ReplayBuffer", Steps(ENVS), "....TUj-", {}),
    "stacks": lambda: ("ReplayBuffer", Steps(ENVS, stacked, depth=3), "......" + Steps.LETTERS, STACKS),
}


@pytest.mark.parametrize(
    "more", [{}, {"compress": [""]}, {"shared": True}], ids=["plain", "compressed", "shared"]
)
@pytest.mark.parametrize("name", SOURCES)
def test_writes_and_cuts_of_chosen_envs_match_the_model(name, more):
    kind, source, letters, options = SOURCES[name]()
    buffer = getattr(rb, kind)(40, ENVS, example=source.example, sampler=rb.Prioritized(), **options, **more)
    pair, rng = Pair(buffer, source.example), np.random.default_rng(0)
    for turn in range(120):
        envs = rng.permutation(ENVS)[: rng.integers(1, ENVS + 1)]
        env = [int(envs[0]), np.int32(envs[0]), envs, envs.tolist(), envs.astype(np.uint8)][turn % 5]
        chosen = np.isin(np.arange(ENVS), env)
        words = [
            "".join(np.where(chosen, rng.choice(list(letters), ENVS), "-"))
            for _ in range(rng.integers(1, 12))
        ]
        method = "extend" if turn % 3 == 0 else "add"
        x, mask, given = source.many(words) if method == "extend" else source.one(words[0])
        if turn % 4 == 0:
            given["priority"] = np.float32(rng.uniform(1, 3, mask.shape))
        getattr(pair.model, method)(x, mask, **given)
        x, mask, given = take((x, mask, given), (slice(None), env) if method == "extend" else env)
        getattr(buffer, method)(x, mask, **given, env=env)
        if kind != "ItemBuffer" and turn % 7 == 0:
            among = rng.random(ENVS) < 0.7
            buffer.cut(among[env] if turn % 2 else None, env=env)
            pair.model.cut(chosen & among if turn % 2 else chosen)
        pair.learn_ids()
        pair.check_contents()
    if kind != "ItemBuffer":
        pair.check_get(Window(3, "pad"))
    if kind == "ReplayBuffer":
        pair.check_get(NStep(3))
        pair.check_get(Chunk({"obs": [-1, 0]}))


@pytest.mark.parametrize("env", [2, [2]])
def test_first_write_with_env_fixes_the_layout_without_an_env_axis(env):
    buffer = rb.ItemBuffer(12, num_envs=3)
    buffer.add(np.float32([1, 2]) if env == 2 else np.float32([[1, 2]]), env=env)
    buffer.add(np.float32([[3, 4], [5, 6], [7, 8]]))
    assert buffer.contents().tolist() == [[3, 4], [5, 6], [1, 2], [7, 8]]


def test_no_envs_write_nothing_and_the_callers_list_may_change_afterwards():
    buffer, envs = rb.ItemBuffer(12, num_envs=3, example=0.0), np.array([2, 0])
    buffer.add(np.zeros(0), env=[])
    buffer.extend(np.zeros((4, 0)), env=np.zeros(0, int))
    buffer.add(np.float32([1, 2]), env=envs)
    envs[:] = 1
    assert buffer.contents().tolist() == [2, 1]


@pytest.mark.parametrize("first", [True, False], ids=["first write", "later"])
@pytest.mark.parametrize("name", SOURCES)
def test_empty_write_to_no_env_is_taken_and_fixes_no_layout(name, first):
    kind, source, _, options = SOURCES[name]()
    example = None if first else source.example
    buffer = getattr(rb, kind)(40, ENVS, example=example, sampler=rb.Prioritized(), **options)
    x, mask, given = take(source.one("." * ENVS), slice(0))
    buffer.add(x, mask, **given, env=[])
    buffer.add(x, **given, priority=[], env=[])
    x, mask, given = take(source.many(["." * ENVS] * 2), (slice(None), slice(0)))
    buffer.extend(x, mask, **given, env=[])
    assert len(buffer) == 0 and (buffer.nbytes == 0) == first


@pytest.mark.parametrize(
    ("example", "method", "options"),
    [
        (None, "add", {}),
        (None, "extend", {}),
        (0.0, "extend", {}),
        (0.0, "add", {"priority": []}),
        (0.0, "add", {}),
    ],
)
def test_entries_for_no_env_are_refused_and_not_dropped(example, method, options):
    buffer = rb.ItemBuffer(12, num_envs=3, example=example, sampler=rb.Prioritized())
    with pytest.raises(ValueError, match="With 0 envs in env="):
        getattr(buffer, method)(np.zeros((4, 2) if method == "extend" else 2), env=[], **options)
    assert len(buffer) == 0


@pytest.mark.parametrize("first", [True, False], ids=["first write", "later"])
@pytest.mark.parametrize(
    ("env", "error", "words"),
    [
        (3, ValueError, "env: expected numbers from 0 to 2, got 3"),
        (-1, ValueError, "got -1"),
        (np.int64(3), ValueError, "got 3"),
        ([0, 7], ValueError, "got 7"),
        (2**70, (TypeError, ValueError), "env"),
        ([1, 1], ValueError, "distinct envs, got 1 more than once"),
        (True, TypeError, "give a mask"),
        ([True, False, True], TypeError, "give a mask"),
        (1.5, TypeError, "env: expected an integer"),
        ([[0, 1]], TypeError, "env: expected an integer"),
        ("0", TypeError, "env"),
    ],
)
def test_bad_env_is_refused_and_changes_nothing(env, error, words, first):
    buffer = rb.SequenceBuffer(12, num_envs=3)
    if not first:
        buffer.add(np.zeros(3))
    for call in (
        lambda: buffer.add(1.0, env=env),
        lambda: buffer.extend([1.0], env=env),
        lambda: buffer.cut(env=env),
    ):
        with pytest.raises(error, match=words):
            call()
    assert len(buffer) == 3 * (not first)


def test_wrong_axes_are_explained_by_env():
    source = Steps(3)
    buffer, step = rb.ReplayBuffer(12, 3, example=source.example), source.one("...")[0]
    with pytest.raises(ValueError, match="With one env= there is no env axis"):
        buffer.add(step, env=1)
    with pytest.raises(ValueError, match="With 2 envs in env="):
        buffer.add(step, env=[0, 1])
    with pytest.raises(ValueError, match="without num_envs"):
        rb.ReplayBuffer(12, example=source.example).add(take(step, 0), env=0)
    buffer.add(step, env=[2, 1, 0])
    assert_same(buffer.contents(), optree.tree_map(lambda leaf: leaf[::-1], step))
