"""A state as other libraries store it: as a pytree with keys, which Orbax writes, and as a Flax state dict.

Those libraries match arrays by key and shape. A state's arrays are tables of raw words, so the states of
`{action, logp, reward}` and `{action, reward, value}` have equal shapes. Every key of a state therefore begins with a
label of what the words mean, and a restore into another layout finds none of its keys.

Saved states must open in every later release. So the keys, the label's recipe, and the order and contents of the
arrays are a file format. So are the names of the fields of `Priorities`.
"""

import functools
import json
import re
from collections.abc import Callable
from typing import Any

import jax
import xxhash
from jax.tree_util import GetAttrKey

from replaybank.core.options import Prioritized, Weighted
from replaybank.core.records import Tree
from replaybank.core.steps import StepLayout
from replaybank.jax.format import Format, State
from replaybank.jax.tree import Priorities

# In release 0.1.0 these were the whole keys.
_STATE_KEYS = ("counters", "rows", "frames", "last", "priorities")


def _state_parts(state: State) -> tuple[Any, ...]:
    return state.counters, state.rows, state.frames, state.last, state.priorities


def _state_from(format: Format, parts: Any) -> State:
    counters, rows, frames, last, priorities = parts
    return State(counters, rows, frames, last, priorities, format)


@functools.cache
def _label(format: Format) -> str:
    """Return the first fields' names, for whoever reads an error, and a hash of all that gives the arrays meaning.

    Options that only steer draws, such as `min_size`, `beta` or `Recent`, are left out, so a restore may change them.
    """
    config, layout, sampler = format.config, format.layout, format.config.sampler
    # By name even in a NamedTuple or dataclass, where optree's paths would give only positions.
    paths = [
        [str(getattr(step, "field", step.entry)) for step in path] for path in layout.structure.accessors()
    ]
    facts: dict[str, Any] = {
        "kind": layout.name,
        "envs": config.envs,
        "slots": config.slots,
        "fields": [
            [path, field.dtype.name, field.shape] for path, field in zip(paths, layout.fields, strict=True)
        ],
    }
    if isinstance(layout, StepLayout):
        facts |= {"stacks": layout.stacks, "frame_slots": format.frame_slots}
    if isinstance(sampler, Prioritized):
        # The sum tree holds `(priority + eps) ** alpha`.
        facts |= {"alpha": float(sampler.alpha), "eps": float(sampler.eps)}
        if sampler.period > 1:  # Steps off the period have no mass there.
            facts["period"] = sampler.period
    if isinstance(sampler, Weighted):
        facts |= {"weighted": True, "period": sampler.period}
    digest = xxhash.xxh3_64_hexdigest(json.dumps(facts, sort_keys=True).encode())
    shown = [path for path in paths if layout.name != "step" or path[0] in ("obs", "action", "extras")]
    # Orbax makes file names of keys, so they stay short and plain.
    words = re.findall(r"[A-Za-z0-9]+", " ".join([layout.name, *(name for path in shown for name in path)]))
    return f"{'_'.join(words)[:40].rstrip('_')}_{digest}"


def _labelled(state: State) -> dict[str, Any]:
    label = _label(state.format)
    return {f"{label}_{key}": part for key, part in zip(_STATE_KEYS, _state_parts(state), strict=True)}


jax.tree_util.register_dataclass(Priorities)
jax.tree_util.register_pytree_with_keys(
    State,
    lambda state: ([(GetAttrKey(key), part) for key, part in _labelled(state).items()], state.format),
    _state_from,
    lambda state: (_state_parts(state), state.format),
)


def restore_from_0_1(restore: Callable[[Tree], Tree], target: Tree) -> Tree:
    """Restore a tree that Orbax saved under release 0.1.0, whose states have other keys than today's.

    Those states do not say what their fields were, so only shapes are checked: make `target` with the buffers and
    examples of the run that saved them. Save the result again, and it restores without this function.

    Args:
        restore: Reads the checkpoint into the tree that it is given, such as
            `lambda tree: checkpointer.restore(path, tree)`.
        target: A state, or any tree that holds states, as it would be given to Orbax.
    """

    def is_state(node: Any) -> bool:
        return isinstance(node, State)

    def unlabelled(node: Any) -> Any:
        return dict(zip(_STATE_KEYS, _state_parts(node), strict=True)) if is_state(node) else node

    def as_target(node: Any, saved: Any) -> Any:
        return _state_from(node.format, [saved[key] for key in _STATE_KEYS]) if is_state(node) else saved

    restored = restore(jax.tree.map(unlabelled, target, is_leaf=is_state))
    return jax.tree.map(as_target, target, restored, is_leaf=is_state)


def register_with_flax(*dataless: type) -> None:
    """Teach `flax.serialization`, if it is installed, the states and these classes, which hold no data."""
    # Flax has a registry of its own, and no hook for a type that it meets later. Importing it here, which adds about
    # a tenth to the time of importing JAX, is what makes the order of the user's imports irrelevant.
    try:
        from flax import serialization
    except Exception:  # A Flax made for another JAX can raise anything, and must not stop our import.
        return

    def state_from_dict(target: State, saved: dict[str, Any]) -> State:
        parts = _labelled(target)
        if saved.keys() != parts.keys():
            raise ValueError(
                f"{serialization.current_path()}: expected a saved state of {target.format}, with keys such as "
                f"{min(parts)!r}, got {min(saved, default=None)!r}. Restore it with the buffer and the example "
                "that it was saved from. A ReplayBuffer that was saved before release 0.3.0 without "
                "episode_length now needs episode_length=16 * frame_stack."
            )
        return _state_from(target.format, serialization.from_state_dict(parts, saved).values())

    register = serialization.register_serialization_state
    register(State, lambda state: serialization.to_state_dict(_labelled(state)), state_from_dict)
    register(
        Priorities,
        lambda kept: serialization.to_state_dict(vars(kept)),
        lambda target, saved: Priorities(**serialization.from_state_dict(vars(target), saved)),
    )
    for cls in dataless:
        register(cls, lambda _: {}, lambda target, _: target)
