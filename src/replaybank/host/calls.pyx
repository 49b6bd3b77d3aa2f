"""The calls that a training loop makes on every step, from the check of their arguments to the finished arrays.

`engine.Engine` is the subclass with everything else. An unusual argument goes to the Python function that has its
rules, and a call that needs more than the usual steps goes to a method of `Engine`.
"""

cimport cython
cimport numpy as cnp
from cpython.long cimport PyLong_AsLongLongAndOverflow
from libc.stdint cimport INT32_MAX, int64_t

from numpy import int32, int64, multiply

from replaybank.core.arguments import fraction, whole_number
from replaybank.core.errors import NotEnoughData
from replaybank.front import buffers as front
from replaybank.host.samplers.making import generator_state
from replaybank.host.store.chosen_envs import checked_envs
from replaybank.host.views import outputs
from replaybank.host.views.agents import stop_agents

from replaybank.host.native.arrays cimport data_of, int64s, new_like
from replaybank.host.native.lock cimport Lock
from replaybank.host.samplers.base cimport Sampler
from replaybank.host.samplers.generator cimport Generator
from replaybank.host.store.checker cimport Write
from replaybank.host.store.store cimport Store
from replaybank.host.views.reader cimport Reader

cnp.import_array()

cdef object choose_batch = outputs.batch
cdef object choose_transitions = outputs.transitions


cdef enum:
    LARGE_BATCH = 1 << 14  # Below this many steps, a batch is not worth checking against the machine's memory.
    FEWEST_CUTS = 8  # Fewer noticed cuts than this say nothing about how a buffer is being filled.


cdef class CompiledCalls:
    cdef readonly object kind, config
    cdef readonly Generator generator
    cdef readonly Store store
    cdef readonly Sampler sampler
    cdef public bint is_copy, warned_of_cuts
    cdef public Lock lock
    cdef public str doubt
    cdef dict readers
    cdef object env_count
    cdef bint has_agents, is_shared
    cdef readonly bint is_lazy

    def __init__(self, kind, config, seed):
        self.kind, self.config, self.readers, self.env_count = kind, config, {}, config.envs
        self.generator = Generator(generator_state(seed))
        self.lock = Lock()

    def adopt(self, Store store not None, Sampler sampler not None):
        """Begin to use a store and its sampler. An engine does this once."""
        if self.store is not None:
            raise SystemError("An engine was given a second store.")
        self.has_agents = self.kind == "ReplayBuffer" and store.layout.agents > 0
        self.is_shared, self.is_lazy = store.storage.name is not None, store.storage.lazy is not None
        self.sampler, self.store = sampler, store

    cpdef Store opened(self):
        """Return the store, which exists once the layout is known."""
        if self.store is None:
            raise NotEnoughData(f"Nothing has been added to this {self.kind} yet.")
        return self.store

    cpdef Reader reader(self, choose):
        """Return the reader of `choose(row_format)`, a tree of `Output`s. Use it while holding the lock."""
        reader = self.readers.get(choose)
        if reader is None:
            reader = self.readers[choose] = Reader(self.opened(), choose(self.opened().row_format))
        return <Reader>reader

    @cython.final
    cdef int add(self, tree, mask, priority, done, env) except -1:
        if self.store is None or priority is not None or self.is_copy or self.is_lazy:
            self.write(tree, mask, priority, done, env, False)
        elif env is None:
            self.append(self.store.checker.check(tree, done, mask), 0)
        elif self.is_one_env(env):
            self.append(self.store.checker_for(()).check(tree, done, mask), env)
        else:
            envs = checked_envs(self.config, env)
            if envs.size:
                self.append(self.store.checker_for(envs.shape).check(tree, done, mask).send_to(envs), 0)
            else:
                self.write(tree, mask, priority, done, env, False)
        return 0

    @cython.final
    cdef bint is_one_env(self, env) except -1:
        is_whole = type(env) is int or type(env) is int64 or type(env) is int32
        return is_whole and self.store.checker.has_env_axis and 0 <= env < self.env_count

    def add_leaves(self, list leaves not None):
        """Like `add` on a buffer with a layout, for a list of the arrays in the order of `Checker.fields`."""
        if self.is_copy:
            self.check_not_parents()
        self.append(self.opened().checker.check_leaves(leaves), 0)

    @cython.final
    cdef int append(self, Write write, Py_ssize_t first_env) except -1:
        if self.store.totals.saving:  # Wait before taking the lock, which would keep samplers out meanwhile.
            self.store.wait_for_save(write, first_env)
        self.lock.acquire_to_add()
        try:
            self.store.append(write, first_env)
        finally:
            self.lock.release()
        return 0

    # The next two are compiled so that no interrupt comes between the store's part and the sampler's.

    def append_pieces(self, piece_at, places, Py_ssize_t first_env, cnp.ndarray ids, cnp.ndarray priorities):
        """Do a `Store.extend`. Unless they are None, give `priorities` to those of its `ids` that it stores."""
        cdef Store store = self.opened()
        if priorities is None:
            store.extend(piece_at, places, first_env)
            return
        cdef int64_t* steps = int64s(ids)
        cdef float* values = <float*>data_of(priorities, cnp.NPY_FLOAT32, cnp.PyArray_SIZE(ids))
        try:
            store.extend(piece_at, places, first_env)
        finally:
            self.sampler.assign_written(steps, values, cnp.PyArray_SIZE(ids))

    def forget_steps(self):
        if self.store is not None:
            self.store.begin_change()
            self.sampler.clear()
            self.store.clear()

    def sample_items(self, batch_size, beta):
        return self.read(choose_batch, None, batch_size, 1, 1.0, self.checked_beta(beta))

    def get_items(self, ids, beta):
        return self.read(choose_batch, [ids], None, 1, 1.0, self.checked_beta(beta))

    cpdef object sample_transitions(self, batch_size, gamma, n_step, beta):
        cdef double discount = checked_gamma(gamma)
        cdef int64_t steps = checked_count("n_step", n_step)
        return self.read(choose_transitions, None, batch_size, steps, discount, self.checked_beta(beta))

    cpdef object get_transitions(self, ids, gamma, n_step, beta):
        cdef double discount = checked_gamma(gamma)
        cdef int64_t steps = checked_count("n_step", n_step)
        return self.read(choose_transitions, [ids], None, steps, discount, self.checked_beta(beta))

    cdef object read(self, choose, list given, batch_size, int64_t n_step, double gamma, beta):
        """Return a record with a `weight`, for the user's ids in `given` or else for `batch_size` drawn ones."""
        cdef cnp.ndarray ids
        self.lock.acquire_to_read()
        try:
            if n_step > 1:
                self.check_cuts()
            ids = self.draw(batch_size) if given is None else self.checked_ids(given[0])
            if self.is_shared and not self.has_agents:  # `stop_agents` reads rows after the copy.
                return self.read_beside_adds(self.reader(choose), ids, n_step, gamma, beta)
            batch = self.reader(choose).read(ids, n_step, gamma)
            if self.has_agents:
                stop_agents(self.store, ids, batch, gamma)
            self.sampler.weigh(ids, beta, batch.weight)
        finally:
            self.lock.release()
        return batch

    cdef object read_beside_adds(self, Reader reader, cnp.ndarray ids, int64_t n_step, double gamma, beta):
        """The end of `read` for a shared buffer. It weighs first, so that other processes can add while it copies."""
        cdef cnp.ndarray weights = new_like(ids, cnp.NPY_FLOAT32)
        weights.fill(1)
        self.sampler.weigh(ids, beta, weights)
        batch = reader.read(ids, n_step, gamma, self.lock)
        multiply(batch.weight, weights, batch.weight)
        return batch

    cpdef cnp.ndarray draw(self, batch_size):
        """Draw ids, or raise `NotEnoughData`. The caller holds the lock."""
        cdef int64_t count = checked_count("batch_size", batch_size)
        if count > LARGE_BATCH:
            self.require_room("batch_size", count)
        cdef cnp.ndarray ids = None
        if self.store is not None:
            ids = self.sampler.draw(self.generator, count) if self.sampler.period == 1 else self.draw_on_period(count)
        if ids is None:
            raise self.nothing_to_draw("step")
        return ids

    cpdef object checked_beta(self, beta):
        """Check a call's exponent of the weights. None stands for the sampler's own."""
        return None if beta is None else self.config.beta(beta)

    cpdef int check_cuts(self) except -1:
        """Before a read of consecutive steps: warn, once, if most steps did not follow from the one before."""
        cdef Store store = self.store
        if store is not None and not self.warned_of_cuts:
            if store.totals.noticed_cuts >= max(FEWEST_CUTS, store.totals.num_added // 2 + 1):
                self.warn_of_cuts()
        return 0


@cython.final
cdef class AllHeld:
    """Holds several engines' locks for a `with` block, and takes back their draws if that is refused.

    With an `ExitStack`, Ctrl-C could come between taking a lock and noting it, and leave it held for good.
    """

    cdef list engines, states
    cdef bint changing

    def __cinit__(self, list engines not None, bint changing):
        self.engines, self.states, self.changing = engines, [], changing

    def __enter__(self):
        cdef CompiledCalls engine
        try:
            for engine in self.engines:
                if self.changing:
                    engine.lock.acquire()
                else:
                    engine.lock.acquire_to_read()
                self.states.append(engine.generator.state)
        except BaseException:
            self.let_go(False)
            raise

    def __exit__(self, kind, error, traceback):
        self.let_go(isinstance(error, Exception))

    def __del__(self):
        self.let_go(False)  # Python 3.14 can skip `__exit__`: see `Exit` in lock.pyx.

    cdef int let_go(self, bint refused) except -1:
        cdef CompiledCalls engine
        while self.states:
            state = self.states.pop()
            engine = self.engines[len(self.states)]
            if refused:
                engine.generator.state = state
            engine.lock.release()
        return 0


# The buffers' quickest methods. A Python method that only passed an `add` on would take a seventh of its time, and
# the checks in `front` would take a quarter of a `get`'s.

def add_item(self, item, mask=None, *, priority=None, env=None):
    (<CompiledCalls?>self._engine).add(item, mask, priority, None, env)


def add_row(self, row, mask=None, *, done=False, priority=None, env=None):
    (<CompiledCalls?>self._engine).add(row, mask, priority, done, env)


def add_step(self, step, mask=None, *, priority=None, env=None):
    (<CompiledCalls?>self._engine).add(step, mask, priority, None, env)


def sample_item_batch(self, batch_size, *, beta=None):
    return self._engine.sample_items(batch_size, beta)


def get_item_batch(self, ids, *, beta=None):
    return self._engine.get_items(ids, beta)


def sample_step_batch(self, batch_size, *, gamma, n_step=1, hindsight=None, beta=None):
    cdef CompiledCalls engine = <CompiledCalls?>self._engine
    if hindsight is None and engine.doubt is None and not engine.is_lazy:
        return engine.sample_transitions(batch_size, gamma, n_step, beta)
    return front.ReplayBuffer.sample(self, batch_size, gamma=gamma, n_step=n_step, hindsight=hindsight, beta=beta)


def get_step_batch(self, ids, *, gamma, n_step=1, hindsight=None, beta=None):
    cdef CompiledCalls engine = <CompiledCalls?>self._engine
    if hindsight is None and engine.doubt is None and not engine.is_lazy:
        return engine.get_transitions(ids, gamma, n_step, beta)
    return front.ReplayBuffer.get(self, ids, gamma=gamma, n_step=n_step, hindsight=hindsight, beta=beta)


cdef inline int64_t checked_count(str name, object value) except -1:
    cdef int overflow
    cdef int64_t count = PyLong_AsLongLongAndOverflow(value, &overflow) if type(value) is int else 0
    return count if 1 <= count <= INT32_MAX else whole_number(name, value)


cdef inline double checked_gamma(object value) except -1:
    if type(value) is float and 0 <= <double>value <= 1:
        return value
    return fraction("gamma", value)
