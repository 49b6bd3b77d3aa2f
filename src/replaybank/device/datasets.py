"""What `from_dataset` must work out for a buffer of fixed shapes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from replaybank.core.leaves import OutOfRange
from replaybank.device.store.format import Format
from replaybank.device.store.room import checked_option, fitted_at_most

if TYPE_CHECKING:
    from replaybank.datasets.feed import Feed


def episode_lengths(format: Format, feed: "Feed", asked: Any) -> Iterator[int | None]:
    """Yield the values of `episode_length` to try, until no step is dropped. The last always has room."""
    asked = checked_option(asked)
    if asked is None and feed.has_room:
        yield None  # The dataset says nothing of the steps to come.
        return
    most = asked if isinstance(asked, int) else fitted_at_most(format)
    length = min(most, max(1, feed.steps // feed.episodes))
    while length > 1:
        yield length
        # Cuts, and stacks that are no shift of the one before, take room that episode lengths do not show.
        length //= 4
    yield 1


def write_length(format: Format, feed: "Feed") -> int:
    """Return the length of the time axis that makes a write of about 4 MiB."""
    entry = format.envs * sum(field.nbytes for field in format.inputs)
    return max(1, min(format.config.per_env(feed.steps), (1 << 22) // entry))


@contextmanager
def suggesting_no_extras() -> Iterator[None]:
    """A dataset's other arrays are stored unasked, so the refusal of one says how to do without them."""
    try:
        yield
    except OutOfRange as error:
        if not error.path.startswith("step.extras"):
            raise
        raise ValueError(f"{error} To leave the dataset's other arrays out, pass extras=False.") from None
