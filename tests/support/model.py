"""The naive model: a Python list per env, every step stored whole, every answer found by walking."""

import math
from dataclasses import dataclass

import numpy as np
import optree

from replaybank import Prioritized, Recent, Step, Weighted
from support.trees import same_bits, stack, take


@dataclass(eq=False)
class Entry:
    data: object
    env: int
    number: int  # How many were written to its env before it.
    first: bool
    done: bool
    priority: float
    since: int  # How many steps of its episode came before it.
    id: tuple | None = None  # Ids are opaque: `Pair` learns them from the buffer.
    excluded: bool = False

    def __repr__(self):
        return f"<env {self.env}, step {self.number}>"


def overlay(old, new):
    """Put `new` over `old`, keeping the dict keys that it leaves out."""
    if isinstance(old, dict):
        return {key: overlay(value, new[key]) if key in new else value for key, value in old.items()}
    if isinstance(old, tuple | list):
        parts = [overlay(a, b) for a, b in zip(old, new, strict=True)]
        return type(old)(*parts) if hasattr(old, "_fields") else type(old)(parts)
    return np.array(new, old.dtype)


class Model:
    """Takes the writes of any of the three buffers. Where they take ids, it takes its own entries."""

    def __init__(self, capacity, num_envs=None, *, example, min_size=1, sampler=None):
        self.num_envs, self.min_size, self.sampler = num_envs, min_size, sampler
        self.example = optree.tree_map(np.asarray, example)
        self.envs = [[] for _ in range(num_envs or 1)]
        self.slots = math.ceil(capacity / len(self.envs))
        self.written = [0] * len(self.envs)
        self.largest_priority = 1.0
        self._just_written = []
        self._cut_at_next_write = set()

    def _note_priorities(self):
        """Count the priorities of the last write, but not those of steps that it dropped at once."""
        kept = [entry.priority for entry in self._just_written if self.holds(entry)]
        self.largest_priority, self._just_written = max([self.largest_priority, *kept]), []

    def add(self, x, mask=None, **options):
        self._note_priorities()
        self._add(x, mask, **options)

    def _add(self, x, mask, *, done=False, priority=None):
        def part(value, env):
            return value if self.num_envs is None or np.ndim(value) == 0 else value[env]

        for env in range(len(self.envs)):
            if mask is None or part(mask, env):
                data = optree.tree_map(
                    lambda like, leaf, env=env: np.array(part(leaf, env), like.dtype), self.example, x
                )
                self._append(env, data, bool(part(done, env)), part(priority, env))

    def extend(self, xs, mask=None, **options):
        def at(tree, time):
            return optree.tree_map(lambda leaf: leaf[time] if np.ndim(leaf) else leaf, tree)

        self._note_priorities()
        for time in range(len(optree.tree_leaves(xs)[0])):
            self._add(at(xs, time), at(mask, time), **at(options, time))

    def _append(self, env, data, done, priority):
        rows = self.envs[env]
        if rows and env in self._cut_at_next_write:
            rows[-1].done = True
        self._cut_at_next_write.discard(env)
        if isinstance(data, Step):
            done = bool(data.terminated.all() or data.truncated)
            if rows and not same_bits(rows[-1].data.next_obs, data.obs):
                rows[-1].done = True
        default = 1.0 if isinstance(self.sampler, Weighted) else self.largest_priority
        priority = default if priority is None else float(np.float32(priority))
        first = not rows or rows[-1].done
        rows.append(
            Entry(data, env, self.written[env], first, done, priority, 0 if first else rows[-1].since + 1)
        )
        self._just_written.append(rows[-1])
        self.written[env] += 1
        del rows[: -self.slots]

    def cut(self, mask=None):
        for env, rows in enumerate(self.envs):
            if rows and (mask is None or np.ravel(mask)[env]):
                rows[-1].done = True

    def resume(self):
        """As a loaded `SequenceBuffer`: show the same rows, and begin an episode at each env's next write."""
        self._cut_at_next_write = set(range(len(self.envs)))

    def resize(self, capacity):
        self._note_priorities()
        self.slots = math.ceil(capacity / len(self.envs))
        for rows in self.envs:
            del rows[: -self.slots]

    def clear(self):
        self._note_priorities()
        for rows in self.envs:
            rows.clear()

    def update(self, entries, values):
        for index, entry in enumerate(entries):
            if self.holds(entry) and isinstance(entry.data, Step):
                entry.data = entry.data._replace(extras=overlay(entry.data.extras, take(values, index)))
            elif self.holds(entry):
                entry.data = overlay(entry.data, take(values, index))

    def relabel(self, entries, labels):
        for entry, label in dict(zip(entries, labels, strict=True)).items():
            if self.holds(entry):
                entry.data, entry.done = entry.data._replace(terminated=label), entry.done or label.all()

    def update_priorities(self, entries, priorities):
        self._note_priorities()
        for priority, entry in sorted(zip(priorities, entries, strict=True), key=lambda pair: pair[0]):
            if self.holds(entry):
                entry.priority = float(np.float32(priority))
                self.largest_priority = max(self.largest_priority, entry.priority)

    def set_excluded(self, entries, excluded):
        for entry in filter(self.holds, entries):
            entry.excluded = excluded

    def entries(self):
        return [entry for rows in self.envs for entry in rows]

    def __len__(self):
        return len(self.entries())

    def holds(self, entry):
        rows = entry and self.envs[entry.env]
        return bool(rows) and entry.number >= rows[0].number

    def is_full(self):
        return all(len(rows) == self.slots for rows in self.envs)

    def contents(self):
        return take(stack([self.example, *(entry.data for entry in self.entries())]), slice(1, None))

    def ahead(self, entry, most=None):
        """The stored steps of the env from `entry` on."""
        rows = self.envs[entry.env]
        index = entry.number - rows[0].number
        return rows[index : None if most is None else index + most]

    def rest_of_episode(self, entry, most=None):
        rest = []
        for later in self.ahead(entry, most):
            rest.append(later)
            if later.done:
                break
        return rest

    def episode(self, entry):
        """All that is stored of the episode of `entry`."""
        rows = self.envs[entry.env]
        index = rows.index(entry)
        while index > 0 and not rows[index - 1].done:
            index -= 1
        return self.rest_of_episode(rows[index])

    def episodes(self):
        return [self.rest_of_episode(e) for rows in self.envs for e in rows if e.first or e is rows[0]]

    def window(self, start, length, boundaries):
        """The real steps of the window drawn at `start`: none if `boundaries` does not allow it."""
        if boundaries == "episode" and not (start.first and self.rest_of_episode(start)[-1].done):
            return []
        if boundaries in ("pad", "episode"):
            return self.rest_of_episode(start, length)
        window = (self.rest_of_episode if boundaries == "within" else self.ahead)(start, length)
        if len(window) < length:
            return []
        if boundaries == "align_end" and any(entry.done for entry in window):
            return self.ahead(self.episode(start)[-length:][0], length)
        return window

    def mass(self, entry, span=1):
        """The sampler's mass for a start that needs `span` stored steps."""
        sampler, envs = self.sampler, len(self.envs)
        if entry.excluded or (sampler is not None and entry.since % sampler.period):
            return 0.0
        if isinstance(sampler, Weighted):
            return entry.priority
        if isinstance(sampler, Prioritized):
            return (entry.priority + sampler.eps) ** sampler.alpha
        if isinstance(sampler, Recent):
            age = self.envs[entry.env][-span].number - entry.number
            if sampler.newest is not None and age >= math.ceil(sampler.newest / envs):
                return 0.0
            return 1.0 if sampler.half_life is None else 0.5 ** (age * envs / sampler.half_life)
        return 1.0

    def shares(self, length=1, boundaries="cross"):
        """The mass of each start that can be drawn."""
        span = 1 if boundaries in ("pad", "episode") else length
        masses = {e: self.mass(e, span) for e in self.entries() if self.window(e, length, boundaries)}
        return {entry: mass for entry, mass in masses.items() if mass > 0}

    def with_margin(self, before, after):
        """The steps that are not excluded, and have that many stored steps of their episode on each side."""
        return [e for e in self.entries() if not e.excluded and e in self.episode(e)[before : -after or None]]

    def chunk_shares(self, before, after):
        masses = {entry: self.mass(entry, after + 1) for entry in self.with_margin(before, after)}
        return {entry: mass for entry, mass in masses.items() if mass > 0}

    def weights(self, entries, beta=None):
        """The importance weights of a batch, in which None stands for a masked row."""
        if not isinstance(self.sampler, Prioritized):
            return np.array([entry is not None for entry in entries], float)
        beta = self.sampler.beta if beta is None else beta
        weights = np.array([self.mass(e) ** -beta if e and self.mass(e) > 0 else 0.0 for e in entries])
        return weights / (weights.max() or 1.0)


class Reader:
    """The model of a cursor. It marks every step that it has read."""

    def __init__(self, model, at="oldest"):
        self.model, self.turn, self.skipped = model, 0, 0
        oldest = [self.oldest(env) for env in range(len(model.envs))]
        self.starts = oldest if at == "oldest" else list(model.written)
        self.dealt_with = [set(range(start)) for start in self.starts]

    def oldest(self, env):
        return self.model.written[env] - len(self.model.envs[env])

    def waiting(self, env):
        return [entry for entry in self.model.envs[env] if entry.number >= self.starts[env]]

    def unread(self, batch_size, length, overlap=0):
        """The first step of each window that the call gives."""
        envs, firsts = len(self.starts), []
        for env in range(envs):
            lost = set(range(self.oldest(env))) - self.dealt_with[env]
            self.skipped += len(lost)
            self.dealt_with[env] |= lost
        while len(firsts) < batch_size:
            in_turn = [(self.turn + i) % envs for i in range(envs)]
            env = next((env for env in in_turn if len(self.waiting(env)) >= length), None)
            if env is None:
                break
            window = self.waiting(env)[:length]
            firsts.append(window[0])
            self.dealt_with[env] |= {entry.number for entry in window}
            self.starts[env], self.turn = window[-1].number + 1 - overlap, (env + 1) % envs
        return firsts
