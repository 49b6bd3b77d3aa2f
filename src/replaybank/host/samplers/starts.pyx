"""The steps that a `core.starts.Starts` and a period allow: testing them, listing them, and drawing among them."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uint64_t

import numpy as np

from replaybank.core.memory import require_memory
from replaybank.host.store.storage import Memory

from replaybank.host.native.arrays cimport data_of, int64s, new_like, new_vector, zeroed
from replaybank.host.samplers.generator cimport Generator, take, uniform
from replaybank.host.samplers.sum_tree cimport (
    FAN, FAN_BITS, add_up_range, choose_child, descend, id_at, leaf_of, set_up
)
from replaybank.host.store.ring cimport Ring, env_of, header_of, oldest, steps_running

cnp.import_array()


cdef struct Run:  # The allowed steps of one episode: every `period`th from `first` to before `stop`.
    int64_t first
    int64_t stop


cdef Rule rule_of(Store store, starts, int64_t period) except *:
    cdef Rule rule = Rule(starts.reserve, starts.before, starts.after, period, starts.episode)
    if store is None or not (0 <= rule.after <= rule.reserve and rule.before >= 0 and period >= 1):
        raise SystemError(f"{starts} with a period of {period} is no rule.")
    if reads_rows(&rule) and not store.routes.flag_count:
        raise SystemError("Items have no episodes.")
    return rule


cdef inline bint reads_rows(const Rule* rule) noexcept nogil:
    return rule.before or rule.after or rule.episode or rule.period > 1


cdef inline int64_t frontier(const Ring* ring, const Rule* rule, int64_t env) noexcept nogil:
    """Return the id from which on an env's steps are too new to be allowed. It never moves back."""
    return ring.cursors[env].head - max(rule.reserve, steps_running(ring, env) if rule.episode else 0)


cdef inline bint is_allowed(const Ring* ring, const Rule* rule, int64_t step) noexcept nogil:
    cdef int64_t env = env_of(ring, step)
    if env < 0 or not oldest(ring, env) + rule.before <= step < frontier(ring, rule, env):
        return False
    if not reads_rows(rule):
        return True
    # This is the step's number in its episode, or negative if that ends within `after` steps.
    cdef int64_t number = header_of(ring, env, step + rule.after).since - rule.after
    if rule.episode:
        return number == 0
    return number >= rule.before and (rule.period == 1 or number % rule.period == 0)


cdef inline Run run_before(const Ring* ring, const Rule* rule, int64_t env, int64_t low, int64_t* high) noexcept nogil:
    """Return the newest run in `low..high`, which may be empty, and move `high` down past it. This reads one row.

    The range lies between the env's oldest step plus `before`, and its frontier.
    """
    cdef int64_t stop = high[0], last = stop - 1 + rule.after
    if not reads_rows(rule):
        high[0] = low
        return Run(low, stop)
    cdef int64_t start = last - header_of(ring, env, last).since
    high[0] = min(start - rule.after, stop - 1)
    if rule.episode:
        return Run(start, start + (start >= low))
    cdef int64_t number = max(low - start, rule.before)
    return Run(start + (number + rule.period - 1) // rule.period * rule.period, stop)


cdef Py_ssize_t keep_allowed(
    const Ring* ring, const Rule* rule, const int64_t* ids, Py_ssize_t count, int64_t* out, Py_ssize_t room
) noexcept:
    """Copy the allowed ones among `ids` to `out` until that is full, and count them."""
    cdef Py_ssize_t i, kept = 0
    for i in range(count):
        if kept < room and is_allowed(ring, rule, ids[i]):
            out[kept] = ids[i]
            kept += 1
    return kept


def allows(Store store, starts, int64_t period, cnp.ndarray ids):
    """Return, in the shape of `ids`, which of them are stored and allowed."""
    cdef Rule rule = rule_of(store, starts, period)
    cdef const int64_t* steps = int64s(ids)
    cdef cnp.ndarray result = new_like(ids, cnp.NPY_BOOL)
    cdef uint8_t* out = <uint8_t*>cnp.PyArray_DATA(result)
    cdef Py_ssize_t i
    for i in range(cnp.PyArray_SIZE(ids)):
        out[i] = is_allowed(&store.ring, &rule, steps[i])
    return result


def allowed_runs(Store store, starts, int64_t period):
    """Return all allowed steps in the order of their ids, as runs: the first ids, and the counts.

    A run's steps are `period` apart. This reads one row of each episode.
    """
    cdef Rule rule = rule_of(store, starts, period)
    cdef const Ring* ring = &store.ring
    cdef int64_t env, low, high
    cdef Run run
    firsts, counts = [], []
    for env in range(ring.envs - 1, -1, -1):
        low, high = oldest(ring, env) + rule.before, frontier(ring, &rule, env)
        while low < high:
            run = run_before(ring, &rule, env, low, &high)
            if run.first < run.stop:
                firsts.append(run.first)
                counts.append((run.stop - run.first + period - 1) // period)
    return np.array(firsts[::-1], np.int64), np.array(counts[::-1], np.int64)


@cython.final
cdef class StartTree:
    """Draws among the allowed steps alone, in logarithmic time however few they are.

    It is a sum tree with a bit for each slot that says whether its step is allowed. A leaf is the allowed mass of a
    group of eight slots, so the whole takes 1.3 bytes a slot. A write does not touch it: `catch_up` looks at what has
    come and gone since the last use. Its sums depend only on what is stored, not on when it was made, so a resumed
    buffer draws what the unbroken one would.

    Args:
        masses: The leaves of the sampler's own tree, which tells of changes through `refresh`. None if all are equal.
    """

    def __cinit__(self, Store store not None, starts, int64_t period, masses):
        self.store, self.rule, self.mass_array = store, rule_of(store, starts, period), masses
        groups = (store.ring.envs * store.ring.slots + FAN - 1) // FAN
        require_memory(10 * groups)  # A byte of bits, a mass, and a seventh more for the sums.
        self.kept = set_up(&self.tree, groups, Memory().bookkeeping)
        self.allowed = <uint8_t*>zeroed(self.kept, groups)
        self.seen = <Seen*>zeroed(self.kept, store.ring.envs * sizeof(Seen))
        if masses is not None:
            self.masses = <double*>data_of(masses, cnp.NPY_FLOAT64, FAN * groups)

    @property
    def nbytes(self):
        return sum([array.nbytes for array in self.kept])

    def total(self):
        """Return the mass of all allowed steps."""
        self.catch_up()
        return self.tree.levels[self.tree.height - 1][0]

    def draw(self, Generator generator not None, Py_ssize_t count):
        """Draw `count` ids independently, or return None if no allowed step has mass."""
        if not self.total() > 0:
            return None
        cdef cnp.ndarray drawn = new_vector(count, cnp.NPY_INT64)
        cdef int64_t* ids = int64s(drawn)
        cdef double masses[FAN]
        cdef Py_ssize_t i
        descend(&self.tree, generator, ids, count)
        cdef uint64_t state = take(generator, count)
        for i in range(count):
            self.group_masses(ids[i], masses)
            ids[i] = id_at(&self.store.ring, ids[i] * FAN + choose_child(masses, uniform(state, i)))
        return drawn

    cdef void catch_up(self) noexcept:
        # Whether a step is allowed changes only twice: when the frontier passes it, and when the oldest step comes
        # too close. So each step is looked at once, and the cost follows the writes, not the capacity.
        cdef const Ring* ring = &self.store.ring
        cdef int64_t env
        cdef Seen then, now
        for env in range(ring.envs):
            then, now = self.seen[env], Seen(oldest(ring, env), frontier(ring, &self.rule, env))
            self.forbid(env, then.oldest + self.rule.before, min(now.oldest + self.rule.before, then.frontier))
            self.allow(env, max(now.oldest + self.rule.before, then.frontier), now.frontier)
            self.seen[env] = now

    cdef void forbid(self, int64_t env, int64_t low, int64_t high) noexcept:
        cdef int64_t step, leaf
        cdef bint changed = False
        for step in range(low, high):
            leaf = leaf_of(&self.store.ring, env, step)
            changed |= self.allowed[leaf >> FAN_BITS] >> leaf % FAN & 1
            self.allowed[leaf >> FAN_BITS] &= ~(1 << leaf % FAN)
        if changed:
            self.sum_steps(env, low, high)

    cdef void allow(self, int64_t env, int64_t low, int64_t high) noexcept:
        cdef int64_t step, leaf, rest = high
        cdef bint changed = False
        cdef Run run
        while low < rest:
            run = run_before(&self.store.ring, &self.rule, env, low, &rest)
            step = run.first
            while step < run.stop:
                leaf, changed = leaf_of(&self.store.ring, env, step), True
                self.allowed[leaf >> FAN_BITS] |= 1 << leaf % FAN
                step += self.rule.period
        if changed:
            self.sum_steps(env, low, high)

    cdef void sum_steps(self, int64_t env, int64_t low, int64_t high) noexcept:
        """Sum afresh all that lies above the steps from `low` to before `high`, which may go round the env's slots."""
        cdef int64_t first, last
        while low < high:
            first = leaf_of(&self.store.ring, env, low)
            last = min(first + high - low, (env + 1) * self.store.ring.slots) - 1
            self.sum_groups(first >> FAN_BITS, last >> FAN_BITS)
            low += last - first + 1

    cdef void group_masses(self, int64_t group, double* masses) noexcept:
        cdef int i
        for i in range(FAN):
            masses[i] = (self.allowed[group] >> i & 1) * (self.masses[group * FAN + i] if self.masses else 1.0)

    cdef void sum_groups(self, int64_t first, int64_t last) noexcept:
        cdef double m[FAN]
        cdef int64_t group
        for group in range(first, last + 1):
            self.group_masses(group, m)
            self.tree.levels[0][group] = ((m[0] + m[1]) + (m[2] + m[3])) + ((m[4] + m[5]) + (m[6] + m[7]))
        add_up_range(&self.tree, first, last)

    cdef void refresh(self, int64_t leaf) noexcept:
        """Take note that the mass of a leaf has changed."""
        if self.allowed[leaf >> FAN_BITS] >> leaf % FAN & 1:
            self.sum_groups(leaf >> FAN_BITS, leaf >> FAN_BITS)
