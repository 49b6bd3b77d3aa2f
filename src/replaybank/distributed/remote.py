"""Calls to Ray actors that outlast a restart, and end within a timeout."""

import pickle
import secrets
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import ActorDiedError, GetTimeoutError, RayError, RayTaskError

_PAUSE_SECONDS = 0.1
# For a poll just before the deadline, so that a slow disk is not taken for silence.
_LAST_ANSWER_SECONDS = 1.0
_DEATHS = 3  # Ray can report one death for an actor that it goes on to restart.
# Ray puts a result of more than 100 kB in its object store, at the cost of several calls. So a reply of middling
# size comes as several results.
_PIECE_BYTES = 96_000
_MOST_PIECES = 16


@dataclass(frozen=True)
class Remote:
    """An actor, with the name that errors give it."""

    actor: Any
    name: str
    timeout: float

    def ask(self, method: str, *args: Any) -> Any:
        return Call(self, method, *args).result()

    def is_up_by(self, deadline: float) -> bool:
        """Wait until a time of `time.monotonic` for Ray to start the actor."""
        started, _ = ray.wait(
            [self.actor.__ray_ready__.remote()], timeout=max(0, deadline - time.monotonic())
        )
        return bool(started)

    def stop(self) -> None:
        """Kill the actor, and wait until it no longer answers."""
        ray.kill(self.actor)
        deadline = time.monotonic() + self.timeout
        with suppress(RayError):
            while time.monotonic() < deadline:
                ray.get(self.actor.__ray_ready__.remote(), timeout=self.timeout)
                time.sleep(_PAUSE_SECONDS)


class Call:
    """A call of an actor's method, which must be safe to repeat.

    Making a `Call` sends nothing. So a client can first record it and then `send` it, and an interrupt
    between the two leaves a call that is still to be sent, never one that was sent and forgotten.

    Args:
        nbytes: For a call of a shard: about how large the reply will be, if that is known.

    Attributes:
        refused: The actor ran the call and raised an error, so sending it again would not help.
    """

    def __init__(self, remote: Remote, method: str, *args: Any, nbytes: int = 0) -> None:
        self.remote, self._method, self._args = remote, getattr(remote.actor, method), args
        pieces = -(-nbytes // _PIECE_BYTES)
        self._is_in_pieces = 1 < pieces <= _MOST_PIECES
        if self._is_in_pieces:
            self._method = remote.actor.in_pieces.options(num_returns=pieces)
            self._args = pieces, method, *args
        self._reply: Any = None
        self.refused = False

    def send(self, again: bool = False) -> None:
        """Hand the call to Ray, unless that is done."""
        if again or self._reply is None:
            self._reply = self._method.remote(*self._args)

    def result(self, deadline: float | None = None) -> Any:
        """Wait for the reply until a time of `time.monotonic`, calling again if the actor restarts or is not ready.

        Raises:
            ConnectionError: There was no reply. The wait can be taken up again.
        """
        name, timeout = self.remote.name, self.remote.timeout
        deadline, deaths = deadline or time.monotonic() + timeout, 0
        self.send()
        while True:
            try:
                reply = ray.get(self._reply, timeout=max(deadline - time.monotonic(), 1e-3))
                return pickle.loads(b"".join(reply)) if self._is_in_pieces else reply
            except RayTaskError as error:
                self.refused = not isinstance(error.cause, ConnectionError)
                if self.refused or time.monotonic() + _PAUSE_SECONDS > deadline:
                    raise error.cause from None
            except RayError as error:
                deaths += isinstance(error, ActorDiedError)
                if deaths == _DEATHS:
                    raise ConnectionError(
                        f"{name} is gone for good: the service was closed, or the process that made it ended."
                    ) from error
                if isinstance(error, GetTimeoutError) or time.monotonic() + _PAUSE_SECONDS > deadline:
                    raise ConnectionError(
                        f"{name} did not answer within {timeout:g} s. Its node may be down, or it is loading "
                        "a checkpoint: try again, or raise timeout=."
                    ) from error
            time.sleep(_PAUSE_SECONDS)
            self.send(again=True)


def finish_if_interrupted(action: Callable[[], object]) -> None:
    """Run a short action that is safe to repeat. If Ctrl-C stops it, run it again before passing that on."""
    try:
        action()
    except (KeyboardInterrupt, SystemExit):
        action()
        raise


def send_all(calls: Iterable[Call]) -> None:
    """Send, in order, the calls that have not been sent."""
    for call in calls:
        call.send()


def results(calls: list[Call]) -> list[Any]:
    """Send several calls and wait for them, with one timeout. An interrupt leaves all of them sent, or none."""
    finish_if_interrupted(lambda: send_all(calls))
    deadline = time.monotonic() + max((call.remote.timeout for call in calls), default=0)
    return [call.result(deadline) for call in calls]


def ask_all(remotes: list[Remote], method: str, *args: Any) -> list[Any]:
    return results([Call(remote, method, *args) for remote in remotes])


def poll_all(shards: list[Remote], job: str, *args: Any) -> list[Any]:
    """Have shards do a job on their disks, and wait for all of them, with one timeout. Then raise the first error.

    An actor answers calls one at a time, so a call that waited for the job would keep all others out.
    """
    ticket, start = secrets.token_hex(16), time.monotonic()
    calls = [Call(shard, "poll", ticket, job, *args) for shard in shards]
    finish_if_interrupted(lambda: send_all(calls))
    outcomes, errors = [], []
    for call in calls:
        try:
            outcomes.append(_polled(call, start))
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return outcomes


def _polled(call: Call, start: float) -> Any:
    deadline, asked = start + call.remote.timeout, start
    while True:
        has_ended, outcome = call.result(max(deadline, asked + _LAST_ANSWER_SECONDS))
        if has_ended:
            return outcome
        if asked > deadline:
            raise ConnectionError(
                f"{call.remote.name} did not finish saving within {call.remote.timeout:g} s, and is still at it. "
                "Try again, or raise timeout=."
            )
        time.sleep(min(max((asked - start) / 8, 1e-3), _PAUSE_SECONDS))
        asked = time.monotonic()
        call.send(again=True)
