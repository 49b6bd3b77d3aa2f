"""What a `transform` sees of frames that stay in their files: arrays that it can only pass on."""

from collections.abc import Callable, Mapping
from typing import Any, NoReturn, Self

import numpy as np
from xxhash import xxh3_64_intdigest

from replaybank.core.records import Step
from replaybank.datasets.episodes.catalog import is_camera
from replaybank.datasets.frames import Frames
from replaybank.datasets.trees import flatten, paths_of, tree_map

_WAY_OUT = (
    "Lazy frames can be passed on, renamed or left out. Resize them with image_size=, and change them in the batches, "
    "or give video='decoded'."
)


class UnreadFrames(np.lib.mixins.NDArrayOperatorsMixin):
    """The frames of `camera`, a path, that have these `numbers`."""

    def __init__(self, camera: str, numbers: np.ndarray, source: Frames) -> None:
        self.camera, self.numbers = camera, numbers
        self.shape, self.dtype = (len(numbers), *source.spec.shape), source.spec.dtype
        self.ndim = len(self.shape)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray  # Or a transform that tests its leaves' type would silently leave these out.

    def __len__(self) -> int:
        return len(self.numbers)

    def __repr__(self) -> str:
        return f"<{len(self)} lazy frames of {self.camera!r}>"

    def copy(self, *_: Any) -> Self:
        return self

    __copy__ = __deepcopy__ = copy

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(f"transform: it reads or changes {self.camera!r}, whose frames are lazy. {_WAY_OUT}")

    __array__ = __array_ufunc__ = __array_function__ = __getitem__ = __setitem__ = __iter__ = _refuse

    def __getattr__(self, name: str) -> Any:
        if hasattr(np.ndarray, name):
            self._refuse()
        raise AttributeError(name)


def passed_on(transform: Callable[[Step], Step], episode: Step) -> tuple[Any, dict[str, str]]:
    """Call `transform` on an episode with decoded frames, to learn whether they could be lazy.

    Return its result, and for each path of its `obs` that has a camera's frames as they came, that camera's path.
    """
    before = flatten(episode)

    def checksums(path: str) -> list[int]:
        return [xxh3_64_intdigest(np.ascontiguousarray(before[side + path]).data) for side in ("", "next_")]

    observed = flatten(episode.obs, "obs").items()
    cameras = {id(leaf): (path, checksums(path)) for path, leaf in observed if is_camera(leaf[0])}
    after, origins = flatten(changed := transform(episode)), {}
    for path, leaf in after.items():
        camera, sums = cameras.get(id(leaf), ("", []))
        if camera and after.get(f"next_{path}") is before[f"next_{camera}"] and checksums(camera) == sums:
            origins[path] = camera
    return changed, origins


def transformed(
    transform: Callable[[Step], Step], episode: Step, cameras: Mapping[str, Frames]
) -> tuple[Any, dict[str, str]]:
    """Call `transform` on an episode that has frame numbers at the paths of `cameras`.

    Return its result, again with numbers, and for each of the result's paths that has them, their camera.
    """

    def hidden(path: str, leaf: np.ndarray) -> Any:
        camera = path.removeprefix("next_")
        return UnreadFrames(camera, leaf, cameras[camera]) if camera in cameras else leaf

    changed = transform(tree_map(hidden, paths_of(episode), episode))
    if getattr(changed, "_fields", None) != Step._fields:
        return changed, {}
    found = {path: leaf.camera for path, leaf in flatten(changed).items() if type(leaf) is UnreadFrames}
    observed = {path: camera for path, camera in found.items() if path.split("/")[0] == "obs"}
    paired = observed | {f"next_{path}": camera for path, camera in observed.items()}
    if odd := sorted(found.items() ^ paired.items()):
        raise ValueError(
            "transform: expected lazy frames only in obs and next_obs, and at the same paths in both, got a "
            f"difference at {odd[0][0]!r}. {_WAY_OUT}"
        )
    return tree_map(lambda leaf: leaf.numbers if type(leaf) is UnreadFrames else leaf, changed), observed
