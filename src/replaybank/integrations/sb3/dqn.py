"""SB3's DQN with prioritized replay."""

import io
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from stable_baselines3 import DQN
from stable_baselines3.common import buffers

from replaybank.core.arguments import fraction
from replaybank.core.options import Prioritized
from replaybank.integrations.sb3.buffer import ReplayBuffer

_DEFAULT = Prioritized()
_CHOSEN_BY_SB3 = (buffers.ReplayBuffer, buffers.DictReplayBuffer, buffers.NStepReplayBuffer)


class PrioritizedDQN(DQN):
    """DQN that draws steps by their TD error, and weighs its loss to make up for it (Schaul et al. 2016).

    It takes DQN's arguments.

    Args:
        sampler: Gives `alpha`, `eps` and the first `beta`.
        final_beta: `beta` moves linearly to this in the course of `learn`.
    """

    def __init__(
        self, *args: Any, sampler: Prioritized = _DEFAULT, final_beta: float = 1.0, **options: Any
    ) -> None:
        self.sampler, self.final_beta = sampler, fraction("final_beta", final_beta)
        super().__init__(*args, **options)

    def _setup_model(self) -> None:
        # A model that DQN saved names the class that SB3 chose for it.
        kind = self.replay_buffer_class or ReplayBuffer
        kind = self.replay_buffer_class = ReplayBuffer if kind in _CHOSEN_BY_SB3 else kind
        if not issubclass(kind, ReplayBuffer):
            raise TypeError(
                f"replay_buffer_class: expected one from {__package__}, got {kind.__module__}.{kind.__name__}."
            )
        given, n_steps = self.replay_buffer_kwargs, self.n_steps
        options = {"sampler": self.sampler, **given}
        if not isinstance(options["sampler"], Prioritized):
            raise TypeError(f"sampler: expected Prioritized(), got {options['sampler']!r}.")
        # Only for this call: SB3 would warn that it ignores `n_steps`, and would save the options.
        self.replay_buffer_kwargs, self.n_steps = options, 1
        try:
            super()._setup_model()
        finally:
            self.replay_buffer_kwargs, self.n_steps = given, n_steps
        cast(ReplayBuffer, self.replay_buffer)._follow(self)

    def load_replay_buffer(
        self, path: str | Path | io.BufferedIOBase, truncate_last_traj: bool = True
    ) -> None:
        """Load a buffer, with its priorities, that a `PrioritizedDQN` saved."""
        before = self.replay_buffer
        super().load_replay_buffer(path, truncate_last_traj)
        loaded = self.replay_buffer
        if not (isinstance(loaded, ReplayBuffer) and isinstance(loaded.buffer.sampler, Prioritized)):
            self.replay_buffer = before
            raise ValueError(
                f"{path}: expected a buffer saved by PrioritizedDQN, got one without priorities. "
                "Unpickle it, and pass it to replay_buffer.extend_from()."
            )

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        """Take gradient steps on the weighted Huber loss, and set each drawn step's priority."""
        replay = cast(ReplayBuffer, self.replay_buffer)
        optimizer = self.policy.optimizer
        self.policy.set_training_mode(True)
        self._update_learning_rate(optimizer)
        first_beta = cast(Prioritized, replay.buffer.sampler).beta
        beta = float(np.interp(self._current_progress_remaining, [0, 1], [self.final_beta, first_beta]))

        losses = []
        for _ in range(gradient_steps):
            batch, weights, ids = replay.sample_with_weights(batch_size, self._vec_normalize_env, beta)
            with torch.no_grad():
                discounts = self.gamma if batch.discounts is None else batch.discounts
                next_value = self.q_net_target(batch.next_observations).amax(1, keepdim=True)
                target = batch.rewards + (1 - batch.dones) * discounts * next_value
            value = self.q_net(batch.observations).gather(1, batch.actions.long())
            replay.buffer.update_priorities(ids, (value.detach() - target).abs()[:, 0])

            loss = (weights * torch.nn.functional.smooth_l1_loss(value, target, reduction="none")).mean()
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.policy.parameters(), self.max_grad_norm)
            optimizer.step()
            losses.append(loss.item())

        self._n_updates += gradient_steps
        self.logger.record("train/n_updates", self._n_updates, exclude="tensorboard")
        self.logger.record("train/loss", np.mean(losses))
        self.logger.record("train/beta", beta)
