"""Transitions of steps that have a termination for each agent."""

cimport numpy as cnp
from libc.stdint cimport int32_t, int64_t, uint8_t
from libc.string cimport memcpy

from replaybank.host.native.arrays cimport data_of, int64s
from replaybank.host.store.ring cimport env_of, row_of
from replaybank.host.store.store cimport Store

cnp.import_array()


def stop_agents(Store store not None, cnp.ndarray ids, batch, double gamma):
    """Change `Transitions` that were read for the team, so that each agent's sum ends at its first termination."""
    layout, offsets = store.layout, store.row_format.offsets
    cdef Py_ssize_t rewards_at = offsets[layout.at.reward[0]], flags_at = offsets[layout.at.terminated[0]]
    cdef Py_ssize_t i, agent, entry, agents = layout.agents, count = cnp.PyArray_SIZE(ids)
    cdef const int64_t* firsts = int64s(ids)
    cdef const int32_t* steps = <int32_t*>data_of(batch.steps, cnp.NPY_INT32, count)
    cdef float* rewards = <float*>data_of(batch.reward, cnp.NPY_FLOAT32, count * agents)
    cdef float* discounts = <float*>data_of(batch.discount, cnp.NPY_FLOAT32, count * agents)
    cdef uint8_t* terminated = <uint8_t*>data_of(batch.terminated, cnp.NPY_BOOL, count * agents)
    cdef const uint8_t* row
    cdef int64_t env, distance
    cdef double total, scale
    cdef float reward
    for i in range(count):
        env = env_of(&store.ring, firsts[i])
        for agent in range(agents if env >= 0 else 0):
            entry, total, scale = i * agents + agent, 0, 1
            for distance in range(min(<int64_t>steps[i], store.ring.cursors[env].head - firsts[i])):
                row = row_of(&store.ring, env, firsts[i] + distance)
                memcpy(&reward, row + rewards_at + 4 * agent, 4)
                total, scale = total + scale * reward if distance else reward, scale * gamma
                if row[flags_at + agent]:
                    rewards[entry], discounts[entry], terminated[entry] = <float>total, 0, True
                    break
