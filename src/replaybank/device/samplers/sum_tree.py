"""A sum tree of float32 masses.

A tree is a tuple of levels, leaves first. A level is `[nodes, xp.fan]`: each row holds the children of one node of
the level above, and the last level has one row. A draw takes a fresh number at every level, so float32 need only
tell siblings apart.
"""

from replaybank.core.records import Array
from replaybank.device.backend import Backend, Random, Tables


def _as_level(xp: Backend, masses: Array) -> Array:
    if padding := -masses.shape[0] % xp.fan:
        masses = xp.concatenate([masses, xp.zeros((padding,), xp.float32)])
    return masses.reshape(-1, xp.fan)


def build(xp: Backend, masses: Array) -> Tables:
    levels = [_as_level(xp, masses)]
    while levels[-1].shape[0] > 1:
        levels.append(_as_level(xp, xp.sum_rows(levels[-1])))
    return tuple(levels)


def empty(xp: Backend, leaves: int) -> Tables:
    rows = -(-leaves // xp.fan)
    return (xp.zeros((rows, xp.fan), xp.float32), *(empty(xp, rows) if rows > 1 else ()))


def total(levels: Tables) -> Array:
    return levels[-1].sum()


def assign(xp: Backend, levels: Tables, leaves: Array, masses: Array) -> Tables:
    """Set the masses of flat `leaves`. Repeated ones must have equal masses, and the spare one must have 0."""
    nodes = xp.divide(leaves, xp.fan)
    changed = [xp.set_at(levels[0], (nodes, leaves & (xp.fan - 1)), masses)]
    nodes = xp.minimum(nodes, levels[0].shape[0] - 1)
    for level in levels[1:]:
        # Parents are summed afresh: adding differences drifts until empty slots have mass.
        below = changed[-1]
        if below.shape[0] <= 2 * nodes.shape[0]:
            changed.append(_as_level(xp, xp.sum_rows(below)))
        else:
            sums, column = xp.sum_rows(xp.take(below, nodes)), nodes & (xp.fan - 1)
            nodes = xp.divide(nodes, xp.fan)
            changed.append(xp.set_at(level, (nodes, column), sums))
    return tuple(changed)


def draw(xp: Backend, levels: Tables, random: Random, count: int) -> Array:
    """Draw leaves by mass. Leaf 0 if there is no mass."""
    shares = random.shares((len(levels), count))
    node = xp.choose_child(levels[-1], None, shares[0])
    for depth in range(1, len(levels)):
        node = node * xp.fan + xp.choose_child(levels[-1 - depth], node, shares[depth])
    return node
