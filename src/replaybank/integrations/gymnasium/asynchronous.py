"""Matching results with their actions, for an env that returns only the envs that are ready first."""

from typing import Any

import numpy as np
import optree

from replaybank.core.leaves import to_numpy
from replaybank.core.records import NAMESPACE, Array, Tree
from replaybank.integrations.gymnasium import infos
from replaybank.integrations.gymnasium.arrays import is_tensor


class UnderWay:
    """Keeps a row for each env, from when its action is sent until its result comes back.

    Attributes:
        env_ids: The env of each row of the latest result. These envs get the next action.
    """

    def __init__(self, num_envs: int, batch_size: int, reset_info: Any) -> None:
        self._batch_size, self._has_acted = batch_size, np.zeros(num_envs, bool)
        self._tables: Tree = None
        self._extras_form: Tree = None
        self.env_ids = self._ids_in(reset_info)

    def checked_extras(self, extras: Tree) -> Tree:
        """Return `extras` as NumPy arrays and tensors. Refuse those that cannot be kept by env."""

        def read(leaf: Any) -> Array:
            array = leaf.detach() if is_tensor(leaf) else to_numpy("extras", leaf)
            if tuple(array.shape[:1]) != (self._batch_size,):
                raise ValueError(
                    f"extras: expected a row for each of the {self._batch_size} envs in env_ids, got shape "
                    f"{tuple(array.shape)}. On an asynchronous env they are kept until that env's step returns."
                )
            return array

        extras = optree.tree_map(read, extras, namespace=NAMESPACE)
        form = optree.tree_map(lambda leaf: f"{leaf.dtype}{list(leaf.shape)}", extras, namespace=NAMESPACE)
        if self._tables is not None and form != self._extras_form:
            raise ValueError(f"extras: expected {self._extras_form}, as in the first step, got {form}.")
        self._extras_form = form
        return extras

    def exchange(self, rows: Tree, info: Any) -> tuple[Tree, np.ndarray]:
        """Keep `rows` for `env_ids`, and move on to the envs that `info` names.

        Returns:
            The rows that were kept for those envs, and a mask of the envs that have not acted yet, whose rows are 0.
        """
        if self._tables is None:
            self._tables = optree.tree_map(self._table_for, rows, namespace=NAMESPACE)
        self._tables = optree.tree_map(self._with_rows, self._tables, rows, namespace=NAMESPACE)
        self._has_acted[self.env_ids] = True
        ids = self.env_ids = self._ids_in(info)
        kept = optree.tree_map(lambda table: table[ids], self._tables, namespace=NAMESPACE)
        return kept, ~self._has_acted[ids]

    def _table_for(self, rows: Array) -> Array:
        shape = (len(self._has_acted), *rows.shape[1:])
        if not is_tensor(rows):
            return np.zeros(shape, rows.dtype)
        import torch

        with torch.inference_mode(False):  # A tensor made in that mode could not be written to outside it.
            return torch.zeros(shape, dtype=rows.dtype, device=rows.device)

    def _with_rows(self, table: Array, rows: Array) -> Array:
        if is_tensor(table):
            rows = rows.to(table)
        else:  # A later action of a wider dtype must come back as it was sent.
            table = table.astype(np.result_type(table, rows), copy=False)
        table[self.env_ids] = rows
        return table

    def _ids_in(self, info: Any) -> np.ndarray:
        column, count = infos.column(info, "env_id"), len(self._has_acted)
        ids = np.empty(0, int) if column is None else to_numpy("info['env_id']", column).astype(int)
        if ids.shape != (self._batch_size,) or len(np.unique(ids[(ids >= 0) & (ids < count)])) != len(ids):
            raise ValueError(
                f"info['env_id']: expected {self._batch_size} distinct envs below {count}, as the asynchronous "
                f"modes of EnvPool and ALE give, got {column!r}."
            )
        return ids
