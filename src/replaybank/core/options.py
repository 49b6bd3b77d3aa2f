"""Samplers and relabelling, as plain hashable values that all runtimes read."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, Literal, TypeAlias, get_args

from replaybank.core.arguments import fraction, one_of, real_number, whole_number
from replaybank.core.records import Array

Boundaries: TypeAlias = Literal["cross", "within", "pad", "align_end", "episode"]
BOUNDARIES = get_args(Boundaries)
STRATEGIES = ("future", "final", "episode", "geometric")


def set_frozen(frozen: Any, **values: Any) -> None:
    """Put checked values in place of the given ones, in a frozen dataclass."""
    for name, value in values.items():
        object.__setattr__(frozen, name, value)


class _Periodic:
    """The base of the samplers, which all have a `period`."""

    period: int

    def __post_init__(self) -> None:
        set_frozen(self, period=whole_number("period", self.period))

    def __repr__(self: Any) -> str:
        names = [each.name for each in fields(self) if each.name != "period" or self.period != 1]
        return f"{type(self).__qualname__}({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"


@dataclass(frozen=True, repr=False)
class Uniform(_Periodic):
    """Draw every stored step equally often.

    Attributes:
        period: Draw only steps whose number in their episode, counted from 0, is a multiple of this.
    """

    # A sampler that release 0.1.0 pickled has no period of its own, and finds this default in its class.
    period: int = field(default=1, kw_only=True)


@dataclass(frozen=True, repr=False)
class Prioritized(_Periodic):
    """Draw a step in proportion to its mass, `(priority + eps) ** alpha` (Schaul et al. 2016).

    Attributes:
        alpha: 0 draws uniformly, 1 in proportion to the priority.
        beta: A row's weight is `mass ** -beta` over its largest value in the batch.
        eps: Lets a step of priority 0 still be drawn. With `eps=0` and `alpha` above 0 it is never drawn.
        period: Only steps whose number in their episode, counted from 0, is a multiple of this have mass.
    """

    alpha: float = 0.6
    beta: float = 0.4
    eps: float = 1e-6
    period: int = field(default=1, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        set_frozen(
            self,
            alpha=real_number("alpha", self.alpha),
            beta=fraction("beta", self.beta),
            eps=real_number("eps", self.eps),
        )


@dataclass(frozen=True, repr=False)
class Weighted(_Periodic):
    """Draw a step in proportion to its own number, given by `priority=` and `update_priorities`.

    A new step has 1, and one with 0 is never drawn. The bias is taken as intended, so a batch's `weight` is 1.

    Attributes:
        period: Draw only steps whose number in their episode, counted from 0, is a multiple of this.
    """

    period: int = field(default=1, kw_only=True)


@dataclass(frozen=True, repr=False)
class Recent(_Periodic):
    """Favour new steps. Give `newest`, `half_life` or both.

    Like `capacity`, both count the steps of all envs together, and each env takes an equal part. For
    full windows, age counts from the newest step that has a full window ahead.

    Attributes:
        newest: Draw only among this many of the newest steps.
        half_life: A step's chance halves whenever this many newer steps arrive.
        period: Only steps whose number in their episode, counted from 0, is a multiple of this have mass.
            `newest` and `half_life` still count every step.
    """

    newest: int | None = None
    half_life: float | None = None
    period: int = field(default=1, kw_only=True)

    def __post_init__(self) -> None:
        if self.newest is None and self.half_life is None:
            raise ValueError("Recent: expected newest=, half_life= or both, got neither.")
        super().__post_init__()
        if self.newest is not None:
            set_frozen(self, newest=whole_number("newest", self.newest))
        if self.half_life is not None:
            set_frozen(self, half_life=real_number("half_life", self.half_life, 1e-3, 1e15))


Sampler: TypeAlias = Uniform | Prioritized | Weighted | Recent
KEEPS_PRIORITIES = (Prioritized, Weighted)
"""The samplers that keep a number for each step, and so can exclude steps."""


@dataclass(frozen=True)
class Hindsight:
    """Replace goals by ones that the episode reached (Andrychowicz et al. 2017).

    Observations must be dicts with `achieved_goal` and `desired_goal`. A new goal is the achieved goal
    after some stored action of the same episode.

    Attributes:
        reward_fn: `reward_fn(achieved, desired)` gives the rewards of a batch.
        strategy: Which step gives the goal. `"future"`: any from this one to the episode's last stored
            step. `"final"`: that last step. `"episode"`: any stored step of the episode. `"geometric"`:
            as `"future"`, with chances in proportion to `decay ** distance`.
        ratio: The chance that a row is relabelled.
        terminated_fn: For envs that end on success: called like `reward_fn`, its result replaces the
            stored `terminated` of relabelled rows.
        with_extras: Pass the step's `extras` to both functions as a third argument.
        decay: For `"geometric"`. The default is the `gamma` of the call.
    """

    reward_fn: Callable[..., Array]
    strategy: Literal["future", "final", "episode", "geometric"] = "future"
    ratio: float = 0.8
    _: KW_ONLY
    terminated_fn: Callable[..., Array] | None = None
    with_extras: bool = False
    decay: float | None = None

    def __post_init__(self) -> None:
        if not callable(self.reward_fn):
            raise TypeError(f"reward_fn: expected a function, got {self.reward_fn!r}.")
        if self.terminated_fn is not None and not callable(self.terminated_fn):
            raise TypeError(f"terminated_fn: expected a function or None, got {self.terminated_fn!r}.")
        one_of("strategy", self.strategy, STRATEGIES)
        set_frozen(self, ratio=fraction("ratio", self.ratio))
        if self.decay is not None:
            if self.strategy != "geometric":
                raise ValueError(f"decay: expected only with strategy 'geometric', got {self.strategy!r}.")
            set_frozen(self, decay=fraction("decay", self.decay))

    def __hash__(self) -> int:
        # This is a static argument of `jit`, which must be hashable. The functions may be objects without
        # a hash, so they are left out here. Equality still compares them.
        return hash((self.strategy, self.ratio, self.with_extras, self.decay))
