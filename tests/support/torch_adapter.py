"""A PyTorch buffer behind the host's interface. `REPLAYBANK_TEST_DEVICE=cuda` puts these buffers on a GPU."""

import dataclasses
import functools
import os

import ml_dtypes
import numpy as np
import optree
import torch

from replaybank import Hindsight
from support.runtimes import refuse_empty_draw, refuse_null_ids

DEVICE = torch.empty(0, device=os.environ.get("REPLAYBANK_TEST_DEVICE", "cpu")).device

DRAWS = {"sample", "sample_sequences", "sample_chunks"}
READS = {"get", "get_sequences", "ids", "ids_at", "age", "sizes", "contents", "priorities"}
READS |= {"get_chunks", "future_ids", "cursor", "unread", "backlog", "episodes", "episode_ids"}
WRITES = {"add", "extend", "cut", "update", "update_priorities", "exclude", "include"}


def tree_map(function, tree):
    return optree.tree_map(function, tree, namespace="replaybank")


def to_numpy(tree):
    def array(tensor):
        assert tensor.device == DEVICE and not tensor.requires_grad
        name = str(tensor.dtype).removeprefix("torch.")
        if hasattr(ml_dtypes, name):
            return tensor.view(getattr(torch, f"int{8 * tensor.itemsize}")).cpu().numpy().view(name).copy()
        return tensor.cpu().numpy().copy()

    return tree_map(array, tree)


def to_tensors(tree):
    """Make tensors of the arrays in the dtypes that envs give. The buffer gets other input as it is."""

    def tensor(leaf):
        usual = type(leaf) is np.ndarray and leaf.dtype in (np.bool_, np.uint8, np.float32)
        return torch.from_numpy(leaf.copy()).to(DEVICE) if usual else leaf

    return tree_map(tensor, tree)


def on_numpy(function):
    return function and (lambda *tensors: function(*to_numpy(tensors)))


class OnTorch:
    """Holds `buffer`. Results come back as NumPy arrays, and an empty draw raises `NotEnoughData`."""

    def __init__(self, buffer):
        self.buffer = buffer

    def __len__(self):
        return len(self.buffer)

    def __getattr__(self, name):
        member = getattr(self.__dict__["buffer"], name)
        for names, call in ((DRAWS, self._draw), (READS, self._read), (WRITES, self._write)):
            if name in names:
                return functools.partial(call, member)
        return member

    def sample_ids(self, *args, **options):
        return refuse_null_ids(self._read(self.buffer.sample_ids, *args, **options))

    def _write(self, method, *args, **options):
        # On a GPU the values of flags that come as numbers are not checked, and some tests expect that they are.
        method(*(to_tensors(args) if DEVICE.type == "cpu" else args), **options)

    def _read(self, method, *args, **options):
        if isinstance(goals := options.get("hindsight"), Hindsight):
            functions = {name: on_numpy(getattr(goals, name)) for name in ("reward_fn", "terminated_fn")}
            options["hindsight"] = dataclasses.replace(goals, **functions)
        return to_numpy(method(*args, **options))

    def _draw(self, method, *args, **options):
        return refuse_empty_draw(self._read(method, *args, **options))
