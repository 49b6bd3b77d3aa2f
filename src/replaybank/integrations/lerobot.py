"""A LeRobot dataset as the batches that LeRobot's policies take. LeRobot itself is not imported."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import numpy as np

from replaybank.core.errors import needs_extra
from replaybank.core.hints import Seed
from replaybank.core.records import Chunks
from replaybank.datasets.dataset import Dataset
from replaybank.datasets.errors import listing
from replaybank.datasets.lerobot_stats import QUANTILES, Feature, entry, features_of
from replaybank.datasets.options import OPTION_NAMES
from replaybank.datasets.reading import read, read_with
from replaybank.host.prefetch import prefetch
from replaybank.host.replay import ReplayBuffer

with needs_extra("torch", "replaybank.integrations.lerobot"):
    import torch
    from torch.utils.data import get_worker_info

from replaybank.integrations.torch import ReplayDataset, to_torch

__all__ = ["Batches"]

_TOLERANCE_SECONDS = 1e-4  # LeRobot's default.
_NO_ROLE = dict.fromkeys(("reward", "terminated", "truncated"))
"""As extras these columns keep their stored values, and end no episode."""


class Batches(ReplayDataset):
    """Yields dicts of tensors like those of a `DataLoader` over a `LeRobotDataset`. Each pass is a shuffled epoch.

    A batch has the dataset's numeric columns and cameras, `task`, and `<key>_is_pad` for each key that has a time
    axis. Frames have their channels first, and are float32 from 0 to 1, or millimetres if they are depths. A thread
    reads one batch ahead, so no `DataLoader` is needed. Epochs, ranks and resuming are those of `ReplayDataset`.

    Args:
        path: A LeRobot folder, a list of them, or a `Dataset` that was read from one.
        batch_size: The rows in each batch. An epoch's last batch may be smaller.
        delta_timestamps: For some keys, the seconds from the drawn frame at which to read them.
        config: A LeRobot policy's config. It gives the defaults of `delta_timestamps` and `margin`.
        margin: How many frames at the start and at the end of each episode are not drawn.
        image_transforms: Applied to each row of each colour camera.
        return_uint8: Leave colour frames as uint8, which also keeps their channels last in memory.
        device: Where to put the batches. Frames go there as bytes. Leave it out with `DataLoader` workers.
        seed: With the epoch it fixes the order.
        rank: See `ReplayDataset`.
        world_size: See `ReplayDataset`.
        **options: For `ReplayBuffer.from_dataset`, such as `episodes`, `image_size` and `cache`. By default
            `video` is `"lazy_if_possible"`.
    """

    buffer: ReplayBuffer

    def __init__(
        self,
        path: Any,
        batch_size: int,
        delta_timestamps: Mapping[str, Sequence[float]] | None = None,
        *,
        config: Any = None,
        margin: tuple[int, int] | None = None,
        image_transforms: Callable[[torch.Tensor], torch.Tensor] | None = None,
        return_uint8: bool = False,
        device: torch.device | str | int | None = None,
        seed: Seed = None,
        rank: int | None = None,
        world_size: int | None = None,
        **options: Any,
    ) -> None:
        if image_transforms is not None and not callable(image_transforms):
            raise TypeError(
                f"image_transforms: expected a function of a tensor, got {image_transforms!r:.200}."
            )
        self._transforms, self._keeps_bytes = image_transforms, return_uint8
        self._device = None if device is None else torch.device(device)
        options = {"format": "lerobot", "video": "lazy_if_possible", **options}
        reading = {name: options.pop(name) for name in OPTION_NAMES if name in options}
        reading["keys"] = {**_NO_ROLE, **(reading.get("keys") or {})}
        reading["defers_videos"] = options["video"] in ("lazy", "lazy_if_possible")
        self.dataset = dataset = read_with(path, reading, None)
        self._is_transformed = options.get("transform") is not None
        self.buffer = ReplayBuffer.from_dataset(dataset, **options)
        fields = {path: field for path, field in self._served().fields.items() if path not in _NO_ROLE}
        features = features_of(dataset, fields)
        self._tasks, self._paths = dataset.tasks, {each.name: path for path, each in features.items()}
        self._features = {each.name: each for each in features.values()}
        self._steps = {} if config is None else _steps_of_policy(config, self._paths)
        if delta_timestamps is not None:
            self._steps = _steps_of_seconds(delta_timestamps, self._paths, dataset.fps)
        if margin is None:
            margin = getattr(config, "drop_n_first_frames", 0), getattr(config, "drop_n_last_frames", 0)
        super().__init__(
            self.buffer,
            batch_size,
            replacement=False,
            seed=seed,
            rank=rank,
            world_size=world_size,
            offsets={path: self._steps.get(key, 0) for key, path in self._paths.items()},
            margin=margin,
        )
        if not self.buffer.can_sample(margin=self.options["margin"]):
            raise ValueError(
                f"margin: expected one that leaves frames to draw, got {self.options['margin']}, and the longest "
                f"episode has {dataset.lengths.max()}."
            )

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "dataset"}

    @cached_property
    def dataset(self) -> Dataset:
        """The episodes that the batches come from. A `Dataset` cannot be pickled, so a copy reads its buffer."""
        return read(self.buffer)

    @cached_property
    def stats(self) -> dict[str, dict[str, np.ndarray]]:
        """The statistics of what the batches hold, as LeRobot's normalisers take them. The first use computes them.

        They follow a `transform`, but not `image_transforms`. A camera's are from 0 to 1, also with `return_uint8`.
        """
        served, stats = self._served(), {}
        found = served.stats(self._paths.values(), quantiles=QUANTILES)
        for key, path in self._paths.items():
            feature = self._features[key]
            values, scale = entry(found[path], served.fields[path], feature.is_filmed), _depth_scale(feature)
            stats[key] = {name: each if name == "count" else each * scale for name, each in values.items()}
        return stats

    @property
    def meta(self) -> SimpleNamespace:
        """The `features`, `stats`, `fps` and `camera_keys`, for LeRobot's `make_policy(config, ds_meta=...)`."""
        features = {key: feature.about for key, feature in self._features.items()}
        cameras = [key for key, feature in self._features.items() if feature.is_filmed]
        return SimpleNamespace(features=features, stats=self.stats, fps=self.dataset.fps, camera_keys=cameras)

    def _served(self) -> Dataset:
        """The steps as the batches have them."""
        return read(self.buffer) if self._is_transformed else self.dataset

    def _delivered(self, batches: Iterator[Chunks]) -> Iterator[dict[str, Any]]:
        loaded = map(self._loaded, batches)
        if get_worker_info() is not None:
            yield from map(self._finished, loaded)
            return
        with prefetch(loaded.__next__, depth=1) as ahead:
            yield from map(self._finished, ahead)

    def _loaded(self, chunks: Chunks) -> tuple[dict[str, torch.Tensor], np.ndarray | None]:
        """The stored values on the device, and each row's task."""
        # A rank that has run out of steps gets a masked row. A policy knows no mask, so it gets a step twice.
        if not chunks.mask.all():
            first = self.buffer.ids(margin=self.options["margin"])[:1]
            chunks = self.buffer.get_chunks(first, self.options["offsets"])
        arrays = {key: chunks.data[path] for key, path in self._paths.items()}
        arrays |= {f"{key}_is_pad": ~chunks.valid[self._paths[key]] for key in self._steps}
        return to_torch(arrays, self._device), arrays.get("task_index")

    def _finished(self, loaded: tuple[dict[str, torch.Tensor], np.ndarray | None]) -> dict[str, Any]:
        """This runs in the learner's thread, where a copy to a GPU has arrived and random transforms can be seeded."""
        tensors, tasks = loaded
        batch: dict[str, Any] = {}
        for key, tensor in tensors.items():
            if key in self._features and self._features[key].is_filmed:
                batch[key] = self._frames(key, tensor)
            elif tensor.dtype == torch.bool:
                batch[key] = tensor
            else:
                batch[key] = tensor.float() if tensor.is_floating_point() else tensor.long()
        if tasks is not None and "task_index" not in self._steps:
            batch["task"] = [self._tasks.get(index, "") for index in tasks.ravel().tolist()]
        return batch

    def _frames(self, key: str, frames: torch.Tensor) -> torch.Tensor:
        frames = frames.movedim(-1, -3)
        if self._features[key].about["dtype"] == "video" and len(self._steps.get(key, ())) == 1:
            frames = frames[:, 0]  # As in LeRobot's loader, whose policies count on it.
        if frames.dtype != torch.uint8:
            return _as_float(frames).mul_(_depth_scale(self._features[key]))
        if not self._keeps_bytes:
            frames = _as_float(frames).div_(255)
        return frames if self._transforms is None else torch.stack(list(map(self._transforms, frames)))


def _as_float(frames: torch.Tensor) -> torch.Tensor:
    if not frames.is_cpu:
        return frames.to(torch.float32, memory_format=torch.contiguous_format)
    # NumPy asks for huge pages and PyTorch does not, so filling a new tensor of its own takes thrice as long.
    return torch.from_numpy(np.empty(frames.shape, np.float32)).copy_(frames)


def _depth_scale(feature: Feature) -> int:
    return 1000 if (feature.about.get("info") or {}).get("depth_unit") == "m" else 1


def _steps_of_policy(config: Any, keys: Mapping[str, str]) -> dict[str, list[int]]:
    """The offsets that a policy asks for, chosen as by LeRobot's `resolve_delta_timestamps`."""
    if not hasattr(config, "action_delta_indices"):
        raise TypeError(
            f"config: expected a policy's config, such as ACTConfig(), got a {type(config).__name__}."
        )
    kinds = {
        r"observation\.image.*": "image_observation",
        r"observation\.state": "state_observation",
        r"observation\..*": "observation",
        "action": "action",
        r"next\.reward": "reward",
    }
    history = getattr(config, "image_observation_delta_indices", None) or ()
    if len(history) > 1 and not any(key.startswith("observation.image") for key in keys):
        raise ValueError(
            f"config: expected a camera named 'observation.image*' for its history of {len(history)} frames, got "
            f"{listing(keys, 60)}. Give one that name, as with rename={{'obs/top': 'obs/images.top'}}."
        )
    steps: dict[str, list[int]] = {}
    for pattern, kind in kinds.items():
        if (offsets := getattr(config, f"{kind}_delta_indices", None)) is not None:
            steps = {key: list(offsets) for key in keys if re.fullmatch(pattern, key)} | steps
    return steps


def _steps_of_seconds(given: Any, keys: Mapping[str, str], fps: float | None) -> dict[str, list[int]]:
    if not isinstance(given, Mapping):
        raise TypeError(
            f"delta_timestamps: expected a dict such as {{'action': [0, 0.1]}}, got {given!r:.200}."
        )
    if fps is None:
        raise ValueError("delta_timestamps: expected a dataset with one frame rate, but it states none.")
    steps = {}
    for key, seconds in given.items():
        if key not in keys:
            raise ValueError(f"delta_timestamps: expected keys among {listing(keys, 60)}, got {key!r}.")
        times = np.asarray(seconds)
        if times.ndim != 1 or not times.size or times.dtype.kind not in "iuf" or not np.isfinite(times).all():
            raise TypeError(f"delta_timestamps[{key!r}]: expected a list of seconds, got {seconds!r:.200}.")
        frames = np.round(times * float(fps))
        if (between := abs(times - frames / fps) > _TOLERANCE_SECONDS).any():
            raise ValueError(
                f"delta_timestamps[{key!r}]: expected multiples of 1/{fps:g} s, the time between the dataset's "
                f"frames, got {times[between][0]:g}."
            )
        steps[key] = [int(each) for each in frames]
    return steps
