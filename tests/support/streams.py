"""Data to write, in which every step and every frame can be told from the others."""

import itertools

import numpy as np

from replaybank import Step
from support.trees import stack, zeros_like


def step(obs, next_obs, reward=0.0, terminated=False, truncated=False, extras=None):
    """The step `obs>next_obs`, with float32 observations."""
    flags = np.bool_(terminated), np.bool_(truncated)
    return Step(np.float32(obs), np.int32(0), np.float32(reward), np.float32(next_obs), *flags, extras)


def chain(*observations, rewards=None, **ending):
    """The steps `a>b>c...` as a list. `terminated=` or `truncated=` goes to the last."""
    rewards = rewards or [0] * (len(observations) - 1)
    steps = [(*pair, reward) for pair, reward in zip(itertools.pairwise(observations), rewards, strict=True)]
    return [step(*each) for each in steps[:-1]] + [step(*steps[-1], **ending)]


class Source:
    """Makes the arguments of writes from text: a letter per env, a word per time step.

    `.` goes on, `T` terminates, `U` truncates, `B` does both, and `-` is masked out and holds rubbish.
    """

    def __init__(self, num_envs):
        self.num_envs = num_envs
        self.counter = itertools.count(1)

    def one(self, word):
        """The arguments of `add`, as `x, mask, options`."""
        assert len(word) == (self.num_envs or 1)
        parts = [
            (self.entry(env, letter), letter != "-", self.options(letter)) for env, letter in enumerate(word)
        ]
        return stack(parts) if self.num_envs else (parts[0][0], np.bool_(parts[0][1]), parts[0][2])

    def many(self, words):
        """The arguments of `extend`."""
        return stack([self.one(word) for word in words])

    def add(self, target, word, **more):
        x, mask, options = self.one(word)
        target.add(x, mask, **options, **more)

    def extend(self, target, words, **more):
        xs, mask, options = self.many(words)
        target.extend(xs, mask, **options, **more)

    def play(self, target, words):
        """Add one time step after another, which on JAX compiles once for any number of them."""
        for word in words:
            self.add(target, word)

    def options(self, letter):
        return {}


class Rows(Source):
    """Items, or with `episodes` the rows of a `SequenceBuffer`."""

    def __init__(self, num_envs=None, episodes=True):
        super().__init__(num_envs)
        self.episodes = episodes
        self.example = self.row(0)

    @staticmethod
    def row(n):
        return {"n": np.int32(n), "state": (np.float32([n, -n]), np.uint8([n % 256] * 3))}

    def entry(self, env, letter):
        return self.row(next(self.counter))

    def options(self, letter):
        return {"done": np.bool_(letter in "TUB-")} if self.episodes else {}


def vector(frames):
    return np.float32([frames[-1], -frames[-1]])


def with_goals(frames):
    """Achieved goals are unique, and the desired one is never among them."""
    return {
        "observation": np.int16(frames),
        "achieved_goal": vector(frames),
        "desired_goal": np.float32([-7, -7]),
    }


class Steps(Source):
    """Steps whose observation is `observe` of the numbers of the last `depth` frames.

    More letters: `j` jumps to a new episode with no flag, `o` does so by changing only the oldest frame,
    `x` gives a `next_obs` that is no shift of `obs`, `=` one that equals `obs`, and after the truncation
    `K` the next episode starts from the very same observation.
    """

    LETTERS = ".TUB-jox=K"

    def __init__(self, num_envs=None, observe=vector, depth=1, reward_shape=()):
        super().__init__(num_envs)
        self.observe, self.depth, self.reward_shape = observe, depth, reward_shape
        self.frames = [self.reset() for _ in range(num_envs or 1)]
        self.example = zeros_like(self.entry(0, "-"))

    def fresh(self):
        return [next(self.counter) for _ in range(self.depth)]

    def reset(self):
        """A first stack, padded now with zeros, now with its own frame and now with unrelated ones."""
        frames = self.fresh()
        padding = [[0] * self.depth, frames[-1:] * self.depth, frames][hash((frames[0], 0)) % 3]
        return padding[:-1] + frames[-1:]

    def entry(self, env, letter):
        before = self.reset() if letter in "j-" else self.frames[env]
        if letter == "o":
            before = [next(self.counter), *before[1:]]
        after = {"x": self.fresh(), "=": before}.get(letter, [*before[1:], next(self.counter)])
        if letter != "-":
            self.frames[env] = self.reset() if letter in "TUB" else after
        n = next(self.counter)
        reward = np.float32(n % 17 + 1 + np.arange(np.prod(self.reward_shape))).reshape(self.reward_shape)
        flags = np.bool_(letter in "TB-"), np.bool_(letter in "UBK")
        extras = {"n": np.int32(n), "state": np.float32([n, -n])}
        return Step(self.observe(before), np.int32(n), reward, self.observe(after), *flags, extras)


class Agents(Steps):
    """Steps of three agents. The letters 0, 1 and 2 take one out, and `T` all."""

    LETTERS = "TU-jx=012"

    def __init__(self, num_envs):
        self.out = np.zeros((num_envs, 3), bool)
        super().__init__(num_envs, with_goals, depth=2, reward_shape=(3,))

    def entry(self, env, letter):
        out = self.out[env] & (letter != "j") | [letter in f"TB-{agent}" for agent in range(3)]
        plain = super().entry(env, "T" if out.all() and letter != "-" else letter)
        if letter != "-":
            self.out[env] = out & (not out.all() and letter != "U")
        return plain._replace(terminated=out)
