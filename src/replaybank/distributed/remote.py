"""Calls to Ray actors that outlast a restart, and end within a timeout."""

import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import ActorDiedError, GetTimeoutError, RayError, RayTaskError

_PAUSE_SECONDS = 0.1
_DEATHS = 3  # Ray can report one death for an actor that it goes on to restart.


@dataclass(frozen=True)
class Remote:
    """An actor, with the name that errors give it."""

    actor: Any
    name: str
    timeout: float

    def ask(self, method: str, *args: Any) -> Any:
        return Call(self, method, *args).result()

    def stop(self) -> None:
        """Kill the actor, and wait until it no longer answers."""
        ray.kill(self.actor)
        deadline = time.monotonic() + self.timeout
        with suppress(RayError):
            while time.monotonic() < deadline:
                ray.get(self.actor.__ray_ready__.remote(), timeout=self.timeout)
                time.sleep(_PAUSE_SECONDS)


class Call:
    """A call under way. It must be safe to repeat."""

    def __init__(self, remote: Remote, method: str, *args: Any) -> None:
        self._remote, self._method, self._args = remote, getattr(remote.actor, method), args
        self._reply = self._method.remote(*args)

    def result(self, deadline: float | None = None) -> Any:
        """Wait for the reply until a time of `time.monotonic`, calling again if the actor restarts or is not ready.

        Raises:
            ConnectionError: There was no reply. The wait can be taken up again.
        """
        name, timeout = self._remote.name, self._remote.timeout
        deadline, deaths = deadline or time.monotonic() + timeout, 0
        while True:
            try:
                return ray.get(self._reply, timeout=max(deadline - time.monotonic(), 1e-3))
            except RayTaskError as error:
                if (
                    not isinstance(error.cause, ConnectionError)
                    or time.monotonic() + _PAUSE_SECONDS > deadline
                ):
                    raise error.cause from None
            except RayError as error:
                deaths += isinstance(error, ActorDiedError)
                if deaths == _DEATHS:
                    raise ConnectionError(
                        f"{name} is gone for good: the service was closed, or the process that made it ended."
                    ) from error
                if isinstance(error, GetTimeoutError) or time.monotonic() + _PAUSE_SECONDS > deadline:
                    raise ConnectionError(
                        f"{name} did not answer within {timeout:g} s. Its node may be down, or it is busy with "
                        "a checkpoint: try again, or raise timeout=."
                    ) from error
            time.sleep(_PAUSE_SECONDS)
            self._reply = self._method.remote(*self._args)


def results(calls: list[Call]) -> list[Any]:
    """Wait for several calls, with one timeout for them all."""
    deadline = time.monotonic() + max((call._remote.timeout for call in calls), default=0)
    return [call.result(deadline) for call in calls]


def ask_all(remotes: list[Remote], method: str, *args: Any) -> list[Any]:
    return results([Call(remote, method, *args) for remote in remotes])
