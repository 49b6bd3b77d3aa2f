"""Which frame of a video belongs to each row of an episode. It depends on times alone, not on decoding."""

from collections.abc import Callable

import numpy as np

_ON_TIME = 1e-4
"""LeRobot takes a frame for a row only if their times are within so many seconds."""


def nearest(times: np.ndarray, seconds: np.ndarray | float) -> np.ndarray:
    """For each of `seconds`, the number of the frame that is shown nearest to it. `times` rise."""
    return np.asarray(np.searchsorted((times[1:] + times[:-1]) / 2, seconds))


def first_frame(times: np.ndarray, period: float, second: float) -> int:
    """The number of the frame with which a span that starts at `second` begins, or `len(times)` past the end."""
    # A frame that is much earlier belongs to the span before, even if a stall makes it the nearest.
    early = int(times.searchsorted(second - period / 2))
    return early + int(nearest(times[early : early + 8], second))


def frames_of_rows(
    times: np.ndarray,
    period: float,
    rows: int,
    clock: Callable[[], tuple[np.ndarray, np.ndarray]],
    fps: float,
) -> np.ndarray | None:
    """The number of each row's frame among an episode's own frames, or None if that cannot be told.

    Args:
        times: The second at which each frame is shown, from the episode's start. No fewer than the rows.
        period: The usual seconds from one frame to the next.
        rows: How many the episode has.
        clock: Gives each row's timestamp, and its `frame_index`, which has gaps where rows were removed.
        fps: Rows a second.
    """
    # With a frame for each row, neither a stall of the camera nor a clock in the timestamps matters.
    if len(times) == rows:
        return np.arange(rows)
    seconds, counted = clock()
    if not ((seconds > times[0] - period / 2) & (seconds < times[-1] + period / 2)).all():
        return None
    numbers = nearest(times, seconds)
    if period * fps < 0.9 or (numbers == counted).all():
        return numbers
    # The video is no faster than the rows. So either rows were removed, or it has a frame for each row and
    # then those of a discarded take, in which case a clock's readings would pick the wrong frames.
    is_on_time = np.allclose(seconds, times[numbers], rtol=np.finfo(np.float32).eps, atol=_ON_TIME)
    is_trimmed = (np.diff(numbers) == np.diff(counted)).all()
    return numbers if is_on_time and (is_trimmed or numbers[-1] == len(times) - 1) else None
