"""The compiled input path, given the same values in every form that an array can take, against the naive model."""

import contextlib
import copy
import gc
import random

import numpy as np
import optree
import pytest
from support import HOST, Item, NStep, Pair, Rows, Steps, Window, assert_same

import replaybank as rb

pytestmark = pytest.mark.filterwarnings("ignore:.*obs was not the next_obs")


class Subclass(np.ndarray):
    pass


class Lazy:
    """Becomes an array when asked, and the first time runs `before`."""

    def __init__(self, array, before=None):
        self.array, self.before = array, before

    def __array__(self, dtype=None, copy=None):
        before, self.before = self.before, None
        if before:
            before()
        return self.array.copy()


def laid_out(array, rng):
    """The same values with gaps, reversed axes and a random order of axes, in memory that ends where they do."""
    steps = [rng.choice([1, 1, -1, 2, -3]) for _ in array.shape]
    order = rng.sample(range(array.ndim), array.ndim) if rng.random() < 0.3 else list(range(array.ndim))
    room = [max(0, (array.shape[axis] - 1) * abs(steps[axis]) + 1) for axis in order]
    view = np.ones(room, array.dtype).transpose(np.argsort(order).tolist())
    view = view[(*(slice(None, None, step) for step in steps), ...)]
    view[...] = array
    return view


def unaligned(array, rng):
    offset = rng.choice([1, 2, 3, 5])
    return np.ndarray(array.shape, array.dtype, bytes(offset) + array.tobytes(), offset)


def broadcast(array, rng):
    """A stride of 0 along each axis over which the values repeat."""
    least = array
    for axis in range(array.ndim):
        first = least[(slice(None),) * axis + (slice(1),)]
        if np.broadcast_to(first, least.shape).tobytes() == least.tobytes():
            least = first
    return np.broadcast_to(least.copy(), array.shape)


def widened(array, rng):
    wider = {"f": [np.float64, np.longdouble], "i": [np.int64, np.longlong], "u": [np.uint64, np.ulonglong]}
    return array.astype(rng.choice(wider.get(array.dtype.kind, [array.dtype])))


FORMS = [
    laid_out,
    laid_out,
    unaligned,
    broadcast,
    widened,
    lambda array, rng: array.copy(),
    lambda array, rng: array.astype(array.dtype.newbyteorder()),
]
WRAPPERS = [
    *[lambda array: array] * 5,
    lambda array: array.view(Subclass),
    lambda array: array[()],  # Of no axes, a NumPy scalar.
    lambda array: array.tolist() if array.size else array,
    Lazy,
]


def disguised(tree, rng):
    def disguise(leaf):
        array = np.asarray(leaf)
        for form in rng.sample(FORMS, rng.choice([1, 1, 2])):
            array = form(array, rng)
        return rng.choice(WRAPPERS)(array)

    return optree.tree_map(disguise, tree)


def pixels(shape, axis):
    size = int(np.prod(shape))
    return lambda frames: np.stack(
        [((n + np.arange(size)) % 251).reshape(shape) for n in frames], axis
    ).astype("u1")


class Assorted(Rows):
    """Rows with fields of many widths, one of none, and one whose values repeat."""

    @staticmethod
    def row(n):
        return {
            "scalars": [
                kind(n % 100) for kind in (bool, np.int8, np.uint16, np.int32, np.float16, np.complex64)
            ],
            "wide": (np.int64(n - 2**40), np.uint64(n), np.float32(n), np.float64(n / 3)),
            "empty": np.zeros((2, 0), np.float32),
            "same": np.full((2, 3), 7, np.int16),
            "bytes": [np.arange(n, n + size).astype(np.uint8) for size in (1, 3, 7, 15, 31, 33, 65)],
        }


LAYOUTS = {
    "items": ("ItemBuffer", lambda envs: Assorted(envs, episodes=False), {}),
    "rows": ("SequenceBuffer", Assorted, {}),
    "vectors": ("ReplayBuffer", Steps, {}),
    "empty observations": (
        "ReplayBuffer",
        lambda envs: Steps(envs, lambda _: np.zeros((2, 0), np.float32)),
        {},
    ),
    "stacks first": ("ReplayBuffer", lambda envs: Steps(envs, pixels((3, 5), 0), 3), {"frame_stack": 3}),
    "stacks between": (
        "ReplayBuffer",
        lambda envs: Steps(envs, pixels((3, 5), 1), 3),
        {"frame_stack": 3, "stack_axis": 1},
    ),
    "four stacks last": (
        "ReplayBuffer",
        lambda envs: Steps(envs, pixels((5, 7), -1), 4),
        {"frame_stack": 4, "stack_axis": -1},
    ),
}


class Trial:
    def __init__(self, layout, envs):
        kind, source, options = LAYOUTS[layout]
        self.rng, self.envs, self.source = random.Random(f"{layout} {envs}"), envs, source(envs)
        self.pair = Pair.make(HOST, kind, 6 * (envs or 1), envs, example=self.source.example, **options)
        self.letters = "...." + (Steps.LETTERS if kind == "ReplayBuffer" else "T-")
        self.views = {"ItemBuffer": [Item()], "SequenceBuffer": [Window(3, "pad")]}.get(
            kind, [NStep(3), Window(2, "within")]
        )

    def arguments(self):
        """Return a method's name, and plain arguments for it."""
        words = ["".join(self.rng.choices(self.letters, k=self.envs or 1)) for _ in range(4)]
        if self.rng.random() < 0.6:
            return "add", self.source.one(words[0])
        length = self.rng.randrange(5)
        return "extend", optree.tree_map(lambda leaf: leaf[:length], self.source.many(words))

    def write(self, method, plain, given):
        for target, (tree, mask, options) in (self.pair.buffer, given), (self.pair.model, plain):
            getattr(target, method)(tree, mask, **options)
        self.pair.learn_ids()

    def write_disguised(self):
        method, plain = self.arguments()
        self.write(method, plain, disguised(plain, self.rng))

    def check(self):
        self.pair.check_contents()
        for view in self.views:
            ids = self.pair.slot_ids()
            self.pair.check_record(view.get(self.pair.buffer, disguised(ids, self.rng)), view, ids)


each_trial = pytest.mark.parametrize(
    ("layout", "envs"), [(name, envs) for name in LAYOUTS for envs in (None, 3)]
)


@each_trial
def test_every_form_of_an_array_stores_the_same_values(layout, envs):
    trial = Trial(layout, envs)
    for _ in range(10):
        for _ in range(3):
            trial.write_disguised()
        trial.check()


@each_trial
def test_a_leaf_may_call_the_buffer_while_it_is_being_converted(layout, envs):
    trial = Trial(layout, envs)
    buffer, rng = trial.pair.buffer, trial.rng
    callbacks = [trial.write_disguised, trial.pair.clear, trial.check, lambda: copy.deepcopy(buffer)]
    for callback in [*callbacks, lambda: gc.collect(0)] * 2:
        method, plain = trial.arguments()
        leaves, structure = optree.tree_flatten(plain)
        given = [disguised(leaf, rng) for leaf in leaves]
        place = rng.randrange(len(leaves))
        given[place] = lazy = Lazy(np.asarray(leaves[place]), callback)
        trial.write(method, plain, structure.unflatten(given))
        assert lazy.before is None
    trial.check()


@each_trial
def test_a_leaf_of_another_shape_or_kind_is_refused_and_nothing_is_stored(layout, envs):
    trial = Trial(layout, envs)
    rng = trial.rng
    damages = [
        lambda array: np.stack([array, array], -1),
        lambda array: np.zeros((*array.shape[:-1], 5), array.dtype),
        lambda array: np.zeros((*array.shape, 0), array.dtype),
        lambda array: np.broadcast_to(np.zeros((), array.dtype), (2**20, 2**20, *array.shape)),
        lambda array: np.zeros(array.shape, object),
        lambda array: np.zeros(array.shape, f"V{array.itemsize}"),
        lambda array: np.zeros(array.shape, "M8[s]"),
        lambda array: "1",
        lambda array: Lazy(array, lambda: int("a leaf that fails")),
    ]
    trial.write_disguised()
    for damage in damages * 3:
        method, plain = trial.arguments()
        leaves, structure = optree.tree_flatten(plain)
        place = rng.choice([i for i, leaf in enumerate(leaves) if np.shape(leaf)[-1:] != (5,)])
        given = [damage(np.asarray(x)) if i == place else disguised(x, rng) for i, x in enumerate(leaves)]
        tree, mask, options = structure.unflatten(given)
        with pytest.raises((TypeError, ValueError), match="expected"):
            getattr(trial.pair.buffer, method)(tree, mask, **options)
    trial.check()


def test_a_leaf_of_the_first_write_may_make_a_first_write_itself():
    buffer = rb.ItemBuffer(4, sampler=rb.Prioritized())
    buffer.add(Lazy(np.array([3.0, 4.0]), lambda: buffer.add(np.float32([1, 2]))), priority=5.0)
    assert_same(buffer.contents(), np.float32([[1, 2], [3, 4]]))
    assert buffer.priorities(buffer.ids()).tolist() == [1, 5]


def test_a_leaf_may_empty_the_containers_that_hold_the_others():
    def tree():
        return {"a": [np.arange(300.0), np.arange(3.0)], "b": np.float64(1), "c": [np.arange(5.0)]}

    def empty_all():
        for container in given["a"], given["c"], given:
            container.clear()

    buffer, given = rb.ItemBuffer(2, example=tree()), tree()
    given["b"] = Lazy(np.array(1.0), empty_all)
    buffer.add(given)
    assert_same(buffer.contents(), optree.tree_map(lambda leaf: leaf[None], tree()))


class Whole(int):
    pass


class Real(float):
    pass


KINDS = [np.dtype(code).type for code in "?bBhHiIlLqQefdgFD"]
SCALARS = [
    *(True, False, 0, -1, 255, 256, 2**24 + 1, 2**60 + 2**36 + 1, Whole(3), Real(0.5), 1j),
    *(sign * 2**bits + more for sign in (1, -1) for bits in (31, 32, 63, 64) for more in (-1, 0)),
    *(0.1, -0.0, 5e-324, 1e-46, 3.4028235e38, 3.4028236e38, -1e300, np.inf, np.nan, np.float64(1e39)),
    *(kind(1) for kind in KINDS),
]


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")
@pytest.mark.parametrize("kind", KINDS, ids=lambda kind: np.dtype(kind).char)
def test_a_scalar_is_stored_as_numpy_casts_it_or_refused_if_that_would_lose_it(kind):
    buffer = rb.ItemBuffer(1, example=kind(0))
    for scalar in SCALARS:
        array, target = np.asarray(scalar), np.dtype(kind)
        if array.dtype.kind in "biu" and target.kind in "biu":
            least, most = (0, 1) if target.kind == "b" else (np.iinfo(kind).min, np.iinfo(kind).max)
            fits = least <= int(scalar) <= most
        else:
            fits = target.kind in {"b": "fc", "i": "fc", "u": "fc", "f": "fc", "c": "c"}.get(
                array.dtype.kind, ""
            )
        before = buffer.num_added
        with contextlib.nullcontext() if fits else pytest.raises((TypeError, ValueError), match="expected"):
            buffer.add(scalar)
        assert buffer.num_added == before + fits
        if fits:
            np.testing.assert_array_equal(buffer.contents(), array.astype(kind)[None], strict=True)
