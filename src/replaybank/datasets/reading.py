"""`read`: from any source to a `Dataset`."""

import dataclasses
from itertools import groupby
from typing import Any, Unpack

import numpy as np

from replaybank.core.arguments import Progress, check_progress
from replaybank.core.records import Step
from replaybank.datasets.audit import resets
from replaybank.datasets.audit.scan import Scan
from replaybank.datasets.dataset import Dataset
from replaybank.datasets.episodes.catalog import Catalog, catalog_of
from replaybank.datasets.episodes.ends import step_index
from replaybank.datasets.episodes.index import StepIndex, run_rows
from replaybank.datasets.errors import UnreadableDataset
from replaybank.datasets.formats.detect import recognise
from replaybank.datasets.formats.steps import Episodes
from replaybank.datasets.joining import JoinedDataset, join
from replaybank.datasets.options import OPTION_NAMES, Options, ReadOptions
from replaybank.datasets.trees import following


def read(
    source: Any,
    format: str | None = None,
    *,
    progress: Progress | None = None,
    **options: Unpack[ReadOptions],
) -> Dataset:
    """Recognise an offline dataset and index its episodes.

    Only headers and flags are read now, and any stored next observations, which show where the env was reset.

    Args:
        source: A file or folder; a mapping of arrays or a data frame; a host or PyTorch `ReplayBuffer`; a JAX
            `(buffer, state)`; or a `Dataset`, whose episodes are read again with these options added to its own.
            A buffer's episodes whose steps are all excluded are left out.
            A list of such sources with the same fields, or of episodes, is joined, and the options apply to each.
        format: The name of one of [the formats](datasets.md#formats). By default the content decides.
        progress: Called as `progress(done, total)`.
        **options: By default flags mean what the format says, and nothing is mended.

            - `extras`: True for all other per-step arrays, False for none, or a list of names.
            - `omit`: Paths of fields to leave out, such as `"obs/image"`.
            - `rename`: New paths for fields or groups, as in `{"obs/images.cam_high": "obs/images.top"}` or
              `{"obs": "obs/state"}`. The other options of the same call take the old paths.
            - `time_limit`: An episode's step of this number is a truncation, whatever its flags say.
            - `terminals`: `"truncate"` reads terminations as truncations, `"ignore"` as no flag. `"terminate"`
              confirms flags that might be time limits.
            - `flag_runs`: Of consecutive terminations, `"last"` counts only the last, and `"first"`
              drops the rows after the first.
            - `inner_flags`: `"split"` ends an episode at a flag that lies inside the file's own episode.
            - `resets`: An unflagged reset ends an episode if a stored next observation proves it. `"truncate"`
              also ends one at each jump that `report` finds, and `"keep"` at neither.
            - `nonfinite`: `"drop"` leaves out steps with a NaN or an infinite value.
            - `split`: robomimic and LIBERO only: the name of a list under `mask`, such as `"train"`.
            - `obs_key`: robomimic, LIBERO, ManiSkill and npz only: the member that is the observation.
            - `keys`: For a home-made file, LeRobot, zarr and ALOHA: the member that has each role, as in
              `{"obs": "states", "terminated": "dones"}`. The roles are `obs`, `next_obs`, `action`,
              `reward`, `terminated`, `truncated`, `first` and `episode`. A list of names gives a dict.
            - `last_row`: `"keep"`, `"drop"` or `"terminate"` an unterminated last row that has no next
              observation. `"terminate_if_rewarded"` terminates those with more than the one reward of all
              earlier rows, and drops the others. By default LeRobot, zarr and ALOHA keep it, and the other
              formats drop it unless that would erase a sparse reward.
            - `episodes`: The episodes to read: the source's own numbers, or positions in a `Dataset` or a join.
            - `image_size`: `(height, width)`, to which the observations' frames are resized as they are read.
            - `missing`: An incomplete source is refused. `"skip"` reads its whole episodes, and `"fill"`
              reads a zarr array's absent chunks as its fill value.
            - `channels`: ALOHA only: `"rgb"` or `"bgr"`, the order of the colours in its files. By default
              JPEG frames are `"bgr"` and others `"rgb"`. Frames come out as RGB.

    Raises:
        ValueError: The source is missing, unknown, damaged or holds no steps. The message names it.
    """
    if unknown := [name for name in options if name not in OPTION_NAMES]:
        raise TypeError(f"read: expected options among {', '.join(OPTION_NAMES)}, got {unknown[0]!r}.")
    return read_with(source, dict(options) if format is None else {**options, "format": format}, progress)


def read_with(
    source: Any, given: dict[str, Any], progress: Progress | None, for_buffer: bool = False
) -> Dataset:
    """`read`, with its options as a dict. `_indexed` explains `for_buffer`."""
    check_progress(progress)
    settings = Options(**given)
    more = {name: getattr(settings, name) for name in given if name != "episodes"}
    if isinstance(source, Dataset):
        dataset = _again(source, more, progress)
    elif (sources := _listed(source)) is not None:
        datasets = {place: read_with(each, more, progress) for place, each in sources.items()}
        dataset = datasets[0] if len(datasets) == 1 else join(datasets)
    else:
        catalog = catalog_of(*recognise(source, settings), settings, progress)
        dataset = Dataset(source, catalog, _indexed(catalog, progress, for_buffer))
        if catalog.table_set.numbers is not None:  # The catalog has only the chosen episodes.
            return dataset
    return _without_excluded(dataset if settings.episodes is None else dataset.select(settings.episodes))


def _without_excluded(dataset: Dataset) -> Dataset:
    """Leave out the episodes of a buffer whose steps are all excluded. The others keep their numbers."""
    if (excluded := dataset._catalog.table_set.excluded) is None:
        return dataset
    left_out = np.logical_and.reduceat(excluded | ~dataset._index.keep, dataset._index.first_rows)
    if left_out.all():
        raise UnreadableDataset(
            f"{dataset.name}: all {dataset.num_steps:,} steps to read are excluded. Include some first."
        )
    return dataset.select(~left_out) if left_out.any() else dataset


def _listed(source: Any) -> dict[int, Any] | None:
    """The sources in a list by their place, with each run of episodes as one. None if `source` is no list."""
    source = [source] if isinstance(source, Step) else source
    is_jax_pair = isinstance(source, tuple) and len(source) == 2 and hasattr(source[0], "init")
    if not isinstance(source, list | tuple) or is_jax_pair:
        return None
    if not source:
        raise ValueError("source: expected one or more sources or episodes, got an empty list.")
    sources: dict[int, Any] = {}
    for are_episodes, run in groupby(enumerate(source), lambda entry: isinstance(entry[1], Step)):
        entries = dict(run)
        sources |= {min(entries): Episodes(list(entries.values()))} if are_episodes else entries
    return sources


def _again(dataset: Dataset, more: dict[str, Any], progress: Progress | None) -> Dataset:
    """The same rows of a dataset's source, read with `more` options added to its own."""
    if more and isinstance(dataset, JoinedDataset):
        return dataset.of([_again(member.dataset, more, progress) for member in dataset.members])
    before = dataset._catalog
    own = before.options
    omit = tuple(dict.fromkeys([*own.omit, *before.in_source(more.get("omit", ()))]))
    if not isinstance(extras := more.get("extras", True), bool):
        paths = before.in_source(f"extras/{name}" for name in extras)
        more = more | {"extras": [path.removeprefix("extras/") for path in paths]}
    rename = (*own.rename, *more.get("rename", ()))
    keys = more.get("keys") if own.keys is None else {**own.keys, **(more.get("keys") or {})}
    options = dataclasses.replace(dataclasses.replace(own, **more), omit=omit, keys=keys, rename=rename)
    if options == own:
        return dataset
    source, chosen = dataset._source, ~before.flags.left_out
    catalog = catalog_of(*recognise(source, options), options, progress)
    if chosen.all():
        return Dataset(source, catalog, _indexed(catalog, progress))
    if catalog.table_set.parts != before.table_set.parts or not np.array_equal(catalog.starts, before.starts):
        raise UnreadableDataset(
            f"{dataset.name}: has other rows under these options, so its chosen episodes cannot be found "
            "again. Give the options and episodes= to a read of the source itself."
        )
    # The options may split or join episodes, which changes their numbers. So the choice goes by rows, and an
    # episode ends wherever the chosen rows begin or stop.
    borders = (chosen != following(chosen)) & ~catalog.flags.final_only
    catalog.flags = catalog.flags._replace(end=catalog.flags.end | borders)
    whole = Dataset(source, catalog, _indexed(catalog, progress))
    if not (kept := chosen[whole._index.last_rows]).any():
        raise UnreadableDataset(f"{dataset.name}: its chosen episodes hold no steps under these options.")
    return whole.select(kept)


def _indexed(catalog: Catalog, progress: Progress | None, for_buffer: bool = False) -> StepIndex:
    """The index of all of the catalog's episodes, after the passes over the data that its options need.

    By default, stored next observations are read to find the resets that they prove. A buffer cuts at such a
    reset by itself, so `for_buffer` spares that pass for a source that marks the ends of its episodes.
    """
    flags, options = catalog.flags, catalog.options
    found: dict[str, np.ndarray] = {}
    if options.flag_runs != "keep":
        runs, as_stored = run_rows(flags.terminated, flags.truncated, flags), StepIndex(flags, Options())
        # 'last' bootstraps from a run's next observations, so they must be real. 'first' uses none of them.
        found["true_ends"] = resets.proven(catalog, as_stored, runs, repeats=options.flag_runs == "last")
    index, refusal = step_index(catalog, **found)
    breaks = shuffled = index.shuffled
    # A buffer, as a source, has flagged its own cuts.
    is_trusted = catalog.table_set.format == "buffer" or (for_buffer and _marks_its_ends(catalog))
    if options.resets == "truncate":
        breaks = resets.unflagged_breaks(catalog, index, catalog.observed, progress)
        breaks = np.union1d(breaks, resets.unflagged_jumps(catalog, index))
    elif options.resets is None and not is_trusted:
        breaks = resets.unflagged_breaks(catalog, index, resets.state_paths(catalog), progress)
        if resets.is_unordered(index, breaks):
            breaks, shuffled = breaks[:0], breaks
    if len(breaks):
        found["resets"] = breaks
        index, refusal = step_index(catalog, **found)
    if options.nonfinite == "drop":
        index, refusal = step_index(catalog, **found, nonfinite=Scan(catalog, index, progress).nonfinite_rows)
    if refusal:
        raise UnreadableDataset(f"{catalog.name}: {refusal}")
    index.shuffled = shuffled
    return index


def _marks_its_ends(catalog: Catalog) -> bool:
    """Whether it flags truncations or keeps episodes apart, and a reset would make no ignored flag a termination."""
    flags = catalog.flags
    if flags.inner_terminated.any():
        runs_on = following(flags.inner_terminated | flags.terminated)
        if (flags.inner_terminated & ~runs_on).any():
            return False
    return len(catalog.table_set.parts) > 1 or bool(flags.truncated.any())
