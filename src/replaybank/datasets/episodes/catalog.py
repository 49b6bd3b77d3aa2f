"""One pass over a source's headers and flags: its fields, and that all of its tables agree on them."""

import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np

from replaybank.core.arguments import Progress
from replaybank.core.caching import cached_property
from replaybank.core.records import Step, Tree
from replaybank.datasets import renaming
from replaybank.datasets.episodes import incomplete
from replaybank.datasets.episodes.index import RowFlags, join_flags, table_flags
from replaybank.datasets.errors import DamagedFile, errors_named, listing
from replaybank.datasets.files import images
from replaybank.datasets.files.arrays import MOST_ROW_BYTES, LazyArray
from replaybank.datasets.formats.table import Table, TableSet, count_rows, unequal
from replaybank.datasets.options import Options, under
from replaybank.datasets.trees import ArraySpec, flatten, leaves_of, paths_of, tree_map

FLAG = ArraySpec((), np.dtype(bool))

TASK_PATHS = {"extras/task_index", "extras/infos/task_index"}
"""Where a step has the index of its task. An export puts extras under `infos`."""

_JOINED_TABLES = 256
"""The flags of this many tables are joined at a time. Small arrays for all would take more than the joined ones."""

Arrays = dict[str, LazyArray]
"""A table's unread arrays by their paths. `reward` and those of `next_obs` are absent if they are not stored."""


def is_camera(field: ArraySpec | np.ndarray) -> bool:
    """Whether one step's value is a frame, or a stack of frames."""
    return images.height_axis(field.shape, field.dtype) is not None


@dataclass(eq=False)
class Catalog:
    """What a source holds. The rows of all its tables are numbered through, and a part is a table's number.

    Attributes:
        name: The source, for messages.
        table_set: The tables as the format gave them.
        tables: Opens the source, and gives a function from a part to its `Arrays`.
        starts: `[parts + 1]`: the first row of each table.
        spec: A `Step` of `ArraySpec`s.
        origins: Each field's path in the source, before `rename=`.
        names: What the source calls each field's array.
        skipped: Why some members could not be extras, by their paths.
        has_next: Next observations are stored in arrays of their own.
    """

    name: str
    options: Options
    table_set: TableSet
    tables: Callable[[], AbstractContextManager[Callable[[int], Arrays]]]
    starts: np.ndarray
    flags: RowFlags
    spec: Step
    origins: dict[str, str]
    names: dict[str, str]
    skipped: dict[str, str]
    has_next: bool

    @cached_property
    def paths(self) -> Step:
        """A `Step` with each field's path in its place."""
        return paths_of(self.spec)

    @cached_property
    def fields(self) -> dict[str, ArraySpec]:
        """The leaves of `spec` by their paths, without `next_obs`."""
        return flatten(self.spec._replace(next_obs=None))

    @cached_property
    def observed(self) -> list[str]:
        """The paths of the fields of `obs`."""
        return [path for path in self.fields if under(path, "obs")]

    @cached_property
    def cameras(self) -> list[str]:
        """The paths of the fields that hold frames."""
        return [path for path, field in self.fields.items() if is_camera(field)]

    @property
    def has_rewards(self) -> bool:
        return not self.flags.lacks_reward.all()

    def part_of(self, row: int) -> int:
        return int(self.starts.searchsorted(row, "right")) - 1

    def in_source(self, names: Iterable[str]) -> tuple[str, ...]:
        """The source's paths for these paths of fields or groups. A path that was not renamed stays as it is."""
        found: list[str] = []
        for name in names:
            held = {path: old for path, old in self.origins.items() if under(path, name) and "/" in name}
            found += [name] if list(held) == list(held.values()) else held.values()
        return tuple(found)


def catalog_of(name: str, table_set: TableSet, options: Options, progress: Progress | None) -> Catalog:
    """Look at the tables that the options choose. An incomplete source is narrowed to its whole tables, or refused."""
    with errors_named(name):
        table_set = incomplete.chosen(table_set, options)
    survey = _Survey(name, table_set, options, progress)
    if survey.damaged or table_set.damage:
        with errors_named(name):
            table_set = incomplete.whole(table_set, survey.damaged, survey.are_episodes(), options)
        survey = _Survey(name, table_set, options, None)
    with errors_named(name):
        return survey.catalog()


class _Survey:
    """Learns a source's fields, the rows and flags of its whole tables, and the error of each other table."""

    def __init__(self, name: str, table_set: TableSet, options: Options, progress: Progress | None) -> None:
        self._name, self._table_set, self._options = name, table_set, options
        self._wants = functools.cache(options.wants)
        self._counts: list[int] = []
        self._fields: dict[str, ArraySpec] = {}
        self._names: dict[str, str] = {}
        self._skipped: dict[str, str] = {}
        self._seen: dict[str, None] = {}
        self._has_next = False
        self._flags: list[RowFlags] = []
        self.damaged: incomplete.Damage = {}
        with self._opened() as table_of:
            for part, label in enumerate(table_set.parts):
                with errors_named(name, label):
                    try:
                        self._add(table_of(part))
                    except DamagedFile as error:
                        self.damaged[part] = error.with_traceback(None)  # It would keep the table.
                if progress:
                    progress(part + 1, len(table_set.parts))

    @contextmanager
    def _opened(self) -> Iterator[Callable[[int], Table]]:
        # Errors raised in the caller's block pass through this context too, and must keep their type. So
        # only the opening is wrapped.
        with ExitStack() as stack:
            with errors_named(self._name):
                table_of = stack.enter_context(self._table_set.open())
            yield table_of

    def _checked(self, table: Table) -> tuple[Arrays, int, bool]:
        """A table's wanted arrays, its rows, and whether `obs` has one row more."""

        def wanted(tree: Tree, role: str) -> Arrays:
            arrays = flatten(tree, role)
            self._seen |= dict.fromkeys(arrays)
            return {path: array for path, array in arrays.items() if self._wants(path)}

        obs, next_obs = wanted(table.obs, "obs"), wanted(table.next_obs, "obs")
        action, extras = wanted(table.action, "action"), wanted(table.extras, "extras")
        reward = flatten(table.reward, "reward")
        incomplete.check_fields(obs | action | reward | extras)
        rows, obs_rows = count_rows(action, "actions"), count_rows(obs, "observations")
        if obs_rows != rows and not (table.may_hold_final and obs_rows == rows + 1):
            raise unequal(obs, action)
        if table.next_obs is not None and count_rows(next_obs, "next observations") != rows:
            raise unequal(next_obs, action)
        if table.next_obs is not None and rows:
            _check_same(obs, next_obs)
        if table.reward is not None:
            if not isinstance(table.reward, LazyArray):
                raise ValueError(f"expected an array of rewards, got {listing(flatten(table.reward))}.")
            if count_rows(reward, "rewards") != rows:
                raise unequal(reward, action)
            if table.reward.shape[1:] in ((1,), (1, 1)):
                reward["reward"] = table.reward.reshaped(())
            if len(reward["reward"].shape) > 2 or table.reward.dtype.kind == "c":
                raise ValueError(f"expected real scalar or vector rewards, got {table.reward.describe()}.")
        obs |= {f"next_{path}": array for path, array in next_obs.items()}
        if size := self._options.image_size:
            frames = {path: small for path, array in obs.items() if (small := images.resized(array, size))}
            # Errors about a camera advise omitting it, which must work even if it was the only one.
            if not frames and not any(under(name, "obs") for name in self._options.omit):
                found = ", ".join(array.describe() for array in list(obs.values())[:20])
                raise ValueError(f"image_size: expected frames among the observations, found {found}.")
            obs |= frames
        return obs | action | reward | extras, rows, obs_rows > rows

    def _add(self, table: Table) -> None:
        """Widen the fields met so far to hold this table's too, and read its flags."""
        arrays, rows, has_final = self._checked(table)
        if not rows:
            self._counts.append(0)
            return
        needed = [path for path in arrays if path.startswith(("obs", "action"))]
        if is_first := not self._fields:
            self._paths = paths_of(Step(table.obs, table.action, FLAG, None, FLAG, FLAG, table.extras))
            self._needed = needed
        _check_same(self._needed, needed)
        self._has_next |= table.next_obs is not None
        for path, array in arrays.items():
            field = path.removeprefix("next_")
            known = self._fields.get(field)
            if path.startswith("extras") and (why := _objection(array, rows, known, is_first)):
                self._skipped.setdefault(path, why)
            else:
                self._fields[field] = _widened(known, array)
                self._names.setdefault(field, array.name)
        for path in sorted(self._fields.keys() - arrays.keys() - {"reward"}):
            self._skipped.setdefault(path, "some episodes lack it")
        self._flags.append(table_flags(table, rows, has_final, self._options))
        self._counts.append(rows)
        if len(self._counts) % _JOINED_TABLES == 0:
            self._flags[-_JOINED_TABLES:] = [join_flags(self._flags[-_JOINED_TABLES:])]

    def are_episodes(self) -> bool:
        """Whether each whole table is one episode."""
        ends = np.concatenate([each.terminated | each.truncated | each.end for each in self._flags] or [[]])
        return bool(np.isin(np.flatnonzero(ends) + 1, np.cumsum(self._counts)).all())

    def catalog(self) -> Catalog:
        if self.damaged or not self._fields:
            raise next(iter(self.damaged.values()), ValueError("holds no steps."))
        fields = {path: field for path, field in self._fields.items() if path not in self._skipped}
        reward = fields.get("reward", FLAG)
        reward = ArraySpec(reward.shape, np.dtype(np.float64 if reward.dtype == np.float64 else np.float32))
        fields |= {"reward": reward, "terminated": FLAG, "truncated": FLAG}
        for path, field in fields.items():
            if field.nbytes > MOST_ROW_BYTES:
                raise ValueError(f"{path!r} declares {field.nbytes} bytes a step, too many for memory.")
        renamed = renaming.origins(self._structure(fields), self._options.rename, self._seen)
        origins = flatten(renamed._replace(next_obs=None))
        flags, self._flags = join_flags(self._flags), []  # `tables` keeps this object alive.
        return Catalog(
            name=self._name,
            options=self._options,
            table_set=self._table_set,
            tables=functools.partial(self._tables, origins),
            starts=np.cumsum([0, *self._counts]),
            flags=flags,
            spec=tree_map(fields.__getitem__, renamed),
            origins=origins,
            names={path: self._names[old] for path, old in origins.items() if old in self._names},
            skipped=self._skipped,
            has_next=self._has_next,
        )

    def _structure(self, fields: Collection[str]) -> Step:
        """A step of the paths of `fields`, once the names in `omit` and `extras` are known to be right."""
        paths, options = self._paths, self._options
        paths = paths._replace(obs=pruned(paths.obs, fields), action=pruned(paths.action, fields))
        inside_tuples = [path for path in leaves_of((paths.obs, paths.action)) if path not in fields]
        omittable = [path for path in self._seen if path not in inside_tuples]
        for name in options.omit:
            if name in ("obs", "action") or not any(under(path, name) for path in omittable):
                found = listing(sorted(path for path in omittable if "/" in path))
                raise ValueError(f"omit: expected a field or group among {found}, got {name!r}.")
        for name in () if isinstance(options.extras, bool) else options.extras:
            if not any(under(path, f"extras/{name}") for path in fields):
                found = listing(sorted(path[7:] for path in self._seen if path.startswith("extras/")))
                why = f" ({why})" if (why := self._skipped.get(f"extras/{name}")) else ""
                raise ValueError(f"extras: expected per-step arrays among {found}, got {name!r}{why}.")
        # A buffer's extras keep their structure if they are all wanted.
        extras = {path.removeprefix("extras/"): path for path in fields if under(path, "extras")}
        if not extras or len(extras) < len(leaves_of(paths.extras)):
            return paths._replace(extras=extras or None)
        return paths

    @contextmanager
    def _tables(self, origins: dict[str, str]) -> Iterator[Callable[[int], Arrays]]:
        def arrays_of(part: int) -> Arrays:
            arrays, rows, _ = self._checked(table_of(part))
            if rows != self._counts[part]:
                raise ValueError("has changed since it was first read. Call read() again.")
            return {path: arrays[old] for path, old in sources.items() if old in arrays}

        sources = origins | {f"next_{path}": f"next_{old}" for path, old in origins.items()}
        with self._opened() as table_of:
            yield arrays_of


def pruned(paths: Tree, kept: Collection[str]) -> Tree:
    """A tree of paths without the dict entries in which no path is `kept`. Tuples stay whole."""
    if not isinstance(paths, dict):
        return paths
    lost = [key for key in paths if (held := set(leaves_of(paths[key]))) and held.isdisjoint(kept)]
    return {key: pruned(paths[key], kept) for key in paths if key not in lost}


def _check_same(expected: Collection[str], got: Collection[str]) -> None:
    if set(got) != set(expected):
        raise ValueError(
            f"expected the fields {listing(expected)} throughout, got {listing(got)}. "
            "Leave the odd ones out with omit=."
        )


def _objection(array: LazyArray, rows: int, known: ArraySpec | None, is_first: bool) -> str:
    """Why a table's member cannot be among the extras, or "". The earlier tables had it as `known`."""
    if known is None and not is_first:
        return "some episodes lack it"
    if not array.numeric:
        return array.objection or "it holds no numbers"
    if array.rows != rows or 0 in array.shape:
        return "it does not have one row a step"
    return "its shape differs between episodes" if known and known.shape != array.shape[1:] else ""


def _widened(known: ArraySpec | None, array: LazyArray) -> ArraySpec:
    shape = array.shape[1:]
    if known is None:
        return ArraySpec(shape, array.dtype if array.dtype.isnative else array.dtype.newbyteorder("="))
    if (shape, array.dtype) == (known.shape, known.dtype):
        return known
    if shape != known.shape and not array.text:
        raise ValueError(f"expected rows of shape {list(known.shape)} throughout, got {array.describe()}.")
    return ArraySpec(max(shape, known.shape), np.result_type(known.dtype, array.dtype))
