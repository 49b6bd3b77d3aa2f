"""What a user's own sampling rule is made of: ids by age or by a draw, their ages, and each env's count."""

from typing import Any

import numpy as np

from replaybank.core.ages import check_env_numbers, integers, shape_of_ages
from replaybank.core.ids import NULL, to_words
from replaybank.core.leaves import INT32
from replaybank.core.memory import require_memory
from replaybank.core.starts import Starts
from replaybank.host.engine import Engine
from replaybank.host.views.ages import ages_of_ids, ids_at_ages


def ids_at(engine: Engine, age: Any, env: Any) -> np.ndarray:
    age, env = integers("age", age), None if env is None else integers("env", env)
    shape = shape_of_ages(engine.config, age, env)
    if env is not None:
        check_env_numbers(engine.config, env)
        if age.shape != env.shape:
            age, env = np.full(shape, age), np.full(shape, env)
    with engine.lock.to_read():
        store = engine.store
        return to_words(np.full(shape, NULL, np.int64) if store is None else ids_at_ages(store, age, env))


def age(engine: Engine, words: Any) -> np.ndarray:
    with engine.lock.to_read():
        return ages_of_ids(engine.opened(), engine.checked_ids(words))


def sizes(engine: Engine) -> np.ndarray:
    with engine.lock.to_read():
        if engine.store is None:
            return np.zeros(engine.config.env_axis, INT32)
        return engine.store.cursors["size"].astype(INT32).reshape(engine.config.env_axis)


def sample_ids(engine: Engine, count: int, starts: Starts) -> np.ndarray:
    require_memory(8 * count, what="batch_size")
    with engine.lock.to_read():
        if starts.depends_on_episodes:
            engine.check_cuts()
        generator = engine.generator.copy()
        if (ids := engine.draw_starts(generator, count, starts)) is None:
            raise engine.nothing_to_draw("step that such a read may start from" if any(starts) else "step")
        engine.generator.state = generator.state
    return to_words(ids)
