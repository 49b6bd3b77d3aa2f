"""A stand-in for the part of Ray that the service uses. Actors live in this process, and run each call at once."""

import asyncio
import functools
import inspect
import pickle
import sys
from types import SimpleNamespace

import ray
from ray.exceptions import ActorDiedError, RayTaskError


class Reference:
    def __init__(self, value=None, error=None):
        self.value, self.error = value, error


def sent(value):
    """Copy a value, as sending it to another process would."""
    return value.value if isinstance(value, Reference) else pickle.loads(pickle.dumps(value))


class Actor:
    def __init__(self, local, cls, options, args):
        self.local, self.options, self.make = local, options, lambda: cls(*map(sent, args))
        self.instance = self.make()

    def __getattr__(self, name):
        method = SimpleNamespace(remote=functools.partial(self.submit, name))
        method.options = lambda num_returns: method  # One reference stands for all the results.
        return method

    def submit(self, name, *args):
        reference = self.run(name, args)
        return reference  # A line of its own, where a test can interrupt a call that has been sent.

    def run(self, name, args):
        if self.instance is None:
            return Reference(error=ActorDiedError())
        if name == "__ray_ready__":
            return Reference(True)
        # A client's Ctrl-C does not reach another process.
        trace = sys.gettrace()
        sys.settrace(None)
        try:
            value = getattr(self.instance, name)(*map(sent, args))
            return Reference(sent(asyncio.run(value) if inspect.iscoroutine(value) else value))
        except Exception as error:
            return Reference(error=RayTaskError(name, "", error, ip="127.0.0.1"))
        finally:
            sys.settrace(trace)

    def kill(self):
        if disk := getattr(self.instance, "_disk", None):
            disk.run(lambda: None)  # A dead process writes no more files, and a thread cannot be killed.
        if folder := getattr(self.instance, "_folder", None):
            folder.close()  # The system frees a dead process's lock.
        self.instance = None

    def restart(self):
        self.kill()
        self.local.was_current_actor_reconstructed = True
        self.instance = self.make()
        self.local.was_current_actor_reconstructed = False


class LocalRay:
    """`resources` has those of each node by its id, and `actors` every actor that was made."""

    was_current_actor_reconstructed = False

    def __init__(self, monkeypatch):
        self.actors, self.resources = [], {"only": {"CPU": 2, "memory": 1e9}}
        for name in ("remote", "get", "put", "wait", "nodes", "available_resources"):
            monkeypatch.setattr(ray, name, getattr(self, name))
        monkeypatch.setattr(ray, "kill", Actor.kill)
        monkeypatch.setattr(ray, "is_initialized", lambda: True)
        monkeypatch.setattr(ray, "get_runtime_context", lambda: self)

    def remote(self, cls):
        def start(options, *args):
            self.actors.append(Actor(self, cls, options, args))
            return self.actors[-1]

        return SimpleNamespace(options=lambda **own: SimpleNamespace(remote=functools.partial(start, own)))

    def get(self, reference, timeout=None):
        if reference.error is not None:
            raise reference.error
        return reference.value

    def put(self, value):
        return Reference(sent(value))

    def wait(self, references, timeout=None):
        return references, []

    def nodes(self):
        return [{"NodeID": node, "Alive": True, "Resources": has} for node, has in self.resources.items()]

    def available_resources(self):
        return {"memory": sum(has["memory"] for has in self.resources.values())}

    def kill_all(self):
        while self.actors:
            self.actors.pop().kill()
