"""`read`: from any source to a `Dataset`."""

import dataclasses
from typing import Any, Unpack

from replaybank.core.arguments import Progress, check_progress
from replaybank.datasets.dataset import Dataset
from replaybank.datasets.episodes.catalog import Catalog
from replaybank.datasets.formats.detect import recognise
from replaybank.datasets.options import OPTION_NAMES, Options, ReadOptions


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
            `(buffer, state)`; or a `Dataset`, to read its source again with more options.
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
            - `episodes`: The numbers of the episodes to read.
            - `image_size`: `(height, width)`, to which the observations' frames are resized as they are read.

    Raises:
        ValueError: The source is missing, unknown, damaged or holds no steps. The message names it.
    """
    if unknown := [name for name in options if name not in OPTION_NAMES]:
        raise TypeError(f"read: expected options among {', '.join(OPTION_NAMES)}, got {unknown[0]!r}.")
    check_progress(progress)
    given: dict[str, Any] = dict(options) if format is None else {**options, "format": format}
    if isinstance(source, Dataset):
        settings = dataclasses.replace(source._catalog.options, **given)
        if settings == source._catalog.options:
            return source
        source = source._source
    else:
        settings = Options(**given)
    return Dataset(source, Catalog(*recognise(source, settings), settings, progress), progress)
