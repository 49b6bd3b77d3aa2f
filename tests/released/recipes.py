"""What was written to each kept file. Played on a buffer it made the file, and on the model it gives the answer.

The files are never written again, so the writes here must stay as they are. Pickles also name this module's
classes.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from support import Model, Rows, Steps, take
from support.checkpoints import STACKS, stacked
from support.streams import with_goals

import replaybank as rb

KEPT = Path(__file__).parent
RELEASES = ["0.1.0", "0.2.0", "0.3.0"]
"""Each has a folder in `KEPT`."""
SINCE_0_2 = RELEASES[1:]
"""Those with PyTorch buffers, compression and Flax's states."""
BEFORE_0_3 = RELEASES[:2]
"""In these, a JAX or PyTorch buffer without `episode_length` let steps go early, and episodes ran on in a pickle."""
PRIORITIZED = rb.Prioritized(alpha=0.7, beta=0.5, eps=0.01)
# See `support.streams` for the letters. Both texts wrap their rings, and end inside an episode.
STEPS = ".. .T x. .j U- .o .. B. =K .. -. .x .. T. .. .. j. .x -. .. U. .."
ROWS = "... .T. -.. ..T T-. ... .-- .T. ... -.T ... T.- ..."


class Memory(NamedTuple):
    hidden: np.ndarray
    cell: np.ndarray


class Memories(Rows):
    """Items of a user's own type, with leaves of several widths."""

    @staticmethod
    def row(n):
        return {"memory": Memory(np.float16([n, -n]), np.int8([[n], [1]])), "odd": [np.bool_(n % 2)]}


class Tagged(rb.ReplayBuffer):
    """A user's subclass, with attributes and a constructor of its own."""

    def __init__(self, tag, *args, **options):
        super().__init__(*args, **options)
        self.tag, self.visits = tag, np.arange(3)


def pixels(frames):
    """A 2x2 image for each frame, stacked on the last axis."""
    return np.uint8([[[frame % 256, frame // 256], [7, frame % 5]] for frame in frames]).transpose(1, 2, 0)


def first_env(text):
    return " ".join(word[0] for word in text.split())


class ModelAsBuffer(Model):
    """The model, with its entries as its ids."""

    ids = Model.entries


@dataclass(frozen=True)
class Recipe:
    """A buffer and its writes. `text` has a word for each `add`, or `cut`, `clear`, `prioritize` or `rank`."""

    kind: str
    capacity: int
    source: Callable
    text: str
    options: dict = field(default_factory=dict)
    episode_length: int | None = 1

    def arguments(self, runtime="host"):
        options = {"capacity": self.capacity, "num_envs": self.source().num_envs, **self.options}
        has_spare_room = runtime != "host" and self.kind == "ReplayBuffer"
        return options | ({"episode_length": self.episode_length} if has_spare_room else {})

    def evicts(self, release):
        """Whether a JAX or PyTorch buffer that `release` made may hold fewer steps than the model."""
        return self.episode_length is None and release in BEFORE_0_3

    def is_cut(self, release):
        """Whether a pickle or `state_dict` that `release` wrote begins new episodes at its next write."""
        return self.kind == "SequenceBuffer" and release not in BEFORE_0_3

    def play(self, target, skip=0):
        """Make the writes but for the first `skip` adds, and return their source, which goes on from there."""
        source, words = self.source(), self.text.split()
        for word in words[:skip]:
            source.one(word)
        for word in words[skip:]:
            if word == "prioritize":
                ids = target.ids()
                target.update_priorities(ids, np.arange(len(ids), dtype=np.float32) * 5 % 7 / 2)
            elif word == "rank":  # By what a step holds, so that it is the same if others have left early.
                target.update_priorities(target.ids(), np.float32(target.contents().action % 7 / 2))
            elif word in ("cut", "clear"):
                getattr(target, word)()
            else:
                source.add(target, word)
        return source

    def model(self):
        """Return the model after the writes, and their source."""
        options = {key: value for key, value in self.options.items() if key in ("min_size", "sampler")}
        source = self.source()
        model = ModelAsBuffer(self.capacity, source.num_envs, example=source.example, **options)
        return model, self.play(model)


RECIPES = {
    "items": Recipe("ItemBuffer", 7, lambda: Memories(None, False), ". . . - . . . . . . ."),
    "items-prioritized": Recipe(
        "ItemBuffer", 16, lambda: Rows(3, False), f"{ROWS} prioritize .-. ...", {"sampler": PRIORITIZED}
    ),
    "sequences-prioritized": Recipe(
        "SequenceBuffer", 24, lambda: Rows(3), f"{ROWS} prioritize cut .-. ..-", {"sampler": PRIORITIZED}
    ),
    "sequences-recent": Recipe(
        "SequenceBuffer",
        12,
        Rows,
        ". . T . clear . . T . . . cut . .",
        {"sampler": rb.Recent(newest=6, half_life=4), "min_size": 3},
    ),
    "steps": Recipe("ReplayBuffer", 13, Steps, first_env(STEPS)),
    "steps-stacks-prioritized": Recipe(
        "ReplayBuffer",
        24,
        lambda: Steps(2, stacked, depth=3),
        f"{STEPS} prioritize .T ..",
        {"sampler": PRIORITIZED, "min_size": 5, **STACKS},
    ),
    "steps-goals-recent": Recipe(
        "ReplayBuffer",
        64,
        lambda: Steps(2, with_goals, reward_shape=(2,)),
        ".. .T j. cut .. U- ..",
        {"sampler": rb.Recent(newest=8)},
    ),
    # On JAX its episodes are too short for the default spare room, so the oldest steps have left early.
    "steps-pixels": Recipe(
        "ReplayBuffer",
        40,
        lambda: Steps(2, pixels, depth=4),
        f"{STEPS} {STEPS}",
        {"frame_stack": 4, "stack_axis": -1},
        episode_length=None,
    ),
    "steps-empty": Recipe("ReplayBuffer", 13, Steps, ""),
}

PICKLED_ON_JAX = ("items", "sequences-prioritized", "steps-goals-recent", "steps-stacks-prioritized")
MIXTURE = {"steps": 0.75, "steps-empty": 0.25}
"""The members of the kept mixtures, and their shares."""

SHARDS = [
    RECIPES["steps"],
    Recipe("ReplayBuffer", 13, Steps, ". T . j ."),
]

ROLLOUT = {"num_steps": 6, "num_envs": 2, **STACKS}
ROLLOUT_WORDS = ".. .T x. .. -. .. .. U- .o .. T. ..".split()  # noqa: SIM905


def rollout_rows():
    """The `step, mask, value` of two rollouts. The pickle holds the first three rows of the second."""
    source = Steps(2, stacked, depth=3)
    return [(*source.one(word)[:2], np.float32([t, -t])) for t, word in enumerate(ROLLOUT_WORDS)]


SERVICE = {"capacity": 48, "num_envs": 2, "writers": 3, "shards": 2, "sampler": PRIORITIZED, **STACKS}


def service_writes():
    """For each writer: its source, and the `steps, mask, priority` of its one `extend`."""
    writes = []
    for writer, count in enumerate([22, 5, 11]):
        source = Steps(2, stacked, depth=3)
        source.counter = iter(range(1000 * writer + 100, 10_000))
        steps, mask, _ = source.many(STEPS.split()[:count])
        writes.append((source, steps, mask, np.float32(steps.action % 7 + 1)))
    return writes


def values():
    """Records and options, as a user would keep them."""
    steps = Steps().many(". T . .".split())[0]  # noqa: SIM905
    return {
        "step": take(steps, 1),
        "samplers": [rb.Uniform(), PRIORITIZED, rb.Recent(newest=6, half_life=4)],
        "hindsight": rb.Hindsight(np.subtract, "geometric", 0.5, decay=0.9),
    }, steps
