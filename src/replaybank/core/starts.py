"""Which steps a read may start from: one rule for windows and chunks."""

from typing import NamedTuple


class Starts(NamedTuple):
    """What a stored step needs in order to be drawn, besides mass. The default allows every step.

    Attributes:
        reserve: How many stored steps of its env must follow it. `Recent` counts age from the newest such step.
        before: How many stored steps of its own episode must come before it.
        after: How many must follow it. At most `reserve`.
        episode: It must be the first step of a finished episode.
    """

    reserve: int = 0
    before: int = 0
    after: int = 0
    episode: bool = False

    @classmethod
    def of_windows(cls, length: int, boundaries: str) -> "Starts":
        reserve = 0 if boundaries in ("pad", "episode") else length - 1
        return cls(reserve, 0, reserve if boundaries == "within" else 0, boundaries == "episode")

    @property
    def depends_on_episodes(self) -> bool:
        """Whether the steps' flags must be read. Otherwise the write positions tell which steps are allowed."""
        return self.episode or self.before > 0 or self.after > 0


ANY_STEP = Starts()
