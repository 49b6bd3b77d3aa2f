"""`read`: from any source to a `Dataset`."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any, Unpack

import numpy as np

from replaybank.core.arguments import Progress, check_progress
from replaybank.datasets.dataset import Dataset
from replaybank.datasets.episodes.catalog import Catalog
from replaybank.datasets.errors import UnreadableDataset, errors_named
from replaybank.datasets.formats.detect import recognise
from replaybank.datasets.indexing import episode_numbers, indexed
from replaybank.datasets.options import OPTION_NAMES, Options, ReadOptions, check_episodes
from replaybank.datasets.trees import following


def read(
    source: Any,
    format: str | None = None,
    *,
    progress: Progress | None = None,
    **options: Unpack[ReadOptions],
) -> Dataset:
    """Recognise an offline dataset and index its episodes. Only headers and flags are read now.

    Args:
        source: A file or folder; a mapping of arrays or a data frame; a host or PyTorch `ReplayBuffer`; a JAX
            `(buffer, state)`; or a `Dataset`, whose episodes are read again with these options added to its own.
        format: `"d4rl"`, `"minari"`, `"ogbench"`, `"npz"`, `"robomimic"`, `"d3rlpy"`, `"lerobot"`,
            `"zarr"`, `"maniskill"`, `"aloha"`, `"imitation"` or `"flat"`. By default the content decides.
        progress: Called as `progress(done, total)`.
        **options: By default flags mean what the format says, and nothing is mended.

            - `extras`: True for all other per-step arrays, False for none, or a list of names.
            - `omit`: Paths of fields to leave out, such as `"obs/image"`.
            - `time_limit`: An episode's step of this number is a truncation, whatever its flags say.
            - `terminals`: `"truncate"` reads terminations as truncations, `"ignore"` as no flag.
            - `flag_runs`: Of consecutive terminations, `"last"` counts only the last, and `"first"`
              drops the rows after the first.
            - `inner_flags`: `"split"` ends an episode at a flag that lies inside the file's own episode.
            - `resets`: `"truncate"` ends an episode at each unflagged reset that `report` finds.
            - `nonfinite`: `"drop"` leaves out steps with a NaN or an infinite value.
            - `split`: robomimic only: the name of a list under `mask`, such as `"train"`.
            - `obs_key`: robomimic, ManiSkill and npz only: the member that is the observation.
            - `keys`: For a home-made file, LeRobot, zarr and ALOHA: the member that has each role, as in
              `{"obs": "states", "terminated": "dones"}`. The roles are `obs`, `next_obs`, `action`,
              `reward`, `terminated`, `truncated`, `first` and `episode`. A list of names gives a dict.
            - `last_row`: `"keep"` or `"drop"` an unterminated last row that has no next observation.
              LeRobot, zarr and ALOHA keep it by default, and the other formats drop it.
            - `episodes`: The episodes to read: the source's own numbers, or positions in a `Dataset`.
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
    check_progress(progress)
    given: dict[str, Any] = dict(options) if format is None else {**options, "format": format}
    settings = Options(**given)
    if not isinstance(source, Dataset):
        return _opened(source, settings, progress)
    given.pop("episodes", None)
    dataset = _again(source, {name: getattr(settings, name) for name in given}, progress)
    return dataset if settings.episodes is None else _at_positions(dataset, settings.episodes)


def _opened(source: Any, options: Options, progress: Progress | None) -> Dataset:
    catalog = Catalog(*recognise(source, options), options, progress)
    dataset = _whole(source, catalog, progress)
    if options.episodes is None or catalog.table_set.numbers is not None:
        return dataset
    return _at_positions(dataset, options.episodes)


def _whole(source: Any, catalog: Catalog, progress: Progress | None) -> Dataset:
    index = indexed(catalog, progress)
    return Dataset(source, catalog, index, episode_numbers(catalog, index))


def _at_positions(dataset: Dataset, wanted: Sequence[int]) -> Dataset:
    """Some of a dataset's episodes. Nothing is read."""
    with errors_named(dataset.name):
        positions = sorted(check_episodes(wanted, range(len(dataset))))
    catalog, index = copy.copy(dataset._catalog), copy.deepcopy(dataset._index)
    catalog.choose(index.select(positions))
    return Dataset(dataset._source, catalog, index, dataset.episode_numbers[positions])


def _again(dataset: Dataset, more: dict[str, Any], progress: Progress | None) -> Dataset:
    """The same rows of a dataset's source, read with `more` options added to its own."""
    before = dataset._catalog
    own = before.options
    more["omit"] = tuple(dict.fromkeys([*own.omit, *more.get("omit", ())]))
    more["keys"] = {**own.keys, **(more.get("keys") or {})} if own.keys is not None else more.get("keys")
    if (options := dataclasses.replace(own, **more)) == own:
        return dataset
    catalog = Catalog(*recognise(dataset._source, options), options, progress)
    if (chosen := before.chosen) is None:
        return _whole(dataset._source, catalog, progress)
    if catalog.table_set.parts != before.table_set.parts or not np.array_equal(catalog.starts, before.starts):
        raise UnreadableDataset(
            f"{dataset.name}: has other rows under these options, so its chosen episodes cannot be found "
            "again. Give the options and episodes= to a read of the source itself."
        )
    # The options may split or join episodes, which changes their numbers. So the choice goes by rows, and an
    # episode ends wherever the chosen rows begin or stop.
    catalog.flags.end |= (chosen != following(chosen)) & ~catalog.flags.final_only
    whole = _whole(dataset._source, catalog, progress)
    if not (kept := np.flatnonzero(chosen[whole._index.last_rows]).tolist()):
        raise UnreadableDataset(f"{dataset.name}: its chosen episodes hold no steps under these options.")
    return _at_positions(whole, kept)
