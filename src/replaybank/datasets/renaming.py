"""The option `rename`: other paths for a source's fields."""

from collections.abc import Collection, Mapping, Sequence
from itertools import permutations
from typing import Any

from replaybank.core.records import Step, Tree
from replaybank.datasets.errors import listing
from replaybank.datasets.trees import flatten, nest

Renames = Sequence[Mapping[str, str]]
"""The `rename` of each read of a source, first to last. Each maps paths of fields or groups to new paths."""

_ROLES = ("obs", "action", "extras")


def checked(given: Any) -> Renames:
    """The option as a caller gives it, or as an earlier read kept it."""
    if given is None or isinstance(given, Mapping):
        given = (dict(given),) if given else ()
    if not isinstance(given, tuple) or not all(isinstance(each, dict) for each in given):
        raise TypeError(f"rename: expected a dict such as {{'obs/cam_high': 'obs/top'}}, got {given!r:.200}.")
    for old, new in (pair for each in given for pair in each.items()):
        if not (isinstance(old, str) and isinstance(new, str)):
            raise TypeError(f"rename: expected paths such as 'obs/top', got {old!r} and {new!r}.")
        role = old.partition("/")[0]
        if role not in _ROLES or new.partition("/")[0] != role or "" in new.split("/"):
            raise ValueError(
                f"rename: expected two paths that begin with the same one of {listing(_ROLES)}, as in "
                f"{{'obs/cam_high': 'obs/top'}}, got {old!r} and {new!r}. To give an array another role, use keys=."
            )
    return given


def origins(paths: Step, renames: Renames, known: Collection[str]) -> Step:
    """The renamed structure of a step, whose leaves are the source's paths.

    Args:
        paths: The source's structure, with each leaf's path in its place.
        renames: What to rename. A field may have its new name already, as in one source of a join.
        known: All the source's paths. Renaming one that is left out is no error.
    """
    for rename in renames:
        for old, new in rename.items():
            if not any(_holder(path, (old, new)) for path in known):
                raise ValueError(
                    f"rename: expected fields or groups among {listing(known, 60)}, got {old!r}."
                )
        known = [_moved(path, rename) for path in known]
        paths = paths._replace(**{role: _renamed(getattr(paths, role), role, rename) for role in _ROLES})
    return paths._replace(next_obs=paths.obs)


def _holder(path: str, names: Collection[str]) -> str | None:
    """The longest of `names` that is the field at `path` or a group that holds it."""
    return max((name for name in names if f"{path}/".startswith(f"{name}/")), key=len, default=None)


def _moved(path: str, rename: Mapping[str, str]) -> str:
    old = _holder(path, rename)
    return path if old is None else rename[old] + path.removeprefix(old)


def _renamed(tree: Tree, role: str, rename: Mapping[str, str]) -> Tree:
    """A step's `obs`, `action` or `extras` with its leaves at their new paths. Its containers then become dicts."""
    leaves = flatten(tree, role)
    paths = [_moved(path, rename) for path in leaves]
    if paths == list(leaves):
        return tree
    for (one, path), (other, inner) in permutations(zip(leaves, paths, strict=True), 2):
        if _holder(inner, [path]):
            raise ValueError(
                f"rename: {one!r} and {other!r} would both be at {path!r}. Rename both, or leave one out with omit=."
            )
    moved = dict(zip(paths, leaves.values(), strict=True))
    # A file's extras are one dict, with keys such as "infos/qpos".
    if role == "extras" and role not in moved and isinstance(tree, dict) and flatten(tree) == tree:
        return {path.removeprefix("extras/"): leaf for path, leaf in moved.items()}
    return nest(moved)[role]
