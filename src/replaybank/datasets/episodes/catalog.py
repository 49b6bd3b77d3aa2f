"""One pass over a source's headers and flags: its fields, and that all of its tables agree on them."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from replaybank.core.arguments import Progress
from replaybank.core.records import Step, Tree
from replaybank.datasets import renaming
from replaybank.datasets.episodes import incomplete
from replaybank.datasets.episodes.index import RowFlags, join_flags, table_flags
from replaybank.datasets.errors import DamagedFile, errors_named, listing
from replaybank.datasets.files import images
from replaybank.datasets.files.arrays import MOST_ROW_BYTES, LazyArray
from replaybank.datasets.formats.table import Table, TableSet, count_rows, unequal
from replaybank.datasets.options import Options, under
from replaybank.datasets.trees import ArraySpec, flatten, paths_of, tree_map

FLAG = ArraySpec((), np.dtype(bool))


class Catalog:
    """What a source holds.

    Attributes:
        name: The source, for messages.
        table_set: Its tables.
        starts: `[parts + 1]`: where each table begins among the rows of all.
        flags: The flags of all rows.
        spec: A `Step` of `ArraySpec`s.
        origins: A `Step` of the paths that the fields have in the source, before `rename=`.
        skipped: Members that could not be extras, and why.
        rewardless: The parts that store no rewards.
        has_next: Next observations are stored in arrays of their own.
        first_rewards: Those of the first rows, if their last row may lack a next observation, or None.
        chosen: `bool[rows]`: the rows of the episodes that `episodes=` selects, or None for all.
    """

    def __init__(self, name: str, table_set: TableSet, options: Options, progress: Progress | None) -> None:
        self.name, self.options = name, options
        self.chosen: np.ndarray | None = None
        with errors_named(name):
            self.table_set = incomplete.chosen(table_set, options)
        counts, flags, damaged = self._survey(progress)
        if damaged or table_set.damage:
            with errors_named(name):
                self._keep_whole(flags, damaged)
            counts, flags, damaged = self._survey(None)
        with errors_named(name):
            if damaged or not flags:
                raise next(iter(damaged.values()), ValueError("holds no steps."))
            spec = self._step_spec()
            self.origins = renaming.origins(paths_of(spec), options.rename, sorted(self._seen))
            self.spec: Step = tree_map(flatten(spec).__getitem__, self.origins)
        self.starts = np.append(0, np.cumsum(counts))
        self.flags = join_flags(flags)

    def _survey(self, progress: Progress | None) -> tuple[list[int], list[RowFlags], dict[int, DamagedFile]]:
        """Learn the fields. Give the rows and flags of the whole tables, and the error of each other part."""
        self.skipped: dict[str, str] = {}
        self.rewardless: list[int] = []
        self.has_next = False
        self.first_rewards: np.ndarray | None = None
        self._fields: dict[str, Tree] = {}
        self._extra_paths: Tree = None
        self._seen: set[str] = set()
        flags: list[RowFlags] = []
        counts, damaged = [], {}
        with self._opened() as table_of:
            for part, label in enumerate(self.table_set.parts):
                with errors_named(self.name, label):
                    try:
                        table = table_of(part)
                        rows, has_final = self._measure(table)
                        counts.append(rows)
                        if rows:
                            self._merge(part, table, rows)
                            stored, has_next = table.read_stored_flags(rows), table.next_obs is not None
                            if not (flags or has_next or has_final or table.reward is None):
                                self.first_rewards = table.reward.read(0, min(rows, 1024))
                            flags.append(table_flags(stored, has_next, has_final, self.options))
                    except DamagedFile as error:
                        damaged[part] = error.with_traceback(None)  # It would keep the table.
                if progress:
                    progress(part + 1, len(self.table_set.parts))
        return counts, flags, damaged

    def _keep_whole(self, flags: list[RowFlags], damaged: dict[int, DamagedFile]) -> None:
        """Narrow an incomplete source to its whole tables, or refuse it."""
        table_set = self.table_set
        # If every whole table is one episode, so is a damaged one, and `episodes=` can count the tables.
        has_inner_end = any((each.terminated | each.truncated | each.end)[:-1].any() for each in flags)
        if table_set.numbers is None and len(table_set.parts) > 1 and not has_inner_end:
            table_set = dataclasses.replace(table_set, numbers=range(len(table_set.parts)))
            table_set = incomplete.chosen(table_set, self.options)
            damaged = {
                part: damaged[old] for part, old in enumerate(table_set.numbers or ()) if old in damaged
            }
        self.table_set = incomplete.whole(table_set, damaged, self.options)

    @contextmanager
    def tables(self) -> Iterator[Callable[[int], Table]]:
        """Open the source, and give a function from a part's number to its table, with `spec`'s fields."""

        def checked(part: int) -> Table:
            table = table_of(part)
            if self._measure(table)[0] != self.starts[part + 1] - self.starts[part]:
                raise ValueError("has changed since it was first read. Call read() again.")
            table.extras = tree_map(flatten(table.extras).__getitem__, self._extra_paths)
            if self.options.rename:
                if table.next_obs is not None:
                    table.next_obs = tree_map(flatten(table.next_obs, "obs").get, self.origins.obs)
                arrays = flatten({"obs": table.obs, "action": table.action, "extras": table.extras})
                found = tree_map(arrays.get, self.origins)
                table.obs, table.action, table.extras = found.obs, found.action, found.extras
            return table

        with self._opened() as table_of:
            yield checked

    def in_source(self, names: Iterable[str]) -> tuple[str, ...]:
        """The source's paths for these paths of fields or groups. A path that was not renamed stays as it is."""
        origins = flatten(self.origins) if self.options.rename else {}
        found: list[str] = []
        for name in names:
            held = {path: origin for path, origin in origins.items() if under(path, name) and "/" in name}
            found += [name] if list(held) == list(held.values()) else held.values()
        return tuple(found)

    def choose(self, rows: np.ndarray) -> None:
        """Make the flags of all but these rows say nothing, so that a report is of these alone."""
        self.chosen = rows if self.chosen is None else rows & self.chosen
        flags = self.flags
        self.flags = dataclasses.replace(flags, inner=flags.inner & rows, final_only=flags.final_only | ~rows)

    def locate(self, row: int) -> tuple[str, int]:
        """The name of the part that holds a row of the whole, and the row's number there."""
        part = int(np.searchsorted(self.starts, row, "right")) - 1
        return self.table_set.parts[part], int(row - self.starts[part])

    @contextmanager
    def _opened(self) -> Iterator[Callable[[int], Table]]:
        # Errors raised in the caller's block pass through this context too, and must keep their type. So
        # only the opening is wrapped.
        with ExitStack() as stack:
            with errors_named(self.name):
                table_of = stack.enter_context(self.table_set.open())
            yield table_of

    def _measure(self, table: Table) -> tuple[int, bool]:
        """Prune and check a table. Give its rows, and whether `obs` has one more."""
        if self.options.omit:
            table.obs, table.action = self._pruned(table.obs, "obs"), self._pruned(table.action, "action")
            table.next_obs = self._pruned(table.next_obs, "obs")
        if table.has_damage:
            extras = {key: array for key, array in flatten(table.extras).items() if self._wanted(key)}
            fields = {"obs": table.obs, "action": table.action, "reward": table.reward, "extras": extras}
            incomplete.check_fields(flatten(fields))
        rows, obs_rows = count_rows(table.action, "actions"), count_rows(table.obs, "observations")
        if self.options.image_size is not None:
            self._resize(table, self.options.image_size)
        if obs_rows != rows and not (table.may_hold_final and obs_rows == rows + 1):
            raise unequal(table.obs, table.action)
        if table.next_obs is not None and count_rows(table.next_obs, "next observations") != rows:
            raise unequal(table.next_obs, table.action)
        if table.reward is not None:
            if not isinstance(table.reward, LazyArray):
                raise ValueError(f"expected an array of rewards, got {listing(flatten(table.reward))}.")
            if count_rows(table.reward, "rewards") != rows:
                raise unequal(table.reward, table.action)
            if table.reward.shape[1:] in ((1,), (1, 1)):
                table.reward = table.reward.reshaped(())
            if len(table.reward.shape) > 2 or table.reward.dtype.kind == "c":
                raise ValueError(
                    f"expected real scalars or vectors as rewards, got {table.reward.describe()}."
                )
        return rows, obs_rows > rows

    def _resize(self, table: Table, size: tuple[int, int]) -> None:
        # Errors about a camera advise omitting it, which must work even if it was the only one.
        omits_obs = any(under(name, "obs") for name in self.options.omit)
        if not omits_obs and not any(images.resized(array, size) for array in flatten(table.obs).values()):
            found = ", ".join(array.describe() for array in list(flatten(table.obs).values())[:20])
            raise ValueError(f"image_size: expected frames among the observations, found {found}.")
        table.obs, table.next_obs = tree_map(
            lambda array: images.resized(array, size) or array, (table.obs, table.next_obs)
        )

    def _pruned(self, tree: Tree, path: str) -> Tree:
        self._seen.add(path)
        if not isinstance(tree, dict):
            return tree
        self._seen.update(f"{path}/{key}" for key in tree)
        wanted = (key for key in tree if f"{path}/{key}" not in self.options.omit)
        return {key: self._pruned(tree[key], f"{path}/{key}") for key in wanted}

    def _merge(self, part: int, table: Table, rows: int) -> None:
        """Widen the fields met so far to hold this table's too."""
        first = not self._fields
        self.has_next |= table.next_obs is not None
        if table.reward is None:
            self.rewardless.append(part)
        trees = [
            ("obs", table.obs),
            ("obs", table.next_obs),
            ("action", table.action),
            ("reward", table.reward),
        ]
        for name, tree in trees:
            if tree is None:
                continue
            known = self._fields.get(name)
            if known is not None and flatten(known, name).keys() != flatten(tree, name).keys():
                raise ValueError(
                    f"expected the fields {listing(flatten(known, name))} throughout, got "
                    f"{listing(flatten(tree, name))}. Leave the odd ones out with omit=."
                )
            self._fields[name] = (
                tree_map(_spec_of, tree) if known is None else tree_map(_widened, known, tree)
            )
        extras = flatten(table.extras)
        if first:
            paths = {id(array): path for path, array in extras.items()}
            self._extra_paths = tree_map(lambda array: paths[id(array)], table.extras)
        self._merge_extras(extras, rows, first)

    def _merge_extras(self, arrays: dict[str, LazyArray], rows: int, first: bool) -> None:
        known = self._fields.setdefault("extras", {})
        for key in [*arrays, *(key for key in known if key not in arrays)]:
            self._seen.add(f"extras/{key}")
            if key in self.skipped or not self._wanted(key):
                continue
            array = arrays.get(key)
            if array is None or not (first or key in known):
                self.skipped[key] = "some episodes lack it"
            elif not array.numeric:
                self.skipped[key] = array.objection or "it holds no numbers"
            elif array.rows != rows or 0 in array.shape:
                self.skipped[key] = "it does not have one row a step"
            elif not first and known[key].shape != array.shape[1:]:
                self.skipped[key] = "its shape differs between episodes"
            else:
                known[key] = _spec_of(array) if first else _widened(known[key], array)
                continue
            known.pop(key, None)

    def _wanted(self, key: str) -> bool:
        extras = self.options.extras
        chosen = extras if isinstance(extras, bool) else any(under(key, name) for name in extras)
        return chosen and not any(under(f"extras/{key}", name) for name in self.options.omit)

    def _step_spec(self) -> Step:
        """The fields of a step, once every table has been seen."""
        fields, options = self._fields, self.options
        for name in options.omit:
            if name in ("obs", "action") or not any(under(path, name) for path in self._seen):
                found = listing(sorted(path for path in self._seen if "/" in path))
                raise ValueError(f"omit: expected a field or group among {found}, got {name!r}.")
        for name in () if isinstance(options.extras, bool) else options.extras:
            if not any(under(key, name) for key in fields["extras"]):
                found = listing(sorted(path[7:] for path in self._seen if path.startswith("extras/")))
                why = f" ({self.skipped[name]})" if name in self.skipped else ""
                raise ValueError(f"extras: expected per-step arrays among {found}, got {name!r}{why}.")
        reward = fields.get("reward", FLAG)
        reward = ArraySpec(reward.shape, np.dtype(np.float64 if reward.dtype == np.float64 else np.float32))
        # A buffer's extras keep their structure if they are all wanted.
        if not fields["extras"] or flatten(self._extra_paths).keys() != fields["extras"].keys():
            self._extra_paths = {key: key for key in fields["extras"]} or None
        extras = tree_map(fields["extras"].__getitem__, self._extra_paths)
        spec = Step(fields["obs"], fields["action"], reward, fields["obs"], FLAG, FLAG, extras)
        for path, field in flatten(spec).items():
            if field.nbytes > MOST_ROW_BYTES:
                raise ValueError(
                    f"{path!r} declares {field.nbytes} bytes a step, past what memory can serve."
                )
        return spec


def _spec_of(array: LazyArray) -> ArraySpec:
    dtype: Any = array.dtype
    return ArraySpec(array.shape[1:], dtype if dtype.isnative else dtype.newbyteorder("="))


def _widened(known: ArraySpec, array: LazyArray) -> ArraySpec:
    shape = array.shape[1:]
    if array.text:
        shape = max(shape, known.shape)
    elif shape != known.shape:
        raise ValueError(f"expected rows of shape {list(known.shape)} throughout, got {array.describe()}.")
    return ArraySpec(
        shape, known.dtype if known.dtype == array.dtype else np.result_type(known.dtype, array.dtype)
    )
