"""A host buffer's `metadata`: a dict that refuses what a checkpoint could not keep."""

import json
from collections.abc import Callable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from replaybank.core.metadata import checked_metadata

if TYPE_CHECKING:
    from replaybank.host.sharing.memory import SharedMemory


def _checked(method: Callable[..., Any]) -> Any:
    """Make a method of `dict` refuse new values that are no JSON, with nothing changed, and share its result."""

    def change(self: "Metadata", /, *args: Any, **keywords: Any) -> Any:
        with self._lock:
            changed = dict(self.current())
            result = method(changed, *args, **keywords)
            new = {key: value for key, value in changed.items() if key not in self or self[key] is not value}
            checked_metadata(new)
            self._publish(changed)
            self._become(changed)
        return self if result is changed else result

    return change


def _replace(values: dict[str, Any], new: dict[str, Any]) -> None:
    values.clear()
    values.update(new)


class Metadata(dict[str, Any]):
    """Once shared, every change of a key goes to the shared memory, and `current` fetches those of other processes."""

    _memory: "SharedMemory | None" = None
    _lock: Any = nullcontext()
    _text = b"{}"  # What the shared memory held when this process last looked.

    __setitem__, __delitem__ = _checked(dict.__setitem__), _checked(dict.__delitem__)
    update, __ior__, setdefault = _checked(dict.update), _checked(dict.__ior__), _checked(dict.setdefault)
    pop, popitem, clear = _checked(dict.pop), _checked(dict.popitem), _checked(dict.clear)
    replace = _checked(_replace)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)

    def share(self, memory: "SharedMemory", lock: Any) -> None:
        self._memory, self._lock = memory, lock

    def current(self) -> "Metadata":
        """Take in what other processes have changed, and return this dict."""
        if self._memory is not None:
            with self._lock.to_read():
                if (text := self._memory.read_metadata()) not in (self._text, b""):
                    self._become(json.loads(text))
                    self._text = text
        return self

    def publish(self) -> None:
        """Share the edits made inside a list or dict that is a value, which no method of this class sees."""
        if self._memory is not None and _encoded(self) != self._text:
            self.update()

    def _publish(self, values: dict[str, Any]) -> None:
        if self._memory is not None:
            self._memory.write_metadata(text := _encoded(values))
            self._text = text

    def _become(self, values: dict[str, Any]) -> None:
        dict.update(self, values)  # First, so that a thread that reads meanwhile misses no key.
        for key in self.keys() - values.keys():
            dict.__delitem__(self, key)


def _encoded(values: dict[str, Any]) -> bytes:
    return json.dumps(checked_metadata(values)).encode()
